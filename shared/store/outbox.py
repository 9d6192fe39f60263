"""The DICOM reports that were issued, and each destination's delivery queue."""

import math
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import FAILED, REVIEW, SKIPPED
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.schema import (
    current_decisions,
    decisions,
    eye_summaries,
    eyes,
    metadata_assertions,
    now,
    outbox,
    patients,
    photographs,
    policy_choices,
    properties,
    referral_events,
    reports,
)
from opticdisc.shared.store.summaries import IS_STALE

_RECENT_EVENT_S = 60


class IssuedReport(NamedTuple):
    """A row of `schema.reports`, which explains the fields."""

    number: int
    decision_id: int
    created_at: float
    uid_seed: str
    patient_id: str
    patient_name: str
    action: str
    action_reason: str


class ReportChange(NamedTuple):
    """What has happened since a report was issued."""

    photograph_id: int
    issued_decision_id: int
    current_decision_id: int
    is_metadata_changed: bool
    is_action_changed: bool
    is_policy_changed: bool
    # Another photograph of the visit was first measured, or was graded.
    is_visit_changed: bool
    # A photograph of the visit awaits its decision, or the patient's summaries are stale.
    is_visit_pending: bool
    has_manual_disc_location: bool
    # Whether a person has recorded a referral event since; and one for this patient alone.
    has_new_event: bool
    has_new_individual_event: bool


_REPORTS = reports.join(photographs, photographs.c.id == reports.c.photograph_id).join(
    current_decisions, current_decisions.c.photograph_id == reports.c.photograph_id
)
_METADATA_COLUMNS = ("patient_id", "patient_name", "eye")
_own_eye, _any_eye, _other = eyes.alias(), eyes.alias(), photographs.alias()
_CURRENT_ACTION = (
    sa.select(eye_summaries.c.action)
    .join(eyes, eyes.c.visit_id == eye_summaries.c.visit_id)
    .where(eyes.c.id == photographs.c.eye_id)
    .where(eye_summaries.c.patient_id == photographs.c.patient_id)
    .correlate(photographs)
    .limit(1)
    .scalar_subquery()
)
_IS_ACTION_CHANGED = (reports.c.action != "") & (reports.c.action != _CURRENT_ACTION).is_(True)
# A corrected birth date, accession number, study or date has no column in `reports`.
_IS_HEADER_CORRECTED = (reports.c.revision != current_decisions.c.revision) & sa.exists().where(
    metadata_assertions.c.photograph_id == reports.c.photograph_id,
    metadata_assertions.c.source == "header",
    metadata_assertions.c.created_at > reports.c.created_at,
)
_IS_METADATA_CHANGED = sa.or_(
    _IS_HEADER_CORRECTED, *(reports.c[x] != photographs.c[x] for x in _METADATA_COLUMNS)
)
_IS_REPORT_CHANGED = (
    (reports.c.revision != current_decisions.c.revision) | _IS_METADATA_CHANGED | _IS_ACTION_CHANGED
)


# A conflict, a discarded instance or no fundus photograph. It gets no first report.
_IS_WITHHELD = (current_decisions.c.status == SKIPPED) | (
    (current_decisions.c.status == FAILED) & photographs.c.conflicts_with.is_not(None)
)
_HAS_REPORT = sa.exists().where(reports.c.photograph_id == photographs.c.id).correlate(photographs)


def _exists_in_visit(condition: sa.ColumnElement[bool]) -> sa.Exists:
    """Return whether another photograph of the visit meets `condition`."""
    return (
        sa.exists()
        .where(_own_eye.c.id == photographs.c.eye_id, _any_eye.c.visit_id == _own_eye.c.visit_id)
        .where(_other.c.eye_id == _any_eye.c.id, _other.c.id != photographs.c.id, condition)
        .correlate(photographs, reports)
    )


def _other_has_decision(*conditions: sa.ColumnElement[bool]) -> sa.Exists:
    is_own = decisions.c.photograph_id == _other.c.id
    return sa.exists().where(is_own, *conditions).correlate(_other, reports)


