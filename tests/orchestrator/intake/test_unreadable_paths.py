"""An unreadable path gives an error or a failed row with its cause, and stops nothing else."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import TestCase

import pytest
import sqlalchemy as sa

import opticdisc
from opticdisc.cli.options.inputs import open_input
from opticdisc.orchestrator.intake import own_output
from opticdisc.orchestrator.intake.incoming import RUN
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.scanner import SWEEP_INTERVAL_S
from opticdisc.shared.broker.steps import LIVE
from opticdisc.shared.errors import OpticDiscError, StallError
from opticdisc.shared.header import Header
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import open_store
from tests.helpers.photographs import make_jpeg
from tests.orchestrator.intake.test_watcher import WatchedDirectory

DENIED = "Permission denied"
CHECKS = []


def register_check(check):
    CHECKS.append(check)
    return check


@register_check
def check_unreadable_inputs_are_failed_rows_until_they_are_readable(root, store):
    write_photographs(root, "in/a/1", "in/b/2", "in/c", "in/d", "hidden/e/3", "hidden/f", "g/4")
    modes = {"in/a": 0, "in/b": 0o400, "in/c": 0, "hidden": 0, "g": 0}
    for path, mode in modes.items():
        (root / path).chmod(mode)
    paths = [root / path for path in ("in", "hidden/e", "hidden/f", "g")]

    reasons = ingest_paths(store, paths)

    assert reasons.pop("d") == ""
    assert sorted(reasons) == ["./", "a/", "b/", "c", "e/", "f/"]
    assert all(DENIED in reason for reason in reasons.values())
    for path in modes:
        (root / path).chmod(0o700)
    assert ingest_paths(store, paths) == dict.fromkeys(["a/1", "b/2", "c", "d", "3", "f", "4"], "")


@register_check
def check_an_inaccessible_file_keeps_its_photograph(root, store):
    write_photographs(root, "target/1.jpg", "in/2.jpg")
    (root / "in/1.jpg").symlink_to(root / "target/1.jpg")
    ingest_paths(store, [root / "in"])
    expected = fetch_rows(store, schema.files.c["id", "photograph_id"])

    (root / "target").chmod(0)
    os.utime(root / "in/2.jpg", (0, 0))
    (root / "in/2.jpg").chmod(0)
    reasons = ingest_paths(store, [root / "in"])

    assert [DENIED in reason for reason in reasons.values()] == [True, True]
    assert len(fetch_rows(store, schema.photographs.c.id)) == 2
    for path in ("target", "in/2.jpg"):
        (root / path).chmod(0o700)
    ingest_paths(store, [root / "in"])
    assert fetch_rows(store, schema.files.c["id", "photograph_id"]) == expected


@register_check
def check_a_copy_of_an_inaccessible_file_is_a_duplicate_and_not_a_move(root, store):
    write_photographs(root, "first/1.jpg")
    ingest_paths(store, [root / "first"])
    (root / "first").copy(root / "second")
    (root / "first").chmod(0)

    ingest_paths(store, [root / "second"])

    rows = fetch_rows(store, schema.files.c["origin", "photograph_id"])
    assert rows == [(str(root / "first"), 1), (str(root / "second"), 1)]


@register_check
def check_an_unreadable_export_directory_is_not_taken_for_an_empty_one(root, store):
    write_photographs(root, "out/labels/images/1", "out/dicom/1/2.25.1.dcm", "out/2")
    (root / "out" / own_output.EXPORT_INDEX_NAME).touch()
    for path in ("labels/images", "dicom/1"):
        (root / "out" / path).chmod(0)

    for name in (own_output.DICOM, own_output.LABELS):
        with pytest.raises(PermissionError):
            own_output.enable_export(root / "out", name)
    reasons = ingest_paths(store, [root / "out"])

    assert reasons["2"] == ""
    assert DENIED in reasons["labels/images/"]


@register_check
def check_unreadable_cups_name_the_cause(root, store):
    write_photographs(
        root, "in/a/1.jpg", "in/b/2.jpg", "in/c/3.jpg", "cups/a/1.png", "cups/b/2.png"
    )
    (root / "cups").chmod(0)
    with pytest.raises(OpticDiscError, match=DENIED):
        ingest_paths(store, [root / "in"], cups=root / "cups")

    (root / "cups").chmod(0o700)
    (root / "cups/a").chmod(0)
    (root / "cups/b/2.png").chmod(0)

    assert len(ingest_paths(store, [root / "in"], cups=root / "cups")) == 3
    assert [
        DENIED in reason for (reason,) in fetch_rows(store, schema.cups.c.rejection_reason)
    ] == [True] * 2


@register_check
def check_an_unreadable_manifest_names_the_cause_and_is_reloaded_once_readable(root, store):
    manifest = root / "list.csv"
    manifest.write_text("file,patient_id\n1.jpg,OLD\n")
    resolver = MetadataResolver(manifest=manifest)
    manifest.write_text("file,patient_id\n1.jpg,NEW\n")
    os.utime(manifest, (time.time() - 5,) * 2)
    manifest.chmod(0)

    with pytest.raises(OpticDiscError, match=DENIED):
        MetadataResolver(manifest=manifest)
    with TestCase().assertLogs(level="WARNING") as logs:
        assert not resolver.reload_manifest()
    assert DENIED in logs.output[0]
    assert resolver.fill_header(Header(), "1.jpg").patient_id == "OLD"

    # A step of the clock must pass, or the ctime stays the same.
    ctime_ns = manifest.stat().st_ctime_ns
    while manifest.stat().st_ctime_ns == ctime_ns:
        manifest.chmod(0o600)
    assert resolver.reload_manifest()
    assert resolver.fill_header(Header(), "1.jpg").patient_id == "NEW"


@register_check
def check_the_watcher_reports_unreadable_entries_and_continues(root, store):
    watched = WatchedDirectory(root / "in", store)
    write_photographs(root, "in/a/1", "in/b/2", "in/c", "in/d", "target/e")
    (root / "in/e").symlink_to(root / "target/e")
    modes = {"in/a": 0, "in/b": 0o400, "in/c": 0, "target": 0}
    for path, mode in modes.items():
        (root / path).chmod(mode)

    with TestCase().assertLogs(level="WARNING") as logs:
        watched.restart_watcher()
        rows = watched.advance_clock(SWEEP_INTERVAL_S, interval_s=40)

    assert rows == [("c", "failed"), ("d", "queued")]
    assert [DENIED in line for line in logs.output] == [True] * 3
    (root / "in").chmod(0o400)
    with pytest.raises(StallError, match=DENIED):
        watched.advance_clock(1)
    for path in ("in", *modes):
        (root / path).chmod(0o700)
    rows = watched.advance_clock(SWEEP_INTERVAL_S, interval_s=40)
    assert rows == [(path, "queued") for path in ("a/1", "b/2", "c", "d", "e")]


@register_check
def check_analyse_many_returns_a_failed_result_for_each_unreadable_path(root, store):
    write_photographs(root, "a/1.jpg", "b/2.jpg")
    for name in "ab":
        (root / name).chmod(0)

    results = list(opticdisc.analyse_many([root / "a/1.jpg", root / "b", b""], jobs=1))

    assert [DENIED in result.reason for result in results] == [True, True, False]


@pytest.mark.parametrize("check_name", [check.__name__ for check in CHECKS])
def test_with_permissions_enforced(check_name, tmp_path, program):
    command = [sys.executable, "-m", __name__, check_name, tmp_path]
    if os.geteuid() == 0:
        # With these capabilities, root ignores file modes.
        command[:0] = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]

    child = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)

    assert child.returncode == 0, child.stderr


def write_photographs(root, *paths):
    for seed, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(make_jpeg(seed, 64))


def fetch_rows(store, columns):
    with store.read() as connection:
        return sorted(map(tuple, connection.execute(sa.select(columns))))


def ingest_paths(store, paths, cups=None):
    """Ingest as `run` does, and return the reason in the newest row of each path."""
    inputs, resolver = open_input(paths, cups, None, None)
    list(inputs.ingest_batches(Intake(store, Settings(), resolver), RUN, LIVE, 16))
    rows = fetch_rows(store, schema.files.c["id", "path", "reason"])
    return {path: reason for _, path, reason in rows}


if __name__ == "__main__":
    _, check_name, root = sys.argv
    with open_store(f"sqlite:///{root}/store.db") as store:
        globals()[check_name](Path(root), store)
