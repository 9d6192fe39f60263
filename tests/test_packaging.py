"""Installation: the Python version, the launcher, and the directories mapped into the package."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers.deployment import REPOSITORY_ROOT

MAPPED_DIRECTORIES = ("migrations", "migrations/versions", "orchestrator", "shared", "workers")


@pytest.fixture
def skeleton(tmp_path):
    """The project's settings and modules, with every module empty so that checks are quick."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    for directory in ("opticdisc", *MAPPED_DIRECTORIES):
        for module in (REPOSITORY_ROOT / directory).rglob("*.py"):
            empty_module = tmp_path / module.relative_to(REPOSITORY_ROOT)
            empty_module.parent.mkdir(parents=True, exist_ok=True)
            empty_module.touch()
    subprocess.run(["make", "linked"], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def get_lint_errors(skeleton, tool, *arguments):
    command = [Path(sys.executable).with_name(tool), *arguments]
    process = subprocess.run(command, cwd=skeleton / "build/linked", capture_output=True, text=True)
    assert process.returncode == 1, process.stdout + process.stderr
    return " ".join(process.stdout.split())


def test_mypy_follows_types_between_the_mapped_directories(skeleton):
    (skeleton / "shared/errors.py").write_text("NUMBER = 1\n")
    for directory in MAPPED_DIRECTORIES:
        invalid_source = "from opticdisc.shared.errors import NUMBER\ntext: str = NUMBER\n"
        (skeleton / directory / "injected.py").write_text(invalid_source)

    errors = get_lint_errors(skeleton, "mypy")

    for directory in MAPPED_DIRECTORIES:
        assert f"{directory}/injected.py:2: error: Incompatible types" in errors


def test_import_linter_finds_a_forbidden_import_in_each_mapped_directory(skeleton):
    (skeleton / "shared/store/database.py").write_text("import psycopg, sqlalchemy, sqlite3\n")
    for directory in MAPPED_DIRECTORIES:
        (skeleton / directory / "injected.py").write_text("import opticdisc.cli\n")
    sql = "import sqlalchemy\nimport opticdisc.shared.store.schema\n"
    (skeleton / "orchestrator/injected_sql.py").write_text(sql)

    errors = get_lint_errors(skeleton, "import-linter", "lint", "--no-cache")

    for directory in MAPPED_DIRECTORIES:
        assert f"opticdisc.{directory.replace('/', '.')}.injected -> opticdisc.cli" in errors
    assert "injected_sql -> sqlalchemy" in errors
    assert "injected_sql -> opticdisc.shared.store.schema" in errors


def test_user_modules_do_not_shadow_the_mapped_directories(tmp_path):
    (tmp_path / "migrations").mkdir()
    for name in ("shared.py", "workers.py", "orchestrator.py", "migrations/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('a module of the user was imported')\n")
    (tmp_path / "script.py").write_text(
        "import runpy, sys\n"
        "from opticdisc import analyse, migrations\n"
        "from opticdisc.shared.store.database import Store\n"
        "from opticdisc.shared.settings import load_settings\n"
        "with Store(load_settings().database_url) as store, store.write() as connection:\n"
        "    migrations.upgrade(connection, '0001')\n"
        "sys.argv[1:] = ['migrate']\n"
        "runpy.run_module('opticdisc', run_name='__main__')\n"
    )
    environment = {**os.environ, "OPTICDISC_DATABASE_URL": f"sqlite:///{tmp_path}/old.db"}

    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert "up to date" in process.stdout, process.stderr


def test_every_file_names_the_same_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    settings = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    patterns = {
        "deploy/Dockerfile": r"FROM python:([\d.]+)",
        "README.md": r"runs on Python (3\.\d+)",
        "docs/installation.md": r"(?:runs on Python |--python |\bpython)(3\.\d+)",
        "docs/operations.md": r"(?:python install |\bpython|Python )(3\.\d+)",
    }

    # ruff takes its version from requires-python, and mypy from the interpreter.
    assert settings["project"]["requires-python"] == f"=={version}.*"
    assert version == f"{sys.version_info.major}.{sys.version_info.minor}"
    for name, pattern in patterns.items():
        assert set(re.findall(pattern, (REPOSITORY_ROOT / name).read_text())) == {version}, name


def test_the_launcher_installs_once_and_runs_in_the_callers_directory(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(REPOSITORY_ROOT / "bin", clone / "bin")
    (clone / "deploy").mkdir()
    for name in ("Makefile", "pyproject.toml", ".python-version", "deploy/constraints.txt"):
        shutil.copy(REPOSITORY_ROOT / name, clone / name)
    scripts = {
        "uv": f"echo $1 >>../uv.log; mkdir -p .venv/bin; cp {tmp_path}/stub .venv/bin/opticdisc",
        "stub": 'pwd; printf "%s\\n" "$@"; exit 3',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "link").symlink_to(clone / "bin/opticdisc")
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    for launcher in ("clone/bin/opticdisc", "./link"):
        command = [launcher, "run", "two words"]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

        assert process.stdout.splitlines() == [str(tmp_path), "run", "two words"], process.stderr
        assert process.returncode == 3
    assert (tmp_path / "uv.log").read_text().split() == ["venv", "pip"]
