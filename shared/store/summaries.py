"""The stored summaries of patients and eyes, from which the lists and the tables are read."""

import datetime
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import PENDING, REVIEW
from opticdisc.shared.store import database, patients, schema
from opticdisc.shared.store.database import (
    Connection,
    Store,
    build_in_clause,
    build_upsert,
    force_index_scans,
    read_with_index_scans,
)
from opticdisc.shared.store.schema import (
    eye_summaries,
    patient_summaries,
    referral_events,
    visit_summaries,
)

_STREAMED_ROWS = 20_000
_PAGE_PATIENTS = 1000
_patient = schema.patients.c
IS_STALE = _patient.revision > _patient.summary_revision


class VisitSummary(NamedTuple):
    """A row of `schema.visit_summaries`, which explains the fields."""

    patient_id: str
    date: datetime.date | None
    action: str
    reason: str
    cdr_right: float | None
    cdr_left: float | None
    retake: str
    sort_date: datetime.date
    visit_id: int
    sort_key: float
    largest_cdr: float
    visit_index: int


class PatientSummary(NamedTuple):
    """A row of `schema.patient_summaries`, which explains the fields."""

    patient_id: str
    date: datetime.date | None
    action: str
    reason: str
    cdr_right: float | None
    cdr_left: float | None
    retake: str
    sort_date: datetime.date
    visit_id: int
    sort_key: float
    largest_cdr: float
    max_referring_limit: float
    referral_margin: float
    referral: str
    referral_date: datetime.date | None
    next_due: datetime.date | None


class EyeSummary(NamedTuple):
    """A row of `schema.eye_summaries`, which explains the fields."""

    patient_id: str
    date: datetime.date | None
    eye: str
    flag: str
    flag_reason: str
    cdr: float | None
    cdr_low: float | None
    cdr_high: float | None
    other_eye_cdr: float | None
    cdr_asymmetry: float | None
    status: str
    reason: str
    reviewed_by: str
    photographs: int
    previous_date: datetime.date | None
    previous_cdr: float | None
    cdr_change: float | None
    change: str
    change_reason: str
    baseline_date: datetime.date | None
    baseline_cdr: float | None
    cdr_slope_per_year: float | None
    sort_date: datetime.date
    visit_id: int
    sort_key: int
    largest_cdr: float
    photograph_id: int | None
    file_id: int | None
    action: str
    iop_mmhg: float | None


type Summary = PatientSummary | VisitSummary | EyeSummary

_TABLES: dict[Any, sa.Table] = {
    PatientSummary: patient_summaries,
    VisitSummary: visit_summaries,
    EyeSummary: eye_summaries,
}


class ScreeningSummary(NamedTuple):
    """The part of a patient's summaries that a dry run compares."""

    action: str
    referral_margin: float
    # Of each eye at each visit, in the order of eyes.csv.
    flags: list[str]


@dataclass(frozen=True, kw_only=True)
class SummaryFilter:
    """An empty field filters nothing."""

    # An action for patients and visits, and a flag for eyes.
    category: str = ""
    change: str = ""
    since: datetime.date | None = None
    until: datetime.date | None = None
    # A patient's id or, if no patient has it, a substring of one.
    patient: str = ""
    sort_by_cdr: bool = False
    # For patients and visits: only those with an eye to photograph again.
    needs_retake: bool = False
    # For patients: a referral's status, and only those who were due before this day.
    referral: str = ""
    due_before: datetime.date | None = None


def set_rules_version(store: Store, rules_version: str) -> None:
    """Advance every patient's revision, if the summaries were made under other rules or limits."""
    if database.get_property(store, database.SUMMARY_RULES) != rules_version:
        with store.write() as connection:
            patients.lock_patient_assignment(connection)
            setting = build_upsert(connection.dialect.name, schema.properties)
            connection.execute(setting, {"name": database.SUMMARY_RULES, "value": rules_version})
            patients.invalidate_in_bulk(connection)


def count_stale_patients(connection: Connection) -> int:
    return connection.execute(sa.select(sa.func.count()).where(IS_STALE)).scalar_one()


def get_stale_revisions(connection: Connection, limit: int) -> dict[str, int]:
    """Return revisions by patient id. The newest come first, so a clinic waits for no archive."""
    query = sa.select(_patient.id, _patient.revision).where(IS_STALE)
    stale = connection.execute(query.order_by(_patient.revision.desc()).limit(limit))
    return {row.id: row.revision for row in stale}


