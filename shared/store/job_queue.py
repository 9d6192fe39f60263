"""The durable job queue, leases, and the counts by which the service is monitored."""

import secrets
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.broker.steps import FUSION, LIVE, MAX_BATCH_SIZE, PREPARE, Step
from opticdisc.shared.domain.statuses import FAILED, PENDING, STATUSES
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import Connection, Store, build_insert, get_database_time
from opticdisc.shared.store.decisions import clear_current_decision
from opticdisc.shared.store.schema import (
    current_decisions,
    decisions,
    files,
    jobs,
    now,
    originals,
    outbox,
    photographs,
    properties,
    segmentations,
)

LIFETIME_S = 20.0
_RENEWALS_PER_LIFETIME = 10
_TOKEN_LENGTH = 16


class Lease:
    """Its row holds the holder's token, followed by the expiry time."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, f"lease {name}"
        self._token = secrets.token_hex(_TOKEN_LENGTH // 2)
        self._has_own_token = properties.c.value.startswith(self._token)
        self._renew_at_s = 0.0

    def acquire_lease(self) -> bool:
        """Acquire or renew the lease. Return False if another process holds it."""
        if (requested_at_s := time.monotonic()) < self._renew_at_s:
            return True
        expires_at = sa.cast(sa.func.substr(properties.c.value, _TOKEN_LENGTH + 1), sa.Double)
        with self._store.write() as connection:
            now = get_database_time(connection)
            value = f"{self._token}{now + LIFETIME_S}"
            insert = self._store.build_insert(properties).values(name=self._name, value=value)
            insert = insert.on_conflict_do_update(
                index_elements=["name"],
                set_={"value": value},
                where=self._has_own_token | (expires_at < now),
            )
            is_held = connection.scalar(insert.returning(properties.c.name)) is not None
        if is_held:
            self._renew_at_s = requested_at_s + LIFETIME_S / _RENEWALS_PER_LIFETIME
        return is_held

    def release_lease(self) -> None:
        self._renew_at_s = 0.0
        with self._store.write_once() as connection:
            delete = properties.delete().where(properties.c.name == self._name, self._has_own_token)
            connection.execute(delete)


_other = jobs.alias("other")

# The one definition of "ready": fusion waits for every other job of its photograph.
IS_READY = (jobs.c.step != sa.literal_column(f"'{FUSION}'")) | ~sa.exists().where(
    _other.c.photograph_id == jobs.c.photograph_id, _other.c.id != jobs.c.id
)
_IS_CLAIMABLE = IS_READY & jobs.c.started_at.is_(None)
_READY_JOBS = sa.select(*jobs.c["photograph_id", "step", "priority", "attempts"]).where(
    _IS_CLAIMABLE
)


@dataclass(frozen=True, kw_only=True)
class ClaimedJob:
    """A claim that permits storing one job's result. Enqueuing the job again invalidates it."""

    id: int
    photograph_id: int
    priority: int
    attempts: int


class Backlog(NamedTuple):
    """The unfinished photographs that still have their original files."""

    photograph_count: int
    size_bytes: int


def _fetch_steps(connection: Connection, query: sa.Select) -> list[Step]:
    return [
        Step(photograph_id=photograph_id, name=step, priority=priority, attempts=attempts)
        for photograph_id, step, priority, attempts in connection.execute(query)
    ]


def list_ready_jobs(connection: Connection, limit: int | None = None) -> list[Step]:
    return _fetch_steps(connection, _READY_JOBS.limit(limit))


def list_oldest_ready_jobs(
    connection: Connection, step: str, priority: int, limit: int
) -> list[Step]:
    query = _READY_JOBS.filter_by(step=step, priority=priority)
    return _fetch_steps(connection, query.order_by(jobs.c.photograph_id).limit(limit))


def list_unfinished_photographs(connection: Connection, photograph_ids: Sequence[int]) -> list[int]:
    query = sa.select(jobs.c.photograph_id).where(jobs.c.photograph_id.in_(photograph_ids))
    return list(connection.scalars(query.distinct()))


def list_ready_jobs_for(
    connection: Connection, photograph_ids: Collection[int], step: str | None = None
) -> list[Step]:
    query = _READY_JOBS.filter_by(step=step) if step else _READY_JOBS
    query = query.where(jobs.c.photograph_id.in_(photograph_ids))
    return _fetch_steps(connection, query.order_by(jobs.c.photograph_id))


