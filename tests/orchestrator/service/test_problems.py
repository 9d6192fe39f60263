"""The problems that `status` reports. The tests simulate the other processes."""

import json
import threading
import time

import pytest

from opticdisc.orchestrator.service import periodic_tasks
from opticdisc.orchestrator.service.problems import Cause, check_service_health
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.steps import BACKLOG, PREPARE, STEPS
from opticdisc.shared.store import job_queue, schema
from opticdisc.shared.store.database import Store
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg


@pytest.fixture
def service(tmp_path, database_url, broker_url):
    with Deployment(tmp_path, database_url, broker_url) as deployment:
        heartbeats.publish_heartbeat(
            deployment.app, heartbeats.NodeStatus(name="all", queues=STEPS, process_count=1)
        )
        yield deployment


def get_problems(service):
    problems = check_service_health(
        service.store, service.settings.broker_url, service.settings.stall_after_s
    )
    return {problem.cause: problem.text for problem in problems}


def add_waiting_photograph(service, waited_s, **options):
    service.ingest_files([("a.jpg", make_jpeg(0, 200))], BACKLOG, **options)
    with service.store.write() as connection:
        connection.execute(schema.jobs.update().values(created_at=schema.now() - waited_s))


def test_worker_of_an_earlier_release_is_reported(service):
    heartbeat = {"name": "old", "queues": STEPS, "processes": 1, "in_hand": {}, "faults": {}}
    with heartbeats.connect_to_broker(service.app) as redis:
        redis.set("opticdisc.present.old", json.dumps(heartbeat))

    assert get_problems(service)[Cause.STORE].startswith("old runs another release")


def test_long_wait_is_a_stall_only_without_progress(service):
    add_waiting_photograph(service, 50)
    assert get_problems(service) == {}

    add_waiting_photograph(service, 3600)
    assert "the workers take no message" in get_problems(service)[Cause.NO_PROGRESS]

    heartbeats.report_progress(service.app, PREPARE)
    assert get_problems(service) == {}


def test_stall_is_attributed_to_a_lock_or_a_lost_message(service, monkeypatch):
    monkeypatch.setattr(job_queue, "_LOCK_PROBE_TIMEOUT_S", 0.05)
    add_waiting_photograph(service, 61, publish=False)
    assert "messages are lost" in get_problems(service)[Cause.NO_PROGRESS]

    with Store(service.settings.database_url) as other_store, other_store.write() as connection:
        if not other_store.is_sqlite:
            connection.exec_driver_sql("LOCK TABLE work IN SHARE MODE")
        assert "keeps the store locked" in get_problems(service)[Cause.NO_PROGRESS]


def test_missing_or_stalled_orchestrator_is_reported(service):
    job_queue.mark_orchestrator_expected(service.store)
    assert get_problems(service).keys() == {Cause.NO_ORCHESTRATOR}

    heartbeats.publish_heartbeat(
        service.app, heartbeats.NodeStatus(name="one", faults={"watch": "it hangs"})
    )
    assert get_problems(service) == {
        Cause.DUTY: "The orchestrator's duty 'watch' is held up: it hangs."
    }


def test_failing_periodic_task_is_retried_and_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(periodic_tasks, "_RETRY_DELAY_S", 0)
    stop, faults = threading.Event(), []

    def run_once():
        faults.append(task.get_fault(60))
        if len(faults) < 3:
            raise OSError(5, "Input/output error")
        stop.set()

    task = periodic_tasks.PeriodicTask(name="watch", run_once=run_once, interval_s=0)
    task.run_forever(stop)

    assert faults == ["", *["it keeps failing with OSError 5; see the log"] * 2]
    assert task.get_fault(60) == ""
    assert caplog.messages.count("interrupted; trying again") == 1


def test_blocked_periodic_task_is_stalled_unless_it_reports_progress():
    stop, faults = threading.Event(), []

    def run_once():
        time.sleep(0.3)
        faults.append(task.get_fault(0.2))
        task.get_progress_time_s = time.monotonic
        faults.append(task.get_fault(0.2))
        stop.set()

    task = periodic_tasks.PeriodicTask(
        name="watch", run_once=run_once, interval_s=0, blocked_on="the share"
    )
    task.run_forever(stop)

    assert faults[0].endswith("s for the share")
    assert faults[1] == ""
