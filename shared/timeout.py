"""Job timeouts by CPU time, so that a job does not time out because its machine is busy."""

import time

import psutil

# A longer interval between two polls means that the watchdog's own process was suspended.
_MAX_POLL_INTERVAL_S = 3.0
# However little CPU time a job gets, it times out after this multiple of its timeout in wall time.
WALL_TIME_FACTOR = 30


class JobWatchdog:
    """A job times out once it has used `timeout_s` of CPU time, or has been idle for as long."""

    def __init__(self, pid: int, timeout_s: float) -> None:
        self._pid, self._timeout_s = pid, timeout_s
        self._initial_cpu_s = self._cpu_s = self._read_cpu_s()
        self._polled_at_s = time.monotonic()
        self._idle_s = self._age_s = 0.0

    def has_timed_out(self) -> bool:
        """Call at least every `_MAX_POLL_INTERVAL_S`."""
        now_s, cpu_s = time.monotonic(), self._read_cpu_s()
        elapsed_s = min(now_s - self._polled_at_s, _MAX_POLL_INTERVAL_S)
        self._idle_s = 0.0 if cpu_s > self._cpu_s else self._idle_s + elapsed_s
        self._age_s += elapsed_s
        self._polled_at_s, self._cpu_s = now_s, cpu_s
        used_s = max(cpu_s - self._initial_cpu_s, self._idle_s, self._age_s / WALL_TIME_FACTOR)
        return used_s >= self._timeout_s

    def _read_cpu_s(self) -> float:
        try:
            times = psutil.Process(self._pid).cpu_times()
        except psutil.Error:
            return 0.0
        return times.user + times.system
