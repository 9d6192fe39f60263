"""Enqueuing failed jobs again."""

from dataclasses import dataclass, replace

from opticdisc.shared.broker.steps import (
    BACKLOG,
    FUSION,
    LIVE,
    MAX_BATCH_SIZE,
    MAX_LIVE_FILES,
    Step,
    split_into_chunks,
)
from opticdisc.shared.store import files, job_queue, photographs, segmentations
from opticdisc.shared.store.database import Store


@dataclass(frozen=True, kw_only=True)
class RetryResult:
    steps: list[Step]
    # The number of failures without a stored original: it expired, or intake rejected the file.
    missing_original_count: int


def retry_failures(store: Store) -> RetryResult:
    """Enqueue failed photographs and failed methods. UID conflicts need manual resolution."""
    with store.read() as connection:
        photograph_ids = photographs.list_failed_ids(connection)
        method_failures = segmentations.list_failed_methods(connection)
        missing_count = files.count_failed_at_intake(connection)
    priority = LIVE if len(photograph_ids) + len(method_failures) <= MAX_LIVE_FILES else BACKLOG

    steps: list[Step] = []
    for batch_ids in split_into_chunks(photograph_ids, MAX_BATCH_SIZE):
        with store.write() as connection:
            for photograph_id in batch_ids:
                steps += job_queue.restart_photograph(connection, photograph_id, priority)
    missing_count += len(photograph_ids) - len(steps)

    for batch in split_into_chunks(method_failures, MAX_BATCH_SIZE):
        method_steps = [
            Step(photograph_id=failure.photograph_id, name=failure.method, priority=priority)
            for failure in batch
        ]
        fusion_steps = {
            Step(photograph_id=failure.photograph_id, name=FUSION, priority=priority)
            for failure in batch
        }
        with store.write() as connection:
            job_queue.enqueue_jobs(connection, [*method_steps, *fusion_steps])
        steps += method_steps
    # A step with `attempts` above 0 gets its own message, since it may crash its worker.
    retry_steps = [replace(step, attempts=1) for step in steps]
    return RetryResult(steps=retry_steps, missing_original_count=missing_count)
