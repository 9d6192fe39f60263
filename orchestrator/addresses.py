"""Listening addresses and ports."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from opticdisc.shared.errors import OpticDiscError

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def report_bind_error(host: str, port: int, option: str) -> Iterator[None]:
    """Convert a failure to bind into an error that names the `option` to change."""
    try:
        yield
    except OSError as error:
        raise OpticDiscError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with {option}."
        ) from None


def choose_port(requested_port: int | None, default_port: int, option: str) -> int:
    """Return the requested loopback port; else the default, or any free port if that is in use."""
    with report_bind_error(LOOPBACK, requested_port or default_port, option):
        try:
            probe = socket.create_server((LOOPBACK, requested_port or default_port))
        except OSError:
            if requested_port:
                raise
            probe = socket.create_server((LOOPBACK, 0))
    with probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
