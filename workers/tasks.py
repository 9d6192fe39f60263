"""The Celery tasks, one per step, and the worker that serves them."""

import logging
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from celery import Celery

from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import configure_app, get_task_name, publish_jobs
from opticdisc.shared.broker.steps import FUSION, PREPARE, STEPS
from opticdisc.shared.decision.policy import PolicyError
from opticdisc.shared.logs import configure_logging, get_error_name
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import (
    TRANSIENT_DATABASE_ERRORS,
    StoreError,
    describe_outage,
    open_store,
)
from opticdisc.workers import models
from opticdisc.workers.heartbeat import Heartbeat
from opticdisc.workers.models import ModelError
from opticdisc.workers.process_setup import tune_process
from opticdisc.workers.stages.driver import StageRunner

# The maximum number of progress reports in each period of `stall_after_s`.
_PROGRESS_REPORTS_PER_STALL = 20

log = logging.getLogger(__name__)


class StepError(Exception):
    """Raised in place of an error whose text might name a patient, which Flower would show."""


@dataclass(frozen=True, kw_only=True)
class _WorkerConfig:
    """The picklable state from which a pool process builds its app."""

    settings: Settings
    worker_name: str
    model_files: Sequence[Path]

    def check_models(self) -> None:
        """Without this, the shipped models would silently replace a clinic's missing ones."""
        try:
            has_models = all(path_exists(path) for path in self.model_files)
        except OSError as error:
            raise ModelError(
                f"The models that it started with cannot be read ({error.strerror}). Restore "
                "access to OPTICDISC_MODELS_DIR, or mount it again."
            ) from None
        if not has_models:
            raise ModelError(
                "The models that it started with have gone. Put the folder OPTICDISC_MODELS_DIR "
                "back, or mount it again."
            )


class _WorkerApp(Celery):
    def __init__(self, config: _WorkerConfig) -> None:
        super().__init__("opticdisc", fixups=[])
        configure_app(self, config.settings)
        self._worker_config = config
        self._next_report_s: dict[str, float] = {}
        # Celery's own set-up would print errors' texts.
        self.log.setup = lambda *_, **__: None
        for step in STEPS:
            self._add_task(step)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where the pool spawns its processes, as on macOS, each rebuilds the app."""
        return _create_spawned_app, (self._worker_config,)

    def _add_task(self, step: str) -> None:
        @self.task(name=get_task_name(step), shared=False, typing=False, lazy=False)
        def run_task(photograph_ids: list[int]) -> None:
            self._run_step(step, photograph_ids)

    @cached_property
    def _stages(self) -> StageRunner:
        # First used in a pool process, so that no connection or model crosses the fork.
        settings = self._worker_config.settings
        return StageRunner(open_store(settings.database_url), settings, self._report_progress)

    def _run_step(self, step: str, photograph_ids: list[int]) -> None:
        report_fault = partial(heartbeats.report_fault, self, self._worker_config.worker_name)
        try:
            self._worker_config.check_models()
            publish_jobs(self, self._stages.run_step(step, photograph_ids, fill_batch=True))
        except TRANSIENT_DATABASE_ERRORS as error:
            log.warning("the store is down; the reconciler will send this again", exc_info=True)
            report_fault(f"{describe_outage(error)}.")
        except Exception as error:
            is_safe_to_show = isinstance(error, ModelError | PolicyError | StoreError)
            cause = str(error) if is_safe_to_show else f"{step} fails with {get_error_name(error)}."
            log.exception("the step could not run", extra={"step": step, "cause": cause})
            report_fault(cause)
            raise StepError(get_error_name(error)) from None

    def _report_progress(self, step: str) -> None:
        if (now_s := time.monotonic()) >= self._next_report_s.get(step, 0):
            interval_s = self._worker_config.settings.stall_after_s / _PROGRESS_REPORTS_PER_STALL
            self._next_report_s[step] = now_s + interval_s
            heartbeats.report_progress(self, step)


def _create_spawned_app(config: _WorkerConfig) -> Celery:
    configure_logging()
    tune_process()
    return _WorkerApp(config)


def run_worker(settings: Settings, queues: Sequence[str], concurrency: int) -> int:
    """Run a worker until it is shut down, and return its exit code."""
    tune_process()
    # A damaged model should stop the worker, not every task. Loading also imports what the
    # pool's processes then share; the models themselves must not cross the fork.
    model_names = ["locator" if step == PREPARE else step for step in queues if step != FUSION]
    for model in model_names:
        models.load_model(model, settings.models_dir)
    models.clear_model_cache()
    # A store that is down is retried later; one of another release stops the worker.
    with suppress(*TRANSIENT_DATABASE_ERRORS):
        open_store(settings.database_url).close()
    label = "all" if set(queues) == set(STEPS) else "+".join(queues)
    name = f"{label}-{os.getpid()}@{socket.gethostname()}"
    model_files = [models.get_model_path(model, settings.models_dir) for model in model_names]
    if settings.models_dir:
        model_files.append(settings.models_dir)
    config = _WorkerConfig(settings=settings, worker_name=name, model_files=model_files)
    app = _WorkerApp(config)
    node = heartbeats.NodeStatus(name=name, queues=list(queues), process_count=concurrency)
    Heartbeat(app, node, settings.step_time_limit_s, config.check_models).connect_signals()
    worker = app.Worker(
        hostname=name,
        queues=list(queues),
        pool_cls="prefork",
        concurrency=concurrency,
        without_gossip=True,
        without_mingle=True,
        quiet=True,
    )
    log.info("worker started", extra={"worker": name, "processes": concurrency})
    worker.start()
    return worker.exitcode or 0
