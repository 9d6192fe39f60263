"""A process pool that survives a job which crashes or hangs its process.

A run must know which job killed its process, and kill one hung job while the others continue. The
standard library's pools and loky cannot: one dead process fails every job, and they have no
timeout per job. Pebble can, but its licence is the LGPL.
"""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Self

import psutil

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.timeout import JobWatchdog


@dataclass(frozen=True)
class WorkerLost:
    """The result of a job whose process crashed or timed out."""


@dataclass(kw_only=True, eq=False)
class _Worker:
    process: Any
    pipe: Any
    is_ready: bool = False
    job: Any = None
    timeout_s: float = 0.0
    watchdog: JobWatchdog | None = None

    def has_timed_out(self) -> bool:
        """The watchdog starts at the first call, so initialisation does not count."""
        self.watchdog = self.watchdog or JobWatchdog(self.process.pid, self.timeout_s)
        return self.watchdog.has_timed_out()

    def send_job(self) -> None:
        # If the process has died, the pool detects the closed pipe when it waits for the result.
        with suppress(OSError):
            self.pipe.send(self.job)


class ProcessPool:
    """Each process calls `initializer(*arguments)` once, and its return value on every job."""

    def __init__(self, size: int, initializer: Callable[..., Any], *arguments: Any) -> None:
        self.size = size
        self._initializer, self._arguments = initializer, arguments
        self._workers: list[_Worker] = []

    @property
    def active_jobs(self) -> list[Any]:
        return [worker.job for worker in self._workers if worker.job is not None]

    @property
    def has_capacity(self) -> bool:
        return len(self.active_jobs) < self.size

    def start_process(self, *, may_fork: bool = False) -> _Worker:
        """Start a process, which initialises itself while the caller continues.

        A forked process reuses the caller's imports. It also inherits the caller's locks and SQLite
        connections, so pass `may_fork` only before any exist.
        """
        # Forking is unsafe with threads and on macOS, and unavailable on Windows.
        use_fork = may_fork and sys.platform == "linux" and psutil.Process().num_threads() == 1
        context: Any = multiprocessing.get_context("fork" if use_fork else "spawn")
        parent_pipe, child_pipe = context.Pipe()
        inherited_pipes = [parent_pipe, *(worker.pipe for worker in self._workers)]
        process = context.Process(
            target=_serve_jobs,
            args=(
                child_pipe,
                inherited_pipes if use_fork else [],
                self._initializer,
                self._arguments,
            ),
            daemon=True,
        )
        process.start()
        child_pipe.close()
        self._workers.append(_Worker(process=process, pipe=parent_pipe))
        return self._workers[-1]

    def submit(self, job: Any, timeout_s: float) -> None:
        idle_worker = next((worker for worker in self._workers if worker.job is None), None)
        worker = idle_worker or self.start_process()
        worker.job, worker.timeout_s = job, timeout_s
        if worker.is_ready:
            worker.send_job()

    def wait_for_results(self, timeout_s: float | None = None) -> list[tuple[Any, Any]]:
        """Return (job, result) pairs within `timeout_s` (default 1), or raise a job's error."""
        busy_workers = [worker for worker in self._workers if worker.job is not None]
        if not busy_workers:
            return []
        pipes = [worker.pipe for worker in busy_workers]
        readable_pipes = wait(pipes, 1.0 if timeout_s is None else timeout_s)
        results = []
        for worker in busy_workers:
            is_readable = worker.pipe in readable_pipes
            if not (is_readable or (worker.is_ready and worker.has_timed_out())):
                continue
            try:
                result = worker.pipe.recv() if is_readable else WorkerLost()
            except EOFError, OSError:
                result = WorkerLost()
            if isinstance(result, Exception):
                raise result
            if isinstance(result, WorkerLost):
                self._kill_worker(worker)
                if not worker.is_ready:
                    raise OpticDiscError(
                        "A local process could not start. Free some memory, or lower --jobs."
                    )
            elif not worker.is_ready:
                worker.is_ready = True
                worker.send_job()
                continue
            results.append((worker.job, result))
            worker.job, worker.watchdog = None, None
        return results

    def close(self) -> None:
        for worker in list(self._workers):
            self._kill_worker(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _kill_worker(self, worker: _Worker) -> None:
        worker.process.kill()
        worker.process.join()
        worker.pipe.close()
        self._workers.remove(worker)


def _serve_jobs(
    pipe: Any,
    inherited_pipes: list[Any],
    initializer: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    # Ctrl-C signals the whole process group; the parent then kills this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With the parent's deferred SIGTSTP handler, a fork might stop after the parent has resumed.
    if inherited_pipes and callable(signal.getsignal(signal.SIGTSTP)):
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    # While a fork holds the parent's end of a pipe, it gets no EOF when the parent dies.
    for parent_pipe in inherited_pipes:
        parent_pipe.close()
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):
        run_job = initializer(*arguments)
        pipe.send(None)
        while True:
            job = pipe.recv()
            try:
                result = run_job(job)
            except Exception as error:
                result = error
            pipe.send(result)
