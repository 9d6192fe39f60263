"""Remote DICOM nodes: allowed callers, destinations, and the TLS configuration for both."""

import ipaddress
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.tls import describe_tls_error

DEFAULT_AE_TITLE = "OPTICDISC"
_AE_TITLE = r"(?P<title>[!-?A-\[\]-~](?:[ -?A-\[\]-~]{0,14}[!-?A-\[\]-~])?)"
_DESTINATION = re.compile(
    rf"(?P<tls>tls://)?{_AE_TITLE}@(?:\[(?P<ipv6>[\da-fA-F:]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{{1,5}})"
)
_CALLER = re.compile(rf"{_AE_TITLE}(?:@(?P<network>\S+))?")


def validate_ae_title(title: str) -> str:
    if not re.fullmatch(_AE_TITLE, title):
        raise OpticDiscError(
            f"{title!r} is no AE title. Give 1 to 16 ASCII characters, without \\ or @."
        )
    return title


@dataclass(frozen=True, kw_only=True)
class Destination:
    ae_title: str
    host: str
    port: int
    uses_tls: bool = False

    @classmethod
    def parse(cls, text: str) -> Destination:
        match = _DESTINATION.fullmatch(text.strip())
        if not match or not 0 < int(match["port"]) < 2**16:
            raise OpticDiscError(
                f"{text!r} is no destination. Write it as PACS@host:104 or tls://PACS@host:2762, "
                "with an AE title of up to 16 characters."
            )
        return cls(
            ae_title=match["title"],
            host=match["host"] or match["ipv6"],
            port=int(match["port"]),
            uses_tls=bool(match["tls"]),
        )


@dataclass(frozen=True, kw_only=True)
class AllowedCaller:
    ae_title: str
    # None allows any address.
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None = None

    @classmethod
    def parse(cls, text: str) -> AllowedCaller:
        try:
            if not (match := _CALLER.fullmatch(text.strip())):
                raise ValueError
            network = ipaddress.ip_network(match["network"]) if match["network"] else None
        except ValueError:
            raise OpticDiscError(
                f"{text!r} is no caller. Write it as PACS, PACS@10.0.0.5 or PACS@10.0.0.0/24, "
                "with an AE title of up to 16 characters."
            ) from None
        return cls(ae_title=match["title"], network=network)

    def matches(self, ae_title: str, address: str) -> bool:
        origin = ipaddress.ip_address(address)
        origin = getattr(origin, "ipv4_mapped", None) or origin
        return ae_title.strip() == self.ae_title and (not self.network or origin in self.network)


class _ReportingSocket(ssl.SSLSocket):
    """Passes TLS failures to `on_failure`. pynetdicom catches them and reports only an abort."""

    on_failure: Callable[[str], None] = staticmethod(lambda cause: None)

    def do_handshake(self, block: bool = False) -> None:
        with self._report_failure():
            super().do_handshake(block)

    def read(self, *args: Any, **options: Any) -> Any:
        # A deferred handshake fails here, as does a TLS 1.3 client whose certificate is rejected.
        with self._report_failure():
            return super().read(*args, **options)

    def send(self, *args: Any, **options: Any) -> int:
        try:
            return super().send(*args, **options)
        except ssl.SSLEOFError, ConnectionError:
            # The peer has closed the connection, and may first have sent an alert with the reason.
            with suppress(OSError):
                self.read()
            raise

    @contextmanager
    def _report_failure(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            options = {"ca_option": "--tls-authority", "cert_option": "--tls-certificate"}
            if cause := describe_tls_error(error, **options):
                self.on_failure(cause)
            raise


class _DicomContext(ssl.SSLContext):
    sslsocket_class = _ReportingSocket
    on_failure: Callable[[str], None] = staticmethod(lambda cause: None)

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        # pynetdicom would do the handshake in its accept loop, where a silent caller blocks others.
        options["do_handshake_on_connect"] = not options["server_side"]
        connection: Any = super().wrap_socket(*args, **options)
        connection.on_failure = self.on_failure
        return connection


@dataclass(frozen=True, kw_only=True)
class TlsConfig:
    """PEM files. With `authority`, callers must present a certificate that it signed."""

    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    def create_server_context(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        # Not the default context, which would trust callers with any public certificate.
        context = self._create_context(ssl.PROTOCOL_TLS_SERVER)
        if self.authority:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def create_client_context(self, on_failure: Callable[[str], None]) -> ssl.SSLContext:
        """`on_failure` receives the cause of each TLS failure, in pynetdicom's thread."""
        context = self._create_context(ssl.PROTOCOL_TLS_CLIENT)
        context.on_failure = on_failure
        if not self.authority:
            context.load_default_certs()
        return context

    def _create_context(self, protocol: int) -> _DicomContext:
        context = _DicomContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            if self.certificate:
                # Without `password`, OpenSSL would prompt for one at the terminal.
                context.load_cert_chain(self.certificate, self.key, password="")
            if self.authority:
                context.load_verify_locations(self.authority)
        except OSError as error:
            raise OpticDiscError(
                f"The TLS files cannot be used ({error.strerror}). Give a PEM certificate, its "
                "unencrypted key, and the PEM certificate of the authority."
            ) from None
        return context


def configure_socket(event: Any) -> None:
    connection = event.assoc.dul.socket.socket
    # Nagle's algorithm would delay each small DICOM message by 40 ms.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # pynetdicom's own timeout applies only between PDUs. Within one, it would block indefinitely.
    connection.settimeout(event.assoc.network_timeout)
