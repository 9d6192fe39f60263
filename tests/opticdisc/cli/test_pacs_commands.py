"""The PACS round trip, and the `settle`, `correct` and `forget` commands."""

import shutil
from datetime import date

import pydicom
import pytest
import sqlalchemy as sa
from pydicom import uid
from typer.testing import CliRunner

from opticdisc.cli import build_app
from opticdisc.orchestrator.addresses import is_listening
from opticdisc.orchestrator.intake.incoming import SUBMIT, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.review import erasure
from opticdisc.shared.domain.statuses import REVIEW
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import result_reader, schema
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.shared.store.erasure import erase_patient_data, select_older_than, vacuum_database
from opticdisc.shared.store.schema import outbox
from tests.helpers import dicom_files, factories, photographs
from tests.helpers.deployment import Deployment, read_results
from tests.helpers.dicom_peers import (
    StoreScp,
    add_decision,
    add_dicom_photograph,
    get_reported_cdr,
    get_validation_errors,
    run_storescu,
)
from tests.helpers.local import run_cli
from tests.helpers.servers import find_free_port, wait_until

PATIENT_NAME = "Plantedname^Zoe"


@pytest.fixture(scope="module")
def measured_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinic")
    same_uid = {"SOPInstanceUID": dicom_files.make_dataset(0).SOPInstanceUID}
    first_patient = {"PatientName": PATIENT_NAME, "PatientID": "=1+1"}
    same_pixels = {"rgb": photographs.make_photograph(0)}
    contents = {
        "Plantedname/1 first": dicom_files.to_bytes(dicom_files.make_dataset(0, **first_patient)),
        "Plantedname/2 again": dicom_files.make_jpeg_dicom(0, **first_patient),
        "other/3 other picture": dicom_files.make_jpeg_dicom(2, **first_patient, **same_uid),
        "other/4 other patient": dicom_files.make_jpeg_dicom(4, **same_pixels, **same_uid),
        "other/5 same pixels": dicom_files.make_jpeg_dicom(5, **same_pixels, StudyDate="20190101"),
    }
    for path, data in contents.items():
        (directory / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / "in" / path).write_bytes(data)
    run_cli("run", directory / "in", "--out", directory / "out", "--jobs", 1)
    run_cli("export", "--out", directory / "out", "--dicom", "--jobs", 1)
    return directory


@pytest.fixture
def output_directory(measured_export, tmp_path):
    return shutil.copytree(measured_export / "out", tmp_path / "out")


def read_rows_by_number(output_directory):
    """Return the rows of results.csv by the number in each file's name."""
    return {int(path.split("/")[1][0]): row for path, row in read_results(output_directory).items()}


def test_reexport_is_duplicate_and_other_image_or_patient_is_conflict(output_directory):
    rows = read_rows_by_number(output_directory)

    assert rows[1]["cdr"] == rows[2]["cdr"] != ""
    assert (rows[1]["patient_id"], rows[1]["date"], rows[1]["eye"]) == ("'=1+1", "2024-03-01", "L")
    assert rows[2]["duplicate_of"] == "Plantedname/1 first"
    for number, difference in ((3, "picture"), (4, "patient")):
        assert (rows[number]["status"], rows[number]["cdr"]) == ("failed", "")
        assert f"another {difference}" in rows[number]["reason"]
    assert (rows[5]["duplicate_of"], bool(rows[5]["cdr"])) == ("", True)
    assert "2 conflicts" in run_cli("settle", "--run", output_directory)


@pytest.mark.parametrize(
    ("keep", "expected_measured"),
    [("first", [True, False]), ("later", [False, True]), ("both", [True, True])],
)
def test_settle_resolves_conflict(output_directory, keep, expected_measured):
    run_cli("settle", "other/4 other patient", "--keep", keep, "--run", output_directory)

    rows = read_rows_by_number(output_directory)
    assert [bool(rows[number]["cdr"]) for number in (1, 4)] == expected_measured
    assert "4 other patient" not in run_cli("settle", "--run", output_directory)
    with pytest.raises(OpticDiscError, match="is in no conflict"):
        run_cli("settle", "other/4 other patient", "--keep", keep, "--run", output_directory)


