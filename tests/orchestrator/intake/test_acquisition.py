"""The site, camera, photographer, pressure and pixel spacing, from a manifest or a DICOM header."""

import csv
from datetime import date

import pytest
from pydicom import Dataset

import opticdisc
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.parsed_file import hash_text
from opticdisc.shared.header import Header
from opticdisc.shared.images.dicom_header import to_header
from opticdisc.shared.settings import Settings
from tests.helpers import photographs
from tests.helpers.clinic import use_cached_measurements
from tests.helpers.local import read_results_csv, run_cli


def make_resolver(directory, text):
    (directory / "manifest.csv").write_text(text)
    return MetadataResolver(manifest=directory / "manifest.csv")


@pytest.mark.parametrize(
    ("cell", "expected"), [("18", 18), ("18,5", 18.5), ("21 mm Hg", 21), ("N/A", None)]
)
def test_pressure_is_read_as_people_write_it(tmp_path, caplog, cell, expected):
    resolver = make_resolver(tmp_path, f"file;eye;IOP (mmHg)\na.jpg;R;{cell}\n")
    assert resolver.fill_header(Header(), "a.jpg").iop_mmhg == expected
    assert caplog.messages == []


def test_invalid_numbers_and_unknown_columns_are_named_and_fail_no_file(tmp_path, caplog):
    text = "file,eye,iop,pixel_spacing_mm,Nurse\na.jpg,R,high,6.5,x\nb.jpg,L,180,,y\n"
    assert make_resolver(tmp_path, text).fill_header(Header(), "a.jpg") == Header(eye="R")
    pressure, spacing, ignored = caplog.messages
    assert "Line 2 of the manifest, and 1 more: iop_mmhg" in pressure
    assert "pixel_spacing_mm is no number from 0.001 to 0.05" in spacing
    assert ignored.startswith("Ignored in the manifest: 'Nurse'.")


@pytest.mark.parametrize(
    ("header", "expected"),
    [(Header(patient_id="A"), 30), (Header(patient_id="B"), None), (Header(eye="L"), None)],
)
def test_pressure_of_another_patient_or_eye_is_not_used(tmp_path, header, expected):
    resolver = make_resolver(tmp_path, "file,patient_id,eye,iop_mmhg\na.dcm,A,R,30\n")
    assert resolver.fill_header(header, "a.dcm").iop_mmhg == expected


def test_stored_hash_of_a_manifest_without_these_columns_stays_valid(tmp_path, store):
    resolver = make_resolver(tmp_path, "file,date\na.jpg,2024-03-31\n")
    assert Intake(store, Settings(), resolver).hash_metadata("a.jpg", None) == hash_text(
        f"Header(patient_id='', patient_name='', study_uid='', taken_on={date(2024, 3, 31)!r}, "
        "eye='', spacing_x_mm=None, spacing_y_mm=None, sop_instance_uid='', dicom_json='')"
    )


def test_dicom_header_gives_site_camera_and_photographer():
    dataset = Dataset()
    dataset.InstitutionName, dataset.OperatorsName = "North \x07 Clinic", "Okafor^Ngozi"
    dataset.Manufacturer, dataset.ManufacturerModelName = "Canon", "CR-2"
    dataset.DeviceSerialNumber, dataset.StationName = "4711", "ROOM1"
    header = to_header(dataset)
    assert (header.site, header.camera) == ("North Clinic", "Canon CR-2 4711")
    assert header.photographer == "Okafor Ngozi"


@use_cached_measurements()
def test_values_are_exported_corrected_pseudonymised_and_erased(tmp_path):
    inputs, output, manifest = tmp_path / "in", tmp_path / "out", tmp_path / "manifest.csv"
    inputs.mkdir()
    for seed in (1, 2):
        (inputs / f"{seed}.jpg").write_bytes(photographs.make_jpeg(seed))

    def run_with_manifest(site, pressure):
        manifest.write_text(
            "file;patient_id;eye;site;camera;photographer;iop_mmhg;pixel_spacing_mm\n"
            f"1.jpg;A;R;{site};CR-2;Ngozi Okafor;{pressure};0,02\n2.jpg;;;{site};;;;0,001\n"
        )
        run_cli("run", inputs, "--out", output, "--manifest", manifest, "--jobs", 1)
        with (output / "eyes.csv").open(newline="") as file:
            (eye,) = csv.DictReader(file)
        return eye["iop_mmhg"], *read_results_csv(output)

    pressure, first, second = run_with_manifest("North", "18,5")
    assert pressure == "18.5"
    assert list(first.values())[-4:] == ["North", "CR-2", "Ngozi Okafor", opticdisc.__version__]
    expected_mm = 0.02 * float(first["disc_height_px"])
    assert float(first["disc_height_mm"]) == pytest.approx(expected_mm, abs=0.01)
    assert second["disc_height_mm"] == second["spacing_x_mm"] == ""
    assert "spacing is implausible" in second["note"]

    pressure, first, second = run_with_manifest("South", "24")
    assert (pressure, first["site"], second["site"]) == ("24.0", "South", "South")

    run_cli("export", "--run", output, "--out", tmp_path / "anonymous", "--anonymous")
    assert any(x["photographer"][:7] == "person-" for x in read_results_csv(tmp_path / "anonymous"))
    run_cli("forget", "--patient", "A", "--run", output, "--yes")
    paths = [x for x in (*output.rglob("*"), *tmp_path.glob("anonymous/*")) if x.is_file()]
    assert [path.name for path in paths if b"Okafor" in path.read_bytes()] == []
