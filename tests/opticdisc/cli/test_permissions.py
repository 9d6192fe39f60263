"""An unreadable path is an error that names the cause, and is never treated as a missing path."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.workers.models import get_model_path
from tests.helpers.photographs import write_photographs

MODELS_DIRECTORY = "clinic/models"
MODEL_FILE = f"{MODELS_DIRECTORY}/{get_model_path('net').name}"
POLICY_FILE = f"{MODELS_DIRECTORY}/default.toml"


@pytest.fixture
def run_python(tmp_path, monkeypatch, program):
    """Run Python in a directory with an input, a store and models, without access to one path."""
    monkeypatch.chdir(tmp_path)
    write_photographs(tmp_path / "in", 1)
    open_store(get_run_store_url(tmp_path / "clinic" / "results")).close()
    Path(MODELS_DIRECTORY).mkdir()
    Path(POLICY_FILE).write_text("[flags]\ncdr_limit = 0.3\n")
    shutil.copy(get_model_path("net"), MODEL_FILE)
    Path("clinic/home").mkdir()
    # Root ignores file modes unless it drops these capabilities.
    prefix = []
    if os.geteuid() == 0:
        prefix = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]

    def run(*arguments, unreadable, mode=0, **environment):
        path = tmp_path / unreadable
        original_mode = path.stat().st_mode
        path.chmod(mode)
        try:
            return subprocess.run(
                [*prefix, sys.executable, *arguments],
                env=os.environ | environment,
                capture_output=True,
                text=True,
                timeout=180,
            )
        finally:
            path.chmod(original_mode)

    return run


def assert_permission_error(process, path):
    message = process.stderr.splitlines()[-1]
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    assert message.startswith("Error: ")
    assert "Permission" in message or "is not readable" in message
    assert Path(path).name in message


@pytest.mark.parametrize(
    ("command", "unreadable"),
    [
        *(
            (command, path)
            for command in ("run in --out out", "policy show default")
            for path in ("clinic", MODELS_DIRECTORY, POLICY_FILE)
        ),
        *(("worker", path) for path in ("clinic", MODELS_DIRECTORY, MODEL_FILE)),
        ("worker --queues fusion", MODELS_DIRECTORY),
        ("run in --out out", MODEL_FILE),
    ],
)
def test_a_command_never_replaces_unreadable_models_with_the_shipped_ones(
    run_python, command, unreadable
):
    process = run_python(
        "-m",
        "opticdisc",
        *command.split(),
        unreadable=unreadable,
        OPTICDISC_MODELS_DIR=MODELS_DIRECTORY,
    )

    assert_permission_error(process, unreadable)
    assert not Path("out/results.csv").exists()


@pytest.mark.parametrize("unreadable", ["clinic", MODELS_DIRECTORY, POLICY_FILE, MODEL_FILE])
def test_analyse_never_replaces_unreadable_models_with_the_shipped_ones(run_python, unreadable):
    code = """
import opticdisc, sys
try:
    opticdisc.analyse("in/00000.jpg")
except opticdisc.OpticDiscError as error:
    sys.exit(f"Error: {error}")
"""

    process = run_python("-c", code, unreadable=unreadable, OPTICDISC_MODELS_DIR=MODELS_DIRECTORY)

    assert_permission_error(process, unreadable)


@pytest.mark.parametrize(
    ("command", "unreadable"),
    [
        (f"run in --out out --policy {POLICY_FILE}", POLICY_FILE),
        (f"fuse --run clinic/results --policy {POLICY_FILE}", MODELS_DIRECTORY),
        ("retry --run clinic/results", "clinic"),
        ("retry --run clinic/results", "clinic/results"),
        ("retry --run clinic/results", "clinic/results/opticdisc.db"),
        ("web clinic/results", "clinic"),
        ("run in --out clinic/results", "clinic"),
        ("run in --out clinic/results", "clinic/results"),
        ("run in --out clinic/results", "clinic/results/opticdisc.db"),
        ("export --out clinic/results", "clinic"),
        ("export --run clinic/results --out out", "clinic/results/opticdisc.db"),
    ],
)
def test_an_unreadable_argument_is_reported(run_python, command, unreadable):
    process = run_python("-m", "opticdisc", *command.split(), unreadable=unreadable)

    assert_permission_error(process, unreadable)


@pytest.mark.parametrize(
    ("command", "unreadable"), [("status", "clinic"), ("export --out out", "clinic/home")]
)
def test_an_unreadable_home_is_reported(run_python, command, unreadable):
    process = run_python(
        "-m", "opticdisc", *command.split(), unreadable=unreadable, OPTICDISC_HOME="clinic/home"
    )

    assert_permission_error(process, unreadable)
    assert "OPTICDISC_HOME" in process.stderr


def test_an_unreadable_labels_directory_is_not_treated_as_empty(run_python):
    """Its images must be deleted when their patient is erased."""
    Path("clinic/results/labels/images").mkdir(parents=True)
    unreadable = "clinic/results/labels/images"

    process = run_python(
        "-m", "opticdisc", "export", "--out", "clinic/results", "--labels", unreadable=unreadable
    )

    assert_permission_error(process, unreadable)


@pytest.mark.parametrize("unreadable", ["clinic/results/dicom", "clinic/results/dicom/7"])
def test_an_unreadable_dicom_directory_is_not_treated_as_empty(run_python, unreadable):
    """Its files must be deleted when their patient is erased."""
    Path("clinic/results/dicom/7").mkdir(parents=True)
    command = ["-m", "opticdisc", "export", "--out", "clinic/results", "--dicom"]

    process = run_python(*command, unreadable=unreadable, mode=0o300)

    assert_permission_error(process, unreadable)


def test_a_read_only_run_directory_is_named(run_python):
    command = ["-m", "opticdisc", "link", "clinic/results"]

    process = run_python(*command, unreadable="clinic/results", mode=0o500)

    assert process.returncode == 1
    assert process.stderr.startswith(f"Error: {Path('clinic/results').absolute()} is read-only")
    assert "OPTICDISC_DATABASE_URL" not in process.stderr
