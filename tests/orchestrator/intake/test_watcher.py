import os
import time

import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.intake import scanner, walker
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.watcher import INCOMPLETE_TIMEOUT_S, Watcher
from opticdisc.orchestrator.review import erasure
from opticdisc.shared.broker.steps import BACKLOG, LIVE
from opticdisc.shared.errors import StallError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import open_store
from opticdisc.shared.store.erasure import erase_patient_data
from tests.helpers import dicom_files, photographs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

YEAR_S = 365 * 24 * 3600


class WatchedDirectory:
    """A watched directory, with a fake clock."""

    def __init__(self, directory, store):
        self.directory, self.store, self.now_s = directory, store, time.time()
        self.published = []
        directory.mkdir()

    def restart_watcher(self, resolver=None, **settings):
        intake = Intake(self.store, Settings(**settings), resolver)
        self.watcher = Watcher(self.directory, intake, self.published.extend, lambda: self.now_s)
        self.watcher.poll_directory()

    def advance_clock(self, duration_s, interval_s=1):
        for _ in range(round(duration_s / interval_s)):
            self.now_s += interval_s
            self.watcher.poll_directory()
        return self.list_rows()

    def write_file(self, path, data, age_s=0):
        file = self.directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        os.utime(file, (self.now_s - age_s,) * 2)
        for directory in file.parents[: path.count("/") + 1] if age_s else ():
            os.utime(directory, (self.now_s - age_s,) * 2)

    def list_rows(self):
        with self.store.read() as connection:
            rows = connection.execute(sa.select(*schema.files.c["path", "status"]))
            return sorted((path, status or "queued") for path, status in rows)


@pytest.fixture
def watched(tmp_path, sqlite_url):
    with open_store(sqlite_url) as store:
        yield WatchedDirectory(tmp_path / "export", store)


def test_existing_and_new_files_are_queued_once_and_not_modified(store, tmp_path):
    watched = WatchedDirectory(tmp_path / "export", store)
    watched.write_file("Invented, A/2024/IM1", dicom_files.make_jpeg_dicom(0))
    watched.write_file("Thumbs.db", b"no picture")
    watched.restart_watcher()
    watched.advance_clock(2)
    watched.write_file("Invented, B/2024/03/left.JPG", photographs.make_jpeg(1))
    assert len(watched.advance_clock(3)) == 3
    watched.write_file("while stopped.jpg", photographs.make_jpeg(2))
    ctimes_before = {path: path.stat().st_ctime_ns for path in watched.directory.rglob("*")}

    watched.restart_watcher()

    assert watched.advance_clock(3) == [
        ("Invented, A/2024/IM1", "queued"),
        ("Invented, B/2024/03/left.JPG", "queued"),
        ("Thumbs.db", "skipped"),
        ("while stopped.jpg", "queued"),
    ]
    assert len(watched.published) == 3
    assert {path: path.stat().st_ctime_ns for path in watched.directory.rglob("*")} == ctimes_before


PLAIN_DICOM = dicom_files.to_bytes(dicom_files.make_dataset())
COMPLETE_FILES = {
    "JPEG": photographs.make_jpeg(),
    "BMP": photographs.encode_image(photographs.make_photograph(), "BMP"),
    "JPEG DICOM": dicom_files.make_jpeg_dicom(),
    "plain DICOM": PLAIN_DICOM,
}


