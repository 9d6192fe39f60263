"""Measures the wall time, CPU time and peak memory of process trees."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import psutil

from tests.helpers.deployment import REPOSITORY_ROOT

OPTICDISC = (sys.executable, "-m", "opticdisc")


@dataclass(kw_only=True)
class Cost:
    wall_s: float = 0.0
    # User and system time, by component name.
    cpu_s: dict[str, float] = field(default_factory=dict)
    peak_bytes: int = 0

    @property
    def total_cpu_s(self):
        return sum(self.cpu_s.values())


class Meter:
    """Measures a `with` block: the commands that it runs, and the servers in `server_pids`."""

    # Reading a memory map costs CPU, so the sampling interval grows during a long job.
    min_interval_s, max_interval_s = 0.05, 0.5

    def __init__(self, **server_pids):
        self.cost = Cost()
        self.command_pids = []
        self._server_pids = server_pids
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._sample_memory)

    def __enter__(self):
        self._initial_cpu_s = {name: get_cpu_s(pid) for name, pid in self._server_pids.items()}
        self._sampler.start()
        self._started_s = time.perf_counter()
        return self

    def __exit__(self, *_):
        self.cost.wall_s += time.perf_counter() - self._started_s
        self._stopped.set()
        self._sampler.join()
        for name, pid in self._server_pids.items():
            self.cost.cpu_s[name] = get_cpu_s(pid) - self._initial_cpu_s[name]

    @contextmanager
    def exclude_wall_time(self):
        """CPU time and memory are still counted."""
        started_s = time.perf_counter()
        yield
        self.cost.wall_s -= time.perf_counter() - started_s

    def run_command(self, component, command, environment=None, exit_codes=(0,)):
        command = [str(argument) for argument in command]
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                command, env=environment, cwd=REPOSITORY_ROOT, stdout=output, stderr=output
            )
            self.command_pids.append(process.pid)
            _, status, usage = os.wait4(process.pid, 0)
            self.command_pids.remove(process.pid)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode not in exit_codes:
                output.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()}")
        self.cost.cpu_s[component] = usage.ru_utime + usage.ru_stime

    def read_memory_bytes(self):
        """Sum the proportional set sizes, which count a shared page once."""
        total_bytes = 0
        for process in _list_process_trees(*self._server_pids.values(), *self.command_pids):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_full_info()
                total_bytes += getattr(memory, "pss", memory.rss)
        return total_bytes

    def _sample_memory(self):
        interval_s = self.min_interval_s
        while not self._stopped.wait(interval_s):
            self.cost.peak_bytes = max(self.cost.peak_bytes, self.read_memory_bytes())
            interval_s = min(1.1 * interval_s, self.max_interval_s)


def measure_command(command, environment=None, exit_codes=(0,), meter=None):
    with meter or Meter() as meter:
        meter.run_command("command", command, environment, exit_codes)
    return meter.cost


def get_cpu_s(pid):
    """Return the CPU time of a process and its descendants, running or terminated."""
    total_s = 0.0
    # Parents first: a child that exits in between is then missed, and never counted twice.
    for process in _list_process_trees(pid):
        with suppress(psutil.NoSuchProcess):
            total_s += sum(process.cpu_times()[:4])
    return total_s


def _list_process_trees(*pids):
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            processes += [root, *root.children(recursive=True)]
    return processes
