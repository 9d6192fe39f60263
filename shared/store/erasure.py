"""Erasing patients and old photographs, and the tombstones by which their files are recognised."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.broker.steps import split_into_chunks
from opticdisc.shared.header import Header
from opticdisc.shared.store import (
    aliases,
    audit_log,
    database,
    patients,
    photographs,
    schema,
    summaries,
)
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import (
    Connection,
    Store,
    build_in_clause,
    build_insert_if_absent,
)
from opticdisc.shared.store.photographs import PERSON
from opticdisc.shared.store.schema import (
    files,
    jobs,
    metadata_assertions,
    originals,
    reports,
    tombstones,
)

_BATCH_SIZE = 100
_PAGE_ROWS = 5000
_PATIENT_ATTRIBUTES = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_photographs = schema.photographs
_SELECT_ANY_TOMBSTONE = sa.exists().select_from(tombstones).select()
_SELECT_TOMBSTONES = sa.select(tombstones.c.digest).where(
    build_in_clause(tombstones.c.digest, "digests")
)
# ANALYZE keeps the old statistics of an empty table, and only a superuser may delete them. Setting
# a column to the type that it already has discards them too.
_SELECT_STATISTICS_RESETS = sa.text("""
SELECT format('ALTER TABLE %I ALTER %I TYPE %s COLLATE %s',
              relname, a.attname, format_type(atttypid, atttypmod), attcollation::regcollation)
FROM pg_stats s
JOIN pg_class c ON relname = s.tablename AND relnamespace = to_regnamespace(quote_ident(schemaname))
JOIN pg_attribute a ON attrelid = c.oid AND a.attname = s.attname
JOIN pg_type t ON t.oid = atttypid
WHERE relname = ANY(:table_names) AND pg_table_is_visible(c.oid) AND pg_has_role(relowner, 'USAGE')
  AND reltuples = 0 AND typcategory = 'S'
""")


@dataclass(frozen=True, kw_only=True)
class ErasureSelection:
    photograph_ids: Sequence[int] = ()
    # Rejected files, which have no photograph.
    file_ids: Sequence[int] = ()
    # A patient to redact from the photographs that a correction assigned to somebody else.
    patient_id: str = ""


class AssignedFile(NamedTuple):
    """A file with its patient, eye and date."""

    id: int
    photograph_id: int | None
    origin: str
    path: str
    patient_id: str
    eye: str
    acquisition_date: date | None


def hash_image_identity(sha256: str, sop_instance_uid: str, patient_id: str) -> list[str]:
    """Return the hashes by which an erased file is recognised at any path."""
    return [
        _hash_parts("content", sha256),
        # This one survives a new encoding.
        _hash_parts("uid", sop_instance_uid, patient_id),
        _hash_parts("rejected", sha256, patient_id),
    ]


def hash_file_identity(path_hash: str | None, size_bytes: int, mtime_ns: int | None) -> str:
    """Return a hash of a file's path, size and time, by which it is known without reading it."""
    return _hash_parts("file", path_hash, size_bytes, mtime_ns)


def has_tombstones(connection: Connection) -> bool:
    return bool(connection.scalar(_SELECT_ANY_TOMBSTONE))


def find_tombstones(connection: Connection, digests: Iterable[str]) -> set[str]:
    return set(connection.scalars(_SELECT_TOMBSTONES, {"digests": list(digests)}))


def remove_erased_patient(connection: Connection, sha256: str, header: Header) -> Header:
    """Omit the patient, if this file was assigned to them by mistake and they were erased."""
    if not find_tombstones(connection, [_hash_parts("misfiled", sha256, header.patient_id)]):
        return header
    return replace(
        header,
        patient_id="",
        patient_name="",
        iop_mmhg=None,
        dicom_json=_remove_patient_attributes(header.dicom_json),
    )


def iter_assigned_files(store: Store) -> Iterator[AssignedFile]:
    names = ("patient_id", "eye", "acquisition_date")
    owner = {name: sa.func.coalesce(_photographs.c[name], files.c[name]) for name in names}
    query = database.select_record(AssignedFile, files, **owner).outerjoin_from(files, _photographs)
    for page in database.iter_pages(store, query, query.selected_columns.id, _PAGE_ROWS):
        yield from map(AssignedFile._make, page)


