"""Inserting decisions, and updating the pointer to the current one."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.shared.store import database, patients
from opticdisc.shared.store.database import Connection, Store, build_in_clause, build_upsert
from opticdisc.shared.store.schema import (
    clock_us,
    current_decisions,
    decisions,
    originals,
    photographs,
)

# `status` imports this module, and must not wait for NumPy.
if TYPE_CHECKING:
    from opticdisc.shared.results import PhotographResult

_BY_PERSON = sa.select(current_decisions.c.photograph_id).where(
    build_in_clause(current_decisions.c.photograph_id, "ids"), current_decisions.c.by_person
)
_INSERT_DECISION = decisions.insert().returning(decisions.c.photograph_id, decisions.c.id)
_PLAIN_COLUMNS = (
    *("photograph_id", "status", "reason", "policy_id", "evidence_id", "is_retryable"),
    *("confidence", "doubt", "cdr", "cdr_low", "cdr_high"),
)
_NULL_IF_EMPTY_COLUMNS = ("person", "method", "grading_action", "request_hash", "is_sampled")
_NEXT_REVISION = patients.build_next_revision(current_decisions.c.revision)
# The photographs whose current contours were drawn for the random sample.
SAMPLED_IDS = (
    sa.select(current_decisions.c.photograph_id)
    .join_from(
        decisions, current_decisions, current_decisions.c.photograph_id == decisions.c.photograph_id
    )
    .where(current_decisions.c.decision_id == decisions.c.id, decisions.c.is_sampled == sa.true())
)
_DELETE_ORIGINALS = originals.delete().where(build_in_clause(originals.c.photograph_id, "ids"))


class CurrentDecision(NamedTuple):
    """What intake needs to know of a photograph's current decision."""

    status: str
    by_person: bool
    is_retryable: bool
    conflicts_with: int | None


_OUTCOME = (
    database.select_record(CurrentDecision, current_decisions, decisions, photographs)
    .join_from(current_decisions, photographs)
    .join(decisions, decisions.c.id == current_decisions.c.decision_id)
    .where(current_decisions.c.photograph_id == sa.bindparam("id"))
)


def save_decisions(connection: Connection, results: Sequence[PhotographResult]) -> None:
    """Make the pipeline's decisions current, except where a person has decided."""
    if not results:
        return
    graded_ids = set(connection.scalars(_BY_PERSON, {"ids": [x.photograph_id for x in results]}))
    if not (results := [x for x in results if x.photograph_id not in graded_ids]):
        return
    inserted = connection.execute(_INSERT_DECISION, [_to_row(result) for result in results])
    ids = {row.photograph_id: row.id for row in inserted}
    pointers = [_to_pointer(result, ids[result.photograph_id]) for result in results]
    connection.execute(_build_pointer_upsert(connection.dialect.name), pointers)
    patients.invalidate_owners(connection, ids)
    if measured_ids := [x.photograph_id for x in results if x.status == MEASURED]:
        connection.execute(_DELETE_ORIGINALS, {"ids": measured_ids})


def replace_decision(
    connection: Connection, result: PhotographResult, *, expected_id: int
) -> int | None:
    """Compare and set: return the new decision's id, or None if `expected_id` is not current."""
    is_own = current_decisions.c.photograph_id == result.photograph_id
    pointer = sa.select(current_decisions.c.decision_id).where(is_own).with_for_update()
    if connection.scalar(pointer) != expected_id:
        return None
    row = connection.execute(_INSERT_DECISION, _to_row(result)).one()
    update = current_decisions.update().where(is_own).values(revision=_NEXT_REVISION)
    connection.execute(update.values(_to_pointer(result, row.id)))
    patients.invalidate_owners(connection, [row.photograph_id])
    if result.status == MEASURED:
        connection.execute(_DELETE_ORIGINALS, {"ids": [row.photograph_id]})
    return row.id


def clear_current_decision(connection: Connection, photograph_id: int) -> None:
    """Leave the photograph with no current decision. Its history stays."""
    connection.execute(
        current_decisions.delete().where(current_decisions.c.photograph_id == photograph_id)
    )
    patients.invalidate_owners(connection, [photograph_id])


def get_current_decision(connection: Connection, photograph_id: int) -> CurrentDecision | None:
    return database.fetch_first(
        CurrentDecision, connection.execute(_OUTCOME, {"id": photograph_id})
    )


def get_latest_decision_id(store: Store) -> int:
    with store.read() as connection:
        return connection.scalar(sa.select(sa.func.max(decisions.c.id))) or 0


def list_approved_photograph_ids(store: Store) -> list[int]:
    """Return the photographs whose contours a person has accepted or drawn."""
    approved = sa.select(current_decisions.c.photograph_id).where(
        current_decisions.c.by_person, current_decisions.c.status == MEASURED
    )
    with store.read() as connection:
        return list(connection.scalars(approved.order_by(current_decisions.c.photograph_id)))


def get_sampled_photograph_ids(connection: Connection) -> set[int]:
    return set(connection.scalars(SAMPLED_IDS))


def _to_row(result: PhotographResult) -> dict[str, object]:
    return {
        **{name: getattr(result, name) for name in _PLAIN_COLUMNS},
        **{name: getattr(result, name) or None for name in _NULL_IF_EMPTY_COLUMNS},
        "measures": result.stored_measures,
        "disc": result.drawn_disc,
        "cup": result.drawn_cup,
    }


def _to_pointer(result: PhotographResult, decision_id: int) -> dict[str, object]:
    return {
        "photograph_id": result.photograph_id,
        "decision_id": decision_id,
        "status": result.status,
        "method": result.method or None,
        "doubt": round(result.doubt or 0.0, 2),
        "by_person": bool(result.person),
    }


@cache
def _build_pointer_upsert(dialect: str) -> sa.Insert:
    # A grader may have decided since `save_decisions` checked.
    statement = build_upsert(
        dialect, current_decisions, where=~current_decisions.c.by_person, revision=_NEXT_REVISION
    )
    return statement.values(revision=clock_us)
