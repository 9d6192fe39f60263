"""`run`, `submit` and `analyse` on one directory of valid and invalid files."""

import errno
import hashlib
import io
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
import typer
from PIL import Image

import opticdisc
from opticdisc.cli import COMMAND_SUMMARIES, build_app
from opticdisc.local import runner
from opticdisc.local.errors import describe_error
from opticdisc.shared.domain import geometry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import Header
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.shared.store.schema import originals
from tests.helpers import dicom_files, local
from tests.helpers.deployment import Deployment
from tests.helpers.local import read_results_csv, run_cli
from tests.helpers.photographs import (
    SIZE_PX,
    encode_image,
    get_disc_xy_px,
    make_jpeg,
    make_photograph,
    write_photographs,
)

STATUSES_WITH_CDR = ("measured", "review")


def hash_files(input_directory):
    paths = sorted(path for path in input_directory.rglob("*") if path.is_file())
    return {
        path.relative_to(input_directory): hashlib.sha256(path.read_bytes()).digest()
        for path in paths
    }


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def encode_with_exif_rotation(rgb):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save(file, "PNG", exif=exif)
    return file.getvalue()


def create_cup_mask(seed, radius_px=15, size_px=SIZE_PX):
    result = opticdisc.analyse(make_jpeg(seed))
    cup = geometry.make_ellipse((result.disc_x_px, result.disc_y_px), (radius_px, radius_px))
    return geometry.fill_contour(cup, (size_px, size_px)) * np.uint8(255)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("mixed")
    contents = {
        "a/1.jpg": make_jpeg(0),
        "a/1.png": encode_image(make_photograph(1), "PNG"),
        "b/1.jpg": make_jpeg(2),
        "b/UPPER.JPG": make_jpeg(3),
        "b/copy of a1.jpg": make_jpeg(0),
        "b/alpha.png": encode_image(
            np.dstack([make_photograph(1), np.full((640, 640), 255, np.uint8)]), "PNG"
        ),
        "b/turned.png": encode_with_exif_rotation(make_photograph(1)),
        "=1+1.jpg": make_jpeg(4),
        "bad/black.png": encode_image(np.zeros((600, 600, 3), np.uint8), "PNG"),
        "bad/empty.jpg": b"",
        "bad/grey.png": encode_image(make_photograph(0)[..., 1], "PNG"),
        "bad/notes.txt": b"left eye first",
        "bad/truncated.jpg": make_jpeg(5)[:9000],
    }
    for name, data in contents.items():
        write_file(input_directory / name, data)
    return input_directory


@pytest.fixture(scope="module")
def output_directory(input_directory, tmp_path_factory):
    output_directory, before = (
        tmp_path_factory.mktemp("out") / "100%25 sure?",
        hash_files(input_directory),
    )
    run_cli("run", input_directory, "--out", output_directory)
    assert hash_files(input_directory) == before
    return output_directory


@pytest.fixture(scope="module")
def rows(output_directory):
    return {row["file"]: row for row in read_results_csv(output_directory)}


@pytest.fixture
def in_process_runner(monkeypatch):
    """Run each step in the test process, which saves the start-up of a child process."""

    def run_jobs(_, store, incoming_steps=(), on_progress=None):
        list(incoming_steps)
        local.run_pending_jobs(store)

    monkeypatch.setattr(runner.Runner, "run_jobs", run_jobs)
    monkeypatch.setattr(runner.Runner, "start_worker", lambda _, **__: None)


def test_every_file_has_a_row_and_invalid_ones_have_a_reason(rows):
    statuses = {
        name: (row["status"], row["reason"]) for name, row in rows.items() if "bad/" in name
    }

    assert len(rows) == 13
    assert {name: status for name, (status, _) in statuses.items()} == {
        "bad/black.png": "ungradable",
        "bad/empty.jpg": "failed",
        "bad/grey.png": "skipped",
        "bad/notes.txt": "skipped",
        "bad/truncated.jpg": "failed",
    }
    assert "empty" in statuses["bad/empty.jpg"][1]
    assert "truncated" in statuses["bad/truncated.jpg"][1]
    assert all(rows[name]["cdr"] == rows[name]["mask"] == "" for name in statuses)


