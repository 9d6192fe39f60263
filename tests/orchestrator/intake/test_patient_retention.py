"""No change to the input of `run` removes a patient's photograph, or misses its correction."""

import json
import os
import time

import pytest

from opticdisc.orchestrator.intake.incoming import DICOM, WATCH, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.parsed_file import ParsedFile
from opticdisc.orchestrator.intake.upload import UploadIntake
from opticdisc.orchestrator.intake.walker import stat_file
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.shared.header import Header
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import photographs
from tests.helpers import dicom_files, local
from tests.helpers.clinic import Clinic, make_cached_jpeg, read_csv_rows, use_cached_measurements

PATTERN = r"(?P<patient>[^_]+)_(?P<eye>[A-Z]+)"


@pytest.fixture(autouse=True)
def cached_measurements():
    with use_cached_measurements():
        yield


@pytest.fixture
def clinic(tmp_path):
    return Clinic(tmp_path)


def run_with_file(clinic, data, manifest_cells):
    """Return the patient of each row of results.csv, and whether the row has a CDR."""
    clinic.write_input("IMG_0001.jpg", data)
    clinic.run_pipeline(*clinic.write_manifest(f"IMG_0001.jpg,{manifest_cells}"))
    rows = read_csv_rows(clinic.output_directory / "results.csv")
    return [(row["patient_id"], bool(row["cdr"])) for row in rows]


def list_patient_ids(clinic):
    rows = read_csv_rows(clinic.output_directory / "patients.csv")
    return sorted(row["patient_id"] for row in rows)


def test_a_reused_file_name_keeps_the_first_patient_until_forget(clinic):
    run_with_file(clinic, make_cached_jpeg(0), "P1,R")

    assert run_with_file(clinic, make_cached_jpeg(1), "P2,R") == [("P1", True), ("P2", True)]
    # The first file returns, while the manifest still describes the second.
    assert ("P1", True) in run_with_file(clinic, make_cached_jpeg(0), "P2,R")
    clinic.input_directory = clinic.input_directory.rename(clinic.root_directory / "moved")
    clinic.run_pipeline()
    assert list_patient_ids(clinic) == ["P1", "P2"]
    clinic.run_command("forget", "--patient", "P1", "--yes")
    assert list_patient_ids(clinic) == ["P2"]


@pytest.mark.parametrize("size_bytes", [0, 5000])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("P2,R", [("P1", False), ("P2", True)]),
        ("P1,L", [("P1", False), ("P1", True)]),
        ("P1,R", [("P1", True)]),
    ],
)
def test_a_failed_file_is_replaced_only_by_one_of_its_eye(clinic, size_bytes, cells, expected):
    run_with_file(clinic, make_cached_jpeg(0)[:size_bytes], "P1,R")

    assert run_with_file(clinic, make_cached_jpeg(1), cells) == expected


@pytest.mark.parametrize("cells", ["P1,both", "#REF!,R", ",L"])
def test_a_damaged_manifest_row_does_not_remove_a_stored_photograph(clinic, cells):
    run_with_file(clinic, make_cached_jpeg(0), "P1,R")

    assert ("P1", True) in run_with_file(clinic, make_cached_jpeg(0), cells)
    assert run_with_file(clinic, make_cached_jpeg(0), "P1,L") == [("P1", True)]


def test_a_truncated_file_that_is_overwritten_before_prepare_keeps_its_patient(store, tmp_path):
    for patient_id, data in (("P1", make_cached_jpeg(0)[:5000]), ("P2", make_cached_jpeg(1))):
        (tmp_path / "list.csv").write_text(f"file,patient_id\n1.jpg,{patient_id}\n")
        (tmp_path / "1.jpg").write_bytes(data)
        intake = Intake(store, Settings(), MetadataResolver(manifest=tmp_path / "list.csv"))
        intake.ingest_files([IncomingFile.from_entry(stat_file(str(tmp_path), "1.jpg"), WATCH)])
    local.run_pending_jobs(store)

    assert [file.result.patient_id for file in local.list_file_results(store)] == ["P1", "P2"]


def test_a_file_with_an_invalid_eye_is_listed_under_its_patient(clinic):
    clinic.write_input("P1_XY.jpg", make_cached_jpeg(0))

    clinic.run_pipeline("--name-pattern", PATTERN)

    (row,) = clinic.read_rows().values()
    assert (row["patient_id"], row["status"]) == ("P1", "failed")
    assert list_patient_ids(clinic) == ["P1"]


@pytest.mark.parametrize("form", [{}, {"patient_id": "P1"}])
def test_an_upload_with_an_invalid_eye_keeps_its_patient(store, form):
    Intake(store, Settings(), MetadataResolver(PATTERN))

    UploadIntake(store, Settings()).ingest_upload(
        make_cached_jpeg(0), "P1_XY.jpg", form, person="", owner="ada"
    )

    (file,) = local.list_file_results(store)
    assert (file.result.patient_id, file.result.status) == ("P1", "failed")


