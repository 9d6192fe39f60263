"""The SCP of the Storage Commitment Push Model (PS3.4 annex J)."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset
from pynetdicom import build_context, build_role
from pynetdicom.association import Association

from opticdisc.orchestrator.pacs.client import Client, NodeUnavailableError
from opticdisc.orchestrator.pacs.storage import SUCCESS
from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.errors import StallError
from opticdisc.shared.store import instances
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.instances import StoredInstance

log = logging.getLogger(__name__)

COMMITMENT_CLASS, _COMMITMENT_INSTANCE = "1.2.840.10008.1.20.1", "1.2.840.10008.1.20.1.1"
_REQUEST_ACTION = _ALL_COMMITTED_EVENT = 1
_FAILURES_EXIST_EVENT = 2
# PS3.7 annex C. The first three are also values of Failure Reason.
_PROCESSING_FAILURE, _NO_SUCH_INSTANCE, _CLASS_INSTANCE_CONFLICT = 0x0110, 0x0112, 0x0119
_INVALID_ARGUMENT, _NO_SUCH_ACTION, _RESOURCE_LIMITATION = 0x0115, 0x0123, 0x0213
_MAX_PENDING_REQUESTS = 1000
# Many requesters release their association right after the N-ACTION response.
_RELEASE_WAIT_S = 0.5
_REQUEST_TTL_S = 3600


@dataclass(frozen=True, kw_only=True, eq=False)
class _Request:
    association: Association
    ae_title: str
    transaction_uid: str
    # Pairs of SOP Class UID and SOP Instance UID.
    references: list[tuple[str, str]]
    received_at_s: float


class CommitmentService:
    """Pending requests are kept in memory: without a report, a requester keeps its objects."""

    def __init__(self, store: Store, clients: Sequence[Client]) -> None:
        self._store = store
        self._clients = {client.node.ae_title: client for client in clients}
        self._requests: list[_Request] = []

    def handle_n_action(self, event: Any) -> tuple[int, None]:
        if event.action_type != _REQUEST_ACTION:
            return _NO_SUCH_ACTION, None
        if len(self._requests) >= _MAX_PENDING_REQUESTS:
            return _RESOURCE_LIMITATION, None
        try:
            request = _Request(
                association=event.assoc,
                ae_title=event.assoc.requestor.ae_title,
                transaction_uid=str(event.action_information.TransactionUID or ""),
                references=[
                    (str(item.ReferencedSOPClassUID), str(item.ReferencedSOPInstanceUID))
                    for item in event.action_information.ReferencedSOPSequence
                ],
                received_at_s=time.monotonic(),
            )
        except Exception:  # pydicom raises many types for a malformed dataset.
            return _INVALID_ARGUMENT, None
        if not (request.transaction_uid and request.references):
            return _INVALID_ARGUMENT, None
        self._requests.append(request)
        return SUCCESS, None

    def send_reports(self) -> None:
        """Answer the pending requests. Raise `StallError` if some requester is unreachable."""
        errors: dict[str, StallError] = {}
        for request in list(self._requests):
            age_s = time.monotonic() - request.received_at_s
            if age_s > _REQUEST_TTL_S:
                log.warning("commitment request expired", extra={"ae_title": request.ae_title})
                self._requests.remove(request)
            elif age_s > _RELEASE_WAIT_S and request.ae_title not in errors:
                try:
                    self._send_report(request)
                    self._requests.remove(request)
                except StallError as error:
                    errors[request.ae_title] = error
        if errors:
            raise StallError("; ".join(map(str, errors.values())))

    def _send_report(self, request: _Request) -> None:
        report = _build_report(self._store, request)
        # A new association is preferred, since the requester may be using its own for C-STORE.
        error = StallError(
            f"{request.ae_title} requested storage commitment, and its address is unknown; "
            f"add --commit-to {request.ae_title}@HOST:PORT"
        )
        if client := self._clients.get(request.ae_title):
            contexts = [build_context(COMMITMENT_CLASS)]
            roles = [build_role(COMMITMENT_CLASS, scp_role=True)]
            try:
                with client.open_association(contexts, roles=roles) as association:
                    if _send_event_report(association, report):
                        return
                error = NodeUnavailableError(client.node, "it did not confirm the report")
            except NodeUnavailableError as unavailable:
                error = unavailable
        if not _send_event_report(request.association, report):
            raise error


def _send_event_report(association: Association, report: Dataset) -> bool:
    """Return whether the peer responded. Resending would not change a failure status."""
    event_type = _FAILURES_EXIST_EVENT if "FailedSOPSequence" in report else _ALL_COMMITTED_EVENT
    # RuntimeError means that the association has ended.
    with suppress(RuntimeError):
        status, _ = association.send_n_event_report(
            report, event_type, COMMITMENT_CLASS, _COMMITMENT_INSTANCE
        )
        return "Status" in status
    return False


def _build_report(store: Store, request: _Request) -> Dataset:
    stored = instances.list_instances(store, [uid for _, uid in request.references])
    # Of photographs that share a UID, the request is about the one that was sent last.
    latest = {instance.sop_instance_uid: instance for instance in stored}
    report = Dataset()
    report.TransactionUID = request.transaction_uid
    for sop_class, sop_instance in request.references:
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, sop_instance
        if failure_reason := _get_failure_reason(latest.get(sop_instance), sop_class):
            item.FailureReason = failure_reason
        keyword = "FailedSOPSequence" if failure_reason else "ReferencedSOPSequence"
        report.setdefault(keyword, []).value.append(item)
    return report


def _get_failure_reason(instance: StoredInstance | None, sop_class: str) -> int | None:
    if instance is None:
        return _NO_SUCH_INSTANCE
    if instance.get_attribute("SOPClassUID") != sop_class:
        return _CLASS_INSTANCE_CONFLICT
    return _PROCESSING_FAILURE if instance.status in (FAILED, SKIPPED) else None
