"""The input files, and each person's list of uploads."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import FAILED, PENDING, SKIPPED
from opticdisc.shared.store import database, patients
from opticdisc.shared.store.database import (
    Connection,
    Store,
    build_in_clause,
    build_insert_if_absent,
)
from opticdisc.shared.store.photographs import (
    build_failed_without_original,
    delete_photographs,
    has_manual_edits,
)
from opticdisc.shared.store.schema import (
    cups,
    current_decisions,
    decisions,
    files,
    jobs,
    photographs,
    uploads,
)

_earlier_file = files.alias("first_file")


@dataclass(frozen=True, kw_only=True)
class NewFile:
    """A row for `schema.files`, which explains the fields."""

    path_hash: str
    source: str
    origin: str
    path: str
    size_bytes: int
    mtime_ns: int | None
    sha256: str
    metadata_hash: str
    photograph_id: int | None
    status: str | None
    reason: str
    written_bytes: int | None
    patient_id: str
    eye: str
    acquisition_date: date | None
    eye_id: int | None
    merged_from: str = ""


class StoredFile(NamedTuple):
    """A row of `schema.files`, which explains the fields."""

    id: int
    path_hash: str | None
    source: str
    origin: str
    path: str
    size_bytes: int
    sha256: str
    written_bytes: int | None
    metadata_hash: str
    photograph_id: int | None
    status: str | None
    reason: str
    eye_id: int | None


class FileOwner(NamedTuple):
    """The patient, eye and date of a file's photograph, or of a rejected file."""

    patient_id: str
    eye: str
    acquisition_date: date | None


class KnownFile(NamedTuple):
    """The columns that determine, without reading it, whether a file must be ingested again."""

    id: int
    path_hash: str
    origin: str
    size_bytes: int
    mtime_ns: int | None
    metadata_hash: str
    photograph_id: int | None
    status: str | None
    failed_without_bytes: bool
    # These two are looked up only when cups are asked for.
    cup_sha256: str | None
    is_duplicate: bool


_STORED = database.select_record(StoredFile, files)
_SELECT_BY_PATH_HASH = _STORED.where(files.c.path_hash == sa.bindparam("path_hash"))
_SELECT_OVERWRITTEN = _STORED.where(
    # With the bare column, a planner would search the index of path hashes for every NULL.
    sa.func.coalesce(files.c.path_hash, "") == "",
    *(files.c[name] == sa.bindparam(name) for name in ("origin", "path", "sha256")),
)
_OF_PHOTOGRAPH = _STORED.where(files.c.photograph_id == sa.bindparam("id"))
_INSERT_FILE = files.insert().returning(files.c.id)
_UPDATE_FILE = files.update().where(files.c.id == sa.bindparam("file_id"))
_UNFINISHED = sa.select(files.c.id).where(
    build_in_clause(files.c.id, "ids"),
    sa.exists().where(jobs.c.photograph_id == files.c.photograph_id),
)


def find_by_path_hash(connection: Connection, path_hash: str) -> StoredFile | None:
    return database.fetch_first(
        StoredFile, connection.execute(_SELECT_BY_PATH_HASH, {"path_hash": path_hash})
    )


def list_overwritten_files(
    connection: Connection, origin: str, path: str, sha256: str
) -> list[StoredFile]:
    """Return the rows of this content at `path` that another file has overwritten."""
    parameters = {"origin": origin, "path": path, "sha256": sha256}
    return database.fetch_all(StoredFile, connection.execute(_SELECT_OVERWRITTEN, parameters))


def get_known_files(
    connection: Connection, path_hashes: Collection[str], *, with_cups: bool = False
) -> dict[str, KnownFile]:
    matches = connection.execute(_select_known_files(with_cups), {"path_hashes": list(path_hashes)})
    return {file.path_hash: file for file in database.fetch_all(KnownFile, matches)}


@cache
def _select_known_files(with_cups: bool) -> sa.Select:
    newest_cup = (
        sa.select(cups.c.sha256)
        .where(cups.c.photograph_id == files.c.photograph_id)
        .order_by(cups.c.id.desc())
        .limit(1)
        .scalar_subquery()
    )
    is_duplicate = sa.exists().where(
        _earlier_file.c.photograph_id == files.c.photograph_id, _earlier_file.c.id < files.c.id
    )
    return database.select_record(
        KnownFile,
        files,
        failed_without_bytes=build_failed_without_original(files.c.photograph_id),
        cup_sha256=newest_cup if with_cups else sa.null(),
        is_duplicate=is_duplicate if with_cups else sa.false(),
    ).where(build_in_clause(files.c.path_hash, "path_hashes"))


def list_photograph_files(
    connection: Connection, photograph_id: int, *, path: str | None = None, limit: int | None = None
) -> list[StoredFile]:
    query = _OF_PHOTOGRAPH if path is None else _OF_PHOTOGRAPH.where(files.c.path == path)
    return database.fetch_all(
        StoredFile, connection.execute(query.limit(limit), {"id": photograph_id})
    )


