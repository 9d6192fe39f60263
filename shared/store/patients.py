"""Patients, their visits and eyes, and revisions: the only way to invalidate derived data.

A transaction that changes a photograph's result or a patient advances its revision. Whatever is
derived from one stores the revision that it was made from, and is stale when the two differ.
"""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import date
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.spreadsheet import unescape_formula
from opticdisc.shared.store import database, schema
from opticdisc.shared.store.database import (
    Connection,
    Store,
    acquire_advisory_lock,
    build_in_clause,
    defer_until_commit,
)
from opticdisc.shared.store.schema import (
    clock_us,
    eyes,
    files,
    metadata_assertions,
    patients,
    photographs,
    visits,
)


def build_next_revision(column: Any) -> Any:
    """Return the clock in microseconds, or `column` plus 1 if that is greater.

    Unlike a counter, this repeats no value after a deletion or after a backup is restored.
    """
    return sa.case((column >= clock_us, column + 1), else_=clock_us)


def select_patients_for_update(*conditions: Any) -> sa.ColumnElement[bool]:
    """Return a condition that locks these patients in id order, so that writers cannot deadlock."""
    ordered = sa.select(patients.c.id).where(*conditions).order_by(patients.c.id)
    return patients.c.id.in_(ordered.with_for_update(key_share=True).correlate(None))


_ADVANCE = patients.update().values(revision=build_next_revision(patients.c.revision))
_ADVANCE_BY_ID = _ADVANCE.where(select_patients_for_update(build_in_clause(patients.c.id, "ids")))
_OWNERS = sa.select(photographs.c.patient_id)
_OWNERS_BY_ID = _OWNERS.where(build_in_clause(photographs.c.id, "ids"))


def invalidate_patients(connection: Connection, patient_ids: Iterable[str]) -> None:
    """Advance these patients' revisions just before the commit, which keeps the row locks brief."""
    defer_until_commit(connection, _advance_revisions, filter(None, patient_ids))


def invalidate_owners(connection: Connection, photograph_ids: Iterable[int]) -> None:
    owners = connection.scalars(_OWNERS_BY_ID, {"ids": list(photograph_ids)})
    invalidate_patients(connection, owners)


def invalidate_in_bulk(connection: Connection, photograph_condition: Any = None) -> None:
    """Advance the owners of these photographs, or all patients. Call it last in a transaction."""
    are_owners = photograph_condition is None or patients.c.id.in_(
        _OWNERS.where(photograph_condition)
    )
    connection.execute(_ADVANCE.where(select_patients_for_update(are_owners)))


def _advance_revisions(connection: Connection, patient_ids: set[str]) -> None:
    connection.execute(_ADVANCE_BY_ID, {"ids": list(patient_ids)})


class LatestIds(NamedTuple):
    """The part of the store's revision that is cheap enough for a page to poll."""

    decision_id: int
    file_id: int


def _select_max_id(table: sa.Table) -> Any:
    return sa.func.coalesce(sa.select(sa.func.max(table.c.id)).scalar_subquery(), 0)


_LATEST_IDS = sa.select(*map(_select_max_id, (schema.decisions, schema.files)))
# Ids are never reused, so the maximum shows any insertion, and the row count any deletion.
_STORE_REVISION = _LATEST_IDS.add_columns(
    *map(_select_max_id, (photographs, schema.metadata_assertions, schema.policy_choices)),
    *map(_select_max_id, (schema.referral_events, schema.patient_merges)),
    sa.select(sa.func.count(schema.patient_merges.c.undone_at)).scalar_subquery(),
    *(
        sa.select(sa.func.count()).select_from(table).scalar_subquery()
        for table in (schema.files, schema.current_decisions)
    ),
)


def get_revision(connection: Connection, patient_id: str) -> int | None:
    return connection.scalar(sa.select(patients.c.revision).where(patients.c.id == patient_id))


def get_latest_ids(connection: Connection) -> LatestIds:
    return LatestIds(*connection.execute(_LATEST_IDS).one())


def get_store_revision(store: Store) -> str:
    """Return a hash that changes whenever any exported table may have."""
    with store.read() as connection:
        counters = tuple(connection.execute(_STORE_REVISION).one())
    return hashlib.sha256(f"{store.get_secret()} {counters}".encode()).hexdigest()[:32]


_PATIENT_LOCK_ID = 2
_PAGE_PATIENTS = 1000


class Patient(NamedTuple):
    """A row of `schema.patients`, which explains the fields."""

    id: str
    issued_id: str
    issuer: str


_PATIENTS = database.select_record(Patient, patients)
_SELECT_BY_ANY_ID = _PATIENTS.where(
    (patients.c.issued_id == sa.bindparam("id")) | (patients.c.id == sa.bindparam("id"))
).order_by(patients.c.id)
_VISIT_AND_EYE = (
    sa.select(visits.c.id.label("visit_id"), eyes.c.id.label("eye_id"))
    .outerjoin(
        eyes, (eyes.c.visit_id == visits.c.id) & (eyes.c.laterality == sa.bindparam("laterality"))
    )
    .where(visits.c.patient_id == sa.bindparam("patient_id"))
    .where(visits.c.visit_key == sa.bindparam("visit_key"))
)
_INSERT_PATIENT = patients.insert()
_INSERT_VISIT = visits.insert().returning(visits.c.id)
_INSERT_EYE = eyes.insert().returning(eyes.c.id)


def lock_patient_assignment(connection: Connection) -> None:
    """Serialise the transactions that assign photographs to patients, visits and eyes."""
    acquire_advisory_lock(connection, _PATIENT_LOCK_ID)


