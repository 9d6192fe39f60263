"""Refreshes stale summaries in a background thread, so that a page waits only briefly."""

import logging
import threading

from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.store.database import Store

log = logging.getLogger(__name__)

# Enough for a few new visits. After a change to a whole archive, the page shows the stale count.
_TIMEOUT_S = 1.0


class BackgroundRefresher:
    def __init__(self, store: Store) -> None:
        self.refresher, self._lock = SummaryRefresher(store), threading.Lock()
        self._thread: threading.Thread | None = None

    def wait_for_refresh(self) -> int:
        """Return the number of patients that are still stale after at most `_TIMEOUT_S`."""
        if not self.refresher.count_stale():
            return 0
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_refresh, daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(_TIMEOUT_S)
        return self.refresher.count_stale()

    def _run_refresh(self) -> None:
        try:
            self.refresher.refresh_summaries()
        except Exception:
            log.warning("summary refresh failed; the next list request retries it", exc_info=True)
