"""PostgreSQL connections that never block indefinitely.

A valid statement can take an hour, so there is no statement timeout. Instead, while the server
sends nothing, a second connection probes it: the server may be frozen, or a frozen process may
hold a lock. No state is kept in the session, so this also works behind PgBouncer.
"""

import selectors
import socket
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import psycopg
from psycopg.errors import ConnectionTimeout

_FIRST_PROBE_DELAY_S, _PROBE_INTERVAL_S = 2.0, 5.0
# No transaction of ours computes, so one that is idle for this long is frozen.
FROZEN_AFTER_S = 10.0
LOCK_TIMEOUT_S = 30.0

# The server's own `idle_in_transaction_session_timeout` would miss a client that froze halfway
# through sending an image.
_RELEASE_LOCKS = """
SELECT CASE wait_event_type WHEN 'Lock' THEN pg_cancel_backend(pid)
                            ELSE pg_terminate_backend(pid) END
FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user
  AND application_name = current_setting('application_name')
  AND CASE wait_event_type
      WHEN 'Lock' THEN state_change < now() - make_interval(secs => %(lock_timeout_s)s)
      WHEN 'Client' THEN state_change < now() - make_interval(secs => %(frozen_after_s)s)
          AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks WHERE NOT granted)
      END
"""


class BinaryCursor(psycopg.Cursor[Any]):
    """Reads in binary format: 3.3 ms of CPU for each MB of image, against 7.6 ms as text."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.format = psycopg.pq.Format.BINARY


class MonitoredConnection(psycopg.Connection[Any]):
    """Overrides psycopg's wait loop, which the test of a frozen server requires.

    With libpq's keepalives, `tcp_user_timeout` and `statement_timeout` at 1 to 2 s instead, a query
    still blocked after 12 s: the kernel of a frozen server keeps acknowledging packets.
    """

    # Called periodically while the server sends nothing. False aborts the wait.
    _is_server_alive: Callable[[], bool] = staticmethod(lambda: False)
    _first_probe_delay_s = _PROBE_INTERVAL_S
    _is_aborted = False

    @classmethod
    def open_connection(cls, *args: Any, **options: Any) -> Self:
        connect = partial(cls.connect, *args, **options, autocommit=True, prepare_threshold=None)
        connection = connect()
        connection._is_server_alive = partial(_probe_server, connect)
        connection._first_probe_delay_s = _FIRST_PROBE_DELAY_S
        # A pooler reports a fake process id. It assigns a different session to each transaction,
        # in which a prepared statement would be unknown.
        if connection.execute("SELECT pg_backend_pid()").fetchone() == (
            connection.info.backend_pid,
        ):
            connection.prepare_threshold = 5
        return connection

    def was_dropped(self) -> bool:
        """An idle connection is readable only after the server has closed it."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        try:
            return super().wait(self._monitor_wait(gen), *args, **options)
        except psycopg.OperationalError:
            if self._is_aborted:
                raise ConnectionTimeout("the server does not answer") from None
            raise

    def _monitor_wait(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes `generator` several times a second, with 0 if the socket is not ready."""
        ready, next_probe_s = None, time.monotonic() + self._first_probe_delay_s
        try:
            while True:
                if ready := (yield generator.send(ready)):
                    next_probe_s = time.monotonic() + self._first_probe_delay_s
                elif time.monotonic() > next_probe_s:
                    if not self._is_server_alive():
                        self._abort_connection()
                    next_probe_s = time.monotonic() + _PROBE_INTERVAL_S
        except StopIteration as stop:
            return stop.value

    def _abort_connection(self) -> None:
        """Shut the socket down, so that psycopg and SQLAlchemy handle it as a lost connection."""
        self._is_aborted = True
        with suppress(OSError), socket.fromfd(self.fileno(), socket.AF_INET, 0) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


def _probe_server(connect: Callable[[], MonitoredConnection]) -> bool:
    """Terminate our frozen lock holders, cancel long lock waits; return if the server responds."""
    try:
        with connect() as probe:
            limits = {"lock_timeout_s": LOCK_TIMEOUT_S, "frozen_after_s": FROZEN_AFTER_S}
            probe.execute(_RELEASE_LOCKS, limits)
    except psycopg.Error as error:
        # Any other error, such as "too many connections", is a response.
        return not isinstance(error, ConnectionTimeout)
    return True