def find_patient(connection: Connection, text: str) -> Patient | None:
    """Return the patient whose id is `text`, or whose id and issuer it gives as ID@ISSUER."""
    issued_id, separator, issuer = text.rpartition("@")
    matches = [patient for patient in _list_by_any_id(connection, text) if patient.id == text]
    if separator and issuer and not matches:
        matches = [
            patient
            for patient in _list_by_any_id(connection, issued_id)
            if patient.issuer == issuer
        ]
    return next(iter(matches), None)


def find_typed_patient(connection: Connection, text: str) -> Patient | None:
    """Like `find_patient`, but `text` may also be spelled as in the CSV tables."""
    text = text.strip()
    return find_patient(connection, text) or find_patient(connection, unescape_formula(text))


def list_homonym_ids(connection: Connection, patient_id: str) -> list[str]:
    """Return the patients to whom other issuers gave this id."""
    return [
        patient.id
        for patient in _list_by_any_id(connection, patient_id)
        if patient.id != patient_id
    ]


def register_patient(connection: Connection, issued_id: str, issuer: str = "") -> str:
    """Return the store's id for a patient, who is inserted if new. An empty id stays empty."""
    if not issued_id:
        return ""
    if not issuer:
        if existing := find_patient(connection, issued_id):
            return existing.id
        return _insert_patient(connection, Patient(issued_id, issued_id, ""))
    candidates = _list_by_any_id(connection, issued_id)
    if exact_matches := [
        patient
        for patient in candidates
        if (patient.issued_id, patient.issuer) == (issued_id, issuer)
    ]:
        return exact_matches[-1].id
    is_taken = any(patient.id == issued_id and patient.issuer for patient in candidates)
    new_patient = Patient(f"{issued_id}@{issuer}" if is_taken else issued_id, issued_id, issuer)
    # A patient who was known without an issuer takes the first one that is named.
    set_issuer = (
        patients.update().where(patients.c.id == new_patient.id).values(new_patient._asdict())
    )
    return (
        new_patient.id
        if connection.execute(set_issuer).rowcount
        else _insert_patient(connection, new_patient)
    )


def get_or_create_eye(
    connection: Connection,
    patient_id: str,
    *,
    laterality: str,
    acquisition_date: date | None,
    study_uid: str,
    import_key: str,
) -> int | None:
    """Return the id of an eye at its visit, inserting either if new. None without `patient_id`."""
    if not patient_id:
        return None
    invalidate_patients(connection, [patient_id])
    # The date takes precedence over the study, since some cameras open one study for each eye.
    visit = {
        "patient_id": patient_id,
        "visit_key": str(acquisition_date or study_uid or import_key),
    }
    existing = connection.execute(_VISIT_AND_EYE, visit | {"laterality": laterality}).first()
    if existing and existing.eye_id:
        return existing.eye_id
    if existing:
        visit_id = existing.visit_id
    else:
        dates = {
            "acquisition_date": acquisition_date,
            "sort_date": acquisition_date or date.fromisoformat(import_key.split()[0]),
        }
        visit_id = connection.scalar(_INSERT_VISIT, visit | dates)
    return connection.scalar(_INSERT_EYE, {"visit_id": visit_id, "laterality": laterality})


def delete_unreferenced_eyes(connection: Connection, eye_ids: Iterable[int | None]) -> None:
    """Delete those of `eye_ids` that nothing references, and visits that then have no eye."""
    if not (ids := set(eye_ids) - {None}):
        return
    lock_patient_assignment(connection)
    owners = sa.select(visits.c.patient_id).join(eyes).where(eyes.c.id.in_(ids))
    invalidate_patients(connection, connection.scalars(owners))
    is_unreferenced = (
        ~sa.exists().where(table.c.eye_id == eyes.c.id) for table in (photographs, files)
    )
    deletion = eyes.delete().where(eyes.c.id.in_(ids), *is_unreferenced).returning(eyes.c.visit_id)
    if visit_ids := connection.scalars(deletion).all():
        has_eye = sa.exists().where(eyes.c.visit_id == visits.c.id)
        connection.execute(visits.delete().where(visits.c.id.in_(visit_ids), ~has_eye))


def delete_unreferenced_patients(connection: Connection) -> None:
    """Delete every patient that no visit and no metadata assertion references."""
    lock_patient_assignment(connection)
    is_unreferenced = (
        ~sa.exists().where(x.c.patient_id == patients.c.id) for x in (visits, metadata_assertions)
    )
    merges = schema.patient_merges.c
    is_alias = sa.exists().where(merges.old_id == patients.c.id, merges.surviving_id.is_not(None))
    deletion = patients.delete().where(*is_unreferenced, ~is_alias)
    # Deleting a surviving patient deletes its merges, which releases its aliases.
    if connection.execute(deletion).rowcount:
        connection.execute(deletion)


def iter_patient_id_pages(store: Store) -> Iterator[list[str]]:
    for page in database.iter_pages(store, sa.select(patients.c.id), patients.c.id, _PAGE_PATIENTS):
        yield [row.id for row in page]


def get_owner_ids(connection: Connection, photograph_ids: Iterable[int]) -> set[str]:
    owners = sa.select(photographs.c.patient_id).where(build_in_clause(photographs.c.id, "ids"))
    pages = batched(photograph_ids, _PAGE_PATIENTS, strict=False)
    return {id_ for page in pages for id_ in connection.scalars(owners, {"ids": page})}


def _list_by_any_id(connection: Connection, text: str) -> list[Patient]:
    return database.fetch_all(Patient, connection.execute(_SELECT_BY_ANY_ID, {"id": text}))


def _insert_patient(connection: Connection, new_patient: Patient) -> str:
    connection.execute(_INSERT_PATIENT, new_patient._asdict())
    return new_patient.id