def test_mask_matches_the_disc_and_cdr_of_its_row(output_directory, rows):
    row = rows["b/1.jpg"]
    mask = np.asarray(Image.open(output_directory / row["mask"]))
    x_px, y_px = get_disc_xy_px(2).round().astype(int)
    disc_rows, cup_rows = (mask > 0).any(axis=1).sum(), (mask == 255).any(axis=1).sum()

    assert mask.shape == (SIZE_PX, SIZE_PX)
    assert set(np.unique(mask)) == {0, 128, 255}
    assert mask[y_px, x_px] > 0
    assert disc_rows == pytest.approx(float(row["disc_height_px"]), abs=2)
    assert cup_rows / disc_rows == pytest.approx(float(row["cdr"]), abs=0.04)
    assert float(row["cdr_low"]) < float(row["cdr"]) < float(row["cdr_high"])
    assert row["eye"] == row["disc_height_mm"] == ""
    assert (row["eye_seen"], row["rim_nasal_px"]) == ("L", row["rim_left_px"])


def test_files_with_one_stem_share_no_output(output_directory, rows):
    image_paths = [row[kind] for row in rows.values() for kind in ("mask", "overlay") if row[kind]]

    assert len(set(image_paths)) == len(image_paths) == 17
    assert all((output_directory / image_path).is_file() for image_path in image_paths)


def test_alpha_and_exif_rotation_do_not_change_the_result(rows):
    numbers = ("cdr", "disc_x_px", "disc_y_px", "disc_height_px")
    expected = [rows["a/1.png"][name] for name in numbers]

    assert all(expected)
    for name in ("b/alpha.png", "b/turned.png"):
        assert [rows[name][number] for number in numbers] == expected


def test_a_duplicate_has_its_own_row_with_the_same_result(rows):
    assert rows["b/copy of a1.jpg"]["duplicate_of"] == "a/1.jpg"
    assert rows["b/copy of a1.jpg"]["cdr"] == rows["a/1.jpg"]["cdr"] != ""


def test_a_file_name_like_a_formula_is_escaped(rows):
    assert rows["'=1+1.jpg"]["status"] in STATUSES_WITH_CDR


@pytest.mark.parametrize("name", ["a/1.jpg", "b/turned.png", "bad/black.png", "bad/truncated.jpg"])
def test_analyse_gives_the_row_of_run(input_directory, rows, name):
    result = opticdisc.analyse(input_directory / name)

    formatted = {key: "" if value is None else str(value) for key, value in result.items()}
    assert formatted == {key: rows[name][key] for key in result}


def test_analyse_accepts_an_array_and_returns_the_mask_of_run(output_directory, rows):
    result = opticdisc.analyse(make_photograph(1))

    assert result.cdr == float(rows["a/1.png"]["cdr"])
    assert np.array_equal(result.mask(), Image.open(output_directory / rows["a/1.png"]["mask"]))


def test_the_queues_produce_the_rows_and_images_of_run(
    input_directory, output_directory, database_url, broker_url, tmp_path
):
    with Deployment(tmp_path, database_url, broker_url, step_time_limit_s=120) as service:
        service.start("worker", "--concurrency", 2)
        assert "13 files" in service.run("submit", input_directory, "--wait").stdout
        service.run("export", "--out", tmp_path / "out")

    assert read_results_csv(tmp_path / "out") == read_results_csv(output_directory)
    for kind in ("masks", "overlays"):
        assert hash_files(tmp_path / "out" / kind) == hash_files(output_directory / kind)


def test_submit_that_waits_needs_no_orchestrator_to_replace_a_lost_message(
    sqlite_url, broker_url, tmp_path, monkeypatch
):
    write_photographs(tmp_path / "in", 1)
    monkeypatch.setattr("opticdisc.local.submit.publish_jobs", lambda *_: None)
    monkeypatch.setattr("opticdisc.local.submit._FIRST_CHECK_DELAY_S", 0)
    monkeypatch.setenv("OPTICDISC_DATABASE_URL", sqlite_url)
    monkeypatch.setenv("OPTICDISC_BROKER_URL", broker_url)

    with Deployment(tmp_path, sqlite_url, broker_url) as service:
        service.start("worker", "--concurrency", 1)
        run_cli("submit", tmp_path / "in", "--wait")

        assert local.list_file_results(service.store)[0].result.cdr


