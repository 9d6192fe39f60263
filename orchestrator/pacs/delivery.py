"""Sending the outbox to one destination by C-STORE."""

import logging
import time
from collections import deque
from functools import partial
from typing import Any

from pydicom import uid
from pynetdicom import build_context
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from opticdisc.orchestrator.pacs import objects, scheduling
from opticdisc.orchestrator.pacs.client import Client, NodeUnavailableError
from opticdisc.orchestrator.pacs.peers import Destination, TlsConfig
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.store import decisions, outbox
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store
from opticdisc.shared.store.job_queue import Lease

log = logging.getLogger(__name__)

_MIN_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 15.0
_FULL_SCAN_INTERVAL_S = 600.0
# A decision with a lower id may be committed later, so each poll also covers the ids of the last
# few polls.
_LOOKBACK_POLL_COUNT = 5
# C-STORE cannot be undone, so a new destination gets the last day's results and not the archive.
_BACKFILL_S = 24 * 3600
# Limits the backoff of a result that awaits `settle` to 80 s.
_MAX_CONFLICT_ATTEMPTS = 4
# Results for each association.
_BATCH_SIZE = 25
_TRANSFER_SYNTAXES: list[str] = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
# PS3.7 annex C. Some archives return it for a resent object; our UIDs never collide with theirs.
_DUPLICATE_INSTANCE = 0x0111


class Delivery:
    """One per destination, each in its own thread, so that an unreachable one blocks no other.

    Of two orchestrators, the one that holds the destination's lease sends. The other is on standby.
    """

    def __init__(
        self,
        store: Store,
        destination: Destination,
        ae_title: str,
        tls: TlsConfig,
        review_wait_s: float,
        since: float | None = None,
    ) -> None:
        self._since = since
        self._store, self._review_wait_s = store, review_wait_s
        self._name, self._client = destination.ae_title, Client(destination, ae_title, tls)
        self._newest_ids: deque[int] = deque(maxlen=_LOOKBACK_POLL_COUNT)
        self._next_scan_s = self._next_attempt_s = 0.0
        self._backoff_s = _MIN_BACKOFF_S
        self._rejected_kinds: set[str] = set()
        self._lease = Lease(store, f"deliver to {self._name}")
        self._has_logged_standby = False
        # The `time.monotonic` of the latest attempt to deliver a result.
        self.progress_time_s = 0.0

    def deliver_results(self) -> None:
        """Send all ready results, or as many as the destination accepts."""
        while self._send_next_batch() == _BATCH_SIZE:
            pass

    def _send_next_batch(self) -> int:
        self._update_outbox()
        if time.monotonic() < self._next_attempt_s or not outbox.list_pending_deliveries(
            self._store, self._name, 1
        ):
            return 0
        if not self._lease.acquire_lease():
            if not self._has_logged_standby:
                fields = {"destination": self._name}
                log.info("another orchestrator is delivering; standing by", extra=fields)
            self._has_logged_standby = True
            return 0
        try:
            # Read under the lease, since its previous holder may just have sent some.
            return self._send_batch(
                outbox.list_pending_deliveries(self._store, self._name, _BATCH_SIZE)
            )
        finally:
            self._lease.release_lease()

    def _send_batch(self, entries: list[outbox.PendingDelivery]) -> int:
        if not entries:
            return 0
        contexts = [build_context(x, _TRANSFER_SYNTAXES) for x in objects.SOP_CLASSES.values()]
        delivered_count = 0
        try:
            with self._client.open_association(contexts) as association:
                self._backoff_s = _MIN_BACKOFF_S
                for entry in entries:
                    if not (association.is_established and self._lease.acquire_lease()):
                        break
                    delivered_count += self._deliver_result(association, entry)
                    self.progress_time_s = time.monotonic()
        except NodeUnavailableError as error:
            self._record_outage(error.cause)
        return delivered_count

    def _update_outbox(self) -> None:
        if self._since is None:
            self._since = outbox.register_destination(self._store, self._name) - _BACKFILL_S
        enqueue_results = partial(
            scheduling.plan_deliveries,
            self._store,
            self._name,
            self._review_wait_s,
            since=self._since,
        )
        newest_id = decisions.get_latest_decision_id(self._store)
        if time.monotonic() >= self._next_scan_s:
            # Only a full scan finds a review that has exceeded `review_wait_s`.
            enqueue_results()
            self._next_scan_s = time.monotonic() + min(
                _FULL_SCAN_INTERVAL_S, max(self._review_wait_s / 4, _MIN_BACKOFF_S)
            )
        else:
            enqueue_results(self._newest_ids[0])
        self._newest_ids.append(newest_id)

    def _record_outage(self, failure: str) -> None:
        log.warning("destination is unavailable: %s", failure, extra={"destination": self._name})
        outbox.record_outage(self._store, self._name, failure)
        self._next_attempt_s = time.monotonic() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)

    def _deliver_result(self, association: Association, entry: outbox.PendingDelivery) -> bool:
        if outbox.has_patient_conflict(self._store, entry.photograph_id):
            # A report under a Patient ID that the PACS has corrected would create that patient.
            entry = entry._replace(attempts=min(entry.attempts, _MAX_CONFLICT_ATTEMPTS))
            failure = "two Patient IDs share a photograph; decide with `opticdisc settle`"
            outbox.postpone_delivery(self._store, self._name, entry, failure)
            return False
        try:
            report_data = issue_report_data(self._store, entry.photograph_id)
            if report_data is None:
                outbox.cancel_if_withheld(self._store, entry.photograph_id)
                # Otherwise it is being measured again, which is not a failure.
                outbox.postpone_delivery(self._store, self._name, entry._replace(attempts=0), "")
                return False
            if not (
                failure := self._send_datasets(association, objects.build_datasets(report_data))
            ):
                scheduling.confirm_delivery(
                    self._store, self._name, entry.photograph_id, report_data.version.number
                )
                return True
        except TRANSIENT_DATABASE_ERRORS:
            raise
        except Exception as error:  # One result that cannot be built must not stop the rest.
            failure = f"the result could not be made or sent ({get_error_name(error)})"
        fields = {"destination": self._name, "photograph_id": entry.photograph_id}
        log.warning("result is not delivered: %s", failure, extra=fields)
        outbox.postpone_delivery(self._store, self._name, entry, failure)
        return False

    def _send_datasets(self, association: Association, datasets: dict[str, Any]) -> str:
        """Return the failure, or "". A PACS that does not accept Segmentation is not a failure."""
        accepted = {context.abstract_syntax for context in association.accepted_contexts}
        rejected_kinds = {
            kind for kind, dataset in datasets.items() if dataset.SOPClassUID not in accepted
        }
        if rejected_kinds >= {"overlay", "report"}:
            return "it accepts neither Secondary Capture nor Comprehensive SR"
        for kind in rejected_kinds - self._rejected_kinds:
            log.warning("destination accepts no %s", kind, extra={"destination": self._name})
        self._rejected_kinds |= rejected_kinds
        failures = []
        for kind, dataset in datasets.items():
            if kind in rejected_kinds:
                continue
            status = association.send_c_store(dataset).get("Status")
            if status is None:
                return f"it broke off while the {kind} was sent"
            is_stored = code_to_category(status) in (STATUS_SUCCESS, STATUS_WARNING)
            if not (is_stored or status == _DUPLICATE_INSTANCE):
                failures.append(f"it refused the {kind} with status {status:04X}")
        return "; ".join(failures)
