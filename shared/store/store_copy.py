"""Copying SQLite stores into a new one. SQLite moves the rows itself, in constant memory.

`copy_plan` says what is copied. The target must be private to this process until it is complete.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import (
    copy_plan,
    database,
    erasure,
    merges,
    patients,
    photographs,
    schema,
)
from opticdisc.shared.store.database import Connection, Store

_source_metadata, _temporary_metadata = sa.MetaData(), sa.MetaData()
_SOURCE_TABLES = {
    table: sa.Table(
        table.name,
        _source_metadata,
        *(sa.Column(column.name, column.type, key=column.key) for column in table.c),
        schema="source",
    ).alias(f"source_{table.name}")
    for table in schema.metadata.tables.values()
}
_ID_MAPS = {
    table: sa.Table(
        f"{table.name}_map",
        _temporary_metadata,
        sa.Column("old_id", table.c.id.type, primary_key=True),
        sa.Column("new_id", table.c.id.type),
        prefixes=["TEMPORARY"],
    )
    for table in (schema.patients, schema.files, schema.referral_events, *copy_plan.NATURAL_KEYS)
}
# These are unique, so a row that is in both stores is inserted with a suffix, and then merged.
_SUFFIXED_COLUMNS = (schema.photographs.c.identity, schema.files.c.path_hash)
_SUFFIX = " copied"
_files, _photographs, _events = schema.files, schema.photographs, schema.referral_events


class CopyResult(NamedTuple):
    # What was added to the id of each of the source's photographs.
    photograph_id_offset: int
    # The files that were left out because another store had erased them.
    erased_count: int


@contextmanager
def _write_with_source(target: Store, source: Store | None = None) -> Iterator[Connection]:
    try:
        with target.write() as connection:
            connection.exec_driver_sql("PRAGMA defer_foreign_keys = ON")
            if source:
                connection.exec_driver_sql("ATTACH DATABASE ? AS source", (str(source.path),))
            _temporary_metadata.create_all(connection, checkfirst=False)
            yield connection
    finally:
        # Closing the connection detaches the source and drops the temporary tables.
        target.close()


def list_model_versions(store: Store) -> set[str]:
    """Return the versions behind the current results, except those that a person has decided."""
    results, pointer = schema.segmentations, schema.current_decisions.c
    newest_ids = sa.select(sa.func.max(results.c.id)).group_by(
        *results.c["photograph_id", "method"]
    )
    graded_ids = sa.select(pointer.photograph_id).where(pointer.by_person)
    queries = (
        sa.select(results.c.model_version).where(
            results.c.id.in_(newest_ids), results.c.photograph_id.not_in(graded_ids)
        ),
        sa.select(schema.preparations.c.model_version),
    )
    with store.read() as connection:
        return set(connection.scalars(sa.union(*queries))) - {""}


def copy_tombstones(target: Store, source: Store) -> None:
    """Call it for every source first, so that what one has erased is copied from none."""
    with _write_with_source(target, source) as connection:
        _copy_table(connection, schema.tombstones, {})


def copy_store(target: Store, source: Store, omitted_properties: Collection[str]) -> CopyResult:
    """Add `source` to `target` in one transaction."""
    with _write_with_source(target, source) as connection:
        tables = copy_plan.list_copied_tables()
        # Not the largest id: a deleted row's id may still be referenced.
        sequences = connection.exec_driver_sql("SELECT name, seq FROM main.sqlite_sequence")
        last_ids = {row.name: row.seq for row in sequences}
        offsets = {x: last_ids.get(x.name, 0) for x in tables if copy_plan.has_serial_id(x)}
        _map_patients(connection)
        for table in tables:
            _copy_table(connection, table, offsets)
        omitted_names = [database.WEB_ADDRESS, database.SUMMARY_RULES, *omitted_properties]
        properties = schema.properties
        connection.execute(properties.delete().where(properties.c.name.in_(omitted_names)))
        erased_count = _delete_erased_files(connection, offsets[_files])
        _apply_patient_merges(connection)
        _merge_repeated_events(connection, offsets[_events])
        _merge_repeated_photographs(connection, offsets[_photographs])
        _merge_repeated_files(connection, offsets[_files])
    return CopyResult(offsets[_photographs], erased_count)


def _map_id(value: Any, parent: sa.Table | None, offsets: dict[sa.Table, int]) -> Any:
    if parent is schema.patients or parent in copy_plan.NATURAL_KEYS:
        # An empty patient id has no row, and stays empty.
        return sa.func.coalesce(_select_new_id(parent, value), value)
    return value + offsets[parent] if parent in offsets else value


def _select_new_id(table: Any, old_id: Any) -> Any:
    id_map = _ID_MAPS[table]
    query = sa.select(id_map.c.new_id).where(id_map.c.old_id == old_id)
    return query.correlate_except(id_map).scalar_subquery()


def _copy_table(connection: Connection, table: sa.Table, offsets: dict[sa.Table, int]) -> None:
    source, natural_key = _SOURCE_TABLES[table], copy_plan.NATURAL_KEYS.get(table, ())
    values = {}
    for column in table.c:
        value = _map_id(source.c[column.key], copy_plan.get_referenced_table(column), offsets)
        if any(column is suffixed for suffixed in _SUFFIXED_COLUMNS):
            is_taken = sa.exists().where(column == value).correlate(source)
            value = sa.case((is_taken, value + _SUFFIX), else_=value)
        values[column.key] = value
    has_same_key = [table.c[name].is_not_distinct_from(values[name]) for name in natural_key]
    if natural_key:
        values["id"] = source.c.id + offsets[table]
    rows = sa.select(*values.values())
    if natural_key:
        rows = rows.where(~sa.exists().where(*has_same_key).correlate(source))
    insert = table.insert().from_select(list(values), rows)
    is_shared = table in copy_plan.SHARED_TABLES
    connection.execute(insert.prefix_with("OR IGNORE") if is_shared else insert)
    if natural_key:
        pairs = sa.select(source.c.id, table.c.id).join_from(source, table, sa.and_(*has_same_key))
        connection.execute(_ID_MAPS[table].insert().from_select(["old_id", "new_id"], pairs))


def _map_patients(connection: Connection) -> None:
    """Apply the rule of `patients.register_patient`: one id of two issuers is two patients."""
    new, known = _SOURCE_TABLES[schema.patients], schema.patients
    same_patient = sa.select(sa.func.max(known.c.id)).where(
        known.c.issued_id == new.c.issued_id, known.c.issuer == new.c.issuer
    )
    is_taken = sa.exists().where(known.c.id == new.c.issued_id, known.c.issuer != "")
    new_id = sa.func.coalesce(
        same_patient.scalar_subquery(),
        sa.case(
            (is_taken & (new.c.issuer != ""), new.c.issued_id + "@" + new.c.issuer), else_=new.c.id
        ),
    )
    id_map = _ID_MAPS[known]
    connection.execute(
        id_map.insert().from_select(["old_id", "new_id"], sa.select(new.c.id, new_id))
    )
    issuers = (
        sa.select(new.c.issuer, id_map.c.new_id)
        .join_from(new, id_map, id_map.c.old_id == new.c.id)
        .where(new.c.issuer != "")
        .subquery()
    )
    without_issuer = known.update().where(known.c.id == issuers.c.new_id, known.c.issuer == "")
    connection.execute(without_issuer.values(issuer=issuers.c.issuer))


def _delete_erased_files(connection: Connection, after_id: int) -> int:
    """Delete the new files that intake would have left out, by the other stores' tombstones."""
    own_digests = sa.select(_SOURCE_TABLES[schema.tombstones].c.digest)
    foreign = sa.select(schema.tombstones).where(schema.tombstones.c.digest.not_in(own_digests))
    if not connection.scalar(foreign.exists().select()):
        return 0
    patient_id = sa.func.coalesce(_photographs.c.patient_id, _files.c.patient_id)
    query = sa.select(
        *_files.c["id", "photograph_id", "eye_id", "sha256"],
        _photographs.c.sop_instance_uid,
        patient_id.label("patient_id"),
    ).outerjoin_from(_files, _photographs)
    lookup = foreign.where(database.build_in_clause(schema.tombstones.c.digest, "digests"))
    erased_rows = []
    for row in connection.execute(query.where(_files.c.id > after_id)):
        digests = erasure.hash_image_identity(row.sha256, row.sop_instance_uid, row.patient_id)
        if connection.scalar(lookup, {"digests": digests}):
            erased_rows.append(row)
    for row in erased_rows:
        connection.execute(_files.delete().where(_files.c.id == row.id))
        patients.delete_unreferenced_eyes(connection, [row.eye_id])
        if row.photograph_id:
            photographs.delete_photographs(connection, row.photograph_id)
    if erased_rows:
        patients.delete_unreferenced_patients(connection)
    return len(erased_rows)


