"""Reading and replacing the decisions of a whole archive in batches, for `fuse` and `reprocess`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from opticdisc.shared.decision.cascade import DecisionBatch
from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.store import database, patients
from opticdisc.shared.store.database import (
    Connection,
    Store,
    force_index_scans,
    get_database_time,
    read_with_index_scans,
)
from opticdisc.shared.store.schema import (
    current_decisions,
    decisions,
    evidence,
    files,
    jobs,
    layouts,
    photographs,
    preparations,
    segmentations,
)

_ID_COLUMNS = ("photograph_id", "evidence_id")
_TEXT_COLUMNS = ("status", "reason", "method")
_FLOAT_COLUMNS = ("confidence", "doubt", "cdr", "cdr_low", "cdr_high")
_INSERTED_COLUMNS = ", ".join((*_ID_COLUMNS, *_TEXT_COLUMNS, *_FLOAT_COLUMNS))


def replace_decisions(
    connection: Connection,
    old: DecisionBatch,
    new: DecisionBatch,
    policy_id: int,
    is_changed: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """Compare and set: store each new decision whose old one is still current; return their mask.

    Where `is_changed` is false, only the policy id differs, so no revision advances.
    """
    # One portable SQLAlchemy version took 13 s of CPU to fuse 100,000 photographs on PostgreSQL,
    # against 6 s, and 3.2 s on SQLite, against 2.1 s.
    if connection.dialect.name == "sqlite":
        return _replace_on_sqlite(connection, old, new, policy_id, is_changed)
    return _replace_on_postgresql(connection, old, new, policy_id, is_changed)


# The first connection whose WAL size limit is exceeded runs the checkpoint. This limit is lower
# than intake's, so that the checkpoint does not delay intake.
_LOWER_CHECKPOINT_LIMIT = "PRAGMA wal_autocheckpoint = 4000"
# SQLite stores NaN as NULL.
_SQLITE_INSERT = f"""
INSERT INTO decisions (policy_id, created_at, {_INSERTED_COLUMNS})
VALUES (?, ?, {", ".join("?" for _ in _INSERTED_COLUMNS.split())})
"""
_SQLITE_UPDATE = """
UPDATE outcomes SET decision_id = new.id {}
FROM decisions AS new WHERE new.id > ? AND new.photograph_id = outcomes.photograph_id
"""
# SQLite rewrites an index entry whenever one of its columns is set, even to the same value.
_SQLITE_CHANGED_ASSIGNMENTS = """,
    status = new.status, method = new.method, doubt = round(100 * coalesce(new.doubt, 0)) / 100,
    revision = max(revision + 1, CAST(new.created_at * 1000000 AS INTEGER))
