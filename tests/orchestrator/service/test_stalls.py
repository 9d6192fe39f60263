"""Stalls of a service of real processes: it reports each cause, and recovers."""

import shutil
import signal
import time
from contextlib import contextmanager

import httpx
import pytest
import sqlalchemy as sa

from opticdisc.orchestrator.addresses import is_listening
from opticdisc.orchestrator.service.problems import Cause, check_service_health
from opticdisc.shared.store import schema
from tests.helpers.deployment import Deployment, list_pool_processes
from tests.helpers.photographs import generate_copies, make_jpeg
from tests.helpers.servers import Redis, find_free_port, suspend_processes, wait_until

STALL_AFTER_S = 2
# Longer than the Redis client's socket timeout.
REDIS_STALL_S = 6
FILES = generate_copies([make_jpeg(0)], 1000)


@pytest.fixture(scope="module")
def service(tmp_path_factory, postgres_server, program):
    """Its worker spawns its pool, as on macOS."""
    program("redis-server")
    directory = tmp_path_factory.mktemp("stalls")
    for name in ("watched", "models"):
        (directory / name).mkdir()
    settings = {"stall_after_s": STALL_AFTER_S, "models_dir": directory / "models"}
    with (
        Redis() as redis,
        Deployment(
            directory, postgres_server.create_database(), redis.url, **settings
        ) as deployment,
    ):
        deployment.redis, deployment.metrics_port = redis, find_free_port()
        deployment.worker = deployment.start(
            "worker", "--concurrency=1", faults="use_spawn_start_method"
        )
        deployment.start(
            "orchestrate",
            "--watch",
            directory / "watched",
            "--metrics-port",
            deployment.metrics_port,
        )
        wait_until(lambda: is_listening(deployment.metrics_port), timeout_s=120)
        deployment.wait_for_workers(1)
        yield deployment


def submit_photographs(service, count=1):
    service.ingest_files([next(FILES) for _ in range(count)], batch_size=1)


def get_problems(service):
    problems = check_service_health(service.store, service.settings.broker_url, STALL_AFTER_S)
    return {problem.cause: problem.text for problem in problems}


def wait_for_problem(service, cause):
    return wait_until(lambda: get_problems(service).get(cause), description=cause, interval_s=0.2)


def fetch_metrics(service):
    return httpx.get(f"http://127.0.0.1:{service.metrics_port}/metrics", timeout=60).text


@contextmanager
def expect_recovery(service):
    yield
    service.wait_until_idle()
    assert service.worker.poll() is None
    assert (
        service.count_rows(schema.current_decisions, schema.current_decisions.c.method.is_(None))
        == 0
    )


def test_spawned_pool_measures_photographs(service):
    with expect_recovery(service):
        submit_photographs(service)

    assert service.count_rows(schema.current_decisions) > 0
    assert any(
        "spawn" in " ".join(process.cmdline()) for process in list_pool_processes(service.worker)
    )
    wait_until(lambda: not get_problems(service))


def test_worker_recovers_after_redis_freezes_during_a_task(service):
    with expect_recovery(service):
        with service.store.write() as connection:
            # Blocks the first task until Redis is frozen, so that it is acknowledged only then.
            connection.exec_driver_sql("LOCK TABLE preparations")
            submit_photographs(service, 3)
            wait_until(
                lambda: service.count_rows(schema.jobs, schema.jobs.c.started_at.is_not(None))
            )
            service.redis.process.send_signal(signal.SIGSTOP)
        time.sleep(REDIS_STALL_S)
        service.redis.process.send_signal(signal.SIGCONT)


def test_no_progress_is_unhealthy_although_every_process_is_alive(service):
    with expect_recovery(service), suspend_processes(*list_pool_processes(service.worker)):
        submit_photographs(service)

        assert "Photographs wait for prepare" in wait_for_problem(service, Cause.NO_PROGRESS)
        metrics = fetch_metrics(service)
        assert 'opticdisc_problem{cause="no_progress"} 1' in metrics
        assert "opticdisc_healthy 0" in metrics

    assert Cause.NO_PROGRESS not in get_problems(service)


def test_full_redis_is_reported_and_the_worker_recovers(service):
    with expect_recovery(service), service.redis.create_client() as client:
        client.config_set("maxmemory", 1)
        try:
            submit_photographs(service)
            assert "Redis is full" in get_problems(service)[Cause.BROKER]
            assert get_problems(service).keys() == {Cause.BROKER}
            # A new connection has to write, to declare its queues.
            client.client_kill_filter(_type="pubsub")
            client.client_kill_filter(_type="normal")
            time.sleep(1.5)
        finally:
            client.config_set("maxmemory", 0)


def test_missing_watched_directory_and_models_are_reported_until_restored(service):
    directories = [service.directory / name for name in ("watched", "models")]
    with expect_recovery(service):
        for directory in directories:
            shutil.rmtree(directory)
        submit_photographs(service)
        try:
            assert "watched folder cannot be read" in wait_for_problem(service, Cause.DUTY)
            assert "OPTICDISC_MODELS_DIR" in wait_for_problem(service, Cause.WORKER_FAULT)
            assert service.count_rows(schema.jobs) == 1
        finally:
            for directory in directories:
                directory.mkdir()

    wait_until(lambda: Cause.DUTY not in get_problems(service))


def test_photograph_on_a_cpu_throttled_machine_is_measured_at_its_first_attempt(
    tmp_path, sqlite_url, broker_url
):
    settings = {"step_time_limit_s": 2, "max_attempts": 1}
    with Deployment(tmp_path, sqlite_url, broker_url, **settings) as service:
        service.start("worker", "--concurrency=1", faults="throttle_cpu", THROTTLE_S="5")
        service.wait_for_workers(1)
        submit_photographs(service)
        service.wait_until_idle()

        assert (
            service.fetch_rows(sa.select(schema.current_decisions.c.method))[0].method is not None
        )
        assert "overran" not in service.read_log()