def list_ready_fusion_jobs(connection: Connection, photograph_ids: Collection[int]) -> list[Step]:
    """Return the fusion jobs that are ready.

    Call it after a method's commit: before it, two methods that finish together would each see the
    other's job as unfinished.
    """
    return list_ready_jobs_for(connection, photograph_ids, FUSION)


def list_next_unattempted(connection: Connection, job: ClaimedJob) -> list[int]:
    """Return the ids of the next photographs whose `prepare` is unattempted at `job`'s priority."""
    query = _READY_JOBS.filter_by(step=PREPARE, priority=job.priority, attempts=0)
    query = query.where(jobs.c.photograph_id > job.photograph_id).order_by(jobs.c.photograph_id)
    return list(connection.scalars(query.limit(2 * MAX_BATCH_SIZE)))


def enqueue_jobs(connection: Connection, new_steps: Iterable[Step]) -> None:
    """Enqueue jobs. One that is already pending gets a new id, since its input has changed."""
    rows = [
        {"photograph_id": step.photograph_id, "step": step.name, "priority": step.priority}
        for step in new_steps
    ]
    if rows:
        connection.execute(_build_enqueue_statement(connection.dialect.name), rows)


def _build_enqueue_statement(dialect: str) -> sa.Insert:
    if dialect == "sqlite":
        return jobs.insert().prefix_with("OR REPLACE")
    insert = build_insert(dialect, jobs)
    values = {name: insert.excluded[name] for name in ("id", "priority", "attempts", "started_at")}
    return insert.on_conflict_do_update(index_elements=["photograph_id", "step"], set_=values)


def claim_jobs(
    connection: Connection, step: str, photograph_ids: Sequence[int]
) -> list[ClaimedJob]:
    """Claim the ready jobs and count an attempt for each. A duplicate message claims none."""
    rows = connection.execute(
        jobs.update()
        .where(jobs.c.photograph_id.in_(photograph_ids), jobs.c.step == step, _IS_CLAIMABLE)
        .values(attempts=jobs.c.attempts + 1, started_at=schema.now())
        .returning(*jobs.c["id", "photograph_id", "priority", "attempts"])
    )
    return sorted((ClaimedJob(**row._asdict()) for row in rows), key=lambda job: job.photograph_id)


def complete_jobs(connection: Connection, claimed_jobs: Iterable[ClaimedJob]) -> set[int]:
    """Delete the jobs. Return the photograph ids whose results this transaction may store."""
    delete = jobs.delete().where(jobs.c.id.in_([job.id for job in claimed_jobs]))
    return set(connection.scalars(delete.returning(jobs.c.photograph_id)))


def release_jobs(
    connection: Connection, claimed_jobs: Iterable[ClaimedJob], *, count_attempt: bool
) -> None:
    """Make the jobs ready again. Without `count_attempt`, their attempt counts are restored."""
    is_claimed = jobs.c.id.in_([job.id for job in claimed_jobs])
    _release_where(connection, is_claimed, count_attempt=count_attempt)


def release_interrupted_jobs(connection: Connection) -> None:
    """Make every started job ready again, without counting its attempt."""
    _release_where(connection, sa.true(), count_attempt=False)


def release_crashed_jobs(connection: Connection, photograph_ids: Collection[int]) -> None:
    """Make the started jobs of `photograph_ids` ready again, counting the attempt."""
    _release_where(connection, jobs.c.photograph_id.in_(photograph_ids), count_attempt=True)


def release_abandoned_jobs(
    store: Store,
    *,
    started_before: float,
    count_attempts_after: float,
    active_jobs: Collection[tuple[int, str]],
) -> set[tuple[int, str]]:
    """Make overdue jobs ready again, except `active_jobs`; return their (photograph id, step).

    An attempt counts only if it started later than `count_attempts_after`.
    """
    is_overdue = jobs.c.started_at < started_before
    with store.read() as connection:
        query = sa.select(jobs.c.id, jobs.c.photograph_id, jobs.c.step).where(is_overdue)
        overdue = {row.id: (row.photograph_id, row.step) for row in connection.execute(query)}
    released = {job_id: key for job_id, key in overdue.items() if key not in active_jobs}
    if released:
        is_abandoned = is_overdue & jobs.c.id.in_(released)
        is_exempt = jobs.c.started_at <= count_attempts_after
        with store.write() as connection:
            _release_where(connection, is_abandoned & is_exempt, count_attempt=False)
            _release_where(connection, is_abandoned, count_attempt=True)
    return set(released.values())


