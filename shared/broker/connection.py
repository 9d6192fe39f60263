"""Connecting to the broker's Redis. Celery is not imported, so that `status` starts faster."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.transport.redis import Channel
from kombu.utils.url import parse_url
from redis import RedisError

from opticdisc.shared.broker.steps import BACKLOG, LIVE
from opticdisc.shared.errors import OpticDiscError, StallError
from opticdisc.shared.tls import describe_tls_error

TRANSIENT_BROKER_ERRORS = (OperationalError, RedisError, OSError)

TRANSPORT_OPTIONS = {
    "priority_steps": [LIVE, BACKLOG],
    # Acknowledge in memory. If an acknowledgement in Redis times out, kombu never frees the
    # message's prefetch slot, and the worker receives no further task.
    "ack_emulation": False,
    "socket_timeout": 5,
    "socket_connect_timeout": 5,
}


class BrokerTlsError(StallError, OperationalError):
    """A TLS failure. Like any broker outage it is retried, since a certificate can be replaced."""


def find_tls_error(connection: Connection, error: BaseException | None) -> BrokerTlsError | None:
    """Return the TLS failure that caused `error`, if any. redis-py and kombu both wrap it."""
    while connection.ssl and error:
        if defect := _describe_tls_defect(error):
            return BrokerTlsError(f"The broker at {connection.host} cannot be used: {defect}.")
        error = error.__cause__ or error.__context__
    return None


def _describe_tls_defect(error: BaseException) -> str | None:
    cert_option = "ssl_certfile and ssl_keyfile in OPTICDISC_BROKER_URL"
    match error:
        case FileNotFoundError() | PermissionError() | IsADirectoryError():
            return (
                f"a TLS file in OPTICDISC_BROKER_URL cannot be read ({error.strerror}); "
                "check the paths and permissions of ssl_ca_certs, ssl_certfile and ssl_keyfile"
            )
        # In TLS 1.3 a server rejects a client after the handshake. If our first write fails, its
        # alert is never read.
        case ConnectionResetError() | BrokenPipeError() | ssl.SSLEOFError():
            return (
                "it closes the TLS connection at once; if it requires a TLS certificate from us, "
                f"give a valid one with {cert_option}"
            )
    return describe_tls_error(
        error, ca_option="ssl_ca_certs in OPTICDISC_BROKER_URL", cert_option=cert_option
    )


def validate_broker_url(url: str) -> None:
    if not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise OpticDiscError(
            "OPTICDISC_BROKER_URL is not a URL of Redis. Write it as redis://host:6379/0."
        )


def get_tls_options(url: str) -> dict[str, Any] | bool:
    """Return kombu's `ssl` options, or False unless `url` is rediss://."""
    if not url.startswith("rediss://"):
        return False
    # By default, kombu accepts any certificate, and Flower does not read the URL's options.
    defaults = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    return defaults | parse_url(url).get("ssl", {})


@contextmanager
def connect_to_redis(url: str) -> Iterator[Any]:
    """Yield a Redis client. A failure to connect is raised without a retry."""
    validate_broker_url(url)
    with Connection(
        url, ssl=get_tls_options(url), transport_options=TRANSPORT_OPTIONS
    ) as connection:
        try:
            connection.ensure_connection(max_retries=0)
        except TRANSIENT_BROKER_ERRORS as error:
            if tls_error := find_tls_error(connection, error):
                raise tls_error from error
            raise
        yield connection.default_channel.client


def get_queue_key(step: str, priority: int) -> str:
    """Return the key of the Redis list that holds the messages of `step` at `priority`."""
    return f"{step}{Channel.sep}{priority}" if priority else step
