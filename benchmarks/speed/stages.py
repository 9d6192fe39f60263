"""Measures each stage's CPU time in this process on a SQLite store, as in `run`."""

import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

from benchmarks.speed.local import check_results
from opticdisc.orchestrator.export import rendering, writer
from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
from opticdisc.orchestrator.intake.incoming import RUN
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker.steps import LIVE, MAX_BATCH_SIZE, STEPS
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.workers.process_setup import tune_process
from opticdisc.workers.stages.driver import StageRunner

BASELINE, DECODING = "floor: decoding the file once", "(decoding, within prepare)"


def measure_stage_cpu_s(source, directory, count):
    """The first pass loads the models and fills the caches; the second is the one reported."""
    tune_process()
    _time_stages(source, directory / "warm-up", 2)
    return {name: cpu_s / count for name, cpu_s in _time_stages(source, directory, count).items()}


def _time_stages(source, directory, count):
    cpu_s = Counter()

    @contextmanager
    def time_stage(name):
        started_s = time.process_time()
        yield
        cpu_s[name] += time.process_time() - started_s

    paths, output_directory = source.write_files(directory / "images", count), directory / "out"
    with time_stage(BASELINE):
        source.decode_files(count)
    for path in paths:
        data = path.read_bytes()
        with time_stage(DECODING):
            read_photograph(data)
    settings = load_settings()
    with open_store(get_run_store_url(output_directory), upgrade=True) as store:
        stages, intake = StageRunner(store, settings), Intake(store, settings)
        with time_stage("intake"):
            batches = list(
                DirectoryIntake([directory / "images"]).ingest_batches(
                    intake, RUN, LIVE, MAX_BATCH_SIZE
                )
            )
        for batch in batches:
            for step in STEPS:
                with time_stage(step):
                    stages.run_step(step, [job.photograph_id for job in batch.steps])
        with time_stage("table, masks and overlays"):
            writer.export_results(store, output_directory, partial(rendering.render_images, store))
    check_results(output_directory, count)
    return cpu_s
