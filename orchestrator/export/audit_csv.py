"""The audit log as CSV."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from opticdisc.shared.store import audit_log
from opticdisc.shared.store.audit_log import AuditFilter
from opticdisc.shared.store.database import Store

AUDIT_COLUMNS = ("time", "user", "event", "patient_id", "photograph_id", "detail")


def iter_audit_rows(store: Store, filters: AuditFilter) -> Iterator[dict[str, Any]]:
    """Yield rows with the keys `AUDIT_COLUMNS`, oldest first. Times are ISO 8601, in UTC."""
    for entry in audit_log.iter_entries(store, filters):
        time = datetime.fromtimestamp(entry.created_at, UTC).isoformat(timespec="seconds")
        yield entry._asdict() | {"time": time, "user": entry.user_name}