def _release_where(
    connection: Connection, condition: sa.ColumnElement[bool], *, count_attempt: bool
) -> None:
    update = jobs.update().where(condition, jobs.c.started_at.is_not(None))
    attempts = jobs.c.attempts if count_attempt else jobs.c.attempts - 1
    connection.execute(update.values(started_at=None, attempts=attempts))


def cancel_jobs(connection: Connection, photograph_ids: Collection[int]) -> None:
    connection.execute(jobs.delete().where(jobs.c.photograph_id.in_(photograph_ids)))


def restart_photograph(
    connection: Connection,
    photograph_id: int,
    priority: int,
    *,
    seed_point_xy_px: tuple[float, float] | None = None,
) -> list[Step]:
    """Restart a photograph from its original file; it has no current decision meanwhile.

    Returns the step to publish, or none if the original is deleted, in which case nothing changes.
    """
    query = sa.select(originals.c.photograph_id).where(originals.c.photograph_id == photograph_id)
    if connection.scalar(query.with_for_update()) is None:
        return []
    if seed_point_xy_px is not None:
        hint = {"seed_x_px": seed_point_xy_px[0], "seed_y_px": seed_point_xy_px[1]}
        connection.execute(photographs.update().where(photographs.c.id == photograph_id), hint)
    cancel_jobs(connection, [photograph_id])
    clear_current_decision(connection, photograph_id)
    step = Step(photograph_id=photograph_id, name=PREPARE, priority=priority)
    enqueue_jobs(connection, [step])
    return [step]


def _select_retryable() -> sa.Select[Any]:
    return (
        sa.select(current_decisions.c.photograph_id)
        .join(decisions, decisions.c.id == current_decisions.c.decision_id)
        .join(originals, originals.c.photograph_id == current_decisions.c.photograph_id)
        .where(current_decisions.c.status == FAILED, decisions.c.is_retryable)
    )


def count_retryable_failures(connection: Connection) -> int:
    """Count the failures that their files may not have caused, and whose originals are stored."""
    query = sa.select(sa.func.count()).select_from(_select_retryable().subquery())
    return connection.execute(query).scalar_one()


def retry_failed_photographs(connection: Connection, priority: int, *, attempts_used: int) -> None:
    """Restart the photographs whose failure their files may not have caused."""
    for photograph_id in connection.scalars(_select_retryable()).all():
        if restart_photograph(connection, photograph_id, priority):
            update = jobs.update().where(jobs.c.photograph_id == photograph_id)
            connection.execute(update.values(attempts=attempts_used))


def get_backlog(store: Store) -> Backlog:
    query = sa.select(sa.func.count(), sa.func.sum(originals.c.size_bytes))
    query = query.where(originals.c.photograph_id.in_(sa.select(jobs.c.photograph_id)))
    with store.read() as connection:
        photograph_count, size_bytes = connection.execute(query).one()
    return Backlog(photograph_count, int(size_bytes or 0))


_ORCHESTRATED = "orchestrated"
_LOCK_PROBE_TIMEOUT_S = 2
_COUNT = sa.func.count().label("row_count")
_later = segmentations.alias("later")
# A method's failure that no newer result has replaced.
IS_UNRESOLVED_FAILURE = segmentations.c.failure.is_not(None) & ~sa.exists().where(
    _later.c.photograph_id == segmentations.c.photograph_id,
    _later.c.method == segmentations.c.method,
    _later.c.id > segmentations.c.id,
)


class QueueStats(NamedTuple):
    """Of the jobs of one step that are ready or running."""

    depth: int = 0
    oldest_wait_s: float = 0.0
    oldest_live_wait_s: float = 0.0


class RecentOutcome(NamedTuple):
    method: str | None
    status: str


@dataclass(frozen=True, kw_only=True)
class Undelivered:
    results: int
    # Empty if they are only queued.
    failure: str


def mark_orchestrator_expected(store: Store) -> None:
    """Record that this store has had an orchestrator, so that `status` reports a missing one."""
    with store.write() as connection:
        insert = store.build_insert(properties).values(name=_ORCHESTRATED, value="yes")
        connection.execute(insert.on_conflict_do_nothing())


def is_orchestrator_expected(connection: Connection) -> bool:
    return bool(connection.scalar(sa.select(properties.c.value).filter_by(name=_ORCHESTRATED)))