def test_a_change_of_time_zone_does_not_split_an_undated_visit(clinic, monkeypatch):
    for name, zone in (("P1_R.jpg", "AAA+11"), ("P1_L.jpg", "BBB-13")):
        clinic.write_input(name, make_cached_jpeg(0))
        os.utime(clinic.input_directory / name, (1.7e9, 1.7e9))
        try:
            with monkeypatch.context() as patch:
                patch.setenv("TZ", zone)
                time.tzset()
                clinic.run_pipeline("--name-pattern", PATTERN)
        finally:
            time.tzset()

    with clinic.open_store() as store:
        right, left = local.list_file_results(store)
    assert right.result.visit_id == left.result.visit_id is not None


def test_an_mtime_after_2262_is_ingested(clinic):
    clinic.write_input("P1_R.jpg", make_cached_jpeg(0))
    os.utime(clinic.input_directory / "P1_R.jpg", (1e10, 1e10))

    clinic.run_pipeline("--name-pattern", PATTERN)

    assert clinic.read_rows()["P1_R.jpg"]["cdr"]


def test_nesting_deeper_than_the_recursion_limit_is_ingested(clinic):
    directory = clinic.input_directory
    for _ in range(1100):
        directory.mkdir()
        directory /= "d"
    (directory.parent / "P1_R.jpg").write_bytes(make_cached_jpeg(0))

    clinic.run_pipeline("--name-pattern", PATTERN)

    (row,) = clinic.read_rows().values()
    assert (row["patient_id"], bool(row["cdr"])) == ("P1", True)


def test_a_future_mtime_counts_as_now(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1.7e9)
    incoming = IncomingFile(source=WATCH, origin="", path="", path_hash="", mtime_ns=2**62)

    parsed = ParsedFile(incoming=incoming, sha256="", metadata_hash="", header=Header())

    assert parsed.import_key.startswith("2023-11-14 ")


def send_instance(store, origin="PACS", **attributes):
    """Return the metadata of the store's only photograph."""
    data = dicom_files.make_jpeg_dicom(0, **attributes)
    incoming = IncomingFile.from_bytes(data, source=DICOM, origin=origin, path="1")
    Intake(store, Settings()).ingest_files([incoming])
    local.run_pending_jobs(store)
    (photograph_id,) = {file.result.photograph_id for file in local.list_file_results(store)}
    with store.read() as connection:
        return photographs.get_metadata(connection, photograph_id)


def get_revision(store):
    return local.list_file_results(store)[0].result.revision


def test_a_corrected_header_is_followed_in_a_new_report(store):
    report = issue_report_data(store, send_instance(store).id)
    corrections = {}
    for keyword, value in {
        "PatientName": "Corrected^Name",
        "PatientBirthDate": "19010203",
        "AccessionNumber": "corrected",
        "StudyInstanceUID": "1.2.3.4",
        "StudyDate": "20200102",
    }.items():
        corrections[keyword], revision = value, get_revision(store)

        stored = send_instance(store, **corrections)

        assert json.loads(stored.dicom_json)[keyword] == value
        assert get_revision(store) > revision
        previous, report = report, issue_report_data(store, stored.id)
        assert (report.replaces[-1], report.source[keyword]) == (previous.version, value)
        assert issue_report_data(store, stored.id).version == report.version
    stored = send_instance(store, **corrections, AcquisitionDateTime="20200103120000")
    assert (stored.patient_name, str(stored.acquisition_date)) == ("Corrected^Name", "2020-01-03")
    assert local.list_file_results(store)[0].result.study_uid == "1.2.3.4"


def test_only_the_sender_of_a_correction_reverts_it(store):
    original = send_instance(store)
    first_report = issue_report_data(store, original.id)

    corrected = send_instance(store, PatientName="Corrected^Name")

    report = issue_report_data(store, original.id)
    assert report.replaces == (first_report.version,)
    assert report.source["PatientName"] == "Corrected^Name"
    assert send_instance(store, "CAMERA") == corrected
    assert send_instance(store) == original


def test_an_absent_attribute_is_no_correction(store):
    original, revision = send_instance(store), get_revision(store)

    assert send_instance(store, PatientName="") == original
    assert get_revision(store) == revision


def test_an_older_file_does_not_revert_a_corrected_header(clinic):
    clinic.write_input("corrected.dcm", dicom_files.make_jpeg_dicom(0, PatientName="New"))
    clinic.write_input("original.dcm", dicom_files.make_jpeg_dicom(0, PatientName="Old"))
    os.utime(clinic.input_directory / "original.dcm", (1.7e9, 1.7e9))

    clinic.run_pipeline()

    with clinic.open_store() as store, store.read() as connection:
        assert photographs.get_metadata(connection, 1).patient_name == "New"