def test_a_second_run_reads_no_file_and_renders_only_missing_images(
    input_directory, output_directory, rows, tmp_path, monkeypatch
):
    copy_directory = shutil.copytree(output_directory, tmp_path / "again")
    (copy_directory / rows["b/1.jpg"]["mask"]).unlink()
    existing_mask = copy_directory / rows["a/1.jpg"]["mask"]
    written_ns = existing_mask.stat().st_mtime_ns
    monkeypatch.delattr("opticdisc.orchestrator.intake.incoming.IncomingFile.from_entry")

    run_cli("run", input_directory, "--out", copy_directory)

    assert read_results_csv(copy_directory) == read_results_csv(output_directory)
    assert hash_files(copy_directory / "masks") == hash_files(output_directory / "masks")
    assert existing_mask.stat().st_mtime_ns == written_ns


def test_another_policy_repeats_fusion_on_an_existing_run(
    input_directory, output_directory, tmp_path
):
    copy_directory = shutil.copytree(output_directory, tmp_path / "again")

    run_cli("run", input_directory, "--out", copy_directory, "--policy", "paper")

    assert "The policy is paper" in run_cli("run", input_directory, "--out", copy_directory)
    decided = [
        row for row in read_results_csv(copy_directory) if row["status"] in STATUSES_WITH_CDR
    ]
    assert {row["policy"] for row in decided} == {"paper"}
    assert {row["method"] for row in decided} <= {"asm", "eht", "sc"}


def test_an_anonymous_export_contains_no_path_and_is_deterministic(
    input_directory, output_directory, tmp_path
):
    for name in ("first", "second"):
        run_cli("export", "--run", output_directory, "--out", tmp_path / name, "--anonymous")

    rows = read_results_csv(tmp_path / "first")
    assert rows == read_results_csv(tmp_path / "second")
    assert {row["duplicate_of"] for row in rows} - {""} < {row["file"] for row in rows}
    for path in (tmp_path / "first").rglob("*"):
        content = str(path.relative_to(tmp_path)).encode() + (
            (path.is_file() and path.read_bytes()) or b""
        )
        assert b"UPPER" not in content
        assert input_directory.name.encode() not in content
    with pytest.raises(OpticDiscError, match="name patients"):
        run_cli("export", "--out", output_directory, "--anonymous")


