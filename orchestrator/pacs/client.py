"""Opening an association with a remote DICOM node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext

from opticdisc.orchestrator.pacs.peers import Destination, TlsConfig, configure_socket
from opticdisc.shared.errors import StallError

# pynetdicom would log every message and query, including patients' names.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False

_TIMEOUT_S = 30
MAX_PDU_BYTES = 2**17


class NodeUnavailableError(StallError):
    def __init__(self, node: Destination, cause: str) -> None:
        super().__init__(f"{node.ae_title} is unavailable: {cause}")
        self.cause = cause


class Client:
    """For one thread. `ae_title` is the calling AE title."""

    def __init__(
        self, node: Destination, ae_title: str, tls: TlsConfig, response_timeout_s: int = _TIMEOUT_S
    ) -> None:
        self.node, self.ae_title = node, ae_title
        # Of the current association.
        self._tls_failures: list[str] = []
        self._tls_args = None
        if node.uses_tls:
            self._tls_args = tls.create_client_context(self._tls_failures.append), node.host
        self._ae = AE(ae_title)
        self._ae.connection_timeout = self._ae.acse_timeout = _TIMEOUT_S
        self._ae.dimse_timeout = self._ae.network_timeout = response_timeout_s

    @contextmanager
    def open_association(
        self,
        contexts: list[PresentationContext],
        *,
        roles: Sequence[Any] = (),
        handlers: Sequence[Any] = (),
    ) -> Iterator[Association]:
        self._tls_failures.clear()
        try:
            association = self._ae.associate(
                self.node.host,
                self.node.port,
                contexts,
                self.node.ae_title,
                max_pdu=MAX_PDU_BYTES,
                ext_neg=list(roles),
                tls_args=self._tls_args,
                evt_handlers=[(evt.EVT_CONN_OPEN, configure_socket), *handlers],
            )
        except OSError:
            raise NodeUnavailableError(self.node, "its host name is unknown") from None
        if not association.is_established:
            cause = next(iter(self._tls_failures), _describe_association_failure(association))
            raise NodeUnavailableError(self.node, cause)
        try:
            yield association
        except BaseException:
            # A release would wait for the operation in progress.
            association.abort()
            raise
        association.release()


def _describe_association_failure(association: Association) -> str:
    if association.is_rejected:
        return "it rejects the association; check both AE titles there"
    if association.rejected_contexts:
        return "it accepts none of the proposed SOP classes"
    return "it does not answer; check its address, its port and TLS"
