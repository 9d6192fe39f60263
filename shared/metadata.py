"""The one validation of a patient id, eye and date, whatever their source.

A value that a person supplied is parsed: an invalid one raises ValueError, whose message never
quotes the value, since it may be stored. A DICOM attribute is normalised, which never raises, since
the photograph must not be lost over it.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from opticdisc.shared.dates import DateParser
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import EYES, MAX_TEXT_LENGTH

# The columns of a manifest and the groups of a name pattern.
FIELD_NAMES = ("patient_id", "patient_name", "eye", "date")
HEADER_FIELDS = {name: name for name in FIELD_NAMES} | {"date": "acquisition_date"}
_NULL_VALUES = frozenset({"", "-", "?", "NA", "N/A", "#N/A", "NULL", "NAN", "NONE", "UNKNOWN"})
_MAX_DICOM_LENGTH = 64

# Keyword arguments of a `Header`, for the values that are known.
type Metadata = dict[str, Any]


class ParsedFields(NamedTuple):
    metadata: Metadata
    # For each invalid value, by the name of its `Header` field.
    errors: dict[str, ValueError]


def parse_patient_id(text: str) -> str:
    """Return a corrected id, which must be valid in DICOM, stripped; "" if it is unknown."""
    if _is_null(patient_id := text.strip()):
        return ""
    validate_dicom_text(patient_id)
    _reject_spreadsheet_artefact(patient_id)
    return patient_id


def parse_eye(text: str) -> str:
    """Return "L", "R", or "" if it is unknown."""
    if _is_null(text.strip()):
        return ""
    letters = re.sub(r"[^A-Z]", "", unicodedata.normalize("NFKD", text.upper().replace("Œ", "OE")))
    spelling = re.sub(r"EYE|OJO|OEIL|AUGE", "", letters)
    # L2 is a second photograph of the left eye, but 3D is no right eye.
    is_code = len(spelling) == 1 and spelling not in "LR" and re.search(r"\d", text)
    if spelling in EYES and not is_code:
        return EYES[spelling]
    if len(spelling) == 1:
        raise ValueError(
            "the eye is an ambiguous letter, whose meaning depends on the language; "
            "write L, R, OS, OD or nothing"
        )
    raise ValueError("the eye is neither left nor right; write L, R, OS, OD or nothing")


def parse_fields(fields: Mapping[str, str], date_parser: DateParser | None = None) -> ParsedFields:
    """Parse each of `FIELD_NAMES` separately, so that an invalid eye does not lose the patient.

    `date_parser` knows the other dates of the column.
    """
    parsed = ParsedFields({}, {})
    for name, header_field in HEADER_FIELDS.items():
        try:
            if value := _parse_field(name, fields.get(name, ""), date_parser):
                parsed.metadata[header_field] = value
        except ValueError as error:
            parsed.errors[header_field] = error
    return parsed


def _parse_field(name: str, text: str, date_parser: DateParser | None) -> str | date:
    if _is_null(text):
        return ""
    if len(text) > MAX_TEXT_LENGTH or "\0" in text:
        raise ValueError(f"a value is no text of up to {MAX_TEXT_LENGTH} characters; correct it")
    if name == "eye":
        return parse_eye(text)
    if name == "date":
        return (date_parser or DateParser()).parse(text.strip())
    if name == "patient_id":
        _reject_spreadsheet_artefact(text)
    # Verbatim, even if invalid in DICOM. Every run resolves the ids of stored files again, so
    # altering one would remove its photographs from their patient.
    return text


def parse_form_fields(patient_id: str, eye: str, date: str) -> Metadata:
    """Parse the fields of an HTTP request as `correct` would, or raise OpticDiscError."""
    try:
        metadata, errors = parse_fields(
            {"patient_id": parse_patient_id(patient_id), "eye": eye.strip(), "date": date.strip()}
        )
        if errors:
            raise next(iter(errors.values()))
    except ValueError as error:
        raise OpticDiscError(f"That cannot be used: {error}.") from None
    return metadata


def validate_dicom_text(text: str) -> None:
    """Raise ValueError unless `text` can be written into a DICOM result as an id or a name."""
    if len(text) > _MAX_DICOM_LENGTH or "\\" in text:
        raise ValueError(
            f"DICOM allows an id or a name {_MAX_DICOM_LENGTH} characters, and no backslash"
        )
    if not text.isprintable():
        raise ValueError("an id or a name has a line break or an invisible character; retype it")


def normalise_dicom_text(text: str) -> str:
    """Return storable text. An invalid id is kept, since the PACS files results under it."""
    return text.replace("\0", "").strip()[:MAX_TEXT_LENGTH]


def normalise_label(text: str) -> str:
    """Return one spelling of a site, camera or photographer; "" if it is unknown."""
    # A control character would reach the terminal in `opticdisc stats`.
    words = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFKC", text)).split()
    label = normalise_dicom_text(" ".join(words))
    return "" if _is_null(label) else label


def normalise_dicom_eye(lateralities: Iterable[str]) -> str:
    """Return "L" or "R", or "" if the attributes are absent, disagree or say "both"."""
    eyes = {EYES.get(text, "") for text in set(map(str.upper, lateralities)) - {"", "U"}}
    return eyes.pop() if len(eyes) == 1 else ""


def normalise_dicom_date(texts: Iterable[str]) -> date | None:
    """Return the first valid date among DA or DT values."""
    for text in texts:
        with suppress(ValueError):
            return date.fromisoformat(text.replace(".", "")[:8])
    return None


def _reject_spreadsheet_artefact(patient_id: str) -> None:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", patient_id):
        raise ValueError("a spreadsheet has rounded the patient id; format that column as text")
    if re.fullmatch(r"#[A-Z/0]+[!?]", patient_id):
        raise ValueError("the patient id is a spreadsheet's error; correct its formula")


def _is_null(text: str) -> bool:
    return text.upper() in _NULL_VALUES