@pytest.mark.usefixtures("in_process_runner")
class TestChangingInput:
    def test_output_inside_the_input_is_not_ingested(self, tmp_path):
        write_photographs(tmp_path, 1)

        for _ in range(2):
            run_cli("run", tmp_path, "--out", tmp_path / "results")

        assert [row["file"] for row in read_results_csv(tmp_path / "results")] == ["00000.jpg"]

    def test_input_that_would_be_mistaken_for_output_is_rejected(self, tmp_path):
        write_photographs(tmp_path / "masks", 1)

        with pytest.raises(OpticDiscError, match="part of the input"):
            run_cli("run", tmp_path, "--out", tmp_path)

    def test_its_masks_are_never_written_among_the_supplied_cups(self, tmp_path):
        write_file(tmp_path / "images" / "1.jpg", make_jpeg(0))
        write_file(tmp_path / "masks" / "1.png", b"")

        with pytest.raises(OpticDiscError, match="pass for supplied cups"):
            run_cli("run", tmp_path / "images", "--cups", tmp_path / "masks", "--out", tmp_path)

    def test_the_default_policy_of_a_models_directory_is_not_reported_as_an_override(
        self, tmp_path, monkeypatch
    ):
        write_file(tmp_path / "in" / "notes.txt", b"notes")
        write_file(tmp_path / "models" / "default.toml", b"[thresholds]\nasm = 0.5\n")
        monkeypatch.setenv("OPTICDISC_MODELS_DIR", str(tmp_path / "models"))

        assert "as last time" not in run_cli("run", tmp_path / "in", "--out", tmp_path / "out")

    def test_the_bytes_of_an_ungradable_file_expire(self, tmp_path, monkeypatch):
        write_file(tmp_path / "in" / "black.jpg", encode_image(np.zeros((600, 600, 3), np.uint8)))

        def run_and_count_originals():
            run_cli("run", tmp_path / "in", "--out", tmp_path / "out")
            with (
                open_store(get_run_store_url(tmp_path / "out")) as store,
                store.read() as connection,
            ):
                return len(connection.execute(originals.select()).all())

        assert run_and_count_originals() == 1
        monkeypatch.setenv("OPTICDISC_KEEP_BYTES_DAYS", "0")
        assert run_and_count_originals() == 0

    def test_a_changed_file_is_measured_again(self, tmp_path):
        path, output_directory = tmp_path / "in" / "1.jpg", tmp_path / "out"
        for data, expected_x_px in [
            (make_jpeg(0)[:5000], None),
            (make_jpeg(0), 130),
            (make_jpeg(1), 520),
        ]:
            write_file(path, data)
            run_cli("run", path.parent, "--out", output_directory)
            (row,) = read_results_csv(output_directory)
            if expected_x_px:
                columns = np.flatnonzero(
                    np.asarray(Image.open(output_directory / row["mask"])).any(axis=0)
                )
                assert columns.mean() == pytest.approx(expected_x_px, abs=40)

        write_file(path, b"")
        run_cli("run", path.parent, "--out", output_directory)
        assert not (output_directory / "masks").exists()

    def test_two_directories_with_one_relative_path_both_get_rows(self, tmp_path):
        write_file(tmp_path / "monday" / "1.jpg", make_jpeg(0))
        write_file(tmp_path / "tuesday" / "1.JPG", make_jpeg(1))

        run_cli("run", tmp_path / "monday", tmp_path / "tuesday", "--out", tmp_path / "out")

        first, second = read_results_csv(tmp_path / "out")
        assert [Path(row["folder"]).name for row in (first, second)] == ["monday", "tuesday"]
        assert first["mask"].lower() != second["mask"].lower()

    def test_a_moved_directory_creates_no_duplicates(self, tmp_path):
        write_photographs(tmp_path / "before", 1)
        run_cli("run", tmp_path / "before", "--out", tmp_path / "out")

        run_cli("run", (tmp_path / "before").rename(tmp_path / "after"), "--out", tmp_path / "out")

        assert [row["folder"] for row in read_results_csv(tmp_path / "out")] == [
            str(tmp_path / "after")
        ]

    def test_unusual_names_symlinks_and_pipes_do_not_abort_the_run(self, tmp_path):
        input_directory = tmp_path / "in"
        write_file(input_directory / os.fsdecode(b"M\xfcller.jpg"), make_jpeg(0))
        write_file(input_directory / ("x" * 251 + ".jpg"), make_jpeg(1))
        (input_directory / "loop").symlink_to(input_directory)
        (input_directory / "dangling.jpg").symlink_to("nowhere")
        os.mkfifo(input_directory / "pipe")

        run_cli("run", input_directory, "--out", tmp_path / "out")

        rows = {row["file"][:8]: row for row in read_results_csv(tmp_path / "out")}
        assert rows.keys() == {"M\\xfclle", "xxxxxxxx", "dangling", "pipe"}
        assert rows["dangling"]["status"] == rows["pipe"]["status"] == "failed"
        assert (tmp_path / "out" / rows["xxxxxxxx"]["mask"]).exists()

    def test_a_later_manifest_sets_the_laterality_and_the_rim_sectors(self, tmp_path):
        write_photographs(tmp_path / "in", 2)
        run_cli("run", tmp_path / "in", "--out", tmp_path / "out")
        manifest = tmp_path / "in" / "manifest.csv"
        manifest.write_text("file,patient_id,eye\n00000.jpg,P1,L\n00001.jpg,P1,R\n")

        run_cli("run", tmp_path / "in", "--out", tmp_path / "out", "--manifest", manifest)

        (tmp_path / "in" / "00000.jpg").touch()
        manifest.unlink()
        run_cli("run", tmp_path / "in", "--out", tmp_path / "out")

        left, right = read_results_csv(tmp_path / "out")
        assert (left["patient_id"], left["eye"], right["eye"]) == ("P1", "L", "R")
        assert left["rim_nasal_px"] == left["rim_left_px"] != ""
        assert right["rim_nasal_px"] == right["rim_right_px"] != ""

    def test_a_pattern_that_matches_no_name_is_reported(self, tmp_path):
        write_photographs(tmp_path / "in", 1)

        output = run_cli(
            "run", tmp_path / "in", "--out", tmp_path, "--name-pattern", "P(?P<patient>.)"
        )

        assert "No patient is known for 1 photograph" in output

    def test_a_later_cup_mask_gives_the_cdr_without_segmenting(self, tmp_path, monkeypatch):
        (path,) = write_photographs(tmp_path / "in", 1)
        run_cli("run", path.parent, "--out", tmp_path / "out")
        write_file(tmp_path / "cups" / "00000.PNG", encode_image(create_cup_mask(0), "PNG"))
        expected = opticdisc.analyse(path, cup=tmp_path / "cups" / "00000.PNG")
        monkeypatch.delattr("opticdisc.workers.stages.method.MethodStage.load")

        run_cli("run", path.parent, "--out", tmp_path / "out", "--cups", tmp_path / "cups")

        (row,) = read_results_csv(tmp_path / "out")
        assert row["cup_source"] == "supplied"
        assert float(row["cdr"]) == expected.cdr
        assert expected.cdr == pytest.approx(30 / expected.disc_height_px, abs=0.02)

    def test_invalid_cup_masks_are_rejected_with_the_reason(self, tmp_path):
        write_photographs(tmp_path / "in", 5)
        write_file(tmp_path / "in" / "00003.png", encode_image(make_photograph(9), "PNG"))
        write_file(tmp_path / "in" / "00004.txt", b"a note is no second photograph")
        masks = {
            "00000": (255 - create_cup_mask(0), "touches the frame"),
            "00001": (create_cup_mask(1, size_px=700), "700 x 700"),
            "00002": (create_cup_mask(2)[:, ::-1], "outside the disc"),
            "00003": (create_cup_mask(3), "two photographs"),
            "00004": (create_cup_mask(4), None),
        }
        for stem, (mask, _) in masks.items():
            write_file(tmp_path / "cups" / f"{stem}.png", encode_image(mask, "PNG"))

        run_cli("run", tmp_path / "in", "--out", tmp_path / "out", "--cups", tmp_path / "cups")

        rows = {row["file"]: row for row in read_results_csv(tmp_path / "out")}
        assert rows["00004.jpg"]["cup_source"] == "supplied"
        for stem, (_, cause) in list(masks.items())[:4]:
            row = rows[f"{stem}.jpg"]
            assert (row["status"], row["cup_source"]) == ("review", "net")
            assert cause in row["reason"]


