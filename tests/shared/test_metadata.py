"""Every source of a patient id, eye and date accepts and rejects the same values."""

import csv
import re
from contextlib import suppress
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import config, valuerep

from opticdisc.api.arguments import parse_eye_argument
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.shared import metadata
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import MAX_TEXT_LENGTH, Header
from opticdisc.shared.store.database import open_store
from tests.helpers import local, review

NON_DICOM_IDS = ["a\\b", "a\nb", "x" * 65, "\N{RIGHT-TO-LEFT MARK}7"]
SPREADSHEET_ARTEFACTS = ["1.23457E+11", "#REF!"]
TEXTS = st.text(max_size=70)
FIELDS = st.fixed_dictionaries(
    {
        "patient_id": st.sampled_from([*SPREADSHEET_ARTEFACTS, "N/A"])
        | st.text('P07 é,"-', max_size=6),
        "eye": st.sampled_from(["", "l", "O.D.", " Right eye", "unknown", "both"]),
        "date": st.sampled_from(["", " 2024-03-04", "4 March 2024", "04/03/2024", "2999-01-01"]),
    }
)


@pytest.fixture
def client(sqlite_url):
    with open_store(sqlite_url) as store:
        yield review.create_grader_client(store, "Ana")


@given(TEXTS)
def test_an_accepted_id_is_valid_in_dicom_and_is_only_stripped(text):
    try:
        patient_id = metadata.parse_patient_id(text)
    except ValueError:
        return
    valuerep.validate_value("LO", patient_id, config.RAISE)
    assert patient_id in ("", text.strip())
    assert metadata.parse_patient_id(patient_id) == patient_id
    assert metadata.normalise_dicom_text(patient_id) == patient_id


@given(st.dictionaries(st.sampled_from(metadata.FIELD_NAMES), TEXTS))
def test_any_text_gives_a_header_field_or_an_error(fields):
    values, errors = metadata.parse_fields(fields)

    assert Header(**values).eye in ("", "L", "R")
    assert values.keys().isdisjoint(errors)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("O.I.", "O.D."), ("ojo izquierdo", "Ojo derecho"), ("izq.", "dcho"), ("I", "D"),
        ("OG", "OD"), ("œil gauche", "Oeil droit"), ("g", "d"),
        ("LA", "RA"), ("links", "rechts"), ("linkes Auge", "rechtes Auge"), ("li", "re"),
    ],
)  # fmt: skip
def test_spanish_french_and_german_eyes_are_parsed(left, right):
    assert (metadata.parse_eye(left), metadata.parse_eye(right)) == ("L", "R")


@pytest.mark.parametrize("text", ["S", "E", "A", "3D"])
def test_an_ambiguous_letter_is_rejected(text):
    with pytest.raises(ValueError, match="ambiguous letter"):
        metadata.parse_eye(text)


@given(st.lists(st.text(max_size=300) | st.sampled_from(["L", "r", "U", "B", "20240304"])))
def test_normalising_dicom_attributes_never_raises(texts):
    assert metadata.normalise_dicom_eye(texts) in ("", "L", "R")
    assert isinstance(metadata.normalise_dicom_date(texts), date | None)
    for text in map(metadata.normalise_dicom_text, texts):
        assert len(text) <= MAX_TEXT_LENGTH
        assert "\0" not in text


@given(FIELDS)
def test_a_form_a_manifest_and_a_name_pattern_agree(tmp_path_factory, fields):
    def parse_form():
        return Header(**metadata.parse_form_fields(**fields))

    def parse_name():
        pattern = "(?s)(?P<patient>.*)_(?P<eye>.*)_(?P<date>.*)/"
        # A pattern captures the id verbatim, while a form and a manifest strip it.
        path = f"{fields['patient_id'].strip()}_{fields['eye']}_{fields['date']}/"
        return MetadataResolver(pattern).fill_header(Header(), path)

    def parse_manifest():
        path = tmp_path_factory.getbasetemp() / "agreement.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = [("file", *fields), ("1.jpg", *fields.values()), ("2.jpg", "-", "-", "-")]
            csv.writer(file).writerows(rows)
        return MetadataResolver(manifest=path).fill_header(Header(), "1.jpg")

    headers = []
    for parse in (parse_form, parse_name, parse_manifest):
        with suppress(OpticDiscError):
            headers.append(parse())

    assert not headers or headers == [headers[0]] * 3


@pytest.mark.parametrize("text", ["l", "O.D.", " Right eye", "unknown"])
def test_the_python_api_parses_an_eye_as_a_manifest_does(text):
    assert parse_eye_argument(text) == metadata.parse_eye(text)


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        *(("patient_id", text, "spreadsheet") for text in SPREADSHEET_ARTEFACTS),
        *(("patient_id", text, "DICOM allows|invisible") for text in NON_DICOM_IDS),
        ("eye", "both", "L, R"),
        ("date", "04/03/2024", "ambiguous"),
        ("date", "2999-01-01", "no past date"),
    ],
)
def test_correct_and_the_json_api_reject_the_same_values(client, field, text, cause):
    upload = client.post("/api/files", files={"file": ("a.jpg", b"x")}, data={field: text})
    assignment = client.post("/api/photographs/1/patient", json={field: text})

    for response in (upload, assignment):
        assert response.status_code == 422
        assert re.search(cause, response.text)
    with pytest.raises(OpticDiscError, match=cause):
        local.run_cli("correct", "id:1", f"--{field.removesuffix('_id')}", text)
