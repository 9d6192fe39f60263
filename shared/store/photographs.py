"""Photographs: their metadata assertions, their original bytes, and splitting and merging them."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.header import ACQUISITION_FIELDS, Header
from opticdisc.shared.store import aliases, database, patients, schema
from opticdisc.shared.store.database import Connection, Store, build_in_clause
from opticdisc.shared.store.schema import (
    cups,
    current_decisions,
    decisions,
    files,
    jobs,
    metadata_assertions,
    now,
    originals,
    photographs,
    preparations,
)

PERSON, HEADER, MANIFEST, PATTERN = "person", "header", "manifest", "pattern"
METADATA_FIELDS = ("patient_id", "patient_name", "eye", "acquisition_date")


class MetadataAssertion(NamedTuple):
    """A row of `schema.metadata_assertions`, which explains the fields. None means no assertion."""

    source: str
    author: str = ""
    patient_id: str | None = None
    patient_name: str | None = None
    eye: str | None = None
    acquisition_date: date | None = None


class ResolvedMetadata(NamedTuple):
    patient_id: str = ""
    # None if a person has changed `patient_id` without giving a name.
    patient_name: str | None = ""
    eye: str = ""
    acquisition_date: date | None = None


_INSERT_ASSERTION = metadata_assertions.insert()
_SELECT_ASSERTIONS = (
    database.select_record(MetadataAssertion, metadata_assertions)
    .where(metadata_assertions.c.photograph_id == sa.bindparam("id"))
    .order_by(
        metadata_assertions.c.source == PERSON,
        metadata_assertions.c.created_at,
        metadata_assertions.c.id,
    )
)


def merge_assertions(assertions: Sequence[MetadataAssertion]) -> ResolvedMetadata:
    """Merge `assertions`: first the file's, then people's from the oldest on."""
    resolved = ResolvedMetadata()
    names: dict[str, str | None] = {}
    for assertion in assertions:
        values = {
            name: value
            for name in METADATA_FIELDS
            if (value := getattr(assertion, name)) is not None
        }
        if assertion.source == PERSON and assertion.patient_id not in (None, resolved.patient_id):
            names[resolved.patient_id] = resolved.patient_name
            values.setdefault("patient_name", names.get(values["patient_id"]))
        resolved = resolved._replace(**values)
    return resolved


def list_assertions(connection: Connection, photograph_id: int) -> list[MetadataAssertion]:
    """Return the assertions in ascending order of precedence."""
    return database.fetch_all(
        MetadataAssertion, connection.execute(_SELECT_ASSERTIONS, {"id": photograph_id})
    )


def add_assertions(
    connection: Connection, photograph_id: int, assertions: Sequence[MetadataAssertion]
) -> None:
    if assertions:
        connection.execute(
            _INSERT_ASSERTION, [{"photograph_id": photograph_id, **x._asdict()} for x in assertions]
        )


def delete_file_assertions(connection: Connection, photograph_id: int) -> None:
    deletion = metadata_assertions.delete().where(
        metadata_assertions.c.photograph_id == photograph_id
    )
    connection.execute(deletion.where(metadata_assertions.c.source != PERSON))


class PreparationInput(NamedTuple):
    """The columns of `schema.photographs` that `prepare` needs."""

    id: int
    patient_id: str
    eye: str
    sop_instance_uid: str
    conflicts_with: int | None
    seed_x_px: float | None
    seed_y_px: float | None


class ExistingInstance(NamedTuple):
    """An earlier photograph with the same UID. It has a fingerprint once it is prepared."""

    id: int
    patient_id: str
    eye: str
    fingerprint: bytes | None
    data: bytes | None


class PhotographMetadata(NamedTuple):
    """A photograph's resolved patient, eye and date, and its DICOM attributes."""

    id: int
    patient_id: str
    patient_name: str
    eye: str
    acquisition_date: date | None
    dicom_json: str


class Conflict(NamedTuple):
    """Two photographs with one SOP Instance UID that differ."""

    later_id: int
    first_id: int


@dataclass(frozen=True, kw_only=True)
class MetadataCorrection:
    """A person's update of a photograph's metadata. None leaves a value unchanged."""

    patient_id: str | None = None
    patient_name: str | None = None
    eye: str | None = None
    acquisition_date: date | None = None