def add_file(connection: Connection, file: NewFile) -> int:
    return connection.execute(_INSERT_FILE, vars(file)).scalar_one()


def update_file(connection: Connection, file_id: int, file: NewFile) -> None:
    connection.execute(_UPDATE_FILE, {"file_id": file_id, **vars(file)})


def delete_file(connection: Connection, file_id: int) -> None:
    connection.execute(files.delete().where(files.c.id == file_id))


def list_unreadable_directories(connection: Connection) -> list[StoredFile]:
    """Return the rows that represent a directory which could not be listed."""
    query = _STORED.where(files.c.status == FAILED, files.c.path.endswith("/"))
    return database.fetch_all(StoredFile, connection.execute(query))


def release_path_hash(connection: Connection, file_id: int) -> None:
    """Keep the file's row, and release its path hash for another file."""
    connection.execute(_UPDATE_FILE, {"file_id": file_id, "path_hash": None})


def get_first_paths(connection: Connection, photograph_ids: Collection[int]) -> dict[int, str]:
    """Return the path of each photograph's first file."""
    query = sa.select(files.c.photograph_id, files.c.path).where(
        files.c.photograph_id.in_(photograph_ids)
    )
    return {
        row.photograph_id: row.path for row in connection.execute(query.order_by(files.c.id.desc()))
    }


def get_first_path(store: Store, photograph_id: int) -> str:
    with store.read() as connection:
        return get_first_paths(connection, [photograph_id]).get(photograph_id, "")


def get_unfinished_file_ids(connection: Connection, file_ids: Sequence[int]) -> set[int]:
    return set(connection.scalars(_UNFINISHED, {"ids": file_ids}))


def find_known_origin(store: Store, spellings: Sequence[str]) -> str | None:
    """Return the spelling of a directory or AE title under which some file is stored."""
    with store.read() as connection:
        return connection.scalar(
            sa.select(files.c.origin).where(files.c.origin.in_(spellings)).limit(1)
        )


def count_failed_at_intake(connection: Connection) -> int:
    return connection.execute(
        sa.select(sa.func.count()).where(files.c.status == FAILED)
    ).scalar_one()


def find_best_matches(
    connection: Connection, *, path_hash: str, sha256: str | None, name: str, limit: int
) -> list[StoredFile]:
    """Return the files that match `name`, at most one for each photograph.

    The first criterion that matches wins: the file on disk, a stored path, a UID, a path suffix.
    `sha256` is None if no such file is on the disk.
    """
    has_path_hash = files.c.path_hash == path_hash
    # A file that could not be read has no hash.
    on_disk = (
        [has_path_hash]
        if sha256 is None
        else [has_path_hash & files.c.sha256.in_([sha256, ""]), files.c.sha256 == sha256]
    )
    with_uid = sa.select(photographs.c.id).where(photographs.c.sop_instance_uid == name)
    # LIKE is not used, because it ignores case on SQLite and not on PostgreSQL.
    path_suffix = sa.func.substr(files.c.path, sa.func.length(files.c.path) - len(name))
    for condition in (
        *on_disk,
        files.c.path == name,
        files.c.photograph_id.in_(with_uid),
        path_suffix == f"/{name}",
    ):
        if matches := _list_one_per_photograph(connection, condition, limit):
            return matches
    return []


def get_first_file(connection: Connection, photograph_id: int) -> StoredFile | None:
    query = _OF_PHOTOGRAPH.order_by(files.c.id).limit(1)
    return database.fetch_first(StoredFile, connection.execute(query, {"id": photograph_id}))


def _list_one_per_photograph(
    connection: Connection, condition: sa.ColumnElement[bool], limit: int
) -> list[StoredFile]:
    first = sa.select(sa.func.min(files.c.id)).where(condition)
    first = first.group_by(sa.func.coalesce(files.c.photograph_id, -files.c.id))
    ids = connection.scalars(first.limit(limit)).all()
    return database.fetch_all(StoredFile, connection.execute(_STORED.where(files.c.id.in_(ids))))


_STATUS = sa.func.coalesce(files.c.status, current_decisions.c.status, PENDING)
_FILES_WITH_STATUS = files.outerjoin(
    photographs, photographs.c.id == files.c.photograph_id
).outerjoin(current_decisions, current_decisions.c.photograph_id == files.c.photograph_id)
_LACKS_PATIENT = (photographs.c.patient_id == "") & _STATUS.not_in([FAILED, SKIPPED])
_SELECT_BY_SHA256 = sa.select(*photographs.c["id", "patient_id", "eye", "acquisition_date"]).where(
    photographs.c.id.in_(
        sa.select(files.c.photograph_id).where(files.c.sha256 == sa.bindparam("sha256"))
    )
)
_OWNER_COLUMNS = {
    name: sa.func.coalesce(photographs.c[name], files.c[name]) for name in FileOwner._fields
}
_SELECT_OWNER = (
    database.select_record(FileOwner, **_OWNER_COLUMNS)
    .select_from(files.outerjoin(photographs))
    .where(files.c.id == sa.bindparam("id"))
)
_new_file = _SELECT_OWNER.add_columns(*files.c["id", "source", "origin", "path"]).subquery()
_REPLACED = (
    sa.select(files.c.id)
    .select_from(_FILES_WITH_STATUS.join(_new_file, files.c.path == _new_file.c.path))
    .where(files.c.source == _new_file.c.source, files.c.id < _new_file.c.id, _STATUS == FAILED)
    .where(
        files.c.origin.in_([_new_file.c.origin, ""]),
        *(_OWNER_COLUMNS[name].in_([_new_file.c[name], ""]) for name in ("patient_id", "eye")),
    )
)


