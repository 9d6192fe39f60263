"""Running a store's pending jobs in local processes, with no broker."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Self

from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.local.pool import ProcessPool, WorkerLost
from opticdisc.orchestrator.export import rendering
from opticdisc.shared.broker.steps import (
    MAX_BATCH_SIZE,
    Batch,
    Step,
    choose_batch_size,
    group_into_batches,
    split_into_chunks,
)
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import Store
from opticdisc.workers.models import ModelError, load_model
from opticdisc.workers.process_setup import tune_process
from opticdisc.workers.stages.driver import StageRunner

# The amount of work that amortises the start-up of one more process.
_PHOTOGRAPHS_PER_PROCESS, _RENDERS_PER_PROCESS = 12, 500
_STEP_PAGE_SIZE = 2000
# The last batches are split to this size, so that the processes finish together.
_TAIL_BATCH_SIZE = 4
_RENDER_TIMEOUT_S = 600


class Runner:
    """A context manager that kills its processes on exit."""

    def __init__(
        self, database_url: str, settings: Settings, process_count: int | None = None
    ) -> None:
        self._settings, self.process_count = settings, process_count or get_cpu_count()
        self._pool = ProcessPool(1, _initialise_worker, database_url, settings)
        self._render_count = 0

    def start_worker(self, *, may_fork: bool = False) -> None:
        self._pool.start_process(may_fork=may_fork)

    def run_jobs(
        self,
        store: Store,
        incoming_steps: Iterable[list[Step]] = (),
        on_progress: Callable[[int], None] = lambda photograph_count: None,
    ) -> None:
        """Run `incoming_steps`, and then every ready step of `store` until none is left."""
        with store.write() as connection:
            # An interrupted run does not count as an attempt.
            job_queue.release_interrupted_jobs(connection)
        self._run_batches(store, map(_create_batches, incoming_steps), on_progress)
        while True:
            with store.read() as connection:
                ready_steps = job_queue.list_ready_jobs(connection, _STEP_PAGE_SIZE)
            if not ready_steps:
                return
            ready_batches = _create_batches(ready_steps, self.get_batch_size(len(ready_steps)))
            self._run_batches(store, iter([ready_batches]), on_progress)

    def get_batch_size(self, photograph_count: int) -> int:
        """Return a size that keeps every process busy to the end."""
        return choose_batch_size(photograph_count, min_batch_count=2 * self.process_count)

    def render_images(self, store: Store, render_requests: list[rendering.RenderRequest]) -> None:
        jobs = deque(split_into_chunks(render_requests, MAX_BATCH_SIZE))
        self._render_count += len(render_requests)
        self._grow_pool(self._render_count // _RENDERS_PER_PROCESS)
        if self._pool.size == 1:
            for job in jobs:
                rendering.render_images(store, job)
            return
        while jobs or self._pool.active_jobs:
            while jobs and self._pool.has_capacity:
                self._pool.submit(jobs.popleft(), _RENDER_TIMEOUT_S)
            if any(isinstance(result, WorkerLost) for _, result in self._pool.wait_for_results()):
                raise OpticDiscError("A process died while drawing. Run the command again.")

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grow_pool(self, target_size: int) -> None:
        self._pool.size = max(self._pool.size, min(self.process_count, target_size))

    def _run_batches(
        self, store: Store, source: Iterator[list[Batch]], on_progress: Callable[[int], None]
    ) -> None:
        """Consume `source` only as fast as the processes work, so that memory stays bounded."""
        pool = self._pool
        queue: deque[Batch] = deque()
        photograph_count = 0
        while True:
            while queue and pool.has_capacity:
                pool.submit(queue.popleft(), 2 * self._settings.step_time_limit_s)
            if len(queue) < pool.size and (new_batches := next(source, None)) is not None:
                queue.extend(new_batches)
                photograph_count += sum(len(batch.photograph_ids) for batch in new_batches)
                self._grow_pool(photograph_count // _PHOTOGRAPHS_PER_PROCESS)
                continue
            if len(queue) < pool.size:
                queue = deque(
                    replace(batch, photograph_ids=ids)
                    for batch in queue
                    for ids in split_into_chunks(batch.photograph_ids, _TAIL_BATCH_SIZE)
                )
            if not pool.active_jobs:
                return
            for batch, result in pool.wait_for_results():
                remaining_steps = (
                    _release_batch(store, batch) if isinstance(result, WorkerLost) else result
                )
                queue.extendleft(_create_batches(remaining_steps))
                remaining_ids = {step.photograph_id for step in remaining_steps}
                on_progress(len(set(batch.photograph_ids) - remaining_ids))


def _create_batches(steps: list[Step], size: int = MAX_BATCH_SIZE) -> list[Batch]:
    """Batch one step per photograph. A process runs all steps of its batch's photographs."""
    return list(group_into_batches({step.photograph_id: step for step in steps}.values(), size))


def _release_batch(store: Store, batch: Batch) -> list[Step]:
    """Return the steps of a crashed `batch`.

    Their attempt is counted, so each is retried alone, which isolates the cause of the crash.
    """
    with store.write() as connection:
        job_queue.release_crashed_jobs(connection, batch.photograph_ids)
        return job_queue.list_ready_jobs_for(connection, batch.photograph_ids)


def _initialise_worker(
    database_url: str, settings: Settings
) -> Callable[[Batch | list[rendering.RenderRequest]], list[Step]]:
    """Initialise a process of the pool, and return its job handler."""
    tune_process()
    # Log nothing: failures are stored, and a traceback might quote a patient's header.
    logging.disable()
    store = Store(database_url)
    store.disable_fsync()
    stages = StageRunner(store, settings)
    # Preload while the parent ingests the first files. An invalid model is reported by its stage.
    with suppress(ModelError):
        for name in ("locator", *METHODS):
            load_model(name, settings.models_dir)

    def run_job(job: Batch | list[rendering.RenderRequest]) -> list[Step]:
        # Not at start-up, when the parent may not yet have created the store.
        store.verify_identity()
        if not isinstance(job, Batch):
            rendering.render_images(store, job)
            return []
        # Return unfinished steps at this deadline, well before the pool's timeout.
        deadline_s = time.monotonic() + settings.step_time_limit_s / 2
        while True:
            with store.read() as connection:
                ready_steps = job_queue.list_ready_jobs_for(connection, job.photograph_ids)
            if not ready_steps:
                return []
            for batch in group_into_batches(ready_steps):
                if time.monotonic() > deadline_s:
                    return ready_steps
                stages.run_step(batch.name, batch.photograph_ids)

    return run_job
