"""The rows from which a programme's statistics are computed."""

from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.domain.referrals import CLOSED
from opticdisc.shared.domain.statuses import SKIPPED
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.schema import (
    current_decisions,
    decisions,
    eyes,
    photographs,
    preparations,
    referral_events,
    segmentations,
    visit_summaries,
    visits,
)

_PAGE_ROWS = 5000


class PhotographRow(NamedTuple):
    """A photograph with its current decision."""

    id: int
    site: str
    camera: str
    photographer: str
    patient_id: str
    # The acquisition date, or else the visit's. None if it has neither.
    day: date | None
    arrived_at: float
    status: str
    reason: str
    by_person: bool
    cdr: float | None
    quality: float | None
    # Of the program's latest decision, which a grader's may have replaced.
    program_status: str | None
    # The action in visits.csv. None without a patient.
    visit_action: str | None


class GradingRow(NamedTuple):
    """A grader's decision, with the CDR of the program's decision before it."""

    id: int
    photograph_id: int
    person: str
    grading_action: str | None
    created_at: float
    cdr: float | None
    program_cdr: float | None


def _select_program_value(
    name: str, *conditions: sa.ColumnElement[bool]
) -> sa.ScalarSelect[object]:
    query = sa.select(_program.c[name]).where(_program.c.person.is_(None), *conditions)
    query = query.where(_program.c.photograph_id == decisions.c.photograph_id)
    return query.order_by(_program.c.id.desc()).limit(1).scalar_subquery()


def _select_quality(table: sa.Table) -> sa.Select:
    quality = sa.type_coerce(table.c.signals, sa.JSON)["quality"].as_float()
    return sa.select(quality).where(table.c.photograph_id == photographs.c.id)


_program = decisions.alias("program")
_NETWORK_QUALITY = (
    _select_quality(segmentations)
    .where(segmentations.c.method == CUP_METHOD)
    .order_by(segmentations.c.id.desc())
    .limit(1)
)
_VISIT_ACTION = sa.select(visit_summaries.c.action).where(
    visit_summaries.c.patient_id == photographs.c.patient_id,
    visit_summaries.c.sort_date == visits.c.sort_date,
)
_PHOTOGRAPHS = (
    database.select_record(
        PhotographRow,
        id=photographs.c.id,
        **{x.key: x for x in photographs.c["site", "camera", "photographer"]},
        **{x.key: x for x in photographs.c["patient_id", "arrived_at"]},
        **{x.key: x for x in decisions.c["status", "reason", "cdr"]},
        by_person=current_decisions.c.by_person,
        day=sa.func.coalesce(photographs.c.acquisition_date, visits.c.sort_date),
        quality=sa.func.coalesce(
            _NETWORK_QUALITY.scalar_subquery(), _select_quality(preparations).scalar_subquery()
        ),
        program_status=sa.case(
            (current_decisions.c.by_person, _select_program_value("status")),
            else_=decisions.c.status,
        ),
        visit_action=_VISIT_ACTION.limit(1).scalar_subquery(),
    )
    .join_from(photographs, current_decisions)
    .join(decisions, decisions.c.id == current_decisions.c.decision_id)
    .outerjoin(eyes, eyes.c.id == photographs.c.eye_id)
    .outerjoin(visits, visits.c.id == eyes.c.visit_id)
    .where(decisions.c.status != SKIPPED)
)
_GRADINGS = database.select_record(
    GradingRow,
    decisions,
    program_cdr=_select_program_value("cdr", _program.c.id < decisions.c.id),
).where(decisions.c.person.is_not(None))


def iter_photographs(store: Store, *, labelled_only: bool = False) -> Iterator[PhotographRow]:
    """Yield the decided photographs; if `labelled_only`, those with a camera or photographer."""
    query = _PHOTOGRAPHS
    if labelled_only:
        query = query.where((photographs.c.camera != "") | (photographs.c.photographer != ""))
    for page in database.iter_pages(store, query, query.selected_columns.id, _PAGE_ROWS):
        yield from map(PhotographRow._make, page)


def iter_gradings(store: Store) -> Iterator[GradingRow]:
    """Yield every decision of a grader, oldest first."""
    for page in database.iter_pages(store, _GRADINGS, _GRADINGS.selected_columns.id, _PAGE_ROWS):
        yield from map(GradingRow._make, page)


def get_referral_outcomes(store: Store) -> dict[str, str]:
    """Return the latest recorded outcome of each patient who has one."""
    events = referral_events.c
    query = sa.select(events.patient_id, events.outcome).order_by(events.id)
    with store.read() as connection:
        rows = connection.execute(query.where(events.status == CLOSED, events.outcome != ""))
        return {row.patient_id: row.outcome for row in rows}