def test_correction_updates_csv_and_dicom_and_persists_after_rerun(
    measured_export, output_directory
):
    run_cli(
        "correct",
        "other/5 same pixels",
        "--patient",
        "P77",
        "--eye",
        "od",
        "--run",
        output_directory,
    )
    run_cli("run", measured_export / "in", "--out", output_directory, "--jobs", 1)

    assert (
        read_rows_by_number(output_directory)[5]["patient_id"],
        read_rows_by_number(output_directory)[5]["eye"],
    ) == ("P77", "R")
    patients = {pydicom.dcmread(path).PatientID for path in output_directory.glob("dicom/*/*")}
    assert ("P77" in patients, "P0005" in patients) == (True, False)


def test_erased_patient_leaves_no_name_or_pixels_and_is_not_reingested(
    measured_export, output_directory
):
    with open_store(get_run_store_url(output_directory)) as store, store.read() as connection:
        pixels = connection.scalar(sa.select(schema.preparations.c.detail_jpeg).limit(1))[5000:5064]

    def find_leaks():
        files = [path for path in output_directory.rglob("*") if path.is_file()]
        return [
            path
            for path in files
            if any(marker in bytes(path) + path.read_bytes() for marker in (b"Plantedname", pixels))
        ]

    arguments = ["forget", "--patient", "=1+1", "--run", str(output_directory)]
    CliRunner().invoke(build_app(), arguments, input="n\n", catch_exceptions=False)
    assert output_directory / "opticdisc.db" in find_leaks()

    assert "Removed 2 photographs" in run_cli(
        "forget", "--patient", "=1+1", "--yes", "--run", output_directory
    )
    assert find_leaks() == []

    run_cli("run", measured_export / "in", "--out", output_directory, "--jobs", 1)
    assert read_rows_by_number(output_directory).keys() == {4, 5}


def test_forget_erases_rejected_files_only_in_patient_directory(tmp_path):
    contents = {
        "2024/Plantedname/visit/photograph": dicom_files.make_jpeg_dicom(0, PatientID="P1"),
        "2024/Plantedname/Thumbs.db": b"no picture",
        "2024/Plantedname/letters/empty.jpg": b"",
        "2024/Other/photograph": dicom_files.make_jpeg_dicom(1, PatientID="P2"),
        "2024/Other/Thumbs.db": b"no picture",
        "2024/empty.jpg": b"",
    }
    for path, data in contents.items():
        (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / path).write_bytes(data)
    run_arguments = ("run", tmp_path / "in", "--out", tmp_path / "out", "--jobs", 1)
    run_cli(*run_arguments)

    output = run_cli("forget", "--patient", "P1", "--yes", "--run", tmp_path / "out")
    run_cli(*run_arguments)

    assert "1 photograph and 2 refused files" in output
    assert read_results(tmp_path / "out").keys() == {
        path for path in contents if "Plantedname" not in path
    }


def test_patient_directory_is_matched_by_exact_name(store):
    contents = {
        "a_/1": dicom_files.make_jpeg_dicom(0, PatientID="P1"),
        "a_/x": b"",
        "A_/x": b"",
        "ab/x": b"",
    }
    incoming_files = [
        IncomingFile.from_bytes(data, source=SUBMIT, origin="", path=path)
        for path, data in contents.items()
    ]
    ingest_results = Intake(store, Settings()).ingest_files(incoming_files)

    assert erasure.plan_patient_erasure(store, "P1").selection.file_ids == [
        ingest_results[1].file_id
    ]


def test_forget_before_filters_by_acquisition_date(output_directory):
    run_cli("forget", "--before", "2020-01-01", "--yes", "--run", output_directory)

    assert read_rows_by_number(output_directory).keys() == {1, 2, 3, 4}
    with pytest.raises(OpticDiscError, match="no such patient"):
        run_cli("forget", "--patient", "P0005", "--run", output_directory)


