"""Revisions, and the stores of earlier releases.

Each release keeps a store in tests/stores, made by: python -m tests.stores.make
"""

import gzip
import re
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

import opticdisc
from opticdisc import migrations
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import Store, StoreError, open_store
from tests.helpers.local import list_file_results, read_results_csv, run_cli, run_pending_jobs

RELEASES = sorted(Path(__file__).parents[2].glob("stores/*/opticdisc.db.gz"))


def upgraded_to(url, revision):
    with Store(url, binary=False) as store, store.write() as connection:
        migrations.upgrade(connection, revision)


def describe_schema(url):
    with Store(url, binary=False) as store:
        inspector = sa.inspect(store.engine)
        kinds = ("columns", "pk_constraint", "foreign_keys", "unique_constraints", "indexes")
        return {
            (table, kind): re.sub(
                " at 0x[0-9a-f]+", "", repr(getattr(inspector, f"get_{kind}")(table))
            )
            for table in schema.metadata.tables
            for kind in kinds
        }


def test_the_revisions_build_the_same_store_as_the_schema(database_url):
    upgraded_to(database_url, "head")
    by_revisions = describe_schema(database_url)
    with open_store(database_url) as store:
        assert len(store.get_secret()) == 64
        with store.write() as connection:
            schema.metadata.drop_all(connection)
            connection.execute(sa.text("DROP TABLE alembic_version"))

    open_store(database_url).close()

    assert describe_schema(database_url) == by_revisions


def test_the_revisions_are_named_in_their_order():
    script = ScriptDirectory.from_config(migrations.build_alembic_config(None))

    assert [item.revision for item in script.walk_revisions()][::-1] == migrations.REVISIONS


def test_an_older_store_names_migrate_which_keeps_its_queued_work(database_url, monkeypatch):
    upgraded_to(database_url, migrations.REVISIONS[0])
    with Store(database_url) as store, store.write() as connection:
        connection.execute(
            sa.text("INSERT INTO photographs (identity, arrived_at) VALUES ('a', 0)")
        )
        connection.execute(
            sa.text("INSERT INTO work (photograph_id, step, created_at) VALUES (1, 'prepare', 0)")
        )
    monkeypatch.setenv("OPTICDISC_DATABASE_URL", database_url)

    with pytest.raises(StoreError, match="opticdisc migrate"):
        open_store(database_url)
    run_cli("migrate")

    with open_store(database_url) as store, store.read() as connection:
        assert connection.scalars(sa.select(schema.jobs.c.step)).all() == ["prepare"]


def test_an_upgrade_marks_the_failures_that_advised_a_retry(database_url):
    upgraded_to(database_url, "0002")
    add = sa.text(
        "INSERT INTO decisions (photograph_id, created_at, status, reason)"
        " VALUES (1, 0, 'failed', :reason)"
    )
    with Store(database_url) as store, store.write() as connection:
        connection.execute(
            sa.text("INSERT INTO photographs (identity, arrived_at) VALUES ('a', 0)")
        )
        for reason in ("prepare failed (KeyError); try `opticdisc retry`", "it is cut short"):
            connection.execute(add, {"reason": reason})

    with open_store(database_url, upgrade=True) as store, store.read() as connection:
        marks = sa.select(schema.decisions.c.is_retryable).order_by(schema.decisions.c.id)
        assert connection.scalars(marks).all() == [True, False]


def test_a_store_of_a_newer_release_is_not_modified(sqlite_url):
    with open_store(sqlite_url) as store, store.write() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(StoreError, match="newer"):
        open_store(sqlite_url, upgrade=True)


def test_a_failed_transaction_leaves_nothing(store):
    def half_done():
        with store.write() as connection:
            for _ in range(2):
                connection.execute(schema.photographs.insert().values(identity="twice"))

    with pytest.raises(sa.exc.IntegrityError):
        half_done()

    with store.read() as connection:
        assert connection.execute(schema.photographs.select()).all() == []


def test_a_store_is_readable_only_by_its_owner(sqlite_url, tmp_path):
    open_store(sqlite_url).close()

    assert (tmp_path / "opticdisc.db").stat().st_mode & 0o077 == 0


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("OPTICDISC_MAX_ATTEMPTS", "many")

    with pytest.raises(OpticDiscError, match="OPTICDISC_MAX_ATTEMPTS"):
        load_settings()


def test_a_url_of_another_database_is_rejected_without_showing_its_password():
    with pytest.raises(StoreError, match="SQLite or PostgreSQL") as error:
        open_store("mysql://ann:secret@localhost/eyes")

    assert "secret" not in str(error.value)


def test_this_release_keeps_a_store():
    assert opticdisc.__version__ in [path.parent.name for path in RELEASES]


@pytest.mark.parametrize("packed", RELEASES, ids=lambda path: path.parent.name)
def test_the_store_of_a_release_opens_whole(packed, tmp_path):
    with gzip.open(packed) as source, (tmp_path / "opticdisc.db").open("wb") as target:
        shutil.copyfileobj(source, target)
    expected = read_results_csv(packed.parent)

    run_cli("export", "--out", tmp_path)

    rows = read_results_csv(tmp_path)
    assert [{name: row[name] for name in expected[0]} for row in rows] == expected
    assert all((tmp_path / row["mask"]).is_file() for row in rows if row["cdr"])
    with open_store(f"sqlite:///{tmp_path / 'opticdisc.db'}") as store:
        assert list_file_results(store)[-1].result.status == "pending"
        run_pending_jobs(store)
        assert list_file_results(store)[-1].result.cdr is not None

    run_cli("fuse", "--run", tmp_path, "--policy", "paper")

    automatic = [row for row in read_results_csv(tmp_path) if row["cdr"] and not row["reviewed_by"]]
    assert {row["policy"] for row in automatic} == {"paper"}
    assert [row for row in read_results_csv(tmp_path) if row["reviewed_by"]] == [
        row for row in rows if row["reviewed_by"]
    ]


def test_an_old_sqlite_is_named_before_anything_is_written(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 31, 1))

    with pytest.raises(OpticDiscError, match=r"needs 3\.35"):
        open_store(sqlite_url)

    assert list(tmp_path.iterdir()) == []
