"""The short form of benchmarks/faults.py."""

import pytest

from benchmarks.faults import FAULTS, run_fault_schedule, write_files
from opticdisc.orchestrator.service.reconciler import RECONCILE_INTERVAL_S
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.store.schema import jobs
from tests.helpers.deployment import Deployment
from tests.helpers.servers import wait_until


@pytest.fixture
def service(tmp_path, postgres_url, broker_url):
    with Deployment(tmp_path, postgres_url, broker_url, step_time_limit_s=3) as deployment:
        yield deployment


def test_no_result_is_lost_duplicated_or_changed_when_any_component_is_killed_or_stalls(
    service, redis_server, postgres_server
):
    paths = write_files(service.directory / "all", 4 * len(FAULTS))

    run_result = run_fault_schedule(
        service,
        redis_server,
        postgres_server,
        paths,
        [FAULTS],
        max_outage_s=0.3,
        stall_range_s=(0.2, 1),
    )

    assert run_result.has_passed, run_result
    assert (
        sum(
            fault_result.pending_job_count > 0
            for fault_result in run_result.rounds[0].fault_results
        )
        >= 6
    ), "most faults were injected into an idle service"


def test_photographs_are_lost_without_the_reconciler(service, redis_server, postgres_server):
    paths = write_files(service.directory / "all", 8)
    # The time that the reconciler would need to republish a job.
    timeout_s = service.settings.step_time_limit_s + 1 + RECONCILE_INTERVAL_S + 1

    run_result = run_fault_schedule(
        service,
        redis_server,
        postgres_server,
        paths,
        [["kill pool"]],
        reconciler=False,
        timeout_s=timeout_s,
    )

    assert not run_result.has_passed
    assert run_result.lost_count > 0
    # They are lost, not merely late: the broker holds nothing for them.
    with redis_server.create_client() as redis:
        wait_until(lambda: not redis.exists(*STEPS, "unacked"), description="empty queues")
    assert service.count_rows(jobs) > 0
