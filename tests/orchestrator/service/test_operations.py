"""Status, metrics, Flower, logs and `retry` with failing photographs, on real processes."""

import json
import logging
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from opticdisc.cli.output.status import format_status
from opticdisc.orchestrator.addresses import is_listening
from opticdisc.orchestrator.service.flower import serve_flower
from opticdisc.orchestrator.service.status import get_failure_cause, read_status
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.logs import JsonFormatter
from opticdisc.shared.store.schema import current_decisions, jobs, photographs
from tests.helpers import fault_injection
from tests.helpers.deployment import Deployment
from tests.helpers.photographs import make_jpeg
from tests.helpers.servers import Redis, find_free_port, wait_until

PATIENT_NAME = "Quillfeather"
LOGIN = ("operator", "a,long:password")
VALID_FILE_COUNT = 3


def run_status(service):
    process = service.run("status", "--json", check=False)
    return process.returncode, json.loads(process.stdout)


def dump_redis(redis):
    return b"".join(key + (redis.dump(key) or b"") for key in redis.scan_iter()).decode("latin-1")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory, postgres_server, program):
    """Run one scenario with injected faults, and record the outputs at each stage."""
    program("redis-server")
    directory, outputs = tmp_path_factory.mktemp("scenario"), SimpleNamespace()
    input_directory = directory / "export" / PATIENT_NAME
    input_directory.mkdir(parents=True)
    files = {f"valid{seed}": make_jpeg(seed) for seed in range(VALID_FILE_COUNT)}
    files |= {
        name: make_jpeg(0, width_px)
        for name, width_px in fault_injection.FAULT_TRIGGER_WIDTHS_PX.items()
    }
    files["empty"] = b""
    for name, data in files.items():
        (input_directory / f"{PATIENT_NAME}-{name}.jpg").write_bytes(data)
    fault_options = {
        "faults": "inject_crash",
        "DISABLE_FAULTS_FILE": str(directory / "disable-faults"),
        "FAULT_MESSAGE": PATIENT_NAME,
    }
    settings = {"step_time_limit_s": 2, "max_attempts": 2}
    metrics_port, flower_port = find_free_port(), find_free_port()

    with (
        Redis() as redis,
        redis.create_client() as client,
        Deployment(directory, postgres_server.create_database(), redis.url, **settings) as service,
        httpx.Client(base_url=f"http://127.0.0.1:{flower_port}", timeout=60) as flower,
    ):
        client.config_set("rdbcompression", "no")
        service.start("flower", "--port", flower_port, OPTICDISC_FLOWER_LOGIN=":".join(LOGIN))
        service.start("orchestrate", "--metrics-port", metrics_port)
        queues_without_sc = ",".join(step for step in STEPS if step != "sc")
        service.start("worker", "--queues", queues_without_sc, "--concurrency=2", **fault_options)
        service.wait_for_workers(1)
        wait_until(lambda: is_listening(flower_port), description="Flower")
        pattern = r"(?P<patient>[A-Za-z]+)-"
        service.run("submit", directory / "export", "--name-pattern", pattern)
        wait_until(
            lambda: not service.count_rows(jobs, jobs.c.step.not_in(["sc", "fusion"])),
            timeout_s=120,
        )
        outputs.without_sc = run_status(service)
        outputs.redis = dump_redis(client)
        outputs.anonymous = flower.get("/workers").status_code
        flower.auth = LOGIN
        outputs.broker_page = flower.get("/broker").text

        service.start("worker", "--queues=sc", "--concurrency=1")
        service.wait_until_idle()
        outputs.finished = run_status(service)
        outputs.text = service.run("status").stdout
        outputs.metrics = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", timeout=60).text
        outputs.tasks = flower.get("/api/tasks").json()
        outputs.workers = flower.get("/api/workers", params={"refresh": 1}).json()
        outputs.shutdown = flower.post(
            f"/api/worker/shutdown/{next(iter(outputs.workers))}"
        ).status_code
        outputs.patients = service.count_rows(photographs, photographs.c.patient_id == PATIENT_NAME)

        (directory / "disable-faults").touch()
        outputs.retry = service.run("retry").stdout
        service.wait_until_idle()
        outputs.decided = service.count_rows(
            current_decisions, current_decisions.c.method.is_not(None)
        )
        outputs.after_retry = read_status(service.store, service.settings)
        outputs.log = service.read_log()
    return outputs


