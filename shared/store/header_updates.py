"""Following a correction that arrives as the same DICOM instance with another header."""

import json

import sqlalchemy as sa

from opticdisc.shared.header import Header
from opticdisc.shared.store import outbox, patients, photographs, schema
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.photographs import PERSON, FileMetadata
from opticdisc.shared.store.schema import current_decisions, files

# Other stored attributes describe the encoding, which differs between transfer syntaxes.
_CORRECTABLE_KEYWORDS = (
    "PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber",
    "StudyInstanceUID", "SeriesInstanceUID", "StudyID", "StudyDate", "StudyTime",
    "StudyDescription", "ReferringPhysicianName",
)  # fmt: skip
_photographs = schema.photographs
_MTIME_S = files.c.mtime_ns / 1e9
_WRITTEN_AT_S = sa.case((files.c.arrived_at > _MTIME_S, _MTIME_S), else_=files.c.arrived_at)


def adopt_duplicate_header(connection: Connection, duplicate_id: int, kept_id: int) -> None:
    """Apply the header of `duplicate_id` to `kept_id`, unless that has a more recent file."""
    patients.lock_patient_assignment(connection)
    ids = files.c.photograph_id
    query = sa.select(ids, sa.func.max(_WRITTEN_AT_S)).where(ids.in_([duplicate_id, kept_id]))
    written_at_s = {row[0]: row[1] for row in connection.execute(query.group_by(ids))}
    if len(written_at_s) < 2 or written_at_s[duplicate_id] < written_at_s[kept_id]:
        return
    columns = sa.select(*_photographs.c["identity", "study_uid", "dicom_json"])
    row = connection.execute(columns.where(_photographs.c.id == duplicate_id)).one()
    metadata = FileMetadata(
        identity=row.identity,
        header=Header(study_uid=row.study_uid, dicom_json=row.dicom_json),
        assertions=photographs.list_assertions(connection, duplicate_id),
    )
    apply_header(connection, kept_id, metadata)


def apply_header(connection: Connection, photograph_id: int, metadata: FileMetadata) -> None:
    """If `metadata` corrects the stored header, store it and queue the result for resending.

    An absent value is no correction, and a person's assertions still take precedence.
    """
    stored = photographs.get_metadata(connection, photograph_id)
    if stored is None:
        return
    old_attributes = json.loads(stored.dicom_json or "{}")
    new_attributes = json.loads(metadata.header.dicom_json or "{}")
    assertions = [x for x in metadata.assertions if x.source != PERSON]
    old_assertions = [
        x for x in photographs.list_assertions(connection, photograph_id) if x.source != PERSON
    ]
    old_date = photographs.merge_assertions(old_assertions).acquisition_date
    new_date = photographs.merge_assertions(assertions).acquisition_date
    if new_date in (None, old_date) and all(
        new_attributes.get(keyword) in (None, old_attributes.get(keyword))
        for keyword in _CORRECTABLE_KEYWORDS
    ):
        return
    update = _photographs.update().where(_photographs.c.id == photograph_id)
    if metadata.header.study_uid:
        header = metadata.header
        connection.execute(update.values(study_uid=header.study_uid, dicom_json=header.dicom_json))
    photographs.add_assertions(connection, photograph_id, assertions)
    photographs.resolve_metadata(connection, photograph_id)
    connection.execute(
        current_decisions.update()
        .where(current_decisions.c.photograph_id == photograph_id)
        .values(revision=patients.build_next_revision(current_decisions.c.revision))
    )
    outbox.requeue_deliveries(connection, [photograph_id])
