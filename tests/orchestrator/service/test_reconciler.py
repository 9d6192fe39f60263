"""The reconciler, on a real store and broker. The tests simulate the workers."""

import pytest
import sqlalchemy as sa
from kombu.exceptions import OperationalError

from opticdisc.orchestrator.service.reconciler import Reconciler, iter_queued_ids
from opticdisc.orchestrator.service.retention import delete_expired_originals
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.connection import get_queue_key
from opticdisc.shared.broker.steps import BACKLOG, FUSION, LIVE, PREPARE, STEPS, Step
from opticdisc.shared.store import job_queue, schema
from opticdisc.shared.store.database import Store
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg

QUEUE_LIMIT = 20


def make_small_files(seeds):
    return [(f"{seed}.jpg", make_jpeg(seed, 200)) for seed in seeds]


def get_queued_ids(service, step=PREPARE, priority=LIVE):
    with heartbeats.connect_to_broker(service.app) as redis:
        return sorted(iter_queued_ids(redis, step, priority))


def claim_jobs(service, ids, *, age_s):
    with service.store.write() as connection:
        job_queue.claim_jobs(connection, PREPARE, ids)
        claimed = schema.jobs.update().where(schema.jobs.c.photograph_id.in_(ids))
        connection.execute(claimed.values(started_at=schema.now() - age_s))


def get_attempts(service):
    return [
        row.attempts for row in service.fetch_rows(schema.jobs.select().order_by("photograph_id"))
    ]


@pytest.fixture
def service(tmp_path, database_url, broker_url):
    with Deployment(
        tmp_path, database_url, broker_url, backlog_limit_photographs=QUEUE_LIMIT
    ) as deployment:
        yield deployment


@pytest.fixture
def reconciler(service):
    with Store(service.settings.database_url) as store:
        yield Reconciler(store, service.app, service.settings)


def test_long_queued_job_is_not_published_twice(service, reconciler):
    ids = service.ingest_files(make_small_files(range(5)))
    with service.store.write() as connection:
        connection.execute(schema.jobs.update().values(created_at=schema.now() - 3 * 86_400))

    for _ in range(4):
        reconciler.reconcile_jobs()

    assert get_queued_ids(service) == ids


def test_only_a_lost_message_is_republished_and_only_once(service, reconciler):
    published = service.ingest_files(make_small_files([0, 1]))
    lost = service.ingest_files(make_small_files([2]), publish=False)

    reconciler.reconcile_jobs()
    assert get_queued_ids(service) == published  # Its message might still be in flight.
    for _ in range(3):
        reconciler.reconcile_jobs()

    assert get_queued_ids(service) == published + lost


def test_fusion_is_not_published_while_a_method_is_pending(service, reconciler):
    waiting, ready = service.ingest_files(make_small_files([0, 1]), publish=False)
    with service.store.write() as connection:
        job_queue.cancel_jobs(connection, [waiting, ready])
        pending = [(waiting, "sc"), (waiting, FUSION), (ready, FUSION)]
        job_queue.enqueue_jobs(
            connection, [Step(photograph_id=id_, name=name) for id_, name in pending]
        )

    reconciler.reconcile_jobs()
    reconciler.reconcile_jobs()

    assert (get_queued_ids(service, "sc"), get_queued_ids(service, FUSION)) == ([waiting], [ready])


def test_backlog_is_published_up_to_the_limit_and_does_not_delay_live_jobs(service, reconciler):
    backlog = service.ingest_files(make_small_files(range(2 * QUEUE_LIMIT)), BACKLOG, publish=False)
    live = service.ingest_files(make_small_files([99]), publish=False)

    for _ in range(5):
        reconciler.reconcile_jobs()

    assert get_queued_ids(service, priority=BACKLOG) == backlog[:QUEUE_LIMIT]
    with service.app.connection_for_read() as connection:
        assert connection.default_channel.basic_get(PREPARE, no_ack=True).payload[0] == [live]


def test_abandoned_jobs_are_republished_singly_and_cost_an_attempt(service, reconciler):
    *abandoned, running = service.ingest_files(make_small_files(range(3)), publish=False)
    claim_jobs(service, abandoned, age_s=60)
    claim_jobs(service, [running], age_s=5)

    reconciler.reconcile_jobs()

    assert get_queued_ids(service) == abandoned
    assert get_attempts(service) == [1, 1, 1]
    with heartbeats.connect_to_broker(service.app) as redis:
        assert redis.llen(get_queue_key(PREPARE, LIVE)) == 2


def test_slow_job_in_a_workers_heartbeat_is_not_released(service, reconciler):
    slow, abandoned = service.ingest_files(make_small_files(range(2)), publish=False)
    claim_jobs(service, [slow, abandoned], age_s=60)
    worker = heartbeats.NodeStatus(name="busy", queues=STEPS, active_jobs={PREPARE: [slow]})
    heartbeats.publish_heartbeat(service.app, worker)

    reconciler.reconcile_jobs()

    assert get_queued_ids(service) == [abandoned]


def test_broker_outage_costs_no_attempt_but_a_later_crash_does(service, reconciler, redis_server):
    ids = service.ingest_files(make_small_files([0]), publish=False)
    redis_server.stop()
    with pytest.raises(OperationalError):
        reconciler.reconcile_jobs()
    redis_server.start()
    claim_jobs(service, ids, age_s=60)

    reconciler.reconcile_jobs()
    assert get_attempts(service) == [0]

    reconciler._outage_ended_at -= 120
    claim_jobs(service, ids, age_s=60)
    reconciler.reconcile_jobs()
    assert get_attempts(service) == [1]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_store_restart_between_two_passes_costs_no_attempt(service, reconciler, postgres_server):
    ids = service.ingest_files(make_small_files([0]), publish=False)
    reconciler.reconcile_jobs()
    claim_jobs(service, ids, age_s=60)

    postgres_server.restart()
    reconciler.reconcile_jobs()

    assert (get_attempts(service), get_queued_ids(service)) == ([0], ids)


def test_originals_expire_unless_recent_unfinished_or_in_conflict(service):
    old, recent, unfinished, conflict = service.ingest_files(
        make_small_files(range(4)), publish=False
    )
    with service.store.write() as connection:
        job_queue.cancel_jobs(connection, [old, recent, conflict])
        aged = schema.originals.update().where(schema.originals.c.photograph_id != recent)
        connection.execute(aged.values(stored_at=schema.now() - 31 * 86_400))
        conflicting = schema.photographs.update().where(schema.photographs.c.id == conflict)
        connection.execute(conflicting.values(conflicts_with=old))

    assert delete_expired_originals(service.store, keep_days=30) == 1

    remaining = service.fetch_rows(sa.select(schema.originals.c.photograph_id))
    assert {row.photograph_id for row in remaining} == {recent, unfinished, conflict}
