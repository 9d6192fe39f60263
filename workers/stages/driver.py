"""Runs one step for a batch of photographs, for both the Celery tasks and `run`."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from opticdisc.shared.broker.steps import FUSION, PREPARE, Step, choose_batch_size
from opticdisc.shared.decision.policy import PolicyError
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.errors import OUT_OF_MEMORY
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import (
    TRANSIENT_DATABASE_ERRORS,
    Connection,
    Store,
    is_database_failure,
)
from opticdisc.workers.models import ModelError
from opticdisc.workers.stages.fusion import FusionStage
from opticdisc.workers.stages.method import MethodStage
from opticdisc.workers.stages.prepare import PrepareStage

log = logging.getLogger(__name__)

# These delays cover a dropped connection or a deadlock. After a longer outage, the reconciler
# republishes the job.
_RETRY_DELAYS_S = (0.05, 0.5, 2.0)
# A slow batch releases its remaining jobs once it has used this fraction of the time limit.
_TIME_LIMIT_FRACTION = 0.25


class Stage(Protocol):
    def load(self, photograph_ids: list[int]) -> dict[int, Any]:
        """Return the input of each photograph that has one."""

    def compute(self, stage_input: Any, /) -> Any: ...

    def make_failure(self, cause: str) -> Any:
        """Return what to store for a photograph that this stage could not finish."""

    def commit(self, claimed_jobs: list[job_queue.ClaimedJob], outputs: dict[int, Any], /) -> None:
        """Complete the jobs and store their outputs, in one transaction."""

    def list_ready_steps(self, connection: Connection, photograph_ids: list[int]) -> list[Step]: ...


class StageRunner:
    """One per process, created after the fork."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        on_progress: Callable[[str], None] = lambda step: None,
    ) -> None:
        self.store, self.settings, self._on_progress = store, settings, on_progress
        self._stages: dict[str, Stage] = {
            PREPARE: PrepareStage(store, settings.models_dir),
            **{name: MethodStage(store, name, settings.models_dir) for name in METHODS},
            FUSION: FusionStage(store, settings),
        }

    def run_step(
        self, step: str, photograph_ids: Sequence[int], *, fill_batch: bool = False
    ) -> list[Step]:
        """Claim and run the ready jobs of `step` for `photograph_ids`; return the steps now ready.

        Raises only errors that no photograph caused, such as an outage or a missing model.
        """
        stage = self._stages[step]
        claimed_jobs = _retry_on_outage(lambda: self._claim_jobs(step, photograph_ids))
        if not claimed_jobs:
            return []
        try:
            if fill_batch and step == PREPARE:
                claimed_jobs += self._claim_extra_jobs(claimed_jobs)
            ids = [job.photograph_id for job in claimed_jobs if not self._is_exhausted(job)]
            inputs = _retry_on_outage(lambda: stage.load(ids))
            outputs, unfinished = self._compute_outputs(step, claimed_jobs, inputs)
            finished = [job for job in claimed_jobs if job not in unfinished]
            _retry_on_outage(lambda: stage.commit(finished, outputs))
        except Exception as error:
            if _is_installation_error(error) or any(map(self._is_exhausted, claimed_jobs)):
                # This small write may succeed even on a full disk. If not, the reconciler restores
                # the attempt.
                with suppress(*TRANSIENT_DATABASE_ERRORS):
                    self._release_jobs(claimed_jobs, count_attempt=False)
                raise
            # One photograph may have caused the error, so each is retried alone.
            log.exception("a batch failed", extra={"step": step})
            self._release_jobs(claimed_jobs, count_attempt=True)
            finished, unfinished = [], claimed_jobs
        if finished:
            self._on_progress(step)
        with self.store.read() as connection:
            ready = stage.list_ready_steps(connection, [job.photograph_id for job in finished])
            if unfinished:
                unfinished_ids = [job.photograph_id for job in unfinished]
                ready += job_queue.list_ready_jobs_for(connection, unfinished_ids, step)
        return ready

    def _claim_jobs(self, step: str, photograph_ids: Sequence[int]) -> list[job_queue.ClaimedJob]:
        with self.store.write_once() as connection:
            return job_queue.claim_jobs(connection, step, photograph_ids)

    def _claim_extra_jobs(
        self, claimed_jobs: list[job_queue.ClaimedJob]
    ) -> list[job_queue.ClaimedJob]:
        """Under a backlog, claim more waiting photographs, so that single messages share a batch.

        Their own messages then become no-ops.
        """
        if len(claimed_jobs) > 1 or claimed_jobs[0].attempts > 1:
            return []
        with self.store.read() as connection:
            waiting_ids = job_queue.list_next_unattempted(connection, claimed_jobs[0])
        extra_ids = waiting_ids[: choose_batch_size(len(waiting_ids) + 1, 2) - 1]
        return self._claim_jobs(PREPARE, extra_ids) if extra_ids else []

    def _compute_outputs(
        self, step: str, claimed_jobs: list[job_queue.ClaimedJob], inputs: dict[int, Any]
    ) -> tuple[dict[int, Any], list[job_queue.ClaimedJob]]:
        """Return the outputs by photograph id, and the jobs that were released instead."""
        stage = self._stages[step]
        outputs: dict[int, Any] = {}
        unfinished: list[job_queue.ClaimedJob] = []
        deadline_s = time.monotonic() + _TIME_LIMIT_FRACTION * self.settings.step_time_limit_s
        for index, job in enumerate(claimed_jobs):
            photograph_id = job.photograph_id
            if index and time.monotonic() > deadline_s:
                self._release_jobs(claimed_jobs[index:], count_attempt=False)
                return outputs, unfinished + claimed_jobs[index:]
            if self._is_exhausted(job):
                log.error("set aside", extra={"step": step, "photograph_id": photograph_id})
                outputs[photograph_id] = stage.make_failure(
                    f"it crashed or overran its time {self.settings.max_attempts} times"
                )
            elif photograph_id in inputs:
                try:
                    outputs[photograph_id] = stage.compute(inputs[photograph_id])
                except MemoryError:
                    # The machine may be the cause and not the file, so it costs one attempt.
                    if job.attempts < self.settings.max_attempts:
                        self._release_jobs([job], count_attempt=True)
                        unfinished.append(job)
                    else:
                        outputs[photograph_id] = stage.make_failure(OUT_OF_MEMORY)
                except Exception as error:
                    if _is_installation_error(error):
                        raise
                    log.exception("failed", extra={"step": step, "photograph_id": photograph_id})
                    outputs[photograph_id] = stage.make_failure(get_error_name(error))
        return outputs, unfinished

    def _is_exhausted(self, job: job_queue.ClaimedJob) -> bool:
        return job.attempts > self.settings.max_attempts

    def _release_jobs(
        self, claimed_jobs: list[job_queue.ClaimedJob], *, count_attempt: bool
    ) -> None:
        with self.store.write() as connection:
            job_queue.release_jobs(connection, claimed_jobs, count_attempt=count_attempt)


def _is_installation_error(error: Exception) -> bool:
    """Return whether the installation caused `error`, so that no photograph may fail for it."""
    return isinstance(error, ModelError | PolicyError) or is_database_failure(error)


def _retry_on_outage[T](operation: Callable[[], T]) -> T:
    """Call `operation`; after a transient database error, retry after each of `_RETRY_DELAYS_S`."""
    for delay_s in _RETRY_DELAYS_S:
        try:
            return operation()
        except TRANSIENT_DATABASE_ERRORS:
            time.sleep(delay_s)
    return operation()
