"""The interfaces that need no server. Each takes a `Workload` and returns its `Cost`."""

import os
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2

from benchmarks.meter import OPTICDISC, measure_command
from benchmarks.speed.inputs import InputSource
from opticdisc import analyse
from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.shared.store.database import get_run_store_url
from tests.helpers.deployment import read_results

_API_LOOP_SCRIPT = """
import pathlib, sys, opticdisc
first, step = map(int, sys.argv[2:])
for path in sorted(pathlib.Path(sys.argv[1]).iterdir())[first::step]:
    assert opticdisc.analyse(path).status != "failed"
"""
_ANALYSE_MANY_SCRIPT = """
import sys, opticdisc
assert all(result.status != "failed" for result in opticdisc.analyse_many(sys.argv[1]))
"""
# A run that rejected its photographs would appear fast.
_MIN_SEGMENTED_FRACTION = 0.9


@dataclass(kw_only=True)
class Workload:
    """Input files in `directory/images`. Results are written to other subdirectories."""

    source: InputSource
    directory: Path
    paths: list[Path]

    @property
    def image_directory(self):
        return self.directory / "images"

    def get_run_directory(self):
        """Return the output directory of `run`, and create it if `run` was not timed."""
        if not (self.directory / "run").exists():
            time_run(self)
        return self.directory / "run"


def check_results(output_directory, count):
    rows = read_results(output_directory).values()
    segmented_count = sum(bool(row["mask"]) for row in rows)
    if len(rows) != count or segmented_count < _MIN_SEGMENTED_FRACTION * count:
        raise RuntimeError(f"{count} files gave {len(rows)} rows and {segmented_count} masks")


def time_run(workload, name="run", *launcher):
    cost = measure_command(
        [*launcher, *OPTICDISC, "run", workload.image_directory, "--out", workload.directory / name]
    )
    check_results(workload.directory / name, len(workload.paths))
    return cost


def time_run_on_one_core(workload):
    """With `--jobs 1` alone, intake and the export would still use a second core."""
    return time_run(workload, "one-core", "taskset", "--cpu-list", min(os.sched_getaffinity(0)))


def time_repeated_run(workload):
    return measure_command(
        [*OPTICDISC, "run", workload.image_directory, "--out", workload.get_run_directory()]
    )


def time_api(workload, process_count=1):
    loop = shlex.join([sys.executable, "-c", _API_LOOP_SCRIPT, str(workload.image_directory)])
    pipeline = (
        f"seq 0 {process_count - 1} | xargs -P {process_count} -I @@ {loop} @@ {process_count}"
    )
    return measure_command(["sh", "-c", pipeline])


def time_api_on_all_cores(workload):
    """Independent processes give the upper bound of this machine's parallel speed-up."""
    return time_api(workload, get_cpu_count())


def time_analyse_many(workload):
    return measure_command(
        [sys.executable, "-c", _ANALYSE_MANY_SCRIPT, str(workload.image_directory)]
    )


def time_export(workload):
    cost = measure_command(
        [
            *OPTICDISC,
            "export",
            "--run",
            workload.get_run_directory(),
            "--out",
            workload.directory / "export",
        ]
    )
    check_results(workload.directory / "export", len(workload.paths))
    return cost


def time_fuse(workload):
    environment = os.environ | {
        "OPTICDISC_DATABASE_URL": get_run_store_url(workload.get_run_directory())
    }
    return measure_command([*OPTICDISC, "fuse", "--policy", "paper"], environment)


def time_evaluate(workload):
    """Predicted masks serve as the reference: the cost of scoring is the same for any mask."""
    mask_directory = workload.directory / "masks"
    mask_directory.mkdir()
    mask_pngs = [
        _encode_mask_png(data) for data in workload.source.encoded_images[: len(workload.paths)]
    ]
    ids = []
    for index, path in enumerate(workload.paths):
        if png := mask_pngs[index % len(mask_pngs)]:
            (mask_directory / f"{path.stem}.png").write_bytes(png)
            ids.append(path.stem)
    (workload.directory / "labels.csv").write_text("\n".join(["id", *ids]))
    return measure_command(
        [*OPTICDISC, "evaluate", workload.directory, "--out", workload.directory / "evaluation"]
    )


def time_peer(command_line, workload):
    output_directory = tempfile.mkdtemp(dir=workload.directory)
    placeholders = {"{photographs}": workload.image_directory, "{out}": output_directory}
    arguments = shlex.split(command_line)
    for placeholder, path in placeholders.items():
        arguments = [argument.replace(placeholder, str(path)) for argument in arguments]
    return measure_command(arguments)


def measure_help_wall_s():
    return statistics.median(measure_command([*OPTICDISC, "--help"]).wall_s for _ in range(5))


def _encode_mask_png(data):
    mask = analyse(data).mask()
    return None if mask is None else cv2.imencode(".png", mask)[1].tobytes()
