"""Sequences of ordinary commands preserve gradings and corrections, and leave no stale output."""

import errno
import os
import re
import signal
import subprocess
import sys
import threading

import pydicom
import pytest

from opticdisc.local import output_directory
from opticdisc.orchestrator.export.writer import export_results
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import photographs, schema
from tests.helpers import factories
from tests.helpers.clinic import Clinic, make_cached_jpeg, read_csv_rows, use_cached_measurements
from tests.helpers.dicom_files import make_jpeg_dicom
from tests.helpers.dicom_peers import get_reported_cdr
from tests.helpers.local import run_cli
from tests.helpers.servers import find_free_port, wait_until

PATTERN_OPTIONS = ("--name-pattern", r"(?P<patient>P\d)_(?P<eye>[LR])")
JANE_ATTRIBUTES = {"PatientID": "A", "PatientName": "Plantedname^Jane"}


@pytest.fixture
def clinic(tmp_path):
    with use_cached_measurements():
        yield Clinic(tmp_path)


@pytest.mark.parametrize(
    ("manifest_lines", "expected_patients"),
    [
        (["a.jpg,P1,R,,", "copy.jpg,P1,R,,"], ["P1", "P1"]),
        (["a.jpg,P1,R,,", "copy.jpg,P2,L,,"], ["P1", "P2"]),
        (["copy.jpg,P2,L,,"], ["", "P2"]),
    ],
)
def test_grading_persists_when_manifest_assigns_duplicates(
    clinic, manifest_lines, expected_patients
):
    for path in ("a.jpg", "copy.jpg"):
        clinic.write_input(path, make_cached_jpeg(0))
    clinic.run_pipeline()
    clinic.grade_file("a.jpg")

    clinic.run_pipeline(*clinic.write_manifest(*manifest_lines))

    assert list(clinic.read_column("patient_id").values()) == expected_patients
    assert set(clinic.read_column("status").values()) == {"ungradable"}
    for path in ("a.jpg", "copy.jpg"):
        first, second = clinic.list_history(path)
        assert (first.disc is not None, second.person) == (True, "Ada")


def test_correction_overrides_only_its_field_of_changed_manifest(clinic):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline(*clinic.write_manifest("a.jpg,WRONG,R,,Wrong^Name"))
    output = clinic.run_command("correct", "a.jpg", "--patient", "RIGHT")

    clinic.run_pipeline(*clinic.write_manifest("a.jpg,WRONG,R,2025-03-04,Wrong^Name"))

    row = clinic.read_rows()["a.jpg"]
    assert (row["patient_id"], row["eye"], row["date"]) == ("RIGHT", "R", "2025-03-04")
    assert "a.jpg WRONG -> RIGHT R undated Wrong^Name -> none" in " ".join(output.split())


