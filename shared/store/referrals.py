"""What people have recorded about patients' referrals."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from opticdisc.shared.domain.referrals import ReferralEvent
from opticdisc.shared.store import patients
from opticdisc.shared.store.database import Connection, build_in_clause
from opticdisc.shared.store.schema import referral_events, referral_photographs

_FIELDS = [field.name for field in fields(ReferralEvent) if field.name in referral_events.c]
_EVENTS = (
    sa.select(referral_events, referral_photographs)
    .outerjoin_from(referral_events, referral_photographs)
    .where(build_in_clause(referral_events.c.patient_id, "ids"))
    .order_by(referral_events.c.id)
)


def add_event(
    connection: Connection, patient_id: str, event: ReferralEvent, *, merge_id: int | None = None
) -> None:
    row = {name: getattr(event, name) for name in _FIELDS}
    row |= {"patient_id": patient_id, "merge_id": merge_id}
    event_id = connection.scalar(referral_events.insert().returning(referral_events.c.id), row)
    if photograph_rows := [
        {"event_id": event_id, "photograph_id": photograph_id, "eye": eye, "cdr": cdr}
        for photograph_id, (eye, cdr) in event.photographs.items()
    ]:
        connection.execute(referral_photographs.insert(), photograph_rows)
    patients.invalidate_patients(connection, [patient_id])


def get_events(
    connection: Connection, patient_ids: Collection[str]
) -> defaultdict[str, list[ReferralEvent]]:
    """Return each patient's events, oldest first."""
    events: defaultdict[str, list[ReferralEvent]] = defaultdict(list)
    photographs_by_event: dict[int, dict[int, Any]] = {}
    for row in connection.execute(_EVENTS, {"ids": list(patient_ids)}):
        if row.id not in photographs_by_event:
            values = {name: getattr(row, name) for name in _FIELDS}
            photographs = photographs_by_event[row.id] = {}
            events[row.patient_id].append(ReferralEvent(**values, photographs=photographs))
        if row.photograph_id:
            photographs_by_event[row.id][row.photograph_id] = row.eye, row.cdr
    return events
