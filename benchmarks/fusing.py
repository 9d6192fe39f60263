"""Times `fuse`, `status` and `export` on a large archive, during continuous ingestion.

    python -m benchmarks.fusing --photographs 100000

Each command is the real one, in a process of its own, start-up included. `paper` has another order
and other limits than `default`, so nearly every photograph changes method, CDR and error
probability: the worst case. The single threshold changes one decision in fifty.

With --url it uses, and changes, a store that `benchmarks.filling` has filled.
"""

import argparse
import itertools
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa

from benchmarks import filling
from benchmarks.commands import (
    COLUMNS,
    OPTICDISC_WITHOUT_IMAGES,
    REFRESH_SUMMARIES,
    measure_cost_cells,
    print_row,
)
from benchmarks.meter import OPTICDISC
from opticdisc.orchestrator.intake.incoming import DICOM, IncomingFile
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import bulk, schema
from opticdisc.shared.store.database import open_store
from tests.helpers import photographs
from tests.helpers.servers import Postgres, Redis

_THRESHOLD = "net=0.87"
_INTAKE_INTERVAL_S = 0.05
_COLUMNS = (*COLUMNS, "decisions", "arrivals", "longest intake s")


class CommandTimer:
    def __init__(self, store, broker_url):
        self.store, self.broker_url = store, broker_url
        self.intake = Intake(store, Settings())
        self.jpeg, self.sequence = photographs.make_jpeg(), itertools.count()

    def time_command(self, label, *command, with_ingestion=True, exit_codes=(0,)):
        initial_count, latencies_s, stop_event = self._count_decisions(), [], threading.Event()
        with ThreadPoolExecutor(1) as executor:
            ingestion = (
                executor.submit(self._ingest_until_stopped, stop_event, latencies_s)
                if with_ingestion
                else None
            )
            try:
                options = {"exit_codes": exit_codes, "OPTICDISC_BROKER_URL": self.broker_url}
                cost_cells = measure_cost_cells(*command, store=self.store, **options)
            finally:
                stop_event.set()
        if ingestion:
            ingestion.result()
        cells = [
            *cost_cells,
            f"{self._count_decisions() - initial_count:,}",
            f"{len(latencies_s):,}",
        ]
        print_row(label, [*cells, f"{max(latencies_s):.3f}" if latencies_s else "-"], _COLUMNS)

    def _ingest_until_stopped(self, stop_event, latencies_s):
        while not stop_event.is_set():
            # A comment segment makes each file a new photograph.
            data = self.jpeg[:2] + b"\xff\xfe\x00\x0a%08d" % next(self.sequence) + self.jpeg[2:]
            arrival = IncomingFile.from_bytes(data, source=DICOM, origin="CAMERA", path="live.jpg")
            started_s = time.monotonic()
            (receipt,) = self.intake.ingest_files([arrival])
            latencies_s.append(time.monotonic() - started_s)
            assert receipt.steps, receipt.reason
            time.sleep(_INTAKE_INTERVAL_S)

    def _count_decisions(self):
        with self.store.read() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(schema.decisions))


def time_commands(database, options):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis())
        url = options.url or f"sqlite:///{directory / 'opticdisc.db'}"
        if database == "postgresql":
            url = stack.enter_context(Postgres(durable=True)).create_database()
        store = stack.enter_context(open_store(url))
        if not options.url:
            filling.seed_store(store)
            filling.fill_store(store, options.photographs - filling.TEMPLATE_COUNT)
        os.sync()
        timer = CommandTimer(store, redis.url)

        print()
        print_row(
            f"{store.engine.dialect.name}, {len(bulk.get_decided_id_range(store)):,}",
            _COLUMNS,
            _COLUMNS,
        )
        timer.time_command("intake alone", sys.executable, "-c", "import time; time.sleep(2)")
        fuse, small_change, large_change = (
            (*OPTICDISC, "fuse"),
            ("--threshold", _THRESHOLD),
            ("--policy", "paper"),
        )
        if not options.no_dry_runs:
            timer.time_command("dry run, lists behind", *fuse, "--dry-run", *large_change)
            timer.time_command("making the lists", *REFRESH_SUMMARIES)
            timer.time_command("dry run, many change", *fuse, "--dry-run", *large_change)
            timer.time_command("dry run, few change", *fuse, "--dry-run", *small_change)
            timer.time_command("dry run, another limit", *fuse, "--dry-run", "--cdr-limit", "0.7")
        timer.time_command("fuse, few change", *fuse, *small_change)
        timer.time_command("fuse, many change", *fuse, *large_change)
        timer.time_command("fuse, nothing left to do", *fuse, *large_change)
        timer.time_command("fuse, taking it back", *fuse, "--policy", "default")
        # There is no worker, so the exit code may be 1.
        timer.time_command(
            "status", *OPTICDISC, "status", "--json", with_ingestion=False, exit_codes=(0, 1)
        )
        if options.export:
            output_options = ("--out", directory / "export")
            timer.time_command(
                "export, without pictures",
                *OPTICDISC_WITHOUT_IMAGES,
                "export",
                *output_options,
                with_ingestion=False,
            )


def main():
    databases = ("sqlite", "postgresql")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photographs", type=int, default=100_000, metavar="N")
    store_options = parser.add_mutually_exclusive_group()
    store_options.add_argument("--database", choices=databases, help="default: both")
    store_options.add_argument("--url", help="a filled store on this machine")
    parser.add_argument("--no-dry-runs", action="store_true")
    parser.add_argument("--export", action="store_true", help="time the export too")
    options = parser.parse_args()
    print("CPU time includes PostgreSQL's. Peak memory is the command's.")
    for database in [options.database] if options.database or options.url else databases:
        time_commands(database, options)


if __name__ == "__main__":
    main()
