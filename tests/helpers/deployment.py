"""A service made of real `opticdisc` processes, for the tests and the benchmarks."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import sqlalchemy as sa

from opticdisc.orchestrator.intake.incoming import SUBMIT, IncomingFile, collect_steps
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import create_celery_app, publish_jobs
from opticdisc.shared.broker.steps import LIVE, MAX_BATCH_SIZE, split_into_chunks
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, open_store
from tests.helpers.servers import wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]


class Deployment:
    """`settings` are those of `Settings`. On exit, every started process is killed."""

    def __init__(self, directory, database_url, broker_url, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        settings |= {"database_url": database_url, "broker_url": broker_url}
        self.settings = Settings(**settings)
        self.environment = os.environ | {
            f"OPTICDISC_{name.upper()}": str(value) for name, value in settings.items()
        }
        self.store = open_store(database_url)
        self.app = create_celery_app(self.settings)
        self.processes = []
        self._log_path = self.directory / "service.log"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in list(self.processes):
            self.kill(process)
        self.app.close()
        self.store.close()

    def start(self, *arguments, faults="", prefix=(), **environment):
        """Start a background command. `faults` is a comma-separated list of `FAULTS` keys."""
        module = "tests.helpers.fault_injection" if faults else "opticdisc"
        with self._log_path.open("ab") as log:
            process = subprocess.Popen(
                [*prefix, sys.executable, "-m", module, *map(str, arguments)],
                env=self.environment | {"INJECTED_FAULTS": faults} | environment,
                cwd=REPOSITORY_ROOT,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def kill(self, process):
        """`kill -9` a process with all its children."""
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self.processes.remove(process)

    def run(self, *arguments, check=True):
        process = subprocess.run(
            [sys.executable, "-m", "opticdisc", *map(str, arguments)],
            env=self.environment,
            cwd=REPOSITORY_ROOT,
            capture_output=True,
            text=True,
        )
        assert not (check and process.returncode), process.stdout + process.stderr
        return process

    def read_log(self):
        return self._log_path.read_text()

    def ingest_files(self, files, priority=LIVE, *, publish=True, batch_size=MAX_BATCH_SIZE):
        """Ingest (name, bytes) pairs, and return the photograph ids."""
        intake, ids = Intake(self.store, self.settings), []
        for batch in split_into_chunks(files, MAX_BATCH_SIZE):
            incoming_files = [
                IncomingFile.from_bytes(data, source=SUBMIT, origin="", path=name)
                for name, data in batch
            ]
            ingest_results = intake.ingest_files(incoming_files, priority)
            if publish:
                publish_jobs(self.app, collect_steps(ingest_results), batch_size)
            ids += [ingest_result.photograph_id for ingest_result in ingest_results]
        return ids

    def fetch_rows(self, query):
        """Return all rows of `query`, retrying after transient database errors."""

        def try_query():
            with suppress(*TRANSIENT_DATABASE_ERRORS), self.store.read() as connection:
                return [connection.execute(query).all()]

        return wait_until(try_query, description="the store")[0]

    def count_rows(self, table, *conditions):
        query = sa.select(sa.func.count()).select_from(table).where(*conditions)
        return self.fetch_rows(query)[0][0]

    def wait_for_workers(self, count, timeout_s=120):
        def has_enough_workers():
            with heartbeats.connect_to_broker(self.app) as redis:
                return sum(bool(node.queues) for node in heartbeats.list_nodes(redis)) >= count

        wait_until(has_enough_workers, timeout_s=timeout_s, description=f"{count} workers")

    def wait_until_idle(self, timeout_s=120):
        wait_until(
            lambda: not self.count_rows(schema.jobs),
            timeout_s=timeout_s,
            description="an empty job queue",
            interval_s=0.1,
        )


def list_pool_processes(worker):
    return psutil.Process(worker.pid).children()


def read_results(output_directory):
    with Path(output_directory, "results.csv").open(newline="", encoding="utf-8-sig") as file:
        return {row["file"]: row for row in csv.DictReader(file)}
