"""No transaction commits into a store that was deleted, replaced or migrated since it opened."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from opticdisc import migrations
from opticdisc.local import run
from opticdisc.orchestrator.service.metrics import StatusCollector
from opticdisc.orchestrator.service.periodic_tasks import _describe_error
from opticdisc.orchestrator.service.problems import Cause, check_service_health
from opticdisc.orchestrator.service.reconciler import Reconciler
from opticdisc.shared.broker.app import create_celery_app
from opticdisc.shared.broker.steps import PREPARE
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import (
    Store,
    StoreChangedError,
    get_property,
    get_run_store_url,
    open_store,
    set_property,
)
from opticdisc.workers.stages.driver import StageRunner
from opticdisc.workers.stages.prepare import PrepareStage
from tests.helpers import factories, local, review
from tests.helpers.clinic import Clinic, make_cached_jpeg, use_cached_measurements
from tests.helpers.servers import wait_until

SET_REVISION = sa.text("UPDATE alembic_version SET version_num = '9999'")


@pytest.fixture
def directory_store(tmp_path):
    with open_store(get_run_store_url(tmp_path / "out")) as store:
        yield store


def migrate_to_newer_release(url):
    with Store(url) as other_store, other_store.write() as connection:
        connection.execute(SET_REVISION)


def test_deleted_store_is_not_written_or_created_again(directory_store):
    directory_store.path.unlink()
    directory_store.engine.dispose()

    with pytest.raises(StoreChangedError, match="deleted, moved or replaced") as error:
        set_property(directory_store, "name", "value")

    assert not directory_store.path.exists()
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


def test_transaction_is_rolled_back_if_its_file_is_moved_meanwhile(directory_store, tmp_path):
    def write_while_moving():
        with directory_store.write() as connection:
            connection.execute(schema.properties.insert().values(name="name", value="value"))
            (tmp_path / "out").rename(tmp_path / "moved")

    with pytest.raises(StoreChangedError):
        write_while_moving()

    with open_store(get_run_store_url(tmp_path / "moved")) as moved_store:
        assert get_property(moved_store, "name") == ""


def test_page_rejects_decision_after_its_directory_is_made_again(directory_store, tmp_path):
    photograph_id = review.add_case(directory_store, 0)
    decision_id = review.get_current_result(directory_store, photograph_id).decision_id
    client = review.create_client(directory_store)
    shutil.rmtree(tmp_path / "out")

    with open_store(directory_store.url) as new_store:
        set_property(new_store, "name", "value")
        responses = [
            client.post(
                f"/api/photographs/{photograph_id}/decision",
                json={"decision_id": decision_id, "status": "ungradable"},
            ),
            # This one fails during authentication.
            client.get("/", params={"token": review.TOKEN}),
        ]
        directory_store.close()

        for response in responses:
            assert response.status_code == 503
            assert "deleted, moved or replaced" in response.text
        with open_store(new_store.url) as reopened_store:
            assert get_property(reopened_store, "name") == "value"


def test_run_fails_if_its_directory_is_made_again(tmp_path, monkeypatch):
    clinic = Clinic(tmp_path)
    clinic.write_input("a.jpg", make_cached_jpeg(0))

    def recreate_directory(*_):
        shutil.rmtree(clinic.output_directory)
        clinic.output_directory.mkdir()

    monkeypatch.setattr(run, "delete_expired_originals", recreate_directory)
    with use_cached_measurements(), pytest.raises(StoreChangedError):
        clinic.run_pipeline()


def test_database_with_another_secret_is_not_written(store):
    set_property(store, "secret", "of a new store")

    with pytest.raises(StoreChangedError, match="replaced"), store.write():
        pass


def test_worker_stores_nothing_after_a_migration(store, monkeypatch):
    (result,) = local.ingest_contents(store, make_cached_jpeg(0))

    def migrate_and_fail(stage, _):
        migrate_to_newer_release(store.url)
        return stage.make_failure("a result that must not be stored")

    monkeypatch.setattr(PrepareStage, "compute", migrate_and_fail)
    # The first fails as it commits, and the second as it claims.
    for _ in range(2):
        with pytest.raises(StoreChangedError, match="migrated"):
            StageRunner(store, Settings()).run_step(PREPARE, [result.photograph_id])

    assert factories.count_rows(store, schema.decisions) == 0
    assert factories.count_rows(store, schema.jobs) == 1


def test_idle_service_is_unhealthy_after_a_migration(store, broker_url):
    settings = Settings(database_url=store.url, broker_url=broker_url)
    reconciler = Reconciler(store, create_celery_app(settings), settings)
    migrate_to_newer_release(store.url)

    with pytest.raises(StoreChangedError) as error:
        reconciler.reconcile_jobs()
    (problem,) = check_service_health(store, broker_url, settings.stall_after_s)
    collector = StatusCollector(settings)
    with collector._store:
        gauges = {gauge.name: gauge.samples[0].value for gauge in collector.collect()}

    assert "migrated to another release" in _describe_error(error.value)
    assert (problem.cause, gauges["opticdisc_healthy"]) == (Cause.STORE, 0)


def test_migration_waits_for_a_transaction_in_progress(postgres_url, monkeypatch):
    count_lock_waits = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
    monkeypatch.setattr(migrations, "upgrade", lambda connection: connection.execute(SET_REVISION))

    with open_store(postgres_url) as store, ThreadPoolExecutor(1) as executor:
        with store.write() as connection:
            monkeypatch.setattr(migrations, "REVISIONS", [*migrations.REVISIONS, "9999"])
            migration = executor.submit(open_store, postgres_url, upgrade=True)
            wait_until(lambda: migration.done() or connection.scalar(count_lock_waits))
            assert not migration.done()
        migration.result().close()