def test_queue_without_a_worker_is_reported_and_keeps_its_jobs(scenario):
    exit_code, status = scenario.without_sc

    assert exit_code == 1
    assert "opticdisc worker --queues sc" in status["problems"][0]
    sc = status["queues"]["sc"]
    assert (sc["workers"], sc["depth"], status["counts"]["pending"]) == (
        0,
        VALID_FILE_COUNT,
        VALID_FILE_COUNT,
    )
    assert sc["oldest_wait_s"] > 0
    assert status["queues"]["asm"]["processes"] == 2


def test_files_that_crash_or_hang_a_worker_fail_without_blocking_others(scenario):
    exit_code, status = scenario.finished

    assert (exit_code, status["healthy"]) == (0, True)
    assert status["counts"]["measured"] + status["counts"]["review"] == VALID_FILE_COUNT
    assert status["failures"] == {
        "prepare failed (it crashed or overran its time N times)": 2,
        "prepare failed (ValueError)": 1,
        "the file is empty": 1,
    }
    assert status["method_failures"] == {"eht": {"ValueError": 1}}
    assert "1  the file is empty" in scenario.text
    assert "`opticdisc retry` may put 4 of them right." in scenario.text


def test_retry_republishes_failed_photographs_and_methods(scenario):
    status = scenario.after_retry

    assert "try again: 4" in scenario.retry
    assert scenario.decided == VALID_FILE_COUNT + 3
    assert (status.failures, status.method_failures) == ({"the file is empty": 1}, {})
    assert "retry" not in format_status(status)


def test_metrics_match_status(scenario):
    _, status = scenario.finished
    families = text_string_to_metric_families(scenario.metrics)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }

    assert values["opticdisc_healthy",] == 1
    assert values["opticdisc_photographs", "failed"] == status["counts"]["failed"] == 4
    assert values["opticdisc_queue_workers", "sc"] == 1
    assert values["opticdisc_failures", "the file is empty"] == 1
    assert values["opticdisc_review_share",] == status["review_share"]
    fractions = [value for key, value in values.items() if key[0] == "opticdisc_method_share"]
    assert sum(fractions) == pytest.approx(1)


def test_flower_shows_every_queue_worker_and_task_by_name(scenario):
    assert all(f'id="{step}"' in scenario.broker_page for step in STEPS)
    assert {name.partition("-")[0] for name in scenario.workers} == {
        "prepare+asm+eht+net+fusion",
        "sc",
    }
    assert {"opticdisc.prepare", "opticdisc.net"} <= {
        task["name"] for task in scenario.tasks.values()
    }


def test_flower_requires_a_login_and_is_read_only(scenario):
    assert (scenario.anonymous, scenario.shutdown) == (401, 403)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_flower_refuses_to_listen_beyond_loopback_without_a_login(host, monkeypatch):
    # So that nothing listens if this fails.
    monkeypatch.delattr("opticdisc.orchestrator.service.flower.Flower")
    with pytest.raises(OpticDiscError, match="OPTICDISC_FLOWER_LOGIN"):
        serve_flower(None, host=host, port=5555, login=None)


def test_no_patient_is_named_in_logs_redis_metrics_status_or_flower(scenario):
    assert scenario.patients == VALID_FILE_COUNT + 3
    assert "opticdisc.sc" in scenario.redis
    assert "ValueError" in scenario.log
    for output in (
        scenario.log,
        scenario.redis,
        scenario.metrics,
        scenario.text,
        scenario.finished,
        scenario.tasks,
        scenario.workers,
    ):
        assert PATIENT_NAME not in str(output)


def test_every_log_line_is_json(scenario):
    lines = [json.loads(line) for line in scenario.log.splitlines()]

    assert any(line["message"] == "set aside" and line["photograph_id"] for line in lines)


@pytest.mark.parametrize(
    ("logger", "message", "arguments"),
    [
        ("pydicom", f"Invalid value for VR PN: {PATIENT_NAME}", ()),
        ("celery.worker", "Task raised %r", (ValueError(PATIENT_NAME),)),
        (
            "opticdisc.orchestrator.intake.intake",
            "could not store: %s",
            (OSError(2, "No such file", PATIENT_NAME),),
        ),
    ],
)
def test_log_line_never_quotes_an_error_or_a_library_that_reads_files(logger, message, arguments):
    record = logging.LogRecord(logger, logging.ERROR, "file.py", 1, message, arguments, None)

    assert PATIENT_NAME not in JsonFormatter().format(record)


def test_failure_cause_omits_values_quoted_in_the_reason():
    assert (
        get_failure_cause(f"in the file's name, '{PATIENT_NAME}' is no date")
        == "in the file's name"
    )
    assert (
        get_failure_cause("the picture is 90000 x 800 pixels, over")
        == "the picture is N x N pixels"
    )
