"""Runs every benchmark at a tiny size, on generated images. No timing is asserted."""

import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass

import cv2
import numpy as np
import pytest

from tests.helpers.deployment import REPOSITORY_ROOT
from tests.helpers.photographs import get_disc_xy_px, make_jpeg

SIZE_PX = 512
TEST_COUNT, TRAIN_COUNT = 12, 15
SERVERS = ("redis-server", "initdb")
TIMEOUT_S = 600


@dataclass(frozen=True)
class Invocation:
    arguments: str
    # A pattern from the end of the output, which shows that the benchmark ran to completion.
    expected_output: str
    programs: tuple[str, ...] = ()
    exit_codes: tuple[int, ...] = (0,)


INVOCATIONS = {
    "backlog": Invocation("--photographs 4 --seconds 1 --images {images}", "reconciler", SERVERS),
    "demo": Invocation("{output}", ""),
    # This seed schedules a single kill, and none of the stalls of up to 60 s.
    "faults": Invocation("--photographs 4 --rounds 1 --seed 28", "passed", SERVERS),
    "filling": Invocation("sqlite:///{output}/store.db 20 --pictures --returning", ""),
    "fusing": Invocation(
        "--photographs 40 --database sqlite --no-dry-runs --export", "export, ", SERVERS
    ),
    # Its limit on memory growth applies only after a warm-up, so it may exit with 1.
    "growth": Invocation("--photographs 10 --images {images}", r"store: \d+ KB", SERVERS, (0, 1)),
    "lists": Invocation("--photographs 60 --aligned", "they add"),
    "migrating": Invocation("--photographs 8", "postgresql, 8", SERVERS),
    "namespaces": Invocation(
        "--photographs 2 --images {images}", "2 of 2 rows", (*SERVERS, "ip", "unshare")
    ),
    "pacs": Invocation(
        "--photographs 1 --size-px 512 --files 8 --seconds 1 --layouts flat-new --arrivals 1",
        "queued within",
    ),
    "review": Invocation(
        "--photographs 20 --report 20 --stores postgresql --repeats 1",
        "find a patient",
        (*SERVERS, "chromium"),
    ),
    "robustness": Invocation("{sets}/refuge --per-set 1", "half of the disc cut off"),
    "saturation": Invocation(
        "--photographs 1 --processes 1 --sleep-ms 1 --images {images}", r"Redis\n +1 ", SERVERS
    ),
    "scaling": Invocation(
        "--photographs 2 --processes 1 --rounds 1 --images {images}", "times the work", SERVERS
    ),
    "screening": Invocation(
        "{sets} --out {output} --only eyepacs grape refuge --pairs 5", "AUC of the CDR"
    ),
    "screenshot": Invocation("{output}/review.png", r"review.png: \d+ KB", ("chromium",)),
    "sides": Invocation("{sets}/refuge --per-set 1", "the mirrored answer"),
    "speed": Invocation(
        "--inputs dicom:512x512 --counts 1 --interfaces stages run export fuse evaluate c-store",
        r"\| evaluate \|",
        SERVERS,
    ),
    "tuning": Invocation("{sets}/refuge --photographs 15", "tuned on 15"),
    "tuning_cost": Invocation("{sets}/refuge --photographs 15", "run, 15 photographs"),
}


@pytest.fixture(scope="module")
def datasets_directory(tmp_path_factory):
    """One labelled set under three names. Each patient has two visits with both eyes."""
    root = tmp_path_factory.mktemp("datasets")
    directory = root / "refuge"
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    lines = ["id,split,diagnosis,patient,eye,years"]
    for seed in range(TEST_COUNT + TRAIN_COUNT):
        (directory / f"images/{seed}.jpg").write_bytes(make_jpeg(seed, SIZE_PX))
        mask = np.zeros((SIZE_PX, SIZE_PX), np.uint8)
        centre_xy_px = get_disc_xy_px(seed, SIZE_PX).round().astype(int).tolist()
        for radius_px, level in ((35, 128), (16, 255)):
            cv2.circle(mask, centre_xy_px, radius_px, level, -1)
        cv2.imwrite(directory / f"masks/{seed}.png", mask)
        split = "test" if seed < TEST_COUNT else "train"
        diagnosis = ("normal", "glaucoma")[seed % 2]
        lines.append(f"{seed},{split},{diagnosis},{seed // 4},{'LR'[seed % 2]},{seed // 2 % 2}")
    (directory / "labels.csv").write_text("\n".join(lines))
    for name in ("eyepacs", "grape"):
        (root / name).symlink_to(directory)
    return root


def test_every_benchmark_has_an_invocation():
    directory = REPOSITORY_ROOT / "benchmarks"
    modules = {path.stem for path in directory.glob("*.py") if "__main__" in path.read_text()}
    packages = {path.parent.name for path in directory.glob("*/__main__.py")}

    assert modules | packages == set(INVOCATIONS)


@pytest.mark.parametrize("name", INVOCATIONS)
def test_benchmark_runs_to_completion(name, datasets_directory, tmp_path, program):
    invocation = INVOCATIONS[name]
    for required_program in invocation.programs:
        program(required_program)
    if name == "namespaces" and os.geteuid() != 0:
        pytest.skip("creating network namespaces requires root")
    paths = {
        "sets": datasets_directory,
        "images": datasets_directory / "refuge/images",
        "output": tmp_path,
    }
    arguments = [argument.format(**paths) for argument in shlex.split(invocation.arguments)]

    with subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{name}", *arguments],
        cwd=REPOSITORY_ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_S)
        finally:
            # Unlike SIGKILL, this lets the benchmark stop its servers.
            process.send_signal(signal.SIGINT)

    assert process.returncode in invocation.exit_codes, output
    assert re.search(invocation.expected_output, output), output