def save_summaries(
    store: Store,
    source_revisions: Mapping[str, int],
    rows: Sequence[Summary],
) -> None:
    """Replace these patients' summaries, except where the stored ones are at least as new."""
    stored = sa.select(_patient.id, _patient.summary_revision)
    with store.write() as connection:
        force_index_scans(connection)
        patients.lock_patient_assignment(connection)
        ids = {
            row.id
            for row in connection.execute(stored.where(_patient.id.in_(source_revisions)))
            if row.summary_revision < source_revisions[row.id]
        }
        if not ids:
            return
        for record, table in _TABLES.items():
            connection.execute(table.delete().where(table.c.patient_id.in_(ids)))
            new_rows = [row for row in rows if type(row) is record and row.patient_id in ids]
            database.insert_records(connection, table, new_rows)
        is_saved = patients.select_patients_for_update(_patient.id.in_(ids))
        connection.execute(sa.select(sa.func.count()).where(is_saved))
        connection.execute(
            schema.patients.update().where(_patient.id == sa.bindparam("patient_id")),
            [{"patient_id": id_, "summary_revision": source_revisions[id_]} for id_ in ids],
        )


def delete_stale_summaries(connection: Connection) -> None:
    """Delete rows that may quote erased data, and reject those being computed from it."""
    for table in _TABLES.values():
        stale_ids = sa.select(_patient.id).where(IS_STALE)
        connection.execute(table.delete().where(table.c.patient_id.in_(stale_ids)))
    stale = schema.patients.update().where(patients.select_patients_for_update(IS_STALE))
    connection.execute(stale.values(summary_revision=_patient.revision - 1))


def get_current_screening_summaries(
    store: Store, rules_version: str, patient_ids: Collection[str]
) -> dict[str, ScreeningSummary]:
    """Return those of the patients whose summaries are current under `rules_version`."""
    if database.get_property(store, database.SUMMARY_RULES) != rules_version:
        return {}
    summary, eye = patient_summaries.c, eye_summaries.c
    stale_ids = sa.select(_patient.id).where(build_in_clause(_patient.id, "ids"), IS_STALE)
    query = (
        sa.select(summary.patient_id, summary.action, summary.referral_margin, eye.flag)
        .join_from(patient_summaries, eye_summaries, eye.patient_id == summary.patient_id)
        .where(build_in_clause(summary.patient_id, "ids"))
        .where(summary.patient_id.not_in(stale_ids))
        .order_by(summary.patient_id, eye.sort_key)
    )
    conclusions: dict[str, ScreeningSummary] = {}
    with read_with_index_scans(store) as connection:
        for id_, action, margin, flag in connection.execute(query, {"ids": list(patient_ids)}):
            conclusions.setdefault(id_, ScreeningSummary(action, margin, [])).flags.append(flag)
    return conclusions


def filter_by_min_cdr(store: Store, patient_ids: Sequence[str], min_cdr: float) -> set[str]:
    """Return those of the patients who have an eye whose CDR may be at least `min_cdr`.

    That includes every eye with repeats, and every graded eye, whose calibration may be earlier.
    """
    eye = eye_summaries.c
    may_reach = (eye.cdr >= min_cdr) | (eye.photographs > 1) | (eye.reviewed_by != "")
    query = sa.select(eye.patient_id).where(build_in_clause(eye.patient_id, "ids"), may_reach)
    with read_with_index_scans(store) as connection:
        return set(connection.scalars(query, {"ids": patient_ids}))


def list_latest_unmeasured_eyes(store: Store, patient_ids: Collection[str]) -> list[EyeSummary]:
    """Return the last row of each laterality that has no CDR or awaits review, oldest first."""
    eye = eye_summaries.alias("candidates").c
    is_unmeasured = (eye.status == REVIEW) | (eye.cdr.is_(None) & (eye.status != PENDING))
    latest = (
        sa.select(eye.patient_id, sa.func.max(eye.sort_key))
        .where(eye.patient_id.in_(patient_ids), is_unmeasured)
        .group_by(eye.patient_id, eye.eye)
    )
    columns = eye_summaries.c
    query = database.select_record(EyeSummary, eye_summaries).where(
        sa.tuple_(columns.patient_id, columns.sort_key).in_(latest)
    )
    with read_with_index_scans(store) as connection:
        return database.fetch_all(EyeSummary, connection.execute(query.order_by(columns.sort_key)))