"""


def _replace_on_sqlite(
    connection: Connection,
    old: DecisionBatch,
    new: DecisionBatch,
    policy_id: int,
    is_changed: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """SQLite has one writer at a time, so no pointer can move between the check and the write."""
    connection.exec_driver_sql(_LOWER_CHECKPOINT_LIMIT)
    is_on_page = current_decisions.c.photograph_id.between(*old.photograph_id[[0, -1]].tolist())
    current_ids = connection.scalars(
        sa.select(current_decisions.c.decision_id).where(is_on_page)
    ).all()
    is_current = np.isin(old.decision_id, current_ids)
    columns = {name: getattr(new, name) for name in (*_TEXT_COLUMNS, *_FLOAT_COLUMNS)}
    columns["method"] = np.where(new.method == "", np.array(None), new.method)
    new_rows = np.column_stack([old.photograph_id, old.evidence_id, *columns.values()])

    def insert_decisions(mask: NDArray[np.bool_], assignments: str) -> int:
        """Make the rows in `mask` current, and return the maximum decision id before them."""
        max_id = connection.execute(sa.select(sa.func.max(decisions.c.id))).scalar_one()
        created_at = get_database_time(connection)
        parameters = [(policy_id, created_at, *row) for row in new_rows[mask].tolist()]
        connection.exec_driver_sql(_SQLITE_INSERT, parameters)
        connection.exec_driver_sql(_SQLITE_UPDATE.format(assignments), (max_id,))
        return max_id

    if (mask := is_current & ~is_changed).any():
        insert_decisions(mask, "")
    if (mask := is_current & is_changed).any():
        max_id = insert_decisions(mask, _SQLITE_CHANGED_ASSIGNMENTS)
        changed_ids = sa.select(decisions.c.photograph_id).where(decisions.c.id > max_id)
        patients.invalidate_in_bulk(connection, photographs.c.id.in_(changed_ids))
    return is_current


# A decision is inserted only where the compare-and-set on `current_decisions` succeeded. The
# statement returns the ids of the other photographs.
_POSTGRESQL_REPLACE = f"""
WITH updated AS (
    UPDATE outcomes SET
        decision_id = nextval('decisions_id_seq'),
        status = new.status,
        method = nullif(new.method, ''),
        doubt = round(100 * coalesce(nullif(new.doubt, 'NaN'), 0)) / 100,
        revision = CASE WHEN NOT new.is_changed THEN revision ELSE greatest(
            revision + 1, (date_part('epoch', statement_timestamp()) * 1000000)::int8
        ) END
    FROM unnest(
        %(is_changed)b::bool[],
        %(decision_id)b::int8[], %(photograph_id)b::int8[], %(evidence_id)b::int8[],
        {", ".join(f"%({name})b::text[]" for name in _TEXT_COLUMNS)},
        {", ".join(f"%({name})b::float8[]" for name in _FLOAT_COLUMNS)}
    ) AS new (is_changed, expected_id, {_INSERTED_COLUMNS})
    WHERE outcomes.photograph_id = new.photograph_id AND outcomes.decision_id = new.expected_id
    RETURNING outcomes.decision_id, outcomes.status, outcomes.method, new.reason,
        new.photograph_id, new.evidence_id, {", ".join(f"new.{name}" for name in _FLOAT_COLUMNS)}
), inserted AS (
    INSERT INTO decisions (id, policy_id, created_at, {_INSERTED_COLUMNS})
    SELECT
        decision_id, %(policy_id)s, (SELECT date_part('epoch', statement_timestamp())),
        photograph_id, evidence_id, status, reason, method,
        {", ".join(f"nullif({name}, 'NaN')" for name in _FLOAT_COLUMNS)}
    FROM updated
)
SELECT unnest(%(photograph_id)b::int8[]) EXCEPT SELECT photograph_id FROM updated
"""
_ANY_OF_IDS = sa.text("ANY(CAST(:ids AS int8[]))")


def _replace_on_postgresql(
    connection: Connection,
    old: DecisionBatch,
    new: DecisionBatch,
    policy_id: int,
    is_changed: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    force_index_scans(connection)
    parameters = {
        **{name: getattr(old, name).tolist() for name in (*_ID_COLUMNS, "decision_id")},
        **{name: getattr(new, name).tolist() for name in (*_TEXT_COLUMNS, *_FLOAT_COLUMNS)},
        "is_changed": is_changed.tolist(),
        "policy_id": policy_id,
    }
    conflicting_ids = connection.exec_driver_sql(_POSTGRESQL_REPLACE, parameters).scalars().all()
    if changed_ids := old.photograph_id[is_changed].tolist():
        any_changed_id = _ANY_OF_IDS.bindparams(ids=changed_ids)
        patients.invalidate_in_bulk(connection, photographs.c.id == any_changed_id)
    return ~np.isin(old.photograph_id, conflicting_ids)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter on arrival time and source. The default matches every photograph."""

    arrived_from: float | None = None
    arrived_before: float | None = None
    # Source types, and directories or AE titles. One match in either tuple is sufficient.
    sources: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()

    @property
    def _conditions(self) -> list[sa.ColumnElement[bool]]:
        conditions = []
        if self.arrived_from is not None:
            conditions.append(photographs.c.arrived_at >= self.arrived_from)
        if self.arrived_before is not None:
            conditions.append(photographs.c.arrived_at < self.arrived_before)
        alternatives = [photographs.c.source.in_(self.sources)] if self.sources else []
        if self.origins:
            has_origin = (files.c.photograph_id == photographs.c.id) & files.c.origin.in_(
                self.origins
            )
            alternatives.append(
                sa.select(files.c.id).where(has_origin).limit(1).scalar_subquery().is_not(None)
            )
        if alternatives:
            conditions.append(sa.or_(*alternatives))
        return conditions

    def filter_query(self, outcomes_query: sa.Select) -> sa.Select:
        if not self._conditions:
            return outcomes_query
        is_own_row = photographs.c.id == current_decisions.c.photograph_id
        matching_id = (
            sa.select(photographs.c.id).where(is_own_row, *self._conditions).scalar_subquery()
        )
        return outcomes_query.where(matching_id.is_not(None))