def test_a_file_that_crashes_its_process_fails_and_the_rest_continue(tmp_path, monkeypatch):
    write_photographs(tmp_path / "in", 2)
    write_file(tmp_path / "in" / "00000b.jpg", make_jpeg(7, local.CRASH_WIDTH_PX))
    monkeypatch.setattr(runner, "_initialise_worker", local.initialise_worker_with_faults)
    monkeypatch.setattr(runner.Runner, "get_batch_size", lambda *_: 3)
    monkeypatch.setenv("OPTICDISC_MAX_ATTEMPTS", "2")

    run_cli("run", tmp_path / "in", "--out", tmp_path / "out")

    before, crashing_row, after = read_results_csv(tmp_path / "out")
    assert crashing_row["status"] == "failed"
    assert "crashed" in crashing_row["reason"]
    assert before["cdr"]
    assert after["cdr"]


def test_a_file_that_ran_out_of_memory_is_retried_by_the_next_run(tmp_path, monkeypatch):
    write_file(tmp_path / "in" / "decoding.jpg", make_jpeg(7, local.OUT_OF_MEMORY_WIDTH_PX))
    write_file(tmp_path / "in" / "header.png", encode_image(make_photograph(8), "PNG"))

    def read_header(data):
        if data.startswith(b"\x89PNG"):
            raise MemoryError
        return Header()

    with monkeypatch.context() as patch:
        patch.setattr(runner, "_initialise_worker", local.initialise_worker_with_faults)
        patch.setattr("opticdisc.orchestrator.intake.intake.read_header", read_header)
        run_cli("run", tmp_path / "in", "--out", tmp_path / "out")
    assert ["out of memory" in row["reason"] for row in read_results_csv(tmp_path / "out")] == [
        True,
        True,
    ]

    run_cli("run", tmp_path / "in", "--out", tmp_path / "out")

    assert [bool(row["cdr"]) for row in read_results_csv(tmp_path / "out")] == [True, True]


