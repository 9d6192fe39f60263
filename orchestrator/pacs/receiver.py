"""The DICOM SCP for C-ECHO, C-STORE and storage commitment."""

import logging
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from opticdisc.orchestrator.addresses import is_loopback, report_bind_error
from opticdisc.orchestrator.pacs.client import MAX_PDU_BYTES
from opticdisc.orchestrator.pacs.commitment import COMMITMENT_CLASS, CommitmentService
from opticdisc.orchestrator.pacs.peers import AllowedCaller, TlsConfig, configure_socket
from opticdisc.orchestrator.pacs.storage import OUT_OF_RESOURCES, ObjectStorage, may_be_photograph
from opticdisc.shared.broker.steps import BACKLOG, LIVE
from opticdisc.shared.errors import OpticDiscError, StallError
from opticdisc.shared.images.dicom_pixels import TRANSFER_SYNTAXES
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, describe_outage

log = logging.getLogger(__name__)

# A PACS forwards whole studies. Rejecting its reports and scans would make it retry indefinitely,
# so every storage class is accepted, and intake skips them.
_config.UNRESTRICTED_STORAGE_SERVICE = True

# PS3.8 9.3.4: rejected permanently, by the service user, calling AE title not recognised.
_UNKNOWN_CALLER = (1, 1, 3)
_REJECTED_TRANSIENT = 2
MAX_ASSOCIATIONS = 16
# Rejections stop counting as a stall once no sender has tried for this long.
_REJECTION_TTL_S = 600


@dataclass(frozen=True, kw_only=True)
class _Rejections:
    """Consecutive transient rejections, with no object stored in between."""

    first_at_s: float
    last_at_s: float
    cause: str


class Receiver:
    def __init__(
        self,
        storage: ObjectStorage,
        *,
        host: str,
        port: int,
        ae_title: str,
        callers: Sequence[AllowedCaller],
        tls: TlsConfig,
        commitment: CommitmentService | None = None,
    ) -> None:
        if not (callers or is_loopback(host)):
            raise OpticDiscError(
                f"Listening on {host} needs a list of allowed callers. "
                "Name each with --allow, as in --allow PACS@10.0.0.5."
            )
        self._storage, self._intake = storage, storage.intake
        self._callers, self._commitment = callers, commitment
        self._address, self._tls_context = (host, port), tls.create_server_context()
        self._rejections: _Rejections | None = None
        self._ae = AE(ae_title)
        self._ae.network_timeout = self._intake.settings.stall_after_s
        self._ae.add_supported_context(Verification)
        if commitment:
            self._ae.add_supported_context(COMMITMENT_CLASS, scu_role=True, scp_role=False)
        self._ae.require_calling_aet = [caller.ae_title for caller in callers]
        self._ae.maximum_associations = MAX_ASSOCIATIONS
        self._ae.maximum_pdu_size = MAX_PDU_BYTES

    def start(self) -> None:
        handlers: Any = [
            (evt.EVT_CONN_OPEN, configure_socket),
            (evt.EVT_REQUESTED, self._authorize_caller),
            (evt.EVT_REJECTED, self._record_association_limit),
            (evt.EVT_DATA_RECV, self._storage.discard_if_too_large),
            (evt.EVT_C_STORE, self._handle_c_store),
        ]
        if self._commitment:
            handlers.append((evt.EVT_N_ACTION, self._commitment.handle_n_action))
        if self._tls_context:
            handlers.append((evt.EVT_CONN_OPEN, _log_tls_failures))
        with report_bind_error(*self._address, "--dicom-port"):
            self._ae.start_server(
                self._address, block=False, ssl_context=self._tls_context, evt_handlers=handlers
            )

    def shutdown(self) -> None:
        # An abort would wait for a sender that is stalled in the middle of a PDU.
        for association in self._ae.active_associations:
            with suppress(OSError):
                if association.dul.socket and (connection := association.dul.socket.socket):
                    connection.shutdown(socket.SHUT_RDWR)
        self._ae.shutdown()

    def check_health(self) -> None:
        """Raise `StallError` if senders have been rejected for longer than `stall_after_s`."""
        if (rejections := self._rejections) is None:
            return
        now_s = time.monotonic()
        is_persistent = now_s - rejections.first_at_s > self._intake.settings.stall_after_s
        if is_persistent and now_s - rejections.last_at_s < _REJECTION_TTL_S:
            raise StallError(f"DICOM senders were turned away, because {rejections.cause}")

    def _record_rejection(self, cause: str) -> None:
        log.warning("the sender is asked to try again", extra={"cause": cause})
        now_s, previous = time.monotonic(), self._rejections
        is_consecutive = previous is not None and now_s - previous.last_at_s < _REJECTION_TTL_S
        first_at_s = previous.first_at_s if previous and is_consecutive else now_s
        self._rejections = _Rejections(first_at_s=first_at_s, last_at_s=now_s, cause=cause)

    def _record_association_limit(self, event: Any) -> None:
        if event.assoc.acceptor.primitive.result == _REJECTED_TRANSIENT:
            self._record_rejection(f"all {MAX_ASSOCIATIONS} associations were taken")

    def _authorize_caller(self, event: Any) -> None:
        peer = event.assoc.requestor
        title = peer.primitive.calling_ae_title
        if self._callers and not any(
            caller.matches(title, peer.address) for caller in self._callers
        ):
            log.warning("caller is not allowed", extra={"ae_title": title, "address": peer.address})
            event.assoc.acse.send_reject(*_UNKNOWN_CALLER)
            event.assoc.kill()
            return
        for context in peer.primitive.presentation_context_definition_list:
            _restrict_transfer_syntaxes(context)

    def _handle_c_store(self, event: Any) -> int:
        incoming_file = self._storage.read_object(event)
        originator = event.request.MoveOriginatorApplicationEntityTitle
        # What our own C-MOVE retrieves is an archive, and must not delay today's photographs.
        priority = BACKLOG if originator == self._ae.ae_title.strip() else LIVE
        try:
            if not self._intake.has_capacity(LIVE):
                self._record_rejection("the backlog was full")
                return OUT_OF_RESOURCES
            syntax = event.context.transfer_syntax
            status = self._storage.store_object(incoming_file, syntax, priority)
        except TRANSIENT_DATABASE_ERRORS as error:
            self._record_rejection(describe_outage(error))
            return OUT_OF_RESOURCES
        except Exception as error:
            log.exception("cannot store an object")
            self._record_rejection(f"storing failed with {get_error_name(error)}")
            return OUT_OF_RESOURCES
        self._rejections = None
        return status


def _restrict_transfer_syntaxes(context: Any) -> None:
    """Edit a proposed context, since pynetdicom accepts the first syntax of any storage class."""
    context.transfer_syntax.sort(key=lambda syntax: syntax not in TRANSFER_SYNTAXES)
    sop_class = context.abstract_syntax
    is_decodable = any(syntax in TRANSFER_SYNTAXES for syntax in context.transfer_syntax)
    if not is_decodable and sop_class.keyword and may_be_photograph(SOPClassUID=sop_class):
        # Verification has only uncompressed syntaxes, so the result is "transfer syntaxes not
        # supported". The response names a context by its id alone.
        context.abstract_syntax = Verification


def _log_tls_failures(event: Any) -> None:
    def log_failure(cause: str) -> None:
        log.warning("TLS with a caller failed: %s", cause, extra={"address": event.address[0]})

    event.assoc.dul.socket.socket.on_failure = log_failure