ALL_PHOTOGRAPHS = Selection()


class DecisionCounts(NamedTuple):
    decided: int
    by_person: int


# Stored decisions that share one feature layout, and their feature matrix.
type FusionInput = tuple[DecisionBatch, FeatureMatrix]

_BATCH_DTYPES: dict[str, Any] = {
    **dict.fromkeys(("photograph_id", "decision_id", "policy_id", "evidence_id"), np.int64),
    **dict.fromkeys(("status", "method", "reason"), np.object_),
    **dict.fromkeys(("cdr", "cdr_low", "cdr_high", "doubt"), np.float64),
}


def _get_batch_columns(table: sa.FromClause, prefix: str = "") -> list[sa.Label[Any]]:
    columns = {
        **table.c,
        "decision_id": table.c.id,
        "method": sa.func.coalesce(table.c.method, ""),
        **{name: sa.func.coalesce(table.c[name], 0) for name in ("policy_id", "evidence_id")},
    }
    return [columns[name].label(prefix + name) for name in _BATCH_DTYPES]


def _to_batch(columns: Mapping[str, Sequence[Any]], prefix: str = "") -> DecisionBatch:
    return DecisionBatch(
        **{name: np.array(columns[prefix + name], dtype) for name, dtype in _BATCH_DTYPES.items()}
    )


def _fetch_columns(connection: Connection, query: sa.Select) -> dict[str, tuple[Any, ...]]:
    """Return each column's values by its name; empty if there is no row."""
    result = connection.execute(query)
    return dict(zip(result.keys(), zip(*result.all(), strict=True), strict=False))


# Outer joins force the planner to start from the page of `current_decisions`. Its statistics would
# mislead it here, because `fuse` changes the policy of every decision.
_FUSION_INPUTS = (
    sa.select(*_get_batch_columns(decisions), *evidence.c["layout_id", "vector"])
    .outerjoin_from(current_decisions, decisions, decisions.c.id == current_decisions.c.decision_id)
    .outerjoin(evidence, evidence.c.id == decisions.c.evidence_id)
    .where(~current_decisions.c.by_person)
)
_photograph = photographs.alias("photograph")
_PATIENT_INPUTS = _FUSION_INPUTS.join(
    _photograph, _photograph.c.id == current_decisions.c.photograph_id
)


def get_decided_id_range(store: Store) -> range:
    """Return a range that contains the id of every photograph with a current decision."""
    queries = (
        sa.select(bound(current_decisions.c.photograph_id)) for bound in (sa.func.min, sa.func.max)
    )
    with store.read() as connection:
        min_id, max_id = (connection.scalar(query) for query in queries)
    return range(min_id, max_id + 1) if min_id and max_id else range(0)


def list_id_ranges(store: Store, page_size: int) -> list[range]:
    ids = get_decided_id_range(store)
    return [ids[start : start + page_size] for start in range(0, len(ids), page_size)]


def _match_ids(ids: range) -> sa.ColumnElement[bool]:
    return current_decisions.c.photograph_id.between(ids.start, ids.stop - 1)


def count_decisions(store: Store, selection: Selection) -> DecisionCounts:
    """Count the current decisions in `selection`, and those of them that a grader made."""
    query = database.select_record(
        DecisionCounts,
        decided=sa.func.count(),
        by_person=sa.func.count().filter(current_decisions.c.by_person),
    )
    with store.read() as connection:
        (counts,) = database.fetch_all(
            DecisionCounts, connection.execute(selection.filter_query(query))
        )
    return counts


def get_fusion_inputs(
    store: Store, ids: range, selection: Selection, policy_id: int
) -> list[FusionInput]:
    """Return the cascade's current decisions in `ids` whose policy is not `policy_id`."""
    query = _FUSION_INPUTS.where(_match_ids(ids)).order_by(current_decisions.c.photograph_id)
    return _fetch_by_layout(store, selection.filter_query(query), policy_id)


def get_patient_fusion_inputs(
    store: Store, patient_ids: Sequence[str], selection: Selection, policy_id: int
) -> list[FusionInput]:
    """Return the fusion inputs of a sorted page of `patient_ids`, unordered."""
    is_on_page = _photograph.c.patient_id.between(patient_ids[0], patient_ids[-1])
    return _fetch_by_layout(
        store, selection.filter_query(_PATIENT_INPUTS.where(is_on_page)), policy_id
    )


