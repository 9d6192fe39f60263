"""The backup and restore of docs/operations.md, with work still queued."""

import subprocess

import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.service.reconciler import Reconciler, iter_queued_ids
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.steps import LIVE, PREPARE
from opticdisc.shared.store.schema import originals
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg


@pytest.fixture
def copy_store(request, program, tmp_path):
    def copy(url):
        backup = tmp_path / "backup"
        if url.startswith("sqlite"):
            command = [program("sqlite3"), sa.make_url(url).database, f"VACUUM INTO '{backup}'"]
            subprocess.run(command, check=True)
            return f"sqlite:///{backup}"
        server = request.getfixturevalue("postgres_server")
        new_url = server.create_database()
        old, new = (item.replace("+psycopg", "") for item in (url, new_url))
        dump = [server.bin_directory / "pg_dump", "--format=custom", f"--file={backup}", old]
        subprocess.run(dump, check=True)
        subprocess.run([server.bin_directory / "pg_restore", f"--dbname={new}", backup], check=True)
        return new_url

    return copy


def test_a_restored_store_needs_nothing_from_the_broker(
    tmp_path, database_url, broker_url, copy_store
):
    with Deployment(tmp_path, database_url, broker_url) as running:
        ids = running.ingest_files([("a.jpg", make_jpeg(0))], publish=False)
        restored_url = copy_store(database_url)

    with Deployment(tmp_path, restored_url, broker_url) as restored:
        reconciler = Reconciler(restored.store, restored.app, restored.settings)
        reconciler.reconcile_jobs()
        reconciler.reconcile_jobs()

        with heartbeats.connect_to_broker(restored.app) as redis:
            assert list(iter_queued_ids(redis, PREPARE, LIVE)) == ids
        assert restored.fetch_rows(sa.select(originals.c.data)) == [(make_jpeg(0),)]
        assert restored.ingest_files([("b.jpg", make_jpeg(1))]) > ids
