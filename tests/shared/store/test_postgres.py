"""A PostgreSQL server that is frozen, restarted, locked, pooled or in a legacy encoding."""

import socket
import struct
import subprocess

import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.addresses import is_listening
from opticdisc.shared.store import postgres, schema
from opticdisc.shared.store.database import (
    TRANSIENT_DATABASE_ERRORS,
    StoreError,
    acquire_advisory_lock,
    describe_database_error,
    describe_outage,
    get_database_time,
    open_store,
)
from tests.helpers.servers import find_free_port, wait_until

LOCK_ID = 7


@pytest.fixture
def store(postgres_url, monkeypatch):
    for name in ("_FIRST_PROBE_DELAY_S", "_PROBE_INTERVAL_S", "FROZEN_AFTER_S"):
        monkeypatch.setattr(postgres, name, 0.2)
    with open_store(f"{postgres_url}?connect_timeout=2") as store:
        yield store


def test_frozen_server_times_out_and_is_usable_after_it_resumes(store, postgres_server):
    with postgres_server.suspend_server(), pytest.raises(TRANSIENT_DATABASE_ERRORS) as raised:
        store.get_secret()

    assert "does not answer" in describe_database_error(raised.value)
    assert store.get_secret()


def test_long_statement_does_not_time_out(store):
    with store.read() as connection:
        assert connection.scalar(sa.text("SELECT 1 FROM pg_sleep(1)")) == 1


@pytest.mark.parametrize("is_sending", [False, True], ids=["idle", "halfway through a message"])
def test_frozen_lock_holder_is_terminated(store, is_sending):
    def freeze_with_the_lock():
        with store.write() as holder:
            acquire_advisory_lock(holder, LOCK_ID)
            if is_sending:
                fileno = holder.connection.driver_connection.fileno()
                with socket.fromfd(fileno, socket.AF_INET, 0) as duplicate:
                    duplicate.sendall(b"Q" + struct.pack("!I", 1000) + b"SELECT")
            with store.write() as waiter:
                acquire_advisory_lock(waiter, LOCK_ID)
                waiter.execute(schema.properties.insert().values(name="waiter", value=""))

    with pytest.raises(TRANSIENT_DATABASE_ERRORS):
        freeze_with_the_lock()

    with store.read() as connection:
        assert "waiter" in connection.scalars(sa.select(schema.properties.c.name)).all()


def test_wait_for_another_programs_lock_times_out_without_terminating_it(
    store, postgres_server, monkeypatch
):
    monkeypatch.setattr(postgres, "LOCK_TIMEOUT_S", 0.6)
    with (
        postgres_server.connect(store.engine.url.database) as other_connection,
        other_connection.transaction(),
    ):
        other_connection.execute("LOCK TABLE properties")
        with pytest.raises(TRANSIENT_DATABASE_ERRORS) as raised:
            store.get_secret()
        assert other_connection.execute("SELECT 1").fetchone() == (1,)

    assert "keeps the store locked" in describe_outage(raised.value)


def test_dropped_idle_connection_is_replaced_transparently(store, postgres_server):
    secret = store.get_secret()
    with postgres_server.connect() as other_connection:
        query = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE datname = %s"
        other_connection.execute(query, [store.engine.url.database])

    assert store.get_secret() == secret


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_non_utf8_database_is_rejected(postgres_server, postgres_url, encoding):
    name = encoding.lower()
    with postgres_server.connect() as other_connection:
        other_connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")

    with pytest.raises(StoreError, match=f"encoding is {encoding}"):
        open_store(f"{postgres_url.rpartition('/')[0]}/{name}", upgrade=True)


def test_store_works_behind_pgbouncer_in_transaction_mode(program, postgres_server, postgres_url):
    port, config_path = find_free_port(), postgres_server.directory / "pgbouncer.ini"
    config_path.write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres_server.port} user=opticdisc\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\n"
    )
    url = postgres_url.replace(f":{postgres_server.port}/", f":{port}/")
    command = [program("pgbouncer"), "--quiet", config_path]

    with subprocess.Popen(command, **postgres_server.run_as) as pooler:
        try:
            wait_until(lambda: is_listening(port), description="PgBouncer")
            with open_store(url) as first, open_store(url) as second:
                for store in [first, second] * 10:
                    with store.write() as connection:
                        assert get_database_time(connection) > 0
        finally:
            pooler.kill()