def test_metadata_assertions_record_their_source(clinic, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    clinic.write_input("P1_L.dcm", make_jpeg_dicom(0, ImageLaterality=None, StudyDate=None))
    clinic.run_pipeline(*PATTERN_OPTIONS, *clinic.write_manifest("P1_L.dcm,,,2025-03-04,"))
    clinic.run_command("correct", "P1_L.dcm", "--eye", "R")

    with clinic.open_store() as store, store.read() as connection:
        assertions = {
            assertion.source: assertion for assertion in photographs.list_assertions(connection, 1)
        }
    assert (assertions["header"].patient_id, assertions["pattern"].eye) == ("P0000", "L")
    assert str(assertions["manifest"].acquisition_date) == "2025-03-04"
    assert (assertions["person"].eye, assertions["person"].author) == ("R", "ada")
    assert "person ada" in clinic.run_command(
        "explain", "id:1", "--out", clinic.root_directory / "why.png"
    )


def test_correction_persists_when_file_is_overwritten_and_restored(clinic):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline()
    clinic.run_command("correct", "a.jpg", "--patient", "P1")

    for data in (make_cached_jpeg(1), make_cached_jpeg(0)):
        clinic.write_input("a.jpg", data)
        clinic.run_pipeline()

    (row,) = read_csv_rows(clinic.output_directory / "results.csv")
    assert (row["patient_id"], row["note"]) == ("P1", "")


@pytest.mark.parametrize("arguments", [("correct", "--date", "2025-01-01"), ("explain",)])
def test_patient_id_is_not_interpreted_as_photograph_id(clinic, arguments):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.write_input("b.jpg", make_cached_jpeg(1))
    clinic.run_pipeline(*clinic.write_manifest("a.jpg,274,R,,", "b.jpg,1,R,,"))

    with pytest.raises(OpticDiscError, match=r"both a patient and a photograph.*b\.jpg.*a\.jpg"):
        clinic.run_command(*arguments, "1")
    with pytest.raises(OpticDiscError, match=r"is a patient, not a photograph.*id:1"):
        clinic.run_command(*arguments, "274")
    assert set(clinic.read_column("date").values()) == {""}


def test_undated_photographs_are_grouped_by_directory_and_date(clinic):
    paths = ["march/P1_R.jpg", "september/P1_R.jpg", "september/P1_L.jpg", "march/P1_L.jpg"]
    for seed, path in enumerate(paths):
        clinic.write_input(path, make_cached_jpeg(seed))
        os.utime(clinic.input_directory / path, (0, 1e9 + 86_400 * (seed == 3)))

    for month in ("march", "september"):
        run_cli(
            "run",
            clinic.input_directory / month,
            "--out",
            clinic.output_directory,
            *PATTERN_OPTIONS,
        )

    eyes = read_csv_rows(clinic.output_directory / "eyes.csv")
    has_other_eye = {(row["folder"][-5:], row["eye"]): bool(row["other_eye_cdr"]) for row in eyes}
    assert has_other_eye == {
        (month, eye): month == "ember" for month in ("march", "ember") for eye in "LR"
    }


def test_grading_updates_dicom_and_label_exports(clinic):
    clinic.write_input("a.dcm", make_jpeg_dicom(0))
    clinic.run_pipeline()
    clinic.grade_file("a.dcm", approve=True)
    run_cli("export", "--out", clinic.output_directory, "--dicom", "--labels")
    assert len(read_csv_rows(clinic.output_directory / "labels" / "labels.csv")) == 1
    # An output directory of release 0.1.0 has no marker files.
    for name in ("dicom", "labels"):
        (clinic.output_directory / f".opticdisc-{name}").unlink()

    clinic.grade_file("a.dcm")
    clinic.run_pipeline()

    datasets = [pydicom.dcmread(path) for path in clinic.output_directory.glob("dicom/*/*")]
    assert [get_reported_cdr(dataset) for dataset in datasets if dataset.Modality == "SR"] == [
        "Not assessed"
    ]
    assert "SEG" not in {dataset.Modality for dataset in datasets}
    assert not list(clinic.output_directory.glob("labels/*/*"))


def test_web_refreshes_output_at_startup_and_on_sighup(clinic):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline()
    clinic.grade_file("a.jpg", person="Before")
    web_command_line = [
        sys.executable,
        "-m",
        "opticdisc",
        "web",
        clinic.output_directory,
        "--port",
        str(find_free_port()),
    ]

    with subprocess.Popen(
        web_command_line, stdout=subprocess.PIPE, preexec_fn=_restore_sighup_handler
    ) as server:
        try:
            wait_until(lambda: clinic.read_column("reviewed_by") == {"a.jpg": "Before"})
            clinic.grade_file("a.jpg", person="Meanwhile")
        finally:
            server.send_signal(signal.SIGHUP)
            server.communicate()

    assert clinic.read_column("reviewed_by") == {"a.jpg": "Meanwhile"}


def _restore_sighup_handler():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_broken_pipe_leaves_no_stale_tables(clinic, monkeypatch):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline()

    def raise_broken_pipe(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("typer.echo", raise_broken_pipe)
    with pytest.raises(BrokenPipeError):
        clinic.run_command("fuse", "--policy", "paper")

    assert clinic.read_column("policy") == {"a.jpg": "paper"}


def test_forget_erases_directory_named_after_patient_and_lists_kept_files(clinic):
    clinic.write_input("PLANTEDNAME_JANE/1.dcm", make_jpeg_dicom(0, **JANE_ATTRIBUTES))
    clinic.write_input("PLANTEDNAME_JANE/1.jpg", make_cached_jpeg(0))
    clinic.write_input("monday/2.dcm", make_jpeg_dicom(1, **JANE_ATTRIBUTES))
    clinic.write_input("monday/anybody.jpg", make_cached_jpeg(2))
    clinic.run_pipeline()

    kept_section, removed_section = clinic.run_command("forget", "--patient", "A", "--yes").split(
        "To be removed"
    )
    clinic.run_pipeline()

    assert list(clinic.read_rows()) == ["monday/anybody.jpg"]
    assert (
        clinic.find_outputs_containing("PLANTEDNAME")
        == clinic.find_outputs_containing("Plantedname")
        == []
    )
    assert ("anybody.jpg" in kept_section, "1.jpg" in removed_section) == (True, True)


def test_forget_redacts_patient_from_reassigned_photograph(clinic):
    clinic.write_input("1.dcm", make_jpeg_dicom(0, **JANE_ATTRIBUTES, ImageLaterality=None))
    clinic.run_pipeline("--policy", _write_policy(clinic, factories.make_policy_toml(max_risk=0)))
    run_cli("export", "--out", clinic.output_directory, "--dicom")
    clinic.run_command("correct", "1.dcm", "--patient", "B")

    output = clinic.run_command("forget", "--patient", "A", "--yes")
    assert clinic.find_outputs_containing("Plantedname") == []
    clinic.run_pipeline(*clinic.write_manifest("1.dcm,,R,,"))

    assert clinic.find_outputs_containing("Plantedname") == []
    assert (clinic.read_rows()["1.dcm"]["patient_id"], clinic.read_rows()["1.dcm"]["eye"]) == (
        "B",
        "R",
    )
    assert {
        pydicom.dcmread(path).PatientID for path in clinic.output_directory.glob("dicom/*/*")
    } == {"B"}
    assert "a correction took it from this patient" in output


def test_forget_waits_for_output_directory_lock(clinic):
    clinic.write_input("Plantedname/1.dcm", make_jpeg_dicom(0, **JANE_ATTRIBUTES))
    clinic.run_pipeline()
    thread = threading.Thread(target=clinic.run_command, args=("forget", "--patient", "A", "--yes"))

    with output_directory.lock_directories(clinic.output_directory), clinic.open_store() as store:
        thread.start()
        thread.join(0.6)
        export_results(store, clinic.output_directory, lambda _: None)
        assert factories.count_rows(store, schema.photographs) == 1
    thread.join()

    assert clinic.find_outputs_containing("Plantedname") == []


def test_patient_id_is_stable_when_same_id_of_other_issuer_is_erased(clinic):
    for seed, issuer in enumerate("AB"):
        clinic.write_input(
            f"{seed}.dcm", make_jpeg_dicom(seed, PatientID="7", IssuerOfPatientID=issuer)
        )
    clinic.run_pipeline()
    assert "'7@B' has this id" in clinic.run_command("forget", "--patient", "7", "--yes")
    clinic.write_input("2.dcm", make_jpeg_dicom(2, PatientID="7", IssuerOfPatientID="B"))
    clinic.run_pipeline()
    assert clinic.read_column("patient_id") == {"1.dcm": "7@B", "2.dcm": "7@B"}

    clinic.run_command("forget", "--patient", "7@B", "--yes")

    assert clinic.read_rows() == {}


def test_new_files_in_dicom_directory_are_ingested_when_output_is_input(clinic):
    clinic.output_directory = clinic.input_directory
    clinic.write_input("a.dcm", make_jpeg_dicom(0))
    clinic.run_pipeline()
    clinic.write_input("dicom/b.jpg", make_cached_jpeg(1))
    clinic.run_pipeline()
    run_cli("export", "--out", clinic.output_directory, "--dicom")
    clinic.write_input("dicom/c.jpg", make_cached_jpeg(2))
    clinic.run_pipeline()

    assert list(clinic.read_rows()) == ["a.dcm", "dicom/b.jpg", "dicom/c.jpg"]


def test_export_rejects_dicom_directory_of_another_program(clinic):
    clinic.output_directory = clinic.input_directory
    clinic.write_input("dicom/5/2.25.1.dcm", make_jpeg_dicom(0))
    clinic.run_pipeline()

    with pytest.raises(OpticDiscError, match="another program"):
        run_cli("export", "--out", clinic.output_directory, "--dicom")
    assert (clinic.input_directory / "dicom/5/2.25.1.dcm").exists()


def test_erased_file_copied_over_known_path_keeps_the_other_patient(clinic):
    clinic.write_input("a.dcm", erased_content := make_jpeg_dicom(0, **JANE_ATTRIBUTES))
    clinic.write_input("b.dcm", make_jpeg_dicom(1))
    clinic.run_pipeline()
    clinic.run_command("forget", "--patient", "A", "--yes")

    clinic.write_input("b.dcm", erased_content)
    clinic.run_pipeline()

    (row,) = read_csv_rows(clinic.output_directory / "results.csv")
    assert row["patient_id"] == "P0001"
    assert "another file has since been written" in row["note"]


def test_unreadable_directory_row_is_removed_once_readable(clinic, monkeypatch):
    clinic.write_input("locked/a.jpg", make_cached_jpeg(0))
    scandir = os.scandir

    def scandir_with_error(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir_with_error)
        clinic.run_pipeline()
    assert clinic.read_column("status") == {"locked/": "failed"}

    clinic.run_pipeline()

    assert list(clinic.read_rows()) == ["locked/a.jpg"]


def test_concurrent_runs_into_one_directory_leave_nothing_pending(clinic):
    for seed in range(4):
        clinic.write_input(f"{seed % 2}/{seed}.jpg", make_cached_jpeg(seed))
    run_command_line = [
        sys.executable,
        "-m",
        "opticdisc",
        "run",
        "--jobs",
        "1",
        "--out",
        clinic.output_directory,
    ]

    processes = [
        subprocess.Popen([*run_command_line, clinic.input_directory / name], stdout=subprocess.PIPE)
        for name in "01"
    ]
    outputs = [process.communicate()[0].decode() for process in processes]

    assert [process.returncode for process in processes] == [0, 0]
    assert sorted(text.split()[0] for text in outputs) == ["2", "4"]
    assert "pending" not in "".join([*outputs, *clinic.read_column("status").values()])


def test_export_rejects_output_directory_of_another_store(clinic):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline()
    run_cli("run", clinic.input_directory, "--out", clinic.root_directory / "other")

    with pytest.raises(OpticDiscError, match="a store of its own"):
        clinic.run_command("export", "--out", clinic.root_directory / "other")


def _write_policy(clinic, text):
    (clinic.root_directory / "clinic.toml").write_text(text)
    return clinic.root_directory / "clinic.toml"


def test_dry_run_reports_referral_changes_for_new_limit(clinic):
    clinic.write_input("P1_R.jpg", make_cached_jpeg(0))
    clinic.run_pipeline(
        *PATTERN_OPTIONS, "--policy", _write_policy(clinic, "[flags]\ncdr_limit = 0.01")
    )
    assert [row["flag"] for row in read_csv_rows(clinic.output_directory / "eyes.csv")] == [
        "above_limit"
    ]
    lenient_policy = _write_policy(clinic, "[flags]\ncdr_limit = 0.99")

    output = " ".join(clinic.run_command("fuse", "--policy", lenient_policy, "--dry-run").split())
    assert "Referral list: 1 patient before and 0 after (1 off it, 0 new)" in output
    assert "P1 undated refer -> " in output
    assert "Interval changes: 0" in output

    assert "The limits in [flags] have changed" in clinic.run_command(
        "fuse", "--policy", lenient_policy
    )
    (row,) = read_csv_rows(clinic.output_directory / "patients.csv")
    assert f"refer -> {row['action']} {row['reason']}" in output


def test_dry_run_reports_wider_intervals(clinic):
    clinic.write_input("P1_R.jpg", make_cached_jpeg(0))
    clinic.run_pipeline()

    default_toml = run_cli("policy", "show", "default")
    wider_toml = re.sub(r"(?m)^interval_factor = .*", "interval_factor = 9", default_toml)
    output = clinic.run_command("fuse", "--dry-run", "--policy", _write_policy(clinic, wider_toml))

    before, after = output.split("Interval changes: 1 (100.0%), from ")[1].split()[:3:2]
    row = clinic.read_rows()["P1_R.jpg"]
    assert float(before) == pytest.approx(float(row["cdr_high"]) - float(row["cdr_low"]), abs=1e-3)
    assert float(after) > float(before)


def test_changed_policy_comments_do_not_trigger_fusion(clinic):
    clinic.write_input("a.jpg", make_cached_jpeg(0))
    clinic.run_pipeline(
        "--policy", _write_policy(clinic, f"# Ours.\n{factories.make_policy_toml()}")
    )
    with clinic.open_store() as store, store.write() as connection:
        # Simulate a release that stored the same policy with different text.
        new_values = {"toml": "# Other words.\n" + schema.policies.c.toml, "sha256": "of the text"}
        connection.execute(schema.policies.update().filter_by(name="clinic").values(new_values))

    output = clinic.run_command(
        "fuse", "--policy", _write_policy(clinic, f"# Mine.\n{factories.make_policy_toml()}")
    )

    assert "No decision is left to make again" in output
    assert len(clinic.list_history("a.jpg")) == 1
