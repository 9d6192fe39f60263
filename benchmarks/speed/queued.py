"""The interfaces of the service, on a Redis, a PostgreSQL and a worker of their own."""

import secrets
import socket
import statistics
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import pydicom
import sqlalchemy as sa
from pynetdicom import AE

from benchmarks.meter import OPTICDISC, Meter
from benchmarks.speed.local import check_results
from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.store import schema
from tests.helpers import photographs
from tests.helpers.deployment import Deployment
from tests.helpers.servers import LOOPBACK, Postgres, Redis, find_free_port, wait_until

_WORKLOAD_TIMEOUT_S = 4 * 3600
_LATENCY_FILE_COUNT = 11


class Service(Deployment):
    def __init__(self, directory, redis, postgres):
        super().__init__(directory, postgres.create_database(), redis.url)
        self.pids = {"PostgreSQL": postgres.process.pid, "Redis": redis.process.pid}
        self.warm_up_count = 0

    def start_processes(self, *orchestrator_options):
        """Return once every process has loaded its models, so that start-up is excluded."""
        self.pids["worker"] = self.start("worker").pid
        self.pids["orchestrator"] = self.start("orchestrate", *orchestrator_options).pid
        self.wait_for_workers(1)
        with heartbeats.connect_to_broker(self.app) as redis:
            wait_until(
                lambda: len(heartbeats.list_nodes(redis)) > 1, description="the orchestrator"
            )
        self.warm_up_count = 6 * get_cpu_count()
        seeds = range(self.warm_up_count)
        self.ingest_files(
            [(f"warm-{seed}.jpg", photographs.make_jpeg(seed)) for seed in seeds], batch_size=1
        )
        self.wait_until_idle()

    def wait_for_decisions(self, count):
        wait_until(
            lambda: self.count_rows(schema.current_decisions) >= self.warm_up_count + count,
            timeout_s=_WORKLOAD_TIMEOUT_S,
            description="the decisions",
            interval_s=0.05 if count == 1 else 0.2,
        )

    @contextmanager
    def measure_cost(self, count):
        """Measure until `count` photographs are decided. The export adds CPU, but no wall time."""
        with Meter(**self.pids) as meter:
            yield meter
            self.wait_for_decisions(count)
            with meter.exclude_wall_time():
                command = [*OPTICDISC, "export", "--out", self.directory / "export"]
                meter.run_command("export", command, self.environment)
        check_results(self.directory / "export", self.warm_up_count + count)


@contextmanager
def _create_service(directory):
    with (
        Redis() as redis,
        Postgres(durable=True) as postgres,
        Service(directory, redis, postgres) as service,
    ):
        yield service


def time_submit(workload):
    with _create_service(workload.directory / "submit") as service:
        service.start_processes()
        with service.measure_cost(len(workload.paths)) as meter:
            meter.run_command(
                "submit",
                [*OPTICDISC, "submit", workload.image_directory, "--wait"],
                service.environment,
            )
    return meter.cost


def time_watch(workload):
    with _create_service(workload.directory / "watch") as service:
        watch_directory = service.directory / "watched"
        watch_directory.mkdir()
        service.start_processes("--watch", watch_directory)
        with service.measure_cost(len(workload.paths)) as meter:
            for path in workload.paths:
                (watch_directory / path.name).hardlink_to(path)
    return meter.cost


def time_c_store(workload):
    """One association, as a PACS would use. The sender's CPU time is excluded."""
    if not workload.source.is_dicom:
        return None
    port, sender = find_free_port(), AE()
    first_header = pydicom.dcmread(workload.paths[0], stop_before_pixels=True)
    sender.add_requested_context(first_header.SOPClassUID, first_header.file_meta.TransferSyntaxUID)
    with _create_service(workload.directory / "c-store") as service:
        service.start_processes("--dicom-port", port)
        with service.measure_cost(len(workload.paths)) as meter:
            association = sender.associate(LOOPBACK, port, ae_title="OPTICDISC")
            association.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                for path in workload.paths:
                    wait_until(
                        partial(_try_c_store, association, path), description="backlog capacity"
                    )
            finally:
                association.release()
    return meter.cost


def _try_c_store(association, path):
    return association.send_c_store(path).Status == 0


def time_upload(workload, *, is_sequential=False):
    """One request per file, on one connection. The client's CPU time is excluded.

    With `is_sequential`, each file waits for the previous decision, so no task is batched.
    """
    port, token = find_free_port(), secrets.token_hex()
    with _create_service(workload.directory / ("alone" if is_sequential else "upload")) as service:
        service.pids["web"] = service.start("web", "--port", port, OPTICDISC_WEB_TOKEN=token).pid
        service.start_processes()
        url, headers = f"http://{LOOPBACK}:{port}", {"Authorization": f"Bearer {token}"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
            wait_until(partial(_is_responding, client), description="the web server")
            with service.measure_cost(len(workload.paths)) as meter:
                for count, path in enumerate(workload.paths, 1):
                    wait_until(partial(_try_upload, client, path), description="backlog capacity")
                    if is_sequential:
                        service.wait_for_decisions(count)
    return meter.cost


def _is_responding(client):
    with suppress(httpx.ConnectError):
        return client.get("/static/style.css").is_success


def _try_upload(client, path):
    response = client.post("/api/files", files={"file": (path.name, path.read_bytes())})
    return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response.raise_for_status()


def measure_decision_latency_s(source, directory):
    """Return the median time from a file's arrival in the store to its decision, when idle."""
    with _create_service(directory) as service:
        service.start_processes()
        latencies_s = []
        for index in range(_LATENCY_FILE_COUNT):
            (started_s,) = service.fetch_rows(sa.select(schema.now()))[0]
            service.ingest_files([(f"{index}{source.suffix}", source.build_file(index))])
            service.wait_for_decisions(index + 1)
            (decided_s,) = service.fetch_rows(
                sa.select(sa.func.max(schema.decisions.c.created_at))
            )[0]
            latencies_s.append(decided_s - started_s)
    return statistics.median(latencies_s)