_is_later = decisions.c.created_at > reports.c.created_at
_other_is_decided = (
    sa.exists().where(current_decisions.c.photograph_id == _other.c.id).correlate(_other)
)
_is_patient_stale = sa.exists().where(patients.c.id == photographs.c.patient_id, IS_STALE)
_has_new_event = sa.exists().where(
    referral_events.c.patient_id == photographs.c.patient_id,
    referral_events.c.created_at > reports.c.created_at,
)
_REPORT_CHANGES = database.select_record(
    ReportChange,
    reports,
    issued_decision_id=reports.c.decision_id,
    current_decision_id=current_decisions.c.decision_id,
    is_metadata_changed=_IS_METADATA_CHANGED,
    is_action_changed=_IS_ACTION_CHANGED,
    is_policy_changed=sa.exists().where(policy_choices.c.created_at > reports.c.created_at),
    is_visit_changed=_exists_in_visit(
        ~_other_has_decision(~_is_later)
        | _other_has_decision(_is_later, decisions.c.person.is_not(None))
    ),
    is_visit_pending=_exists_in_visit(~_other_is_decided) | _is_patient_stale,
    has_manual_disc_location=photographs.c.seed_x_px.is_not(None),
    has_new_event=_has_new_event,
    has_new_individual_event=_has_new_event.where(~referral_events.c.is_bulk),
).select_from(_REPORTS)


def list_reports(connection: Connection, photograph_id: int) -> list[IssuedReport]:
    """Return them oldest first; none while the photograph has no current decision."""
    query = (
        database.select_record(IssuedReport, reports)
        .select_from(_REPORTS)
        .order_by(reports.c.number)
    )
    return database.fetch_all(
        IssuedReport, connection.execute(query.where(photographs.c.id == photograph_id))
    )


def get_report_change(
    connection: Connection, photograph_id: int, number: int
) -> list[ReportChange]:
    """Return one row, or none if nothing has changed since this report."""
    query = _REPORT_CHANGES.where(
        photographs.c.id == photograph_id, reports.c.number == number, _IS_REPORT_CHANGED
    )
    return database.fetch_all(ReportChange, connection.execute(query))


def add_report(store: Store, photograph_id: int, **values: object) -> list[IssuedReport]:
    """Issue the current decision with these further columns, and return `list_reports`."""
    columns = {
        "photograph_id": photographs.c.id,
        "uid_seed": sa.literal(secrets.token_hex(16)),
        **{name: current_decisions.c[name] for name in ("decision_id", "revision")},
        **{name: photographs.c[name] for name in _METADATA_COLUMNS},
        **{name: sa.literal(value) for name, value in values.items()},
    }
    row = (
        sa.select(*columns.values())
        .join(current_decisions)
        .where(photographs.c.id == photograph_id, ~_IS_WITHHELD | _HAS_REPORT)
    )
    with store.write() as connection:
        # If two senders add this report at once, both use the one that was stored first.
        insert = store.build_insert(reports).from_select(list(columns), row)
        connection.execute(insert.on_conflict_do_nothing())
        return list_reports(connection, photograph_id)


def find_kept_instance_id(connection: Connection, discarded_id: int) -> int | None:
    """Return the latest photograph that `settle` kept under the UID of `discarded_id`."""
    uid = sa.select(_other.c.sop_instance_uid).where(_other.c.id == discarded_id).scalar_subquery()
    return connection.scalar(
        sa.select(sa.func.max(photographs.c.id))
        .select_from(photographs.outerjoin(current_decisions))
        .where(photographs.c.sop_instance_uid == uid, photographs.c.sop_instance_uid != "")
        .where(photographs.c.conflicts_with.is_(None), _IS_WITHHELD.is_not(True))
    )


def has_patient_conflict(store: Store, photograph_id: int) -> bool:
    """Return whether its UID has arrived again under another patient, and awaits `settle`."""
    conflict = sa.exists().where(
        photographs.c.id == photograph_id,
        _other.c.conflicts_with == photographs.c.id,
        _other.c.patient_id != photographs.c.patient_id,
    )
    with store.read() as connection:
        return bool(connection.scalar(conflict.select()))


_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S = 5, 3600
_BATCH_SIZE = 500


class PendingDelivery(NamedTuple):
    photograph_id: int
    attempts: int


class DeliveryCounts(NamedTuple):
    destination: str
    delivered: int
    waiting: int
    # Why the last attempt at some result failed. Empty if none did.
    failure: str