@dataclass(frozen=True, kw_only=True)
class FileMetadata:
    """A file's metadata. The patient, eye and date are taken only from its assertions."""

    identity: str
    header: Header
    assertions: Sequence[MetadataAssertion]


_HEADER_COLUMNS = (
    "study_uid",
    "sop_instance_uid",
    "spacing_x_mm",
    "spacing_y_mm",
    "dicom_json",
    *ACQUISITION_FIELDS,
)
_INSERT_PHOTOGRAPH = photographs.insert().returning(photographs.c.id)
_UPDATE_PHOTOGRAPH = photographs.update().where(photographs.c.id == sa.bindparam("photograph_id"))
_WITH_IDENTITY = sa.select(photographs.c.id).where(
    photographs.c.identity == sa.bindparam("identity")
)
_FIRST_WITH_UID = sa.select(sa.func.min(photographs.c.id)).where(
    photographs.c.sop_instance_uid == sa.bindparam("uid")
)
_TO_PREPARE = database.select_record(PreparationInput, photographs).where(
    build_in_clause(photographs.c.id, "ids")
)
_EARLIER_WITH_UID = (
    database.select_record(ExistingInstance, photographs, preparations, originals)
    .select_from(
        photographs.outerjoin(current_decisions).outerjoin(preparations).outerjoin(originals)
    )
    .where(photographs.c.sop_instance_uid == sa.bindparam("uid"))
    .where(photographs.c.id < sa.bindparam("before_id"))
    .where(
        current_decisions.c.status.is_(None) | current_decisions.c.status.not_in([FAILED, SKIPPED])
    )
    .order_by(photographs.c.id)
    .limit(4)
)


def add_photograph(
    connection: Connection, metadata: FileMetadata, *, source: str, priority: int, import_key: str
) -> int:
    """If its UID exists, set `conflicts_with`, so that `prepare` compares the two images."""
    header = metadata.header
    uid = header.sop_instance_uid
    first_id = connection.scalar(_FIRST_WITH_UID, {"uid": uid}) if uid else None
    row = {
        **_to_header_columns(metadata),
        **_resolve_metadata_columns(connection, metadata.assertions, header.study_uid, import_key),
        "source": source,
        "priority": priority,
        "import_key": import_key,
        "conflicts_with": first_id,
    }
    photograph_id: int = connection.execute(_INSERT_PHOTOGRAPH, row).scalar_one()
    add_assertions(connection, photograph_id, metadata.assertions)
    return photograph_id


def replace_file_metadata(
    connection: Connection, photograph_id: int, metadata: FileMetadata
) -> None:
    """Replace the file's metadata. People's assertions remain, and take precedence."""
    _update_photograph(connection, photograph_id, **_to_header_columns(metadata))
    delete_file_assertions(connection, photograph_id)
    # Even an empty assertion advances the store's revision, so that a new site is exported.
    add_assertions(connection, photograph_id, metadata.assertions or [MetadataAssertion(MANIFEST)])
    resolve_metadata(connection, photograph_id)


def resolve_metadata(connection: Connection, photograph_id: int) -> None:
    """Assign the photograph to the patient, visit and eye that its assertions resolve to."""
    patients.lock_patient_assignment(connection)
    row = sa.select(*photographs.c["study_uid", "import_key", "eye_id"])
    old = connection.execute(row.where(photographs.c.id == photograph_id)).one()
    assertions = list_assertions(connection, photograph_id)
    _update_photograph(
        connection,
        photograph_id,
        **_resolve_metadata_columns(connection, assertions, old.study_uid, old.import_key),
    )
    patients.delete_unreferenced_eyes(connection, [old.eye_id])


def set_conflict(connection: Connection, photograph_id: int, first_id: int | None) -> None:
    _update_photograph(connection, photograph_id, conflicts_with=first_id)


def delete_photographs(connection: Connection, *photograph_ids: int) -> None:
    deletion = photographs.delete().where(photographs.c.id.in_(photograph_ids))
    eye_ids = connection.scalars(deletion.returning(photographs.c.eye_id)).all()
    patients.delete_unreferenced_eyes(connection, eye_ids)