def _apply_patient_merges(connection: Connection) -> None:
    """One store's `merge-patients` also covers what the others have of that patient."""
    rows = connection.execute(schema.patient_merges.select()).all()
    active = [row for row in rows if row.surviving_id is not None]
    undone_keys = {(row.old_id, row.created_at) for row in rows if row.surviving_id is None}
    new_ids = {row.old_id: {row.new_id} for row in active}
    conflicting_ids = [
        row.old_id
        for row in active
        if new_ids[row.old_id] != {row.new_id} or (row.old_id, row.created_at) in undone_keys
    ]
    try:
        TopologicalSorter(new_ids).prepare()
    except CycleError as error:
        conflicting_ids += error.args[1]
    if conflicting_ids:
        raise OpticDiscError(
            f"The directories disagree on whom patient {conflicting_ids[0]} is merged into. Undo "
            "that merge with `opticdisc merge-patients` in the one that is wrong."
        )
    for old_id in new_ids:
        merges.reassign_records(connection, old_id)


def _merge_repeated_events(connection: Connection, after_id: int) -> None:
    """Two copies of one output directory share the events from before it was copied."""
    earlier, links = _events.alias(), schema.referral_photographs
    is_equal = (x.is_not_distinct_from(earlier.c[x.key]) for x in _events.c if x.key != "id")
    pairs = sa.select(_events.c.id, earlier.c.id).where(
        _events.c.id > after_id, earlier.c.id <= after_id, *is_equal
    )
    for event_id, earlier_id in connection.execute(pairs).all():
        update = links.update().prefix_with("OR IGNORE").where(links.c.event_id == event_id)
        connection.execute(update.values(event_id=earlier_id))
        connection.execute(_events.delete().where(_events.c.id == event_id))


