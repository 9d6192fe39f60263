"""Measures a single-process command on a store, and prints its cost as a table row."""

import os
import sys
from contextlib import suppress

import psutil
import sqlalchemy as sa

from benchmarks.meter import Meter, measure_command

OPTICDISC_WITHOUT_IMAGES = (sys.executable, "-m", "benchmarks.scripts.cli_without_images")
REFRESH_SUMMARIES = (sys.executable, "-m", "benchmarks.scripts.refresh_summaries")
COLUMNS = ("wall s", "CPU s", "peak MB")


class _CommandMeter(Meter):
    min_interval_s = max_interval_s = 0.01

    def read_memory_bytes(self):
        """Return the resident size of the command alone, without its children or the server."""
        # Sampled, because ru_maxrss would include this process's memory from before the exec.
        with suppress(psutil.Error):
            return sum(psutil.Process(pid).memory_info().rss for pid in self.command_pids)
        return 0


def measure_cost_cells(*command, store=None, exit_codes=(0,), **environment):
    """Return the cells of `COLUMNS`. CPU time includes PostgreSQL's, which must be local."""
    server_pids = {}
    if store:
        environment["OPTICDISC_DATABASE_URL"] = store.url
        if not store.is_sqlite:
            server_pids["PostgreSQL"] = _get_server_pid(store)
    meter = _CommandMeter(**server_pids)
    cost = measure_command(command, os.environ | environment, exit_codes, meter)
    return [f"{cost.wall_s:.2f}", f"{cost.total_cpu_s:.2f}", f"{cost.peak_bytes / 1e6:.0f}"]


def print_row(label, cells, columns=COLUMNS):
    widths = (max(9, len(name)) + 2 for name in columns)
    print(f"{label:<32}" + "".join(map(str.rjust, cells, widths, strict=False)), flush=True)


def _get_server_pid(store):
    with store.read() as connection:
        return psutil.Process(connection.scalar(sa.select(sa.func.pg_backend_pid()))).ppid()