def get_unassigned_fusion_inputs(
    store: Store, ids: range, selection: Selection, policy_id: int
) -> list[FusionInput]:
    """Return the fusion inputs of the photographs in `ids` that have no patient, unordered."""
    is_unassigned = (_photograph.c.patient_id == "") & _photograph.c.id.between(
        ids.start, ids.stop - 1
    )
    return _fetch_by_layout(
        store, selection.filter_query(_PATIENT_INPUTS.where(is_unassigned)), policy_id
    )


def _fetch_by_layout(store: Store, query: sa.Select, policy_id: int) -> list[FusionInput]:
    query = query.where(sa.func.coalesce(decisions.c.policy_id, policy_id) != policy_id)
    with read_with_index_scans(store) as connection:
        if not (columns := _fetch_columns(connection, query)):
            return []
        layouts_query = sa.select(layouts).where(layouts.c.id.in_(set(columns["layout_id"])))
        names_by_id = {row.id: tuple(row.names) for row in connection.execute(layouts_query)}
    return [
        _to_fusion_input(_filter_by_layout(columns, id_), layout)
        for id_, layout in names_by_id.items()
    ]


def _filter_by_layout(
    columns: Mapping[str, Sequence[Any]], layout_id: int
) -> Mapping[str, Sequence[Any]]:
    mask = [id_ == layout_id for id_ in columns["layout_id"]]
    if all(mask):
        return columns
    return {name: list(compress(values, mask)) for name, values in columns.items()}


def _to_fusion_input(columns: Mapping[str, Sequence[Any]], layout: tuple[str, ...]) -> FusionInput:
    values = np.frombuffer(b"".join(columns["vector"]), "<f4").reshape(-1, len(layout))
    return _to_batch(columns), FeatureMatrix(feature_names=layout, values=values)


def get_replaced_decisions(
    store: Store, ids: range, decision_id: int
) -> tuple[DecisionBatch, DecisionBatch] | None:
    """Return the old and the new decisions, where the cascade has decided after `decision_id`."""
    old, new = decisions.alias("old"), decisions.alias("new")
    replaced_id = sa.select(sa.func.max(decisions.c.id)).where(
        decisions.c.photograph_id == current_decisions.c.photograph_id,
        decisions.c.id <= decision_id,
    )
    query = (
        sa.select(*_get_batch_columns(old, "old_"), *_get_batch_columns(new))
        .join_from(current_decisions, new, new.c.id == current_decisions.c.decision_id)
        .join(old, old.c.id == replaced_id.correlate(current_decisions).scalar_subquery())
        .where(
            current_decisions.c.decision_id > decision_id,
            ~current_decisions.c.by_person,
            _match_ids(ids),
        )
    )
    with read_with_index_scans(store) as connection:
        columns = _fetch_columns(connection, query)
    return (_to_batch(columns, "old_"), _to_batch(columns)) if columns else None


def list_stale_photograph_ids(
    store: Store, ids: range, selection: Selection, method: str, model_version: str | None
) -> list[int]:
    """Return the ids with a crop, no grader's decision, and no result of `model_version`.

    Photographs with a pending job are included. If `model_version` is None, every result is stale.
    """
    photograph_id = current_decisions.c.photograph_id
    crop_scale = sa.select(preparations.c.scale).where(
        preparations.c.photograph_id == photograph_id
    )
    newest_version = (
        sa.select(sa.case((segmentations.c.failure.is_(None), segmentations.c.model_version)))
        .where(segmentations.c.photograph_id == photograph_id, segmentations.c.method == method)
        .order_by(segmentations.c.id.desc())
        .limit(1)
        .scalar_subquery()
    )
    query = sa.select(photograph_id).where(
        _match_ids(ids), ~current_decisions.c.by_person, crop_scale.scalar_subquery().is_not(None)
    )
    if model_version is not None:
        has_pending_job = sa.exists().where(jobs.c.photograph_id == photograph_id)
        query = query.where(newest_version.is_distinct_from(model_version) | has_pending_job)
    with store.read() as connection:
        return list(connection.scalars(selection.filter_query(query).order_by(photograph_id)))
