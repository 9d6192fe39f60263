"""Runs the pipeline and the CLI in this process."""

import csv
import os
import time

from typer.testing import CliRunner

from opticdisc.cli import build_app
from opticdisc.local import runner
from opticdisc.orchestrator.intake.incoming import UPLOAD, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker.steps import group_into_batches
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue, result_reader
from opticdisc.workers.stages import prepare
from opticdisc.workers.stages.driver import StageRunner

# Image widths that make a worker with injected faults exit, hang or raise MemoryError.
CRASH_WIDTH_PX, HANG_WIDTH_PX = 601, 602
OUT_OF_MEMORY_WIDTH_PX = 603

_original_initialiser = runner._initialise_worker


def ingest_contents(store, *contents):
    """Ingest each of `contents` as an upload, and return the ingest results."""
    incoming_files = [
        IncomingFile.from_bytes(data, source=UPLOAD, origin="", path=f"{index}")
        for index, data in enumerate(contents)
    ]
    return Intake(store, Settings()).ingest_files(incoming_files)


def list_ready_steps(store):
    with store.read() as connection:
        return job_queue.list_ready_jobs(connection)


def run_pending_jobs(store, stage_runner=None):
    stage_runner = stage_runner or StageRunner(store, Settings())
    while steps := list_ready_steps(store):
        for batch in group_into_batches(steps):
            stage_runner.run_step(batch.name, batch.photograph_ids)


def list_file_results(store):
    return list(result_reader.iter_file_results(store))


def run_cli(*arguments, **environment):
    """Run `opticdisc` in this process, and return its output. Exceptions propagate."""
    result = CliRunner().invoke(
        build_app(), list(map(str, arguments)), env=environment, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.output


def read_results_csv(output_directory):
    with (output_directory / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def initialise_worker_with_faults(*arguments):
    """Replacement for the runner's worker initialiser that also injects faults."""
    original_prepare = prepare.prepare_photograph

    def prepare_with_faults(photograph, *rest):
        if photograph.width_px == CRASH_WIDTH_PX:
            os._exit(1)
        if photograph.width_px == HANG_WIDTH_PX:
            time.sleep(3600)
        if photograph.width_px == OUT_OF_MEMORY_WIDTH_PX:
            raise MemoryError
        return original_prepare(photograph, *rest)

    prepare.prepare_photograph = prepare_with_faults
    return _original_initialiser(*arguments)
