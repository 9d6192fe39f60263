"""Retrieving the photographs of a study that the store lacks, by C-GET or C-MOVE."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pynetdicom import AllStoragePresentationContexts, build_context, build_role, evt

from opticdisc.orchestrator.intake.incoming import DICOM
from opticdisc.orchestrator.pacs import query
from opticdisc.orchestrator.pacs.client import Client, NodeUnavailableError
from opticdisc.orchestrator.pacs.query import RequestRefusedError, Series, Study
from opticdisc.orchestrator.pacs.storage import (
    OUT_OF_RESOURCES,
    SUCCESS,
    ObjectStorage,
    build_dataset,
    may_be_photograph,
    to_file_name,
)
from opticdisc.shared.broker.steps import BACKLOG
from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.images.dicom_pixels import TRANSFER_SYNTAXES
from opticdisc.shared.store import erasure, instances

_MOVE_CLASS, _GET_CLASS = "1.2.840.10008.5.1.4.1.2.2.2", "1.2.840.10008.5.1.4.1.2.2.3"
_MOVE_DESTINATION_UNKNOWN = 0xA801
# An archive may have to load a study from slow storage before its first response.
RESPONSE_TIMEOUT_S = 300
# The backlog is checked before each request.
_MAX_INSTANCES_PER_REQUEST = 16
# An association has 128 presentation contexts, of which C-GET and C-MOVE take one each.
_MAX_CLASSES = 126 // len(TRANSFER_SYNTAXES)
_STORED = "stored"


@dataclass(kw_only=True)
class RetrievalCounts:
    retrieved: int = 0
    known: int = 0
    skipped: int = 0
    unreadable: int = 0
    # The number of studies that were not retrieved in full, by cause.
    failures: Counter[str] = field(default_factory=Counter)


class Retriever:
    """The store is the only record of progress, so an interrupted retrieval can be repeated."""

    def __init__(
        self,
        client: Client,
        storage: ObjectStorage,
        wait_for_capacity: Callable[[], object],
        *,
        can_get: bool = True,
        can_move: bool,
    ) -> None:
        """`wait_for_capacity` is called repeatedly while the backlog is full.

        `can_move` means that a receiver with the client's AE title writes to the same store.
        """
        self._client, self._storage, self._wait_for_capacity = client, storage, wait_for_capacity
        self._store = storage.intake.store
        self._models = [_GET_CLASS] * can_get + [_MOVE_CLASS] * can_move

    def retrieve_study(self, study: Study, counts: RetrievalCounts) -> None:
        """Add the outcome to `counts`. Raise if the PACS or the store is unavailable."""
        try:
            all_series = query.find_series(self._client, study)
        except RequestRefusedError as error:
            counts.failures[str(error)] += 1
            return
        causes = [
            cause for series in all_series if (cause := self._retrieve_series(series, counts))
        ]
        counts.failures.update(causes[:1])

    def _retrieve_series(self, series: Series, counts: RetrievalCounts) -> str:
        """Return why some instance did not arrive, or ""."""
        statuses = self._get_statuses(series.study, list(series.sop_classes))
        missing_uids = [uid for uid in series.sop_classes if statuses.get(uid, FAILED) == FAILED]
        counts.known += len(series.sop_classes) - len(missing_uids)
        cause = ""
        while missing_uids:
            request_size = min(self._get_capacity(), _MAX_INSTANCES_PER_REQUEST)
            uids, missing_uids = missing_uids[:request_size], missing_uids[request_size:]
            failure = self._request_instances(series, uids)
            # A PACS may list a study under another Patient ID than its objects have.
            statuses = self._get_statuses(series.study, uids, any_patient=not failure)
            arrived = Counter(statuses.values())
            counts.retrieved += arrived[_STORED]
            counts.skipped += arrived[SKIPPED]
            counts.unreadable += arrived[FAILED]
            if arrived.total() < len(uids):
                cause = failure or "it reported success, but the objects are not in this store"
        return cause

    def _get_capacity(self) -> int:
        while min(capacity := self._storage.intake.get_remaining_capacity(BACKLOG)) <= 0:
            self._wait_for_capacity()
        return capacity[0]

    def _get_statuses(
        self, study: Study, uids: Sequence[str], *, any_patient: bool = False
    ) -> dict[str, str]:
        """Return `_STORED`, `SKIPPED` or `FAILED` for each of `uids` that the store knows."""
        rejected = instances.get_rejected_statuses(self._store, DICOM, [*map(to_file_name, uids)])
        statuses = {uid: rejected[name] for uid in uids if (name := to_file_name(uid)) in rejected}
        for instance in instances.list_instances(self._store, uids):
            # Under another Patient ID, the PACS has corrected it since.
            if any_patient or study.has_patient_id(instance.get_attribute("PatientID")):
                needs_original = instance.status == FAILED and not instance.has_original
                statuses[instance.sop_instance_uid] = FAILED if needs_original else _STORED
        with self._store.read() as connection:
            for uid in uids if erasure.has_tombstones(connection) else ():
                digests = erasure.hash_image_identity("", uid, study.patient_id)[1:]
                if erasure.find_tombstones(connection, digests):
                    statuses[uid] = SKIPPED
        return statuses

    def _request_instances(self, series: Series, uids: list[str]) -> str:
        """Return the failure that the PACS reported, or ""."""
        identifier = build_dataset(
            {
                "QueryRetrieveLevel": "IMAGE",
                "StudyInstanceUID": series.study.uid,
                "SeriesInstanceUID": series.uid,
                "SOPInstanceUID": "\\".join(uids),
            }
        )
        sop_classes = _choose_classes(series, uids) if _GET_CLASS in self._models else []
        # With one context for each syntax, the PACS need not transcode, which may be lossy.
        contexts = [build_context(model) for model in self._models] + [
            build_context(sop_class, syntax)
            for sop_class in sop_classes
            for syntax in TRANSFER_SYNTAXES
        ]
        errors: list[Exception] = []

        def handle_c_store(event: Any) -> int:
            try:
                incoming_file = self._storage.read_object(event)
                syntax = event.context.transfer_syntax
                return self._storage.store_object(incoming_file, syntax, BACKLOG)
            except Exception as error:  # pynetdicom would only log it.
                errors.append(error)
                return OUT_OF_RESOURCES

        ae_title = self._client.ae_title
        with self._client.open_association(
            contexts,
            roles=[build_role(sop_class, scp_role=True) for sop_class in sop_classes],
            handlers=[
                (evt.EVT_DATA_RECV, self._storage.discard_if_too_large),
                (evt.EVT_C_STORE, handle_c_store),
            ],
        ) as association:
            accepted = {context.abstract_syntax for context in association.accepted_contexts}
            if _GET_CLASS in accepted:
                operation, responses = "C-GET", association.send_c_get(identifier, _GET_CLASS)
            elif _MOVE_CLASS in accepted:
                operation = "C-MOVE"
                responses = association.send_c_move(identifier, ae_title, _MOVE_CLASS)
            else:
                raise NodeUnavailableError(
                    self._client.node, "it accepts no C-GET, and C-MOVE needs --dicom-port"
                )
            status = [response.get("Status") for response, _ in responses][-1]
        if errors:
            raise errors[0]
        if status == _MOVE_DESTINATION_UNKNOWN:
            raise NodeUnavailableError(
                self._client.node, f"it does not know the C-MOVE destination {ae_title}; add it"
            )
        if status is None:
            return f"it aborted a {operation}"
        return "" if status == SUCCESS else f"it answered a {operation} with status {status:04X}"


def _choose_classes(series: Series, uids: Sequence[str]) -> list[str]:
    sop_classes = {series.sop_classes[uid] for uid in uids}
    if "" in sop_classes:
        sop_classes = sop_classes - {""} | set(_list_photograph_classes())
    return sorted(sop_classes)[:_MAX_CLASSES]


@cache
def _list_photograph_classes() -> list[str]:
    sop_classes = filter(None, (x.abstract_syntax for x in AllStoragePresentationContexts))
    return [uid for uid in sop_classes if uid.keyword and may_be_photograph(SOPClassUID=uid)]