def has_manual_edits(connection: Connection, photograph_id: int) -> bool:
    """Whether anyone has ever graded it, corrected it or resolved its conflict."""
    decided = sa.exists().where(
        decisions.c.photograph_id == photograph_id, decisions.c.person.is_not(None)
    )
    assertions = schema.metadata_assertions.c
    corrected = sa.exists().where(
        assertions.photograph_id == photograph_id, assertions.source == PERSON
    )
    return bool(connection.scalar(sa.select(decided | corrected)))


def find_by_identity(connection: Connection, identity: str) -> int | None:
    return connection.scalar(_WITH_IDENTITY, {"identity": identity})


def get_preparation_inputs(
    connection: Connection, photograph_ids: Sequence[int]
) -> dict[int, PreparationInput]:
    cursor = connection.execute(_TO_PREPARE, {"ids": photograph_ids})
    return {
        photograph.id: photograph for photograph in database.fetch_all(PreparationInput, cursor)
    }


def list_earlier_instances(
    connection: Connection, uid: str, before_id: int
) -> list[ExistingInstance]:
    """Return the first few that are neither failed nor skipped."""
    cursor = connection.execute(_EARLIER_WITH_UID, {"uid": uid, "before_id": before_id})
    return database.fetch_all(ExistingInstance, cursor)


def get_metadata(connection: Connection, photograph_id: int) -> PhotographMetadata | None:
    query = database.select_record(PhotographMetadata, photographs).where(
        photographs.c.id == photograph_id
    )
    return database.fetch_first(PhotographMetadata, connection.execute(query))


def list_conflicts(connection: Connection, later_id: int | None = None) -> list[Conflict]:
    """Return every conflict that awaits a person, or only this photograph's."""
    query = (
        database.select_record(
            Conflict, later_id=photographs.c.id, first_id=photographs.c.conflicts_with
        )
        .join_from(photographs, current_decisions)
        .where(
            photographs.c.conflicts_with.is_not(None),
            current_decisions.c.status == FAILED,
            ~current_decisions.c.by_person,
        )
        .order_by(photographs.c.id)
    )
    if later_id is not None:
        query = query.where(photographs.c.id == later_id)
    return database.fetch_all(Conflict, connection.execute(query))


def list_patient_photograph_ids(connection: Connection, patient_id: str, limit: int) -> list[int]:
    query = sa.select(photographs.c.id).where(photographs.c.patient_id == patient_id)
    return list(connection.scalars(query.order_by(photographs.c.id).limit(limit)))


def get_latest_source(store: Store, *, other_than: str) -> str | None:
    newest = sa.select(photographs.c.source).where(photographs.c.source != other_than)
    with store.read() as connection:
        return connection.scalar(newest.order_by(photographs.c.id.desc()).limit(1))


def get_decided_ids_with_study(connection: Connection) -> set[int]:
    return set(
        connection.scalars(
            sa.select(photographs.c.id).join(current_decisions).where(photographs.c.study_uid != "")
        )
    )


def count_without_study(connection: Connection) -> int:
    return connection.execute(
        sa.select(sa.func.count()).where(photographs.c.study_uid == "")
    ).scalar_one()


def list_failed_ids(connection: Connection) -> list[int]:
    """Return the failed photographs, except conflicts, which only a person can resolve."""
    failed = sa.select(photographs.c.id).join(current_decisions)
    return list(
        connection.scalars(
            failed.where(
                current_decisions.c.status == FAILED, photographs.c.conflicts_with.is_(None)
            )
        )
    )


def _to_header_columns(description: FileMetadata) -> dict[str, object]:
    row = {name: getattr(description.header, name) for name in _HEADER_COLUMNS}
    return row | {"identity": description.identity}


def _resolve_metadata_columns(
    connection: Connection, assertions: Sequence[MetadataAssertion], study_uid: str, import_key: str
) -> dict[str, object]:
    resolved = merge_assertions(assertions)
    patient_id, name = aliases.resolve_patient(
        connection, resolved.patient_id, resolved.patient_name
    )
    resolved = resolved._replace(patient_id=patient_id, patient_name=name)
    if resolved.patient_name is None:
        names = sa.select(sa.func.max(photographs.c.patient_name))
        query = names.where(photographs.c.patient_id == resolved.patient_id)
        resolved = resolved._replace(
            patient_name=(resolved.patient_id and connection.scalar(query)) or ""
        )
    eye_id = patients.get_or_create_eye(
        connection,
        resolved.patient_id,
        laterality=resolved.eye,
        acquisition_date=resolved.acquisition_date,
        study_uid=study_uid,
        import_key=import_key,
    )
    return resolved._asdict() | {"eye_id": eye_id}