def test_a_full_disk_is_reported_for_every_exception_type():
    connection = sqlite3.connect("")
    connection.execute("PRAGMA max_page_count = 1")
    with pytest.raises(sqlite3.OperationalError) as sqlite_error:
        connection.execute("CREATE TABLE t (a)")

    for error in (
        sqlite_error.value,
        sa.exc.OperationalError("", None, sqlite_error.value),
        OSError(errno.ENOSPC, "No space left on device"),
    ):
        assert describe_error(error).startswith("The disk is full")


def test_a_file_that_hangs_its_process_times_out(tmp_path, monkeypatch):
    write_file(tmp_path / "in" / "slow.jpg", make_jpeg(7, local.HANG_WIDTH_PX))
    monkeypatch.setattr(runner, "_initialise_worker", local.initialise_worker_with_faults)
    monkeypatch.setenv("OPTICDISC_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("OPTICDISC_STEP_TIME_LIMIT_S", "0.5")

    run_cli("run", tmp_path / "in", "--out", tmp_path / "out")

    assert "overran its time" in read_results_csv(tmp_path / "out")[0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere --out out", "no file or folder nowhere"),
        ("run empty --out out", "no files in empty"),
        ("run in --out out --policy papr", "no policy 'papr'"),
        ("run in --out out --cups empty", "No mask in empty matches"),
        ("submit in", "opticdisc up"),
        ("export --out out", "There is no store"),
        ("worker --queues asm,nett", "Choose from prepare,asm"),
    ],
)
@pytest.mark.usefixtures("in_process_runner")
def test_an_invalid_command_is_rejected_before_anything_is_written(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPTICDISC_HOME", str(tmp_path / "home"))
    write_photographs(tmp_path / "in", 1)
    (tmp_path / "empty").mkdir()

    with pytest.raises(OpticDiscError, match=message):
        run_cli(*arguments.split())

    assert {path.name for path in tmp_path.iterdir()} == {"in", "empty"}


def test_an_error_is_one_line_and_an_exit_code(tmp_path):
    (tmp_path / "opticdisc.db").write_bytes(b"no database" * 100)
    arguments = [sys.executable, "-m", "opticdisc", "export", "--out", tmp_path]

    process = subprocess.run(arguments, capture_output=True, text=True)

    assert process.returncode == 1
    assert process.stderr.startswith("Error: The store cannot be used (file is not a database)")
    assert process.stderr.count("\n") == 1


def test_the_help_page_imports_nothing_heavy():
    code = """
import sys, opticdisc.cli
opticdisc.cli.build_app()(["--help"], standalone_mode=False)
print(*sys.modules)
"""

    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"numpy", "sqlalchemy", "celery", "cv2", "rich", "pydantic"}.isdisjoint(modules)


def test_the_summary_of_each_command_is_the_first_line_of_its_help():
    commands = typer.main.get_command(build_app()).commands

    assert {name: commands[name].help.splitlines()[0] for name in commands} == COMMAND_SUMMARIES


def test_every_help_page_has_an_example():
    def iter_command_paths(group, *path):
        yield path
        for name, subcommand in getattr(group, "commands", {}).items():
            yield from iter_command_paths(subcommand, *path, name)

    paths = list(iter_command_paths(typer.main.get_command(build_app())))

    assert ("policy", "show") in paths
    assert [path for path in paths if "Example" not in run_cli(*path, "--help")] == []


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_analyse_names_the_patient_of_a_file_that_it_skips():
    result = opticdisc.analyse(dicom_files.make_jpeg_dicom(0, Modality="OPT"))

    assert (result.status, result.patient_id, result.eye) == ("skipped", "P0000", "L")