def register_destination(store: Store, destination: str) -> float:
    """Return when `destination` was first configured, which may be now."""
    name = f"first named {destination}"
    with store.write() as connection:
        values = {"name": name, "value": str(connection.scalar(sa.select(now())))}
        connection.execute(store.build_insert(properties).values(values).on_conflict_do_nothing())
        stored = sa.select(properties.c.value).where(properties.c.name == name)
        return float(connection.execute(stored).scalar_one())


def enqueue_unsent(
    store: Store,
    destination: str,
    review_wait_s: float,
    after_decision_id: int | None,
    since: float,
) -> None:
    """Queue the results that `destination` has never been sent.

    A photograph that arrived, and was last graded, before `since` is left out.
    """
    graded_since = current_decisions.c.by_person & sa.exists().where(
        decisions.c.id == current_decisions.c.decision_id, decisions.c.created_at >= since
    )
    scope: sa.ColumnElement[bool] = sa.true()
    if after_decision_id is not None:
        scope = current_decisions.c.photograph_id.in_(_select_decided_after(after_decision_id))
    is_destination = outbox.c.destination == destination
    never_sent = (
        sa.select(photographs.c.id)
        .join(current_decisions)
        .where(
            scope,
            ~sa.exists().where(
                is_destination, outbox.c.photograph_id == current_decisions.c.photograph_id
            ),
            photographs.c.study_uid != "",
            ~_IS_WITHHELD,
            (photographs.c.arrived_at >= since) | graded_since,
            (current_decisions.c.status != REVIEW)
            | (photographs.c.arrived_at <= now() - review_wait_s),
        )
    )
    for ids in _fetch_id_batches(store, never_sent):
        values = sa.select(photographs.c.id, sa.literal(destination), now(), photographs.c.priority)
        insert = store.build_insert(outbox).from_select(
            ["photograph_id", "destination", "due_at", "priority"],
            values.where(photographs.c.id.in_(ids)),
        )
        with store.write() as connection:
            connection.execute(insert.on_conflict_do_nothing())


def iter_report_changes(
    store: Store,
    destination: str,
    *,
    after_decision_id: int | None = None,
    photograph_id: int | None = None,
) -> Iterator[list[ReportChange]]:
    """Yield pages of the confirmed reports that something has happened to, unless already queued.

    The keywords narrow the search to one photograph, or to the visits with a later decision and
    the patients with a recent referral event.
    """
    query = _REPORT_CHANGES.join(
        outbox,
        (outbox.c.photograph_id == reports.c.photograph_id)
        & (outbox.c.report_number == reports.c.number),
    ).where(outbox.c.destination == destination, outbox.c.due_at.is_(None), _IS_REPORT_CHANGED)
    changed_ids = query.with_only_columns(outbox.c.photograph_id)
    if after_decision_id is not None:
        decided = _select_decided_after(after_decision_id)
        scope = sa.union(decided, _select_same_visit_ids(decided), _select_recently_recorded())
        changed_ids = changed_ids.where(current_decisions.c.photograph_id.in_(scope))
    if photograph_id is not None:
        changed_ids = changed_ids.where(outbox.c.photograph_id == photograph_id)
    for ids in _fetch_id_batches(store, changed_ids):
        with store.read() as connection:
            page = connection.execute(query.where(outbox.c.photograph_id.in_(ids)))
            changes = database.fetch_all(ReportChange, page)
        yield changes


def mark_due(store: Store, destination: str, photograph_ids: Collection[int]) -> None:
    if photograph_ids:
        in_scope = (outbox.c.destination == destination) & outbox.c.photograph_id.in_(
            photograph_ids
        )
        with store.write() as connection:
            connection.execute(outbox.update().where(in_scope).values(due_at=now()))


def _select_recently_recorded() -> sa.Select[Any]:
    event, owned = referral_events.alias(), photographs.alias()
    recent = sa.select(event.c.patient_id).where(
        event.c.created_at > sa.select(now() - _RECENT_EVENT_S).scalar_subquery(), ~event.c.is_bulk
    )
    return sa.select(owned.c.id).where(owned.c.patient_id.in_(recent))


