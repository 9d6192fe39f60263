"""The accounting of the speed benchmark. No assertion depends on the machine's speed."""

import shlex
import sys

import numpy as np
import pytest

from benchmarks.meter import Cost, measure_command
from benchmarks.speed import __main__ as speed
from benchmarks.speed.inputs import InputSource
from benchmarks.speed.tables import Series
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.header_reader import read_header


@pytest.mark.parametrize("file_format", ["jpeg", "png", "dicom"])
def test_a_repeated_image_gets_a_unique_identity(file_format):
    source = InputSource(f"{file_format}:300x240")
    files = [source.build_file(0), source.build_file(len(source.encoded_images))]
    assert len({read_header(data).sop_instance_uid or data for data in files}) == 2
    assert np.array_equal(*(read_photograph(data).rgb for data in files))


def test_the_cpu_time_of_a_commands_children_is_counted():
    child = "import time\nwhile time.process_time() < 0.3: pass"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert measure_command([sys.executable, "-c", parent]).total_cpu_s >= 0.29


def test_start_up_is_excluded_from_the_cost_per_photograph():
    costs = {count: Cost(cpu_s={"worker": 2 + 0.03 * count}) for count in (1, 100, 500)}
    assert Series(interface="run", source="", costs=costs).cpu_s == pytest.approx(0.03)


def test_a_peer_that_fails_is_named_and_the_rest_is_still_reported(capsys):
    python = shlex.quote(sys.executable)
    peers = [
        f"--peer=Lister={python} -c 'import os, sys; os.listdir(sys.argv[1])' {{photographs}}",
        f"--peer=Broken={python} -c 'raise SystemExit(1)' {{photographs}}",
    ]
    exit_code = speed.main(["--inputs=jpeg:300x240", "--interfaces=c-store", "--counts=1", *peers])
    measured_section, failed_section = capsys.readouterr().out.split("### Failed")
    assert exit_code == 1
    assert "| Lister |" in measured_section
    assert "| Broken |" in failed_section
    assert "Broken" not in measured_section