def get_file_owner(connection: Connection, file_id: int) -> FileOwner:
    return FileOwner._make(connection.execute(_SELECT_OWNER, {"id": file_id}).one())


def delete_if_superseded(connection: Connection, photograph_id: int) -> bool:
    """Delete an unreadable photograph, such as a partial copy, whose files were all overwritten.

    It stays if a person has edited it, or if it has a patient and no file at its path has the same
    patient, eye and date.
    """
    rows = list_photograph_files(connection, photograph_id)
    if any(row.path_hash for row in rows) or has_manual_edits(connection, photograph_id):
        return False
    for row in rows:
        owner = get_file_owner(connection, row.id)
        successors = sa.select(files.c.id).filter_by(origin=row.origin, path=row.path)
        successor_ids = connection.scalars(successors.where(files.c.id > row.id)).all()
        if owner.patient_id and all(get_file_owner(connection, x) != owner for x in successor_ids):
            return False
    delete_photographs(connection, photograph_id)
    return True


def _select_uploads(owner: str, *columns: Any) -> sa.Select:
    listed = _FILES_WITH_STATUS.join(uploads, uploads.c.file_id == files.c.id)
    return sa.select(*columns).select_from(listed).where(uploads.c.owner == owner)


def add_upload(connection: Connection, file_id: int, owner: str) -> None:
    row = {"file_id": file_id, "owner": owner}
    connection.execute(build_insert_if_absent(connection.dialect.name, uploads), row)


def list_upload_ids(connection: Connection, owner: str, limit: int) -> list[int]:
    """Return the failures first, then the skipped, those with no patient, and the newest."""
    rank = sa.case((_STATUS == FAILED, 0), (_STATUS == SKIPPED, 1), (_LACKS_PATIENT, 2), else_=3)
    ordered = _select_uploads(owner, files.c.id).order_by(rank, files.c.id.desc())
    return list(connection.scalars(ordered.limit(limit)))


def count_upload_statuses(connection: Connection, owner: str) -> Counter[str]:
    """Return the number of `owner`'s uploads with each status."""
    return Counter(connection.scalars(_select_uploads(owner, _STATUS)))


def count_uploads_without_patient(connection: Connection, owner: str) -> int:
    return connection.execute(
        _select_uploads(owner, sa.func.count()).where(_LACKS_PATIENT)
    ).scalar_one()


def clear_finished_uploads(connection: Connection, owner: str) -> None:
    """Remove the finished files from the list. Failures stay until they are resolved."""
    finished_ids = (
        _select_uploads(owner, files.c.id).where(_STATUS.not_in([FAILED, PENDING])).correlate(None)
    )
    connection.execute(
        uploads.delete().where(uploads.c.owner == owner, uploads.c.file_id.in_(finished_ids))
    )


def find_unique_photograph(
    connection: Connection, sha256: str, metadata: dict[str, Any]
) -> int | None:
    """Return the photograph that matches `sha256` and `metadata`, unless several do."""
    cursor = connection.execute(_SELECT_BY_SHA256, {"sha256": sha256})
    matching_ids = [row.id for row in cursor if metadata.items() <= row._mapping.items()]
    return matching_ids[0] if len(matching_ids) == 1 else None


def list_superseded_failures(connection: Connection, file_id: int) -> list[int]:
    """Return the earlier failures that the same person sent with this name, patient and eye."""
    return list(connection.scalars(_REPLACED, {"id": file_id}))


def delete_failed_file(connection: Connection, file_id: int) -> bool:
    """Delete a failed file's row. Return False if it was graded, or is an unresolved conflict."""
    decided = sa.exists().where(
        decisions.c.photograph_id == files.c.photograph_id, decisions.c.person.is_not(None)
    )
    is_deletable = (_STATUS == FAILED) & photographs.c.conflicts_with.is_(None) & ~decided
    query = sa.select(*files.c["photograph_id", "eye_id"]).select_from(_FILES_WITH_STATUS)
    patients.lock_patient_assignment(connection)
    if (
        row := connection.execute(query.where(files.c.id == file_id, is_deletable)).first()
    ) is None:
        return False
    connection.execute(files.delete().where(files.c.id == file_id))
    patients.delete_unreferenced_eyes(connection, [row.eye_id])
    has_file = sa.exists().where(files.c.photograph_id == row.photograph_id)
    if row.photograph_id and not connection.scalar(has_file.select()):
        delete_photographs(connection, row.photograph_id)
    return True