def _iter_repeated_rows(
    connection: Connection, column: sa.Column[str], after_id: int
) -> Iterator[tuple[int, int, str]]:
    """Yield the id of each row that has the suffix, the id of the earlier row, and their value."""
    table, earlier = column.table, column.table.alias()
    query = sa.select(table.c.id, earlier.c.id, earlier.c[column.key]).where(
        column.endswith(_SUFFIX), earlier.c[column.key] == sa.func.replace(column, _SUFFIX, "")
    )
    query = query.where(table.c.id > sa.bindparam("after_id")).order_by(table.c.id).limit(1)
    while row := connection.execute(query, {"after_id": after_id}).first():
        yield row[0], row[1], row[2]
        after_id = row[0]


def _merge_repeated_photographs(connection: Connection, after_id: int) -> None:
    links = schema.referral_photographs
    for *ids, identity in _iter_repeated_rows(connection, _photographs.c.identity, after_id):
        with_cup = sa.select(schema.cups.c.photograph_id).filter(
            schema.cups.c.photograph_id.in_(ids)
        )
        kept_id = photographs.choose_merge_target(connection, *ids)
        if not photographs.has_manual_edits(connection, kept_id):
            # Its decision already uses the supplied cup.
            kept_id = connection.scalar(with_cup.order_by(schema.cups.c.id)) or kept_id
        duplicate_id = next(id_ for id_ in ids if id_ != kept_id)
        update = links.update().prefix_with("OR IGNORE").filter_by(photograph_id=duplicate_id)
        connection.execute(update.values(photograph_id=kept_id))
        photographs.merge_photographs(connection, duplicate_id, kept_id)
        connection.execute(_photographs.update().filter_by(id=kept_id).values(identity=identity))


