"""Health checks. The service is healthy only if it makes progress; liveness is not enough."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto

from redis import exceptions

from opticdisc.migrations import REVISIONS
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.connection import (
    TRANSIENT_BROKER_ERRORS,
    BrokerTlsError,
    connect_to_redis,
    get_queue_key,
)
from opticdisc.shared.broker.steps import BACKLOG, LIVE, STEPS
from opticdisc.shared.store import job_queue, outbox
from opticdisc.shared.store.database import (
    TRANSIENT_DATABASE_ERRORS,
    Store,
    StoreChangedError,
    describe_database_error,
    describe_outage,
)

_MAX_LIVE_WAIT_S = 300


class Cause(StrEnum):
    STORE = auto()
    BROKER = auto()
    NO_WORKER = auto()
    WORKER_FAULT = auto()
    NO_PROGRESS = auto()
    SLOW = auto()
    NO_ORCHESTRATOR = auto()
    DUTY = auto()
    DELIVERY = auto()


@dataclass(frozen=True)
class Problem:
    """Equality ignores `text`, which can contain a duration."""

    cause: Cause
    text: str = field(compare=False)
    # The worker, periodic task or destination, where there can be several.
    subject: str = ""


@dataclass(frozen=True, kw_only=True)
class BrokerState:
    # Why the broker cannot be used. If set, the other fields are empty.
    fault: str = ""
    nodes: Sequence[heartbeats.NodeStatus] = ()
    worker_faults: Sequence[str] = ()
    # Both by step.
    message_counts: Mapping[str, int] = field(default_factory=dict)
    progress_age_s: Mapping[str, float] = field(default_factory=dict)

    @property
    def has_orchestrator(self) -> bool:
        return any(not node.queues for node in self.nodes)

    def get_workers(self, step: str) -> list[heartbeats.NodeStatus]:
        return [node for node in self.nodes if step in node.queues]


def get_broker_state(broker_url: str) -> BrokerState:
    try:
        with connect_to_redis(broker_url) as redis:
            # A full or read-only Redis still serves reads, but raises here.
            redis.set("opticdisc.probe", "", ex=1)
            return BrokerState(
                nodes=heartbeats.list_nodes(redis),
                worker_faults=heartbeats.list_worker_faults(redis),
                message_counts={
                    step: sum(
                        redis.llen(get_queue_key(step, priority)) for priority in (LIVE, BACKLOG)
                    )
                    for step in STEPS
                },
                progress_age_s={step: heartbeats.get_progress_age_s(redis, step) for step in STEPS},
            )
    except exceptions.OutOfMemoryError:
        fault = "Redis is full, and takes no message. Raise its `maxmemory`, or free memory."
    except exceptions.ResponseError:
        fault = "Redis refuses to write. See that it is no replica and that its disk has room."
    except BrokerTlsError as error:
        fault = str(error)
    except TRANSIENT_BROKER_ERRORS:
        fault = "The broker does not answer. Start Redis, or `opticdisc up`."
    return BrokerState(fault=fault)


def check_service_health(store: Store, broker_url: str, stall_after_s: float) -> list[Problem]:
    try:
        store.verify_identity()
        with store.read() as connection:
            queue_stats = job_queue.get_queue_stats(connection)
        return find_problems(store, get_broker_state(broker_url), queue_stats, stall_after_s)
    except (*TRANSIENT_DATABASE_ERRORS, StoreChangedError) as error:
        return [Problem(Cause.STORE, describe_database_error(error))]


def find_problems(
    store: Store,
    broker: BrokerState,
    queue_stats: Mapping[str, job_queue.QueueStats],
    stall_after_s: float,
) -> list[Problem]:
    if broker.fault:
        # Heartbeats go through the broker, so the other checks would report false alarms.
        return [Problem(Cause.BROKER, broker.fault)]
    return [
        *_check_releases(broker),
        *_check_workers(broker),
        *_check_orchestrator(store, broker),
        *_check_queues(store, broker, queue_stats, stall_after_s),
        *_check_deliveries(store, broker, stall_after_s),
    ]


def _check_releases(broker: BrokerState) -> Iterator[Problem]:
    for node in broker.nodes:
        if node.schema_revision != REVISIONS[-1]:
            yield Problem(
                Cause.STORE,
                f"{node.name} runs another release than the store's. Stop it, install this "
                "release on its machine, and start it again.",
                node.name,
            )


def _check_workers(broker: BrokerState) -> Iterator[Problem]:
    if unserved_queues := ",".join(step for step in STEPS if not broker.get_workers(step)):
        yield Problem(
            Cause.NO_WORKER,
            f"No worker serves {unserved_queues}, and photographs wait until one does. "
            f"Start `opticdisc worker --queues {unserved_queues}`, or restart one that is frozen.",
        )
    for fault in broker.worker_faults:
        yield Problem(Cause.WORKER_FAULT, fault, fault)


def _check_orchestrator(store: Store, broker: BrokerState) -> Iterator[Problem]:
    with store.read() as connection:
        is_missing = not broker.has_orchestrator and job_queue.is_orchestrator_expected(connection)
    if is_missing:
        yield Problem(
            Cause.NO_ORCHESTRATOR,
            "No orchestrator is running. Start `opticdisc orchestrate`, or restart a frozen one.",
        )
    for node in broker.nodes:
        for task_name, cause in node.faults.items():
            yield Problem(
                Cause.DUTY, f"The orchestrator's duty '{task_name}' is held up: {cause}.", task_name
            )


def _check_queues(
    store: Store,
    broker: BrokerState,
    queue_stats: Mapping[str, job_queue.QueueStats],
    stall_after_s: float,
) -> Iterator[Problem]:
    stalled_s = {}
    for step in STEPS:
        if (stats := queue_stats.get(step)) is None or not broker.get_workers(step):
            continue
        idle_s = min(stats.oldest_wait_s, broker.progress_age_s[step])
        if idle_s > stall_after_s:
            stalled_s[step] = idle_s
        elif stats.oldest_live_wait_s > max(_MAX_LIVE_WAIT_S, stall_after_s):
            message = f"A live photograph has waited {stats.oldest_live_wait_s:.0f} s for {step}."
            yield Problem(Cause.SLOW, f"{message} Add workers.")
    if stalled_s:
        yield Problem(
            Cause.NO_PROGRESS,
            f"Photographs wait for {','.join(stalled_s)}, and none has advanced for "
            f"{min(stalled_s.values()):.0f} s: {_diagnose_stall(store, broker, list(stalled_s))}.",
        )


def _diagnose_stall(store: Store, broker: BrokerState, steps: list[str]) -> str:
    try:
        job_queue.check_jobs_writable(store)
    except TRANSIENT_DATABASE_ERRORS as error:
        return describe_outage(error)
    if broker.worker_faults:
        return "a worker cannot work"
    if any(node.active_jobs for step in steps for node in broker.get_workers(step)):
        return "the workers are busy and finish nothing. See whether their machine is overloaded"
    if any(broker.message_counts[step] for step in steps):
        return "the workers take no message. Restart them"
    if not broker.has_orchestrator:
        return "their messages are lost. Start `opticdisc orchestrate`, which sends them again"
    return "the workers drop their messages. See their logs, and that all use this store"


def _check_deliveries(store: Store, broker: BrokerState, stall_after_s: float) -> Iterator[Problem]:
    """Report only destinations that a running orchestrator still delivers to."""
    with store.read() as connection:
        failing = job_queue.get_failing_deliveries(
            connection,
            [name for node in broker.nodes for name in node.destinations],
            max_wait_s=stall_after_s,
            max_attempts=outbox.count_attempts_within(stall_after_s) - 1,
        )
    for name, undelivered in failing.items():
        yield Problem(
            Cause.DELIVERY,
            f"Results do not reach {name}: {undelivered.failure}. "
            "They are kept, and sent when that is put right.",
            name,
        )