def test_erasure_empties_every_table_that_references_photograph(store):
    add_dicom_photograph(store)
    factories.add_photographs(store, 1, first_seed=1, arrived_at=1e9)
    rejected = IncomingFile.from_bytes(b"a letter", source=SUBMIT, origin="", path="letter")
    Intake(store, Settings()).ingest_files([rejected])

    erase_patient_data(store, select_older_than(store, date(2100, 1, 1)))

    assert vacuum_database(store)
    with store.read() as connection:
        for table in schema.metadata.tables.values():
            if table is schema.audit_entries:
                rows = connection.execute(table.select()).all()
                assert [(x.event, x.patient_id, x.photograph_id) for x in rows] == [
                    ("forget", None, None)
                ]
            elif "photograph_id" in table.c or table is schema.photographs:
                assert connection.execute(table.select()).all() == [], table.name


def test_anonymous_export_has_stable_pseudonyms_and_no_identifiers(output_directory, tmp_path):
    for name in "ab":
        run_cli(
            "export",
            "--run",
            output_directory,
            "--out",
            tmp_path / name,
            "--anonymous",
            "--jobs",
            1,
        )

    assert read_results(tmp_path / "a") == read_results(tmp_path / "b")
    assert len({row["patient_id"] for row in read_results(tmp_path / "a").values()}) == 3
    dataset = dicom_files.make_dataset(0)
    identifiers = [
        "Plantedname",
        "=1+1",
        "P0005",
        "same pixels",
        dataset.StudyInstanceUID,
        dataset.SOPInstanceUID,
    ]
    for path in filter(lambda path: path.is_file(), (tmp_path / "a").rglob("*")):
        content = bytes(path.relative_to(tmp_path)) + path.read_bytes()
        assert not [text for text in identifiers if text.encode() in content], path


def test_round_trip_with_dcmtk(program, tmp_path, postgres_url, broker_url):
    for name in ("dcmconv", "dciodvfy"):
        program(name)
    dicom_path = tmp_path / "sent.dcm"
    dicom_path.write_bytes(dicom_files.make_jpeg_dicom(0, PatientName=PATIENT_NAME))
    watch_directory = tmp_path / "export"
    watch_directory.mkdir()
    black = dicom_files.make_dataset(
        1, photographs.make_photograph() * 0, SOPClassUID=uid.VLPhotographicImageStorage
    )
    (watch_directory / "IM1").write_bytes(dicom_files.to_bytes(dicom_files.compress_jpeg(black)))
    port = find_free_port()

    with (
        StoreScp(tmp_path / "pacs") as pacs,
        Deployment(tmp_path, postgres_url, broker_url) as service,
    ):
        service.start("worker", "--concurrency", 1)
        service.start(
            "orchestrate", "--dicom-port", port, "--watch", watch_directory,
            "--send-to", f"DEAD@127.0.0.1:{find_free_port()}",
            "--send-to", f"PACS@127.0.0.1:{pacs.port}",
        )  # fmt: skip
        wait_until(lambda: is_listening(port), description="the DICOM port")
        assert run_storescu(port, "--propose-jpeg8", dicom_path)[0] == 0
        wait_until(
            lambda: service.count_rows(schema.current_decisions) == 2, description="both decisions"
        )
        (file,) = [
            file
            for file in result_reader.iter_file_results(service.store)
            if file.source == "dicom"
        ]
        if file.result.status == REVIEW:
            add_decision(
                service.store, file.result.photograph_id, status="measured", person="grader"
            )
        wait_until(
            lambda: service.count_rows(outbox, outbox.c.report_number == 1) == 2,
            description="delivery",
        )
        log = service.read_log()

    cdrs = {
        report.PatientID: get_reported_cdr(report) for report in pacs.read_received_datasets("SR")
    }
    assert cdrs == {"P0000": round(file.result.cdr, 3), "P0001": "Not assessed"}
    assert [
        get_validation_errors(dataset.filename) for dataset in pacs.read_received_datasets()
    ] == [[]] * 5
    assert "destination is unavailable" in log
    assert "Plantedname" not in log
