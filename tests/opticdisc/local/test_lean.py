"""The imports of each command, and the resources that `run` releases."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.helpers.local import read_results_csv
from tests.helpers.photographs import write_photographs

# A plain JPEG needs none of these.
UNNEEDED_MODULES = {
    *("alembic", "fastapi", "flower", "highdicom", "imagecodecs", "matplotlib", "openpyxl"),
    *("psycopg", "pydicom", "pynetdicom", "scipy", "skimage", "sklearn", "tifffile", "torch"),
}
BROKER_MODULES = {"celery", "kombu", "redis"}
POSTGRESQL_MODULE = "sqlalchemy.dialects.postgresql.base"


def list_imports(*arguments, **environment):
    """Run Python, and return one module name for each import by it or by a child process."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1", **environment},
        capture_output=True,
        text=True,
        check=True,
    )
    return re.findall(r"import time: +\d+ \| +\d+ \| +([\w.]+)", process.stderr)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lean")
    # Enough for the deleted originals to exceed a tenth of the store, empty tables included.
    write_photographs(directory / "images", 20)
    return directory


@pytest.fixture(scope="module")
def run_imports(directory):
    return list_imports("-m", "opticdisc", "run", directory / "images", "--out", directory / "out")


def test_run_imports_only_what_it_needs(run_imports):
    assert "onnxruntime" in run_imports
    assert (UNNEEDED_MODULES | BROKER_MODULES | {POSTGRESQL_MODULE, "numpy.random"}).isdisjoint(
        run_imports
    )


def test_a_command_imports_no_other_command(run_imports):
    # Python does not report a command's own module, but it does report the options in it.
    assert "opticdisc.cli.options.inputs" in run_imports
    assert "opticdisc.cli.options.labelled_sets" not in run_imports


def test_status_imports_only_what_it_needs(directory, run_imports, broker_url):
    code = """
import contextlib, opticdisc.cli
with contextlib.suppress(SystemExit):
    opticdisc.cli.main()
"""
    store = f"sqlite:///{directory / 'out' / 'opticdisc.db'}"

    modules = list_imports(
        "-c", code, "status", OPTICDISC_DATABASE_URL=store, OPTICDISC_BROKER_URL=broker_url
    )

    assert {"redis", "sqlalchemy"} <= set(modules)
    assert (
        UNNEEDED_MODULES | {POSTGRESQL_MODULE, "celery", "cv2", "numpy", "tabulate"}
    ).isdisjoint(modules)


def test_explain_imports_only_what_it_needs(directory, run_imports):
    options = ("--run", directory / "out", "--out", directory / "explained.png")

    modules = list_imports("-m", "opticdisc", "explain", "id:1", *options)

    assert (
        UNNEEDED_MODULES | BROKER_MODULES | {POSTGRESQL_MODULE, "jinja2", "onnxruntime"}
    ).isdisjoint(modules)


def test_importing_the_package_imports_no_library():
    modules = list_imports("-c", "import opticdisc")

    assert "opticdisc" in modules
    assert {"cv2", "numpy", "pydantic", "sqlalchemy", "typer"}.isdisjoint(modules)


def test_the_first_process_of_run_reuses_the_imports_of_its_parent(run_imports):
    for module in ("sqlalchemy", "cv2", "PIL.Image"):
        assert run_imports.count(module) == (1 if sys.platform == "linux" else 2)


def test_run_reclaims_the_space_of_deleted_originals(directory, run_imports):
    assert [row["status"] for row in read_results_csv(directory / "out")].count("measured") > 4
    with closing(sqlite3.connect(directory / "out" / "opticdisc.db")) as store:
        assert store.execute("PRAGMA freelist_count").fetchone() == (0,)


def test_analyse_imports_only_what_it_needs(directory):
    code = "import sys, opticdisc; assert opticdisc.analyse(sys.argv[1]).cdr"

    modules = list_imports("-c", code, min((directory / "images").iterdir()))

    assert "onnxruntime" in modules
    assert (UNNEEDED_MODULES | BROKER_MODULES | {"sqlalchemy", "typer", "jinja2"}).isdisjoint(
        modules
    )


def test_a_worker_imports_only_what_it_needs(directory, tmp_path):
    code = """
import sys, pathlib, opticdisc.workers.tasks
from opticdisc.shared.store.database import open_store
from tests.helpers import local
with open_store(sys.argv[1]) as store:
    local.ingest_contents(store, pathlib.Path(sys.argv[2]).read_bytes())
    local.run_pending_jobs(store)
"""
    url = f"sqlite:///{tmp_path / 'store.db'}"

    modules = list_imports("-c", code, url, min((directory / "images").iterdir()))

    assert {"celery", "onnxruntime"} <= set(modules)
    assert UNNEEDED_MODULES.isdisjoint(modules)


def test_a_forked_process_exits_when_its_parent_is_killed():
    code = """
import sys
from opticdisc.local.pool import ProcessPool
worker = ProcessPool(1, lambda: None).start_process(may_fork=True)
worker.pipe.recv()
print(worker.process.pid, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        try:
            # The child inherits stdout, so EOF means that the child has exited.
            parent.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            child.kill()
            raise
