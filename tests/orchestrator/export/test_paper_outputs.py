"""The data dictionary, and the methods paragraph of report.html."""

import re
from datetime import date, datetime

import pytest

from tests.helpers.clinic import Clinic, make_cached_jpeg, read_csv_rows, use_cached_measurements

PARSERS = {
    "number": float,
    "integer": int,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "text": str,
}


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    clinic = Clinic(tmp_path_factory.mktemp("clinic"))
    for name in ("a.jpg", "b.jpg", "b-copy.jpg"):
        clinic.write_input(name, make_cached_jpeg(0))
    clinic.write_input("empty.jpg", b"")
    options = clinic.write_manifest("a.jpg,p1,L,2024-01-31,")
    with use_cached_measurements():
        clinic.run_pipeline(*options)
        clinic.grade_file("a.jpg", approve=True)
        clinic.run_pipeline(*options)
    return clinic


@pytest.mark.parametrize("table", ["results.csv", "eyes.csv", "visits.csv", "patients.csv"])
def test_dictionary_describes_every_column(clinic, table):
    dictionary = read_csv_rows(clinic.output_directory / "data_dictionary.csv")
    entries = {entry["column"]: entry for entry in dictionary if entry["table"] == table}
    row = read_csv_rows(clinic.output_directory / table)[0]

    assert list(entries) == list(row)
    assert [name for name, entry in entries.items() if not entry["description"]] == []
    for name, cell in row.items():
        if cell:
            PARSERS[entries[name]["type"]](cell)


def test_dictionary_gives_units(clinic):
    dictionary = read_csv_rows(clinic.output_directory / "data_dictionary.csv")
    units = {entry["column"]: entry["unit"] for entry in dictionary}

    names = ("cdr", "disc_area_mm2", "disc_height_px", "disc_tilt_deg")
    assert [units[name] for name in names] == ["", "mm^2", "px", "degree"]


def test_methods_paragraph_accounts_for_every_file(clinic):
    html = (clinic.output_directory / "report.html").read_text(encoding="utf-8")
    text = re.search(r'id="methods">.*?<p>(.*?)</p>', html, re.DOTALL)[1]
    row = clinic.read_rows()["b-copy.jpg"]

    assert "Of 4 input files, 2 gave a vertical cup-to-disc ratio (CDR) and 2 were" in text
    assert "duplicate of another file, n = 1; the file is empty, n = 1" in text
    assert "1 were confirmed or corrected by a grader" in text
    assert f"by policy: {row['policy']}, n = 1." in text
    assert f"opticdisc {row['software_version']} " in text
    assert row["model_version"] in text
    assert "doi:10.1109/IEMBS.2011.6090724" in text
