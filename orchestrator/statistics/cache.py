"""A value that takes a pass over the whole store, served without waiting for that pass."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

# A faster computation is repeated for every caller.
_MAX_SYNCHRONOUS_CPU_S = 0.2
# A slower one may take this fraction of the time.
_MAX_DUTY_CYCLE = 0.02


class BackgroundCache[T]:
    """Only the first call waits for a slow `compute`. Later ones get the previous value."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._value: T
        self._cpu_s = self._expires_at_s = 0.0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def is_refreshing(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def get_value(self) -> T:
        with self._lock:
            if self._cpu_s <= _MAX_SYNCHRONOUS_CPU_S:
                self._refresh_value()
            elif time.monotonic() >= self._expires_at_s and not self.is_refreshing:
                self._thread = threading.Thread(target=self._refresh_in_background, daemon=True)
                self._thread.start()
            return self._value

    def _refresh_value(self) -> None:
        start_s = time.thread_time()
        self._value = self._compute()
        self._cpu_s = time.thread_time() - start_s
        self._expires_at_s = time.monotonic() + self._cpu_s / _MAX_DUTY_CYCLE

    def _refresh_in_background(self) -> None:
        try:
            self._refresh_value()
        except Exception:
            log.exception("the statistics could not be refreshed")
            # The next call then computes the value itself, and raises if the fault persists.
            self._cpu_s = 0.0