def _update_photograph(connection: Connection, photograph_id: int, **values: object) -> None:
    connection.execute(_UPDATE_PHOTOGRAPH, {"photograph_id": photograph_id, **values})


def _select_by_key(table: sa.Table) -> sa.Select:
    """Label the columns by key, since INSERT ignores a value under a column's stored name."""
    return sa.select(*(column.label(column.key) for column in table.c))


def split_photograph(connection: Connection, photograph_id: int, file_id: int) -> int:
    """Give `file_id` a copy of its photograph, with the whole history. Return the copy's id."""
    table = schema.photographs
    row = (
        connection.execute(_select_by_key(table).where(table.c.id == photograph_id)).one()._asdict()
    )
    del row["id"]
    # The caller gives it its true identity.
    insert = table.insert().values(row | {"identity": secrets.token_hex(16)})
    copy_id: int = connection.execute(insert.returning(table.c.id)).scalar_one()

    def copy_rows(table: sa.Table, **changes: Callable[[Any], Any]) -> dict[int, int]:
        """Return the new rows' ids by the old ones'."""
        new_ids = {}
        query = _select_by_key(table).where(table.c.photograph_id == photograph_id)
        for old_row in connection.execute(query.order_by(*table.primary_key)).mappings().all():
            new_row = {**old_row, "photograph_id": copy_id}
            new_row |= {name: change(old_row[name]) for name, change in changes.items()}
            old_id = new_row.pop("id", None)
            new_ids[old_id] = connection.scalar(
                table.insert().returning(*table.primary_key), new_row
            )
        return new_ids

    # Jobs are copied first, so that one which finishes meanwhile is repeated and not missed.
    copy_rows(schema.jobs, attempts=lambda _: 0, started_at=lambda _: None)
    for unchanged_table in (
        schema.originals,
        schema.preparations,
        schema.drafts,
        metadata_assertions,
    ):
        copy_rows(unchanged_table)
    result_ids = copy_rows(schema.segmentations)
    evidence_ids = copy_rows(
        schema.evidence,
        cup_id=copy_rows(cups).get,
        newest_result_id=lambda newest: max(
            (new_id for old_id, new_id in result_ids.items() if old_id <= newest), default=0
        ),
    )
    decision_ids = copy_rows(decisions, evidence_id=evidence_ids.get)
    copy_rows(schema.current_decisions, decision_id=decision_ids.get)
    crops = schema.earlier_crops
    for old_row in connection.execute(
        _select_by_key(crops).where(crops.c.decision_id.in_(decision_ids))
    ).all():
        new_row = old_row._asdict() | {"decision_id": decision_ids[old_row.decision_id]}
        connection.execute(crops.insert(), new_row)
    connection.execute(files.update().where(files.c.id == file_id).values(photograph_id=copy_id))
    return copy_id


def merge_photographs(connection: Connection, duplicate_id: int, kept_id: int) -> bool:
    """Move the duplicate's files, and people's decisions and assertions, to `kept_id`.

    Return whether `kept_id` gained a cup.
    """

    def move_rows(table: sa.Table, *conditions: Any, **values: Any) -> bool:
        update = table.update().where(table.c.photograph_id == duplicate_id, *conditions)
        return connection.execute(update.values(photograph_id=kept_id, **values)).rowcount > 0

    def is_new(table: sa.Table, *names: str) -> sa.ColumnElement[bool]:
        """Two photographs that were once split share the rows from before that."""
        kept = table.alias()
        same = (kept.c[name].is_not_distinct_from(table.c[name]) for name in ("created_at", *names))
        return ~sa.exists().where(kept.c.photograph_id == kept_id, *same)

    move_rows(files)
    drafts, kept_draft = schema.drafts, schema.drafts.alias()
    same_key = (kept_draft.c[name] == drafts.c[name] for name in ("owner", "is_sampled"))
    move_rows(drafts, ~sa.exists().where(kept_draft.c.photograph_id == kept_id, *same_key))
    move_rows(
        decisions,
        decisions.c.person.is_not(None),
        is_new(decisions, "person", "status", "cdr"),
        evidence_id=None,
    )
    is_new_assertion = is_new(
        metadata_assertions,
        "source",
        "author",
        "patient_id",
        "patient_name",
        "eye",
        "acquisition_date",
    )
    is_corrected = move_rows(
        metadata_assertions, metadata_assertions.c.source == PERSON, is_new_assertion
    )
    has_cup = sa.exists().where(cups.c.photograph_id == kept_id).select()
    gained_cup = not connection.scalar(has_cup) and move_rows(cups)
    # Further files with this UID that are still queued must now be compared with the kept one.
    table = schema.photographs
    update = table.update().where(table.c.conflicts_with == duplicate_id, table.c.id != kept_id)
    connection.execute(update.values(conflicts_with=kept_id))
    delete_photographs(connection, duplicate_id)
    if is_corrected:
        resolve_metadata(connection, kept_id)
    return gained_cup