def get_patient_names(connection: Connection, patient_id: str) -> set[str]:
    """Return every name under which a patient is, or was, on a photograph."""
    queries = (
        sa.select(table.c.patient_name).where(table.c.patient_id == patient_id)
        for table in (_photographs, metadata_assertions)
    )
    return set(filter(None, connection.scalars(sa.union(*queries))))


def list_reassigned_ids(connection: Connection, patient_id: str) -> list[int]:
    """Return the photographs that were asserted to be this patient's, and are somebody else's."""
    query = sa.select(metadata_assertions.c.photograph_id).join(_photographs).distinct()
    return list(
        connection.scalars(
            query.where(
                metadata_assertions.c.patient_id == patient_id,
                _photographs.c.patient_id != patient_id,
            )
        )
    )


def select_older_than(store: Store, cutoff_date: date) -> ErasureSelection:
    """Compare the acquisition date or, where that is unknown, the arrival time."""
    midnight = datetime.combine(cutoff_date, time()).astimezone().timestamp()

    def is_old(table: sa.Table) -> sa.ColumnElement[bool]:
        undated = table.c.acquisition_date.is_(None) & (table.c.arrived_at < midnight)
        return (table.c.acquisition_date < cutoff_date) | undated

    photograph_query = sa.select(_photographs.c.id).where(is_old(_photographs))
    file_query = sa.select(files.c.id).where(files.c.status.is_not(None), is_old(files))
    with store.read() as connection:
        return ErasureSelection(
            photograph_ids=connection.scalars(photograph_query).all(),
            file_ids=connection.scalars(file_query).all(),
        )


def erase_patient_data(store: Store, plan: ErasureSelection) -> None:
    """Erase a patient or old photographs in batches, so that intake and workers continue.

    The patient's row is deleted last, so that an interrupted command can be repeated.
    """
    for ids in split_into_chunks(plan.file_ids, _BATCH_SIZE):
        with store.write() as connection:
            patients.lock_patient_assignment(connection)
            _add_file_tombstones(connection, files.c.id.in_(ids))
            deletion = files.delete().where(files.c.id.in_(ids)).returning(files.c.eye_id)
            patients.delete_unreferenced_eyes(connection, connection.scalars(deletion).all())
    for ids in split_into_chunks(plan.photograph_ids, _BATCH_SIZE):
        with store.write() as connection:
            patients.lock_patient_assignment(connection)
            _add_uid_tombstones(connection, ids)
            _add_file_tombstones(connection, files.c.photograph_id.in_(ids))
            photographs.delete_photographs(connection, *ids)
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        patient_ids = aliases.list_all_ids(connection, plan.patient_id)
        for patient in filter(None, [patients.find_patient(connection, x) for x in patient_ids]):
            for photograph_id in list_reassigned_ids(connection, patient.id):
                _redact_patient(connection, patient, photograph_id)
            issued = reports.update().where(reports.c.patient_id == patient.id)
            connection.execute(issued.values(patient_id="", patient_name="", action_reason=""))
        patients.delete_unreferenced_patients(connection)
        summaries.delete_stale_summaries(connection)
        detail = f"photographs: {len(plan.photograph_ids)}, rejected files: {len(plan.file_ids)}"
        audit_log.add_entry(connection, audit_log.get_system_user(), AuditEvent.FORGET, detail)