def get_queue_stats(connection: Connection) -> dict[str, QueueStats]:
    live_created_at = sa.case((jobs.c.priority == LIVE, jobs.c.created_at))
    oldest_waits_s = [
        sa.func.coalesce(now() - sa.func.min(created_at), 0)
        for created_at in (jobs.c.created_at, live_created_at)
    ]
    query = sa.select(jobs.c.step, _COUNT, *oldest_waits_s).where(IS_READY).group_by(jobs.c.step)
    return {step: QueueStats(*values) for step, *values in connection.execute(query)}


def check_jobs_writable(store: Store) -> None:
    """Raise, within `_LOCK_PROBE_TIMEOUT_S`, the error that a worker gets from a locked store."""
    with store.write(sqlite_timeout_s=_LOCK_PROBE_TIMEOUT_S) as connection:
        if not store.is_sqlite:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_PROBE_TIMEOUT_S}s'")
            table_names = ", ".join(
                table.name for table in (jobs, segmentations, decisions, current_decisions)
            )
            connection.exec_driver_sql(f"LOCK TABLE {table_names} IN ROW EXCLUSIVE MODE")


def count_statuses(connection: Connection) -> dict[str, int]:
    """Count photographs, and the files that intake rejected."""
    undecided = sa.select(sa.func.count(jobs.c.photograph_id.distinct())).where(
        ~sa.exists().where(current_decisions.c.photograph_id == jobs.c.photograph_id)
    )
    by_status = [
        sa.select(_COUNT, table.c.status).where(table.c.status.is_not(None)).group_by("status")
        for table in (current_decisions, files)
    ]
    pending = undecided.add_columns(sa.literal(PENDING, sa.Text))
    counts = dict.fromkeys((PENDING, *STATUSES), 0)
    # At a million photographs on SQLite this takes 0.13 s of the 0.8 s of `status`.
    # In one statement, so that a photograph which is decided meanwhile counts once.
    query: sa.CompoundSelect[int, str] = sa.union_all(*by_status, pending)
    for row_count, status in connection.execute(query):
        counts[status] += row_count
    return counts


def count_failure_reasons(connection: Connection) -> Counter[str]:
    """A reason may quote a file's name or header, so truncate it before it is shown."""
    decided = (
        sa.select(decisions.c.reason, _COUNT)
        .join(current_decisions, current_decisions.c.decision_id == decisions.c.id)
        .where(current_decisions.c.status == FAILED)
    )
    rejected = sa.select(files.c.reason, _COUNT).where(files.c.status == FAILED)
    reasons: Counter[str] = Counter()
    for query in (decided, rejected):
        for row in connection.execute(query.group_by("reason")):
            reasons[row.reason] += row.row_count
    return reasons


def count_method_failures(connection: Connection) -> dict[str, dict[str, int]]:
    """Return counts by method, and then by cause."""
    group_columns = (segmentations.c.method, segmentations.c.failure)
    by_method: dict[str, dict[str, int]] = {}
    for row in connection.execute(
        sa.select(*group_columns, _COUNT).where(IS_UNRESOLVED_FAILURE).group_by(*group_columns)
    ):
        by_method.setdefault(row.method, {})[row.failure] = row.row_count
    return by_method


def list_recent_outcomes(connection: Connection, limit: int) -> list[RecentOutcome]:
    query = sa.select(*current_decisions.c["method", "status"]).order_by(
        current_decisions.c.photograph_id.desc()
    )
    return [RecentOutcome(*row) for row in connection.execute(query.limit(limit))]


def get_undelivered(
    connection: Connection, *conditions: sa.ColumnElement[bool]
) -> dict[str, Undelivered]:
    """Return the pending results, by DICOM destination."""
    query = sa.select(outbox.c.destination, _COUNT, sa.func.max(outbox.c.failure))
    query = query.where(outbox.c.due_at.is_not(None), *conditions).group_by("destination")
    return {
        destination: Undelivered(results=row_count, failure=failure)
        for destination, row_count, failure in connection.execute(query)
    }


def get_failing_deliveries(
    connection: Connection, destinations: Collection[str], *, max_wait_s: float, max_attempts: int
) -> dict[str, Undelivered]:
    """Return the failing results that exceed `max_wait_s` or `max_attempts`, by destination."""
    is_late = outbox.c.due_at < now() - max_wait_s
    return get_undelivered(
        connection,
        outbox.c.destination.in_(destinations),
        outbox.c.failure != "",
        is_late | (outbox.c.attempts > max_attempts),
    )
