"""Merging two patients, and undoing that.

Metadata assertions keep the id that they named, and rejected files and referral events keep theirs
in `merged_from`. Both directions therefore change one row and resolve those ids again.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.domain.referrals import CLEARED, OPEN, ReferralEvent
from opticdisc.shared.store import (
    aliases,
    audit_log,
    database,
    outbox,
    patients,
    photographs,
    referrals,
)
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.schema import eyes, files, now, patient_merges, referral_events, visits
from opticdisc.shared.store.schema import photographs as photograph_table

_merges, _events = patient_merges.c, referral_events.c


class PatientMerge(NamedTuple):
    """A row of `schema.patient_merges`, which explains the fields."""

    id: int
    old_id: str
    new_id: str
    surviving_id: str | None
    created_at: float
    author: str
    undone_at: float | None
    undone_by: str


def list_merges(connection: Connection, patient_id: str) -> list[PatientMerge]:
    """Return the merges that involve `patient_id`, undone ones included, oldest first."""
    is_involved = sa.or_(*(_merges[x] == patient_id for x in ("old_id", "new_id", "surviving_id")))
    query = database.select_record(PatientMerge, patient_merges).where(is_involved)
    return database.fetch_all(PatientMerge, connection.execute(query.order_by(_merges.id)))


def add_merge(
    connection: Connection,
    old_id: str,
    new_id: str,
    *,
    author: str,
    demographics: Iterable[Demographics],
    new_names: Mapping[str, str],
) -> int:
    """Assign everything of `old_id` to `new_id`, and return the merge's id."""
    insert = patient_merges.insert().values(
        old_id=old_id,
        new_id=new_id,
        surviving_id=new_id,
        author=author,
        demographics=[(x.name, x.birth_date, x.sex) for x in demographics],
        new_names=dict(new_names),
    )
    merge_id: int = connection.execute(insert.returning(_merges.id)).scalar_one()
    for patient_id in (old_id, new_id):
        audit_log.add_entry(connection, author, AuditEvent.MERGE, patient_id=patient_id)
    reassign_records(connection, old_id)
    return merge_id


def undo_merge(connection: Connection, merge: PatientMerge, author: str) -> None:
    """Events that were recorded meanwhile stay with `new_id`, but a grader's referral is copied."""
    connection.execute(referral_events.delete().where(_events.merge_id == merge.id))
    recorded_since = (
        sa.select(*_events["status", "recorded_on", "author", "reason", "note"])
        .where(_events.patient_id == merge.new_id, _events.merged_from == "")
        .where(_events.created_at > merge.created_at, _events.merge_id.is_(None))
        .where(_events.status.in_([OPEN, CLEARED]))
    )
    latest = connection.execute(recorded_since.order_by(_events.id.desc())).mappings().first()
    update = patient_merges.update().where(_merges.id == merge.id)
    update = update.values(surviving_id=None, demographics=[], new_names={})
    connection.execute(update.values(undone_at=now(), undone_by=author))
    for patient_id in (merge.old_id, merge.new_id):
        audit_log.add_entry(connection, author, AuditEvent.MERGE, "undone", patient_id=patient_id)
    reassign_records(connection, merge.new_id)
    if latest and latest["status"] == OPEN:
        referrals.add_event(connection, merge.old_id, ReferralEvent(**latest))


def reassign_records(connection: Connection, patient_id: str) -> None:
    """Assign what `patient_id` has to the patients that the active merges now resolve to."""
    for old_id in aliases.list_all_ids(connection, patient_id)[1:]:
        update = patient_merges.update().where(
            _merges.old_id == old_id, _merges.surviving_id.is_not(None)
        )
        connection.execute(update.values(surviving_id=aliases.resolve_id(connection, old_id)))
    owned = sa.select(photograph_table.c.id).where(photograph_table.c.patient_id == patient_id)
    photograph_ids = connection.scalars(owned).all()
    for photograph_id in photograph_ids:
        photographs.resolve_metadata(connection, photograph_id)
    moved_ids = set(photograph_ids).difference(connection.scalars(owned))
    outbox.requeue_deliveries(connection, list(moved_ids))
    _reassign_rejected_files(connection, patient_id)
    events = sa.select(_events.id, _events.merged_from).where(_events.patient_id == patient_id)
    for event_id, merged_from in connection.execute(events).all():
        owner = _resolve_owner(connection, merged_from or patient_id)
        connection.execute(referral_events.update().where(_events.id == event_id).values(owner))
        patients.invalidate_patients(connection, [owner["patient_id"]])
    patients.invalidate_patients(connection, [patient_id])


def _reassign_rejected_files(connection: Connection, patient_id: str) -> None:
    query = (
        sa.select(*files.c["id", "merged_from", "eye", "eye_id"])
        .add_columns(*visits.c["acquisition_date", "visit_key", "sort_date"])
        .select_from(visits.join(eyes).join(files, files.c.eye_id == eyes.c.id))
        .where(visits.c.patient_id == patient_id)
    )
    for row in connection.execute(query).all():
        file_id, merged_from, eye, old_eye_id, acquisition_date, visit_key, sort_date = row
        owner = _resolve_owner(connection, merged_from or patient_id)
        # These arguments reproduce the visit's key and sort date.
        eye_id = patients.get_or_create_eye(
            connection,
            owner["patient_id"],
            laterality=eye,
            acquisition_date=acquisition_date,
            study_uid=visit_key,
            import_key=str(sort_date),
        )
        update = files.update().where(files.c.id == file_id)
        connection.execute(update.values(**owner, eye_id=eye_id))
        patients.delete_unreferenced_eyes(connection, [old_eye_id])


def _resolve_owner(connection: Connection, original_id: str) -> dict[str, str]:
    patient_id = aliases.resolve_id(connection, original_id)
    return {"patient_id": patient_id, "merged_from": original_id * (patient_id != original_id)}
