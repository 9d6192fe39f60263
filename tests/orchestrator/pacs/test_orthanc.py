"""Runs orthanc_scenarios.py in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.deployment import REPOSITORY_ROOT


def test_scenarios_pass_against_orthanc(program, tmp_path):
    program("Orthanc")
    in_namespace = [program("unshare"), "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    with_loopback = ["sh", "-c", '"$0" link set lo up && exec "$@"', program("ip")]
    scenarios = Path(__file__).with_name("orthanc_scenarios.py")
    run_pytest = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/inner", scenarios]

    process = subprocess.run(
        [*in_namespace, *with_loopback, *run_pytest],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )

    assert process.returncode == 0, process.stdout + process.stderr