def _select_decided_after(decision_id: int) -> sa.Select[Any]:
    later = decisions.alias()
    return sa.select(later.c.photograph_id).where(later.c.id > decision_id)


def _select_same_visit_ids(photograph_ids: sa.Select[Any]) -> sa.Select[Any]:
    source, others, other_eyes = photographs.alias(), photographs.alias(), eyes.alias()
    return (
        sa.select(others.c.id)
        .join(other_eyes, other_eyes.c.id == others.c.eye_id)
        .join(eyes, eyes.c.visit_id == other_eyes.c.visit_id)
        .join(source, source.c.eye_id == eyes.c.id)
        .where(source.c.id.in_(photograph_ids))
    )


def requeue_deliveries(connection: Connection, photograph_ids: Sequence[int]) -> None:
    """Mark these results as due again, after a correction that changes no decision."""
    pending = outbox.update().where(outbox.c.photograph_id.in_(photograph_ids))
    connection.execute(pending.values(due_at=now(), priority=0))


def list_pending_deliveries(store: Store, destination: str, limit: int) -> list[PendingDelivery]:
    """Return what is to be sent now, live photographs before the backlog."""
    query = (
        database.select_record(PendingDelivery, outbox)
        .where(outbox.c.destination == destination, outbox.c.due_at.is_not(None))
        .where(outbox.c.due_at <= now())
        .order_by(outbox.c.priority, outbox.c.due_at)
    )
    with store.read() as connection:
        return database.fetch_all(PendingDelivery, connection.execute(query.limit(limit)))


def confirm_delivery(
    store: Store, destination: str, photograph_id: int, report_number: int
) -> None:
    _update_delivery(
        store, destination, photograph_id,
        report_number=report_number, due_at=None, attempts=0, failure="",
    )  # fmt: skip


def postpone_delivery(
    store: Store, destination: str, pending: PendingDelivery, failure: str
) -> None:
    """Retry this delivery with exponential backoff and no limit on attempts."""
    delay_s = min(_INITIAL_RETRY_DELAY_S * 2 ** min(pending.attempts, 16), _MAX_RETRY_DELAY_S)
    _update_delivery(
        store, destination, pending.photograph_id,
        due_at=now() + delay_s, attempts=pending.attempts + 1, failure=failure,
    )  # fmt: skip


def cancel_if_withheld(store: Store, photograph_id: int) -> None:
    """Dequeue a photograph that has no report and will get none."""
    withheld_ids = sa.select(photographs.c.id).join(current_decisions)
    withheld_ids = withheld_ids.where(photographs.c.id == photograph_id, _IS_WITHHELD, ~_HAS_REPORT)
    with store.write() as connection:
        connection.execute(outbox.delete().where(outbox.c.photograph_id.in_(withheld_ids)))


def count_attempts_within(duration_s: float) -> int:
    """Return the number of attempts within `duration_s`, if every one fails."""
    return 1 + int(math.log2(1 + duration_s / _INITIAL_RETRY_DELAY_S))


def record_outage(store: Store, destination: str, failure: str) -> None:
    """Record `failure` on the next pending delivery, without counting an attempt."""
    for pending in list_pending_deliveries(store, destination, 1):
        _update_delivery(store, destination, pending.photograph_id, failure=failure)


def count_deliveries(store: Store) -> list[DeliveryCounts]:
    query = database.select_record(
        DeliveryCounts,
        outbox,
        delivered=sa.func.count(outbox.c.report_number),
        waiting=sa.func.count(outbox.c.due_at),
        failure=sa.func.max(outbox.c.failure),
    )
    query = query.group_by(outbox.c.destination).order_by(outbox.c.destination)
    with store.read() as connection:
        return database.fetch_all(DeliveryCounts, connection.execute(query))


def _update_delivery(store: Store, destination: str, photograph_id: int, **values: Any) -> None:
    row = (outbox.c.destination == destination) & (outbox.c.photograph_id == photograph_id)
    with store.write() as connection:
        connection.execute(outbox.update().where(row).values(values))


def _fetch_id_batches(store: Store, ids: sa.Select[Any]) -> list[Sequence[int]]:
    """Read the ids first and in batches, so that the write lock is held only briefly."""
    with store.read() as connection:
        return list(connection.scalars(ids).partitions(_BATCH_SIZE))