@pytest.mark.parametrize("kind", COMPLETE_FILES)
@pytest.mark.parametrize("is_full_length", [False, True])
def test_an_incomplete_copy_is_not_ingested(watched, kind, is_full_length):
    data = COMPLETE_FILES[kind]
    watched.restart_watcher()

    for copied_bytes in (
        0,
        100,
        4096,
        *(len(data) * percent // 100 for percent in (5, 50, 80, 90)),
    ):
        watched.write_file(
            "a", data[:copied_bytes].ljust(len(data) if is_full_length else 0, b"\0")
        )
        assert watched.advance_clock(10, interval_s=2.5) == [], copied_bytes
    watched.write_file("a", data)

    assert watched.advance_clock(4) == [("a", "queued")]


def test_an_incomplete_copy_fails_after_the_timeout_and_is_replaced_once_complete(watched):
    watched.write_file("a", PLAIN_DICOM[:50_000])
    watched.restart_watcher()
    assert watched.advance_clock(INCOMPLETE_TIMEOUT_S + 10, interval_s=5) == [("a", "failed")]

    watched.write_file("a", PLAIN_DICOM)

    assert watched.advance_clock(4) == [("a", "queued")]


def test_a_file_with_a_temporary_name_is_ingested_once_renamed(watched):
    watched.write_file("a.jpg.part", photographs.make_jpeg())
    watched.restart_watcher()
    assert watched.advance_clock(5) == []

    (watched.directory / "a.jpg.part").rename(watched.directory / "a.jpg")

    assert watched.advance_clock(3) == [("a.jpg", "queued")]


def test_the_sweep_finds_a_file_in_an_inactive_directory_whose_mtime_never_changes(watched):
    for index in range(20):
        watched.write_file(f"{index}/old/note.txt", b"note", age_s=YEAR_S)
    watched.restart_watcher()
    watched.advance_clock(2)

    watched.write_file("7/old/new.jpg", photographs.make_jpeg(), age_s=YEAR_S)
    for directory in ("7", "7/old"):
        os.utime(watched.directory / directory, (watched.now_s - 2 - YEAR_S,) * 2)

    assert ("7/old/new.jpg", "queued") in watched.advance_clock(
        2 * scanner.SWEEP_INTERVAL_S, interval_s=60
    )


def test_an_import_waits_for_capacity_while_a_live_photograph_has_priority(watched):
    for seed in range(20):
        watched.write_file(f"archive/{seed}.jpg", photographs.make_jpeg(seed, 64), age_s=YEAR_S)
    watched.restart_watcher(backlog_limit_photographs=1)
    ingested_count = len(watched.advance_clock(3))
    assert 0 < ingested_count < 20

    watched.write_file("today.jpg", photographs.make_jpeg(99))
    watched.advance_clock(3)

    assert [step.priority for step in watched.published] == [BACKLOG] * ingested_count + [LIVE]


def test_no_file_is_lost_while_the_store_is_down(postgres_server, postgres_url, tmp_path):
    with open_store(postgres_url) as store:
        watched = WatchedDirectory(tmp_path / "export", store)
        watched.write_file("noticed.jpg", photographs.make_jpeg(0))
        watched.restart_watcher()
        postgres_server.stop()
        try:
            watched.write_file("unnoticed.jpg", photographs.make_jpeg(1))
            for _ in range(3):
                with pytest.raises(sa.exc.DBAPIError):
                    watched.advance_clock(1)
        finally:
            postgres_server.start()

        assert watched.advance_clock(3) == [("noticed.jpg", "queued"), ("unnoticed.jpg", "queued")]


def test_a_share_that_reconnects_causes_no_duplicates(watched):
    watched.write_file("a/1.jpg", photographs.make_jpeg(0))
    (watched.directory / "a" / "loop").symlink_to(watched.directory)
    watched.restart_watcher()
    watched.advance_clock(2)
    moved_directory = watched.directory.rename(watched.directory.with_name("away"))
    with pytest.raises(StallError, match="cannot be read"):
        watched.advance_clock(3)

    moved_directory.rename(watched.directory)
    watched.write_file("a/2.jpg", photographs.make_jpeg(1))

    assert watched.advance_clock(4) == [("a/1.jpg", "queued"), ("a/2.jpg", "queued")]
    assert len(watched.published) == 2


def test_an_unmounted_share_is_reported_as_a_stall(watched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda path: True)
        watched.restart_watcher()
        watched.advance_clock(1)

    with pytest.raises(StallError, match="no longer mounted"):
        watched.advance_clock(1)


def test_erased_files_are_not_ingested_again_but_a_new_visit_is(watched):
    watched.write_file("a", dicom_files.make_jpeg_dicom(0))
    watched.write_file(
        "red-free",
        dicom_files.to_bytes(
            dicom_files.make_dataset(rgb=photographs.make_photograph()[..., 1].copy())
        ),
    )
    watched.restart_watcher()
    assert len(watched.advance_clock(2)) == 2
    erase_patient_data(
        watched.store, erasure.plan_patient_erasure(watched.store, "P0000").selection
    )

    watched.write_file("a copy", dicom_files.make_jpeg_dicom(0))
    watched.write_file("another syntax", PLAIN_DICOM)
    watched.write_file("next visit", dicom_files.make_jpeg_dicom(1, PatientID="P0000"))
    watched.restart_watcher()

    assert watched.advance_clock(3) == [("next visit", "queued")]


def test_a_manifest_row_added_after_its_photograph_is_applied(watched, tmp_path):
    manifest = tmp_path / "list.csv"
    manifest.write_text("file,patient_id\nother.jpg,1\n")
    watched.write_file("a.jpg", photographs.make_jpeg())
    watched.restart_watcher(MetadataResolver(manifest=manifest))
    watched.advance_clock(2)

    manifest.write_text("file,patient_id\na.jpg,007\n")
    os.utime(manifest, (time.time() - 5,) * 2)
    watched.advance_clock(3)

    with watched.store.read() as connection:
        assert connection.scalars(sa.select(schema.photographs.c.patient_id)).all() == ["007"]


def test_a_file_is_not_missed_after_a_transient_share_failure(watched, monkeypatch):
    watched.write_file("a/1.jpg", photographs.make_jpeg())
    watched.restart_watcher()
    with monkeypatch.context() as patch:
        patch.setattr(
            walker, "stat_file", lambda root, path: walker.FileEntry(root_directory=root, path=path)
        )
        assert watched.advance_clock(2) == []

    assert watched.advance_clock(5) == [("a/1.jpg", "queued")]
