"""The append-only audit log. Writing to it advances no revision."""

import getpass
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.store import aliases, database
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.schema import audit_entries, files, now, patients, photographs

_PAGE_ROWS = 5000
_entries = audit_entries.c


class AuditEvent(StrEnum):
    VIEW = "view"
    DOWNLOAD = "download"
    UPLOAD = "upload"
    DECISION = "decision"
    CORRECTION = "correction"
    REFERRAL = "referral"
    MERGE = "merge"
    POLICY = "policy"
    FORGET = "forget"
    # Any other request that changed state.
    CHANGE = "change"
    ACCOUNT = "account"
    LOGIN = "login"
    LOGIN_FAILED = "login_failed"
    LOGOUT = "logout"


class AuditEntry(NamedTuple):
    """A row of `schema.audit_entries`, which explains the fields."""

    id: int
    created_at: float
    user_name: str
    event: str
    detail: str
    patient_id: str | None
    photograph_id: int | None


class AuditFilter(NamedTuple):
    """An empty field matches every entry."""

    patient_id: str = ""
    user_name: str = ""


def get_system_user() -> str:
    """Return the operating system's user name, which signs what a command does."""
    try:
        return getpass.getuser()
    except OSError:
        # A container may run under a user id that has no name.
        return "unknown"


def add_entry(
    connection: Connection,
    user_name: str,
    event: AuditEvent,
    detail: str = "",
    *,
    patient_id: str = "",
    photograph_id: int | None = None,
    file_id: int | None = None,
) -> None:
    """Append an entry. `detail` must not name a patient or a path, since `forget` keeps it.

    `patient_id` defaults to the patient of `photograph_id` or `file_id`. An id that is not in the
    store is stored as NULL.
    """
    photograph_key: object = photograph_id
    candidates: list[object] = [patient_id or None]
    if file_id:
        file = files.c.id == file_id
        photograph_key = sa.select(files.c.photograph_id).where(file).scalar_subquery()
    is_photograph = photographs.c.id == photograph_key
    candidates.append(sa.select(photographs.c.patient_id).where(is_photograph).scalar_subquery())
    if file_id:
        candidates.append(sa.select(files.c.patient_id).where(file).scalar_subquery())
    is_patient = patients.c.id == sa.func.coalesce(*candidates)
    connection.execute(
        audit_entries.insert().values(
            user_name=user_name,
            event=event.value,
            detail=detail,
            patient_id=sa.select(patients.c.id).where(is_patient).scalar_subquery(),
            photograph_id=sa.select(photographs.c.id).where(is_photograph).scalar_subquery(),
        )
    )


def record_command(
    store: Store,
    event: AuditEvent,
    command: str,
    *,
    patient_id: str = "",
    file_id: int | None = None,
) -> None:
    """Append an entry for a command that changes nothing else."""
    with store.write() as connection:
        user_name, detail = get_system_user(), f"opticdisc {command}"
        add_entry(connection, user_name, event, detail, patient_id=patient_id, file_id=file_id)


def has_recent_view(store: Store, user_name: str, photograph_id: int, window_s: float) -> bool:
    condition = sa.exists().where(
        _entries.photograph_id == photograph_id,
        # The concatenation keeps the planner off the user's index, which is far less selective.
        _entries.user_name + "" == user_name,
        _entries.event == AuditEvent.VIEW.value,
        _entries.created_at > now() - window_s,
    )
    with store.read() as connection:
        return bool(connection.scalar(condition.select()))


def list_latest_entries(
    store: Store, filters: AuditFilter, before_id: int | None, limit: int
) -> list[AuditEntry]:
    """Return entries with an id below `before_id`, newest first."""
    query = _select_entries(store, filters).order_by(_entries.id.desc()).limit(limit)
    if before_id:
        query = query.where(_entries.id < before_id)
    with store.read() as connection:
        return database.fetch_all(AuditEntry, connection.execute(query))


def iter_entries(store: Store, filters: AuditFilter) -> Iterator[AuditEntry]:
    """Yield entries, oldest first."""
    query = _select_entries(store, filters)
    for page in database.iter_pages(store, query, query.selected_columns.id, _PAGE_ROWS):
        yield from map(AuditEntry._make, page)


def _select_entries(store: Store, filters: AuditFilter) -> sa.Select:
    query = database.select_record(AuditEntry, audit_entries)
    if filters.patient_id:
        # Entries keep the id that the patient had at the time, even after a merge.
        with store.read() as connection:
            ids = aliases.list_all_ids(
                connection, aliases.resolve_id(connection, filters.patient_id)
            )
        query = query.where(_entries.patient_id.in_(ids))
    if filters.user_name:
        query = query.where(_entries.user_name == filters.user_name)
    return query
