"""The orchestrator's periodic tasks. Each runs in its own thread and is retried after any error."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opticdisc.shared.errors import StallError
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.store.database import describe_outage, is_database_error

_RETRY_DELAY_S = 2.0
# Every task commits incrementally, so one that is still running after this can be abandoned.
_SHUTDOWN_TIMEOUT_S = 5.0

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class PeriodicTask:
    """Logs, `status` and the metrics call it a "duty"."""

    name: str
    run_once: Callable[[], object]
    interval_s: float
    # For a task whose runs may be long: the `time.monotonic` of its latest progress.
    get_progress_time_s: Callable[[], float] = lambda: 0.0
    # What a run that does not return is most likely blocked on.
    blocked_on: str = "the store"
    _fault: str = ""
    _started_at_s: float | None = None

    def run_forever(self, stop: threading.Event) -> None:
        """Run until `stop` is set. A fault is logged when it starts and when it ends."""
        while not stop.is_set():
            self._started_at_s = time.monotonic()
            try:
                self.run_once()
            except Exception as error:
                if self._fault != (cause := _describe_error(error)):
                    fields = {"duty": self.name, "cause": cause}
                    log.warning("interrupted; trying again", extra=fields, exc_info=True)
                self._fault = cause
            else:
                if self._fault:
                    log.info("working again", extra={"duty": self.name})
                self._fault = ""
            self._started_at_s = None
            stop.wait(_RETRY_DELAY_S if self._fault else self.interval_s)

    def get_fault(self, stall_after_s: float) -> str:
        """Return why the task is failing or stalled, or "". Safe to call from any thread."""
        if (started_at_s := self._started_at_s) is not None:
            if time.monotonic() - self.get_progress_time_s() < _RETRY_DELAY_S:
                # It has recovered, and a long run is working through the backlog.
                self._fault = ""
            idle_s = time.monotonic() - max(started_at_s, self.get_progress_time_s())
            if idle_s > stall_after_s:
                return f"it has waited {idle_s:.0f} s for {self.blocked_on}"
        return self._fault


def _describe_error(error: Exception) -> str:
    if isinstance(error, StallError):
        return str(error)
    if is_database_error(error):
        return describe_outage(error)
    return f"it keeps failing with {get_error_name(error)}; see the log"


def run_periodic_tasks(tasks: Sequence[PeriodicTask]) -> None:
    """Return after SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stop = threading.Event()
    threads = [
        threading.Thread(target=task.run_forever, args=[stop], daemon=True) for task in tasks
    ]
    for thread in threads:
        thread.start()
    try:
        log.info("ready", extra={"duties": [task.name for task in tasks]})
        stop.wait()
    except KeyboardInterrupt:
        stop.set()
    deadline_s = time.monotonic() + _SHUTDOWN_TIMEOUT_S
    for thread in threads:
        thread.join(max(0, deadline_s - time.monotonic()))
