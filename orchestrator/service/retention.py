"""Expiry of the original files that finished photographs retain for a retry or a correction."""

import logging

from opticdisc.shared.store import photographs
from opticdisc.shared.store.database import Store

log = logging.getLogger(__name__)


def delete_expired_originals(store: Store, keep_days: float) -> int:
    """Return the number of originals deleted. Unfinished and conflicting photographs are exempt."""
    if deleted_count := photographs.delete_expired_originals(store, keep_days):
        log.info("deleted expired bytes", extra={"photographs": deleted_count})
    return deleted_count
