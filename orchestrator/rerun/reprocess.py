"""Running one method again on the stored crops, as after retraining it.

The remaining work is derived from the results' model versions, so an interrupted run resumes.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from opticdisc.orchestrator.intake.incoming import RUN, UPLOAD
from opticdisc.orchestrator.rerun.changes import DecisionChanges
from opticdisc.shared.broker.steps import BACKLOG, FUSION, Step, split_into_chunks
from opticdisc.shared.store import bulk, job_queue, photographs
from opticdisc.shared.store.bulk import Selection
from opticdisc.shared.store.database import Store

# Queued work counts towards the backlog limit that pauses intake, so it is added in batches.
_MAX_QUEUED = 512
_BATCH_SIZE = 64
_POLL_INTERVAL_S = 0.1
_PAGE_SIZE = 2000


@dataclass(frozen=True, kw_only=True)
class ReprocessingJob:
    store: Store
    method: str
    selection: Selection
    # Photographs whose newest result has this version are skipped. None skips nothing.
    model_version: str | None

    def count_photographs(self) -> int:
        return sum(len(self._list_stale_ids(ids)) for ids in self._list_pages())

    def enqueue_batches(self) -> Iterator[list[Step]]:
        """Insert the jobs one batch at a time, and yield each batch's ready steps."""
        stale_ids = (id_ for ids in self._list_pages() for id_ in self._list_stale_ids(ids))
        for batch in split_into_chunks(stale_ids, _BATCH_SIZE):
            method_steps, fusion_steps = (
                [Step(photograph_id=id_, name=name, priority=BACKLOG) for id_ in batch]
                for name in (self.method, FUSION)
            )
            with self.store.write() as connection:
                job_queue.enqueue_jobs(connection, method_steps + fusion_steps)
            yield method_steps

    def _list_pages(self) -> list[range]:
        return bulk.list_id_ranges(self.store, _PAGE_SIZE)

    def _list_stale_ids(self, ids: range) -> list[int]:
        return bulk.list_stale_photograph_ids(
            self.store, ids, self.selection, self.method, self.model_version
        )


def is_run_store(store: Store) -> bool:
    """Return whether `store` belongs to `run`, in which case a service uses a different one."""
    return photographs.get_latest_source(store, other_than=UPLOAD) == RUN


def publish_and_wait(
    store: Store,
    batches: Iterable[list[Step]],
    send: Callable[[list[Step]], object],
    sleep: Callable[[float], None],
    on_progress: Callable[[int], None],
) -> None:
    """Publish `batches` at the rate at which the workers finish them, and wait for the last."""
    queued_ids: list[int] = []

    def wait_for_queue(max_queued: int) -> None:
        while len(queued_ids) > max_queued:
            sleep(_POLL_INTERVAL_S)
            with store.read() as connection:
                unfinished_ids = job_queue.list_unfinished_photographs(connection, queued_ids)
            on_progress(len(queued_ids) - len(unfinished_ids))
            queued_ids[:] = unfinished_ids

    for steps in batches:
        send(steps)
        queued_ids += [step.photograph_id for step in steps]
        wait_for_queue(_MAX_QUEUED - _BATCH_SIZE)
    wait_for_queue(0)


def get_changes_since(store: Store, decision_id: int) -> DecisionChanges:
    """Compare the cascade's decisions after `decision_id` with those that they replaced."""
    changes = DecisionChanges()
    for ids in bulk.list_id_ranges(store, _PAGE_SIZE):
        if old_and_new := bulk.get_replaced_decisions(store, ids, decision_id):
            changes += DecisionChanges.from_batches(*old_and_new)
    return changes