def _redact_patient(connection: Connection, patient: patients.Patient, photograph_id: int) -> None:
    """Remove a patient from the record of a photograph that is another's."""
    is_photograph, is_own_assertion = (
        _photographs.c.id == photograph_id,
        metadata_assertions.c.photograph_id == photograph_id,
    )
    row = connection.execute(_photographs.select().where(is_photograph)).one()
    names_patient = metadata_assertions.c.patient_id == patient.id
    if connection.scalar(
        sa.exists()
        .where(is_own_assertion, names_patient, metadata_assertions.c.source != PERSON)
        .select()
    ):
        redacted_json = _remove_patient_attributes(row.dicom_json)
        connection.execute(
            _photographs.update()
            .where(is_photograph)
            .values(dicom_json=redacted_json, iop_mmhg=None)
        )
        hashes = connection.scalars(sa.select(files.c.sha256).filter_by(photograph_id=row.id))
        spellings = {patient.id, patient.issued_id}
        _insert_tombstones(
            connection, [_hash_parts("misfiled", x, y) for x in hashes for y in spellings]
        )
        # The bytes of a DICOM file name the patient too. Keep them only for a pending job.
        if row.dicom_json and not row.conflicts_with:
            is_needed = sa.exists().where(jobs.c.photograph_id == photograph_id)
            connection.execute(originals.delete().filter_by(photograph_id=row.id).where(~is_needed))
    is_outdated_name = metadata_assertions.c.patient_id.is_(None) & (
        metadata_assertions.c.patient_name != row.patient_name
    )
    redaction = metadata_assertions.update().where(
        is_own_assertion, names_patient | is_outdated_name
    )
    connection.execute(redaction.values(patient_id=None, patient_name=None))


def _remove_patient_attributes(dicom_json: str) -> str:
    attributes = json.loads(dicom_json or "{}").items()
    return dicom_json and json.dumps({k: v for k, v in attributes if k not in _PATIENT_ATTRIBUTES})


def _add_file_tombstones(connection: Connection, condition: sa.ColumnElement[bool]) -> None:
    digests = []
    query = sa.select(files, schema.patients.c.issued_id).outerjoin_from(
        files, schema.patients, schema.patients.c.id == files.c.patient_id
    )
    for row in connection.execute(query.where(condition)):
        digests.append(hash_file_identity(row.path_hash, row.size_bytes, row.mtime_ns))
        if row.sha256 and row.photograph_id:
            digests.append(_hash_parts("content", row.sha256))
        elif row.sha256:
            # Another patient's rejected file may have the same bytes, and must still be reported.
            spellings = {row.patient_id, row.issued_id, row.merged_from} - {"", None}
            if row.size_bytes:
                # Without its manifest the file has no patient, but its path may name one.
                spellings.add("")
            digests += [_hash_parts("rejected", row.sha256, spelling) for spelling in spellings]
    _insert_tombstones(connection, digests)


def vacuum_database(store: Store) -> bool:
    """Clear deleted pixels and names out of the database's free space and planner statistics.

    Returns False if a reader kept SQLite from emptying its write-ahead log.
    """
    with store.read() as connection:
        if not store.is_sqlite:
            _rebuild_statistics(connection)
        connection.exec_driver_sql("VACUUM")
        if store.is_sqlite:
            return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy
    return True


def _rebuild_statistics(connection: Connection) -> None:
    """Replace the sample values, such as ids, names and paths, that PostgreSQL's `pg_stats` has."""
    connection.exec_driver_sql("ANALYZE")
    # The job queue names no patient and is often empty, so do not lock the workers out of it.
    parameters = {"table_names": list(schema.metadata.tables.keys() - {jobs.name})}
    for statement in connection.scalars(_SELECT_STATISTICS_RESETS, parameters).all():
        connection.exec_driver_sql(statement)


def _add_uid_tombstones(connection: Connection, photograph_ids: Sequence[int]) -> None:
    query = sa.select(*_photographs.c["sop_instance_uid", "patient_id", "dicom_json"]).where(
        _photographs.c.id.in_(photograph_ids), _photographs.c.sop_instance_uid != ""
    )
    digests = [
        _hash_parts("uid", row.sop_instance_uid, patient_id)
        for row in connection.execute(query)
        # The file may still carry an id that was corrected here.
        for patient_id in (row.patient_id, json.loads(row.dicom_json or "{}").get("PatientID", ""))
    ]
    _insert_tombstones(connection, digests)


def _insert_tombstones(connection: Connection, digests: list[str]) -> None:
    if digests:
        new_rows = [{"digest": digest} for digest in digests]
        connection.execute(build_insert_if_absent(connection.dialect.name, tombstones), new_rows)


def _hash_parts(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