def iter_summaries(store: Store) -> Iterator[Summary]:
    """Yield all three kinds, paged by patient id so that no concurrent change skips a patient."""
    patient_ids = sa.select(patient_summaries.c.patient_id)
    for page in database.iter_pages(
        store, patient_ids, patient_summaries.c.patient_id, _PAGE_PATIENTS
    ):
        for record, table in _TABLES.items():
            query = database.select_record(record, table).where(
                table.c.patient_id >= page[0].patient_id, table.c.patient_id <= page[-1].patient_id
            )
            with store.read() as connection:
                rows = database.fetch_all(record, connection.execute(query))
            yield from rows


def list_unrecorded_with_referral(
    connection: Connection, status: str, before: datetime.date
) -> list[str]:
    summary = patient_summaries.c
    return _list_unrecorded(connection, summary.referral == status, summary.referral_date < before)


def list_unrecorded_with_action(
    connection: Connection, action: str, before: datetime.date
) -> list[str]:
    """Return those who have this action now and had it before that day, but no referral."""
    visit = visit_summaries.c
    earlier = sa.select(visit.patient_id).where(visit.action == action, visit.sort_date < before)
    summary = patient_summaries.c
    return _list_unrecorded(
        connection,
        summary.action == action,
        summary.referral == "",
        summary.patient_id.in_(earlier),
    )


def _list_unrecorded(connection: Connection, *conditions: Any) -> list[str]:
    recorded_ids = set(connection.scalars(sa.select(referral_events.c.patient_id).distinct()))
    patient_ids = connection.scalars(sa.select(patient_summaries.c.patient_id).where(*conditions))
    return [patient_id for patient_id in patient_ids if patient_id not in recorded_ids]


class SummaryQuery:
    """The summaries of one kind that pass a filter."""

    def __init__(self, store: Store, record: type[Summary], filters: SummaryFilter) -> None:
        self._store, self._record = store, record
        self._table = _TABLES[record]
        columns = self._table.c
        self._category = columns.flag if record is EyeSummary else columns.action
        self._in_category = [self._category == filters.category] if filters.category else []
        self._where = list(self._build_conditions(filters))
        self._order: list[Any] = [columns.patient_id, columns.sort_key]
        if filters.sort_by_cdr:
            self._order = [columns.largest_cdr.desc(), columns.visit_id.desc(), columns.sort_key]
        elif record is VisitSummary:
            self._order = [columns.sort_date.desc(), columns.sort_key, columns.patient_id]
        elif record is PatientSummary:
            self._order = [columns.sort_key, columns.visit_id]

    def _build_conditions(self, filters: SummaryFilter) -> Iterator[sa.ColumnElement[bool]]:
        columns = self._table.c
        if filters.since:
            yield columns.sort_date >= filters.since
        if filters.until:
            yield columns.sort_date <= filters.until
        if filters.change and self._record is EyeSummary:
            yield columns.change == filters.change
        if filters.needs_retake and self._record is not EyeSummary:
            yield columns.retake != ""
        if filters.referral and self._record is PatientSummary:
            yield columns.referral == filters.referral
        if filters.due_before and self._record is PatientSummary:
            yield columns.next_due < filters.due_before
        if filters.patient:
            with self._store.read() as connection:
                patient = patients.find_patient(connection, filters.patient)
            contains_text = columns.patient_id.icontains(filters.patient, autoescape=True)
            yield columns.patient_id == patient.id if patient else contains_text

    def count_by_category(self) -> dict[str, int]:
        query = sa.select(self._category, sa.func.count()).where(*self._where)
        with self._store.read() as connection:
            return dict(connection.execute(query.group_by(self._category)).all())

    def get_page(self, offset: int, limit: int) -> list[Any]:
        query = database.select_record(self._record, self._table).where(
            *self._where, *self._in_category
        )
        with self._store.read() as connection:
            page = connection.execute(query.order_by(*self._order).offset(offset).limit(limit))
            return database.fetch_all(self._record, page)

    def iter_rows(self) -> Iterator[Any]:
        offset = 0
        while page := self.get_page(offset, _STREAMED_ROWS):
            yield from page
            offset += len(page)

    def count_by_value(self, field_name: str) -> Counter[float]:
        with self._store.read() as connection:
            return Counter(
                connection.scalars(sa.select(self._table.c[field_name]).where(*self._where))
            )
