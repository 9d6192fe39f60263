"""Retrieving a patient's earlier visits when a live photograph of theirs arrives."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.pacs import query
from opticdisc.orchestrator.pacs.client import Client
from opticdisc.orchestrator.pacs.query import RequestRefusedError, StudyFilter
from opticdisc.orchestrator.pacs.retrieval import RetrievalCounts, Retriever
from opticdisc.orchestrator.pacs.storage import ObjectStorage
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.errors import StallError
from opticdisc.shared.store import database, instances, outbox
from opticdisc.shared.store.instances import LivePhotograph

log = logging.getLogger(__name__)

_BACKFILL_S = 24 * 3600
_BATCH_SIZE = 100
_CAPACITY_POLL_INTERVAL_S = 1.0
_MIN_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 5.0, 3600.0
# After this many failed attempts, a patient is left until their next photograph.
_MAX_ATTEMPTS = 12


class _Retry(NamedTuple):
    attempt_count: int
    due_at_s: float
    cause: str


class Prefetcher:
    """Retrieved photographs are backlog, so they cause no further retrieval."""

    def __init__(
        self,
        client: Client,
        intake: Intake,
        publish_steps: Callable[[Sequence[Step]], object],
        *,
        can_move: bool,
    ) -> None:
        self._client, self._store = client, intake.store
        storage = ObjectStorage(intake, publish_steps)
        self._retriever = Retriever(client, storage, self._wait_for_capacity, can_move=can_move)
        self._name = f"pull from {client.node.ae_title}"
        self._arrived_since: float | None = None
        # The latest photograph that was attempted. The stored cursor stays before any retry.
        self._last_id = 0
        self._retries: dict[int, _Retry] = {}
        self.progress_time_s = 0.0

    def retrieve_earlier_visits(self) -> None:
        """Raise `StallError` while some patient's visits await a retry."""
        if self._arrived_since is None:
            self._last_id = int(database.get_property(self._store, self._name) or 0)
            self._arrived_since = outbox.register_destination(self._store, self._name) - _BACKFILL_S
        causes: dict[StudyFilter, str] = {}
        for photograph in self._list_photographs(self._last_id, _BATCH_SIZE):
            if (study_filter := _build_filter(photograph)) not in causes:
                causes[study_filter] = self._retrieve_studies(study_filter)
            self._record_attempt(photograph.id, causes[study_filter])
        for id_ in [id_ for id_, x in self._retries.items() if x.due_at_s <= time.monotonic()]:
            # Read again, since the patient may have been corrected or erased.
            current = [x for x in self._list_photographs(id_ - 1, 1) if x.id == id_]
            cause = self._retrieve_studies(_build_filter(current[0])) if current else ""
            self._record_attempt(id_, cause)
        if retry := next(iter(self._retries.values()), None):
            raise StallError(f"earlier visits were not retrieved, because {retry.cause}")

    def _list_photographs(self, after_id: int, limit: int) -> list[LivePhotograph]:
        return instances.list_live_photographs(
            self._store, after_id=after_id, arrived_since=self._arrived_since or 0, limit=limit
        )

    def _retrieve_studies(self, study_filter: StudyFilter) -> str:
        """Return the cause of a failure, or ""."""
        counts = RetrievalCounts()
        try:
            studies = query.find_studies(self._client, study_filter).studies
        except RequestRefusedError as error:
            return str(error)
        for study in studies:
            self._retriever.retrieve_study(study, counts)
            self.progress_time_s = time.monotonic()
        self.progress_time_s = time.monotonic()
        return next(iter(counts.failures), "")

    def _record_attempt(self, photograph_id: int, cause: str) -> None:
        previous = self._retries.pop(photograph_id, None)
        attempt_count = previous.attempt_count + 1 if previous else 1
        if cause:
            fields = {"photograph_id": photograph_id, "attempt": attempt_count}
            log.warning("earlier visits were not retrieved: %s", cause, extra=fields)
        if cause and attempt_count < _MAX_ATTEMPTS:
            delay_s = min(_MIN_RETRY_DELAY_S * 2 ** (attempt_count - 1), _MAX_RETRY_DELAY_S)
            self._retries[photograph_id] = _Retry(attempt_count, time.monotonic() + delay_s, cause)
        self._last_id = max(self._last_id, photograph_id)
        cursor = min([self._last_id, *(id_ - 1 for id_ in self._retries)])
        database.set_property(self._store, self._name, str(cursor))

    def _wait_for_capacity(self) -> None:
        time.sleep(_CAPACITY_POLL_INTERVAL_S)
        # A backlog that does not shrink is reported as a problem of the workers.
        self.progress_time_s = time.monotonic()


def _build_filter(photograph: LivePhotograph) -> StudyFilter:
    # The photograph's own day is left out, since the PACS may still be forwarding that study.
    day = photograph.acquisition_date
    until = day - timedelta(days=1) if day else None
    return StudyFilter(patient_id=photograph.issued_id, issuer=photograph.issuer, until=until)