def choose_merge_target(connection: Connection, *photograph_ids: int) -> int:
    """Return the one on which a person decided last, or else the oldest."""
    graded = sa.select(decisions.c.photograph_id).where(
        decisions.c.photograph_id.in_(photograph_ids), decisions.c.person.is_not(None)
    )
    latest = graded.order_by(decisions.c.created_at.desc(), decisions.c.photograph_id).limit(1)
    return connection.scalar(latest) or min(photograph_ids)


_DAY_S = 86_400
# Each transaction deletes only this many, so that other writers on SQLite do not wait long.
_EXPIRED_PER_TRANSACTION = 20
_INSERT_ORIGINAL = originals.insert()
_SELECT_ORIGINAL = sa.select(originals.c.data).where(
    originals.c.photograph_id == sa.bindparam("id")
)


def build_failed_without_original(photograph_id: sa.ColumnElement[int]) -> sa.Exists:
    """The condition that a photograph failed, and can be retried only if its file is resent."""
    has_original = sa.exists().where(originals.c.photograph_id == current_decisions.c.photograph_id)
    return sa.exists().where(
        current_decisions.c.photograph_id == photograph_id,
        current_decisions.c.status == FAILED,
        ~has_original,
    )


_SELECT_FAILED_WITHOUT_BYTES = build_failed_without_original(sa.bindparam("id")).select()


def has_failed_without_original(connection: Connection, photograph_id: int) -> bool:
    return bool(connection.scalar(_SELECT_FAILED_WITHOUT_BYTES, {"id": photograph_id}))


def read_original(connection: Connection, photograph_id: int) -> bytes | None:
    return connection.scalar(_SELECT_ORIGINAL, {"id": photograph_id})


def add_original(connection: Connection, photograph_id: int, data: bytes) -> None:
    row = {"photograph_id": photograph_id, "size_bytes": len(data), "data": data}
    connection.execute(_INSERT_ORIGINAL, row)


def overwrite_original(connection: Connection, photograph_id: int, data: bytes) -> None:
    connection.execute(originals.delete().filter_by(photograph_id=photograph_id))
    add_original(connection, photograph_id, data)


def delete_expired_originals(store: Store, keep_days: float) -> int:
    """Return the number of originals deleted. Pending photographs and conflicts are exempt."""
    photograph_id = originals.c.photograph_id
    expired = sa.and_(
        originals.c.stored_at < now() - keep_days * _DAY_S,
        ~sa.exists().where(jobs.c.photograph_id == photograph_id),
        ~sa.exists().where(
            photographs.c.id == photograph_id, photographs.c.conflicts_with.is_not(None)
        ),
    )
    deleted_count = 0
    while True:
        with store.read() as connection:
            query = sa.select(photograph_id).where(expired).limit(_EXPIRED_PER_TRANSACTION)
            in_batch = photograph_id.in_(ids := connection.scalars(query).all())
        if not ids:
            return deleted_count
        with store.write() as connection:
            # Lock, then check again: a new job may just have been enqueued.
            connection.execute(sa.select(photograph_id).where(in_batch).with_for_update()).all()
            deleted_count += connection.execute(
                originals.delete().where(in_batch, expired)
            ).rowcount