def _merge_repeated_files(connection: Connection, after_id: int) -> None:
    """Keep one row for one content at one path. Of two contents, the older was overwritten."""
    for *ids, path_hash in _iter_repeated_rows(connection, _files.c.path_hash, after_id):
        query = sa.select(*_files.c["id", "path", "sha256", "photograph_id", "patient_id"])
        query = query.where(_files.c.id.in_(ids)).order_by(_files.c.arrived_at, _files.c.id)
        older, newer = connection.execute(query).all()
        is_same_content = older.sha256 == newer.sha256
        owners = {(row.photograph_id, row.patient_id) for row in (older, newer)}
        if is_same_content and older.sha256 and len(owners) > 1:
            raise OpticDiscError(
                f"Two of the directories give {newer.path} different patients, eyes or dates. "
                "Repeat their runs with the same --manifest and --name-pattern."
            )
        is_older = _files.c.id == older.id
        if is_same_content or not (older.photograph_id or older.patient_id):
            eye_ids = connection.scalars(_files.delete().where(is_older).returning(_files.c.eye_id))
            patients.delete_unreferenced_eyes(connection, eye_ids.all())
        else:
            connection.execute(_files.update().where(is_older).values(path_hash=None))
        connection.execute(_files.update().filter_by(id=newer.id).values(path_hash=path_hash))


def restore_order(target: Store) -> None:
    """Renumber the rows whose id is their order, as a single run would have numbered them."""
    with _write_with_source(target) as connection:
        # The walker sorts each directory by name, so the separator must sort before any character.
        paths = (sa.func.replace(_files.c[name], "/", "\x01") for name in ("origin", "path"))
        _renumber_rows(connection, _files, *paths)
        _renumber_rows(connection, _events, _events.c.created_at)
        first_file_id = (
            sa.select(sa.func.min(_files.c.id))
            .join_from(schema.eyes, _photographs, _photographs.c.eye_id == schema.eyes.c.id)
            .join(_files, _files.c.photograph_id == _photographs.c.id)
            .where(schema.eyes.c.visit_id == schema.visits.c.id)
        )
        _renumber_rows(connection, schema.visits, first_file_id.scalar_subquery().nulls_last())
        patients.invalidate_in_bulk(connection)


def _renumber_rows(connection: Connection, table: sa.Table, *order: Any) -> None:
    # The new ids are above all old ones, so that no update collides with another row.
    last_id = connection.scalar(sa.select(sa.func.max(table.c.id))) or 0
    rank = sa.func.row_number().over(order_by=[*order, table.c.id])
    pairs = sa.select(table.c.id, rank + last_id)
    connection.execute(_ID_MAPS[table].insert().from_select(["old_id", "new_id"], pairs))
    for other in copy_plan.list_copied_tables():
        for column in other.c:
            if copy_plan.get_referenced_table(column) is table:
                connection.execute(other.update().values({column: _select_new_id(table, column)}))
    # An UPDATE does not advance the counter that keeps ids from being reused.
    connection.exec_driver_sql(
        "UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?", (2 * last_id, table.name)
    )


def count_unchecked_uids(store: Store) -> int:
    """Count the SOP Instance UIDs that several photographs have, with no conflict recorded."""
    uid = _photographs.c.sop_instance_uid
    query = sa.select(uid).where(uid != "", _photographs.c.conflicts_with.is_(None))
    repeated = query.group_by(uid).having(sa.func.count() > 1).subquery()
    with store.read() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(repeated)).scalar_one()
