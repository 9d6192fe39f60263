"""The worker and exporter behind the review page of an output directory."""

import io
import logging
import math
import signal
import threading
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Self

from opticdisc.local.errors import describe_error
from opticdisc.local.export import write_results
from opticdisc.local.output_directory import is_up_to_date, lock_directories, open_directory_store
from opticdisc.local.pool import ProcessPool, WorkerLost
from opticdisc.local.runner import Runner
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import Store, StoreChangedError

log = logging.getLogger(__name__)

# The directory is exported after this long without a change, and at exit.
_DEBOUNCE_S = 15.0
_RETRY_DELAY_S = 5.0


class ExportInterruptedError(OpticDiscError):
    def __init__(self) -> None:
        super().__init__("Writing them was interrupted.")


class LocalBackgroundWorker:
    """Measures uploads and manual disc locations, and keeps the directory up to date."""

    def __init__(self, store: Store, settings: Settings, directory: Path) -> None:
        self._store, self._settings, self._directory = store, settings, directory
        self._has_jobs, self._changed, self._stopping = (threading.Event() for _ in range(3))
        self._measure_thread = threading.Thread(target=self._run_measure_loop)
        # A daemon, so that a second Ctrl-C does not wait for an export.
        self._export_thread = threading.Thread(target=self._run_export_loop, daemon=True)

    def dispatch_steps(self, steps: list[Step]) -> None:
        self._changed.set()
        if steps:
            self._has_jobs.set()

    def __enter__(self) -> Self:
        # Closing the terminal causes a graceful shutdown, except under `nohup`.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        # An interrupted run may have left jobs.
        self._has_jobs.set()
        self._measure_thread.start()
        self._export_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        for event in (self._stopping, self._has_jobs, self._changed):
            event.set()
        self._measure_thread.join()
        self._store.verify_identity()
        if not is_up_to_date(self._store, self._directory):
            # Ctrl-C also kills any process that stdout is piped to.
            with suppress(OSError):
                print("Writing the decisions into the folder's tables.", flush=True)
        try:
            self._export_thread.join()
            self._export_if_stale()
        except (Exception, KeyboardInterrupt) as error:
            cause = error if isinstance(error, Exception) else ExportInterruptedError()
            raise OpticDiscError(
                "Every decision is stored, but the tables are out of date. "
                f"{describe_error(cause) or get_error_name(cause)} "
                f"Run `opticdisc export --out {self._directory}`."
            ) from None

    def _run_measure_loop(self) -> None:
        while not self._stopping.is_set():
            try:
                with Runner(self._store.url, self._settings, process_count=1) as runner:
                    runner.start_worker()
                    while self._has_jobs.wait() and not self._stopping.is_set():
                        self._has_jobs.clear()
                        with lock_directories(self._directory, is_cancelled=self._stopping.is_set):
                            runner.run_jobs(self._store, (), self._on_progress)
            except InterruptedError, StoreChangedError:
                return
            except Exception:
                log.exception("measurement failed; retrying in %g s", _RETRY_DELAY_S)
                self._has_jobs.set()
                self._stopping.wait(_RETRY_DELAY_S)

    def _on_progress(self, _: int) -> None:
        self._changed.set()
        if self._stopping.is_set():
            raise InterruptedError

    def _run_export_loop(self) -> None:
        while not self._stopping.is_set():
            try:
                self._export_if_stale()
            except StoreChangedError as error:
                log.error("export stopped", extra={"cause": str(error)})
                return
            except Exception as error:
                log.warning("export failed with %s; retrying in %g s", error, _DEBOUNCE_S)
            while self._changed.wait(_DEBOUNCE_S) and not self._stopping.is_set():
                self._changed.clear()

    def _export_if_stale(self) -> None:
        """Export in a child process, so that requests do not compete with it for the GIL."""
        if is_up_to_date(self._store, self._directory):
            return
        with ProcessPool(1, _create_exporter, self._settings) as pool:
            pool.submit(self._directory, math.inf)
            while pool.active_jobs:
                if any(isinstance(result, WorkerLost) for _, result in pool.wait_for_results()):
                    raise ExportInterruptedError


def _create_exporter(settings: Settings) -> Callable[[Path], None]:
    def export_directory(directory: Path) -> None:
        with (
            # Keeps progress bars, and warnings that may quote a header, out of the page's log.
            redirect_stderr(io.StringIO()),
            open_directory_store(directory) as store,
            lock_directories(directory),
            # A pool's process is a daemon, and cannot start others.
            Runner(store.url, settings, process_count=1) as runner,
        ):
            write_results(store, runner, directory)

    return export_directory
