"""The service's status, for `opticdisc status` and the metrics. It names no patient or file.

The fields of its records are the keys of `status --json`.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from opticdisc.orchestrator.service.problems import (
    BrokerState,
    Cause,
    find_problems,
    get_broker_state,
)
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.domain.statuses import REVIEW
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.job_queue import Undelivered

# Fractions are of the newest photographs, where the effect of a new camera shows at once.
RECENT_PHOTOGRAPH_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class QueueStatus:
    # Photographs for which this step is ready or running, according to the store.
    depth: int
    oldest_wait_s: float
    oldest_live_wait_s: float
    # According to the broker; 0 while it is down. A message holds several photographs.
    messages: int
    workers: int
    processes: int


@dataclass(frozen=True, kw_only=True)
class Status:
    # Empty if the service is healthy.
    problems: list[str]
    # The kind of each problem, for programs.
    causes: list[Cause]
    broker_up: bool
    orchestrator_up: bool
    # Photographs by status, with the files that intake rejected.
    counts: dict[str, int]
    queues: dict[str, QueueStatus]
    failures: dict[str, int]
    # By method, then by cause. Fusion proceeded without these.
    method_failures: dict[str, dict[str, int]]
    # The number of failures of both kinds that the file may not have caused; `retry` can help.
    retryable: int
    method_shares: dict[str, float]
    review_share: float
    # By DICOM destination.
    undelivered: dict[str, Undelivered]


def get_failure_cause(reason: str) -> str:
    """Return the prefix of `reason`. The remainder may quote a file's name or header."""
    return re.sub(r"\d+", "N", re.split(r"""[:;,"]|\s'""", reason)[0]).strip()


def read_status(store: Store, settings: Settings) -> Status:
    broker = get_broker_state(settings.broker_url)
    with store.read() as connection:
        queue_stats = job_queue.get_queue_stats(connection)
        problems = find_problems(store, broker, queue_stats, settings.stall_after_s)
        method_fractions, review_fraction = _compute_fractions(connection)
        method_failures = job_queue.count_method_failures(connection)
        method_failure_count = sum(sum(causes.values()) for causes in method_failures.values())
        return Status(
            problems=[problem.text for problem in problems],
            causes=[problem.cause for problem in problems],
            broker_up=not broker.fault,
            orchestrator_up=broker.has_orchestrator,
            counts=job_queue.count_statuses(connection),
            queues={step: _get_queue_status(step, queue_stats, broker) for step in STEPS},
            failures=_count_failures(connection),
            method_failures=method_failures,
            retryable=job_queue.count_retryable_failures(connection) + method_failure_count,
            method_shares=method_fractions,
            review_share=review_fraction,
            undelivered=job_queue.get_undelivered(connection),
        )


def _get_queue_status(
    step: str, queue_stats: Mapping[str, job_queue.QueueStats], broker: BrokerState
) -> QueueStatus:
    stats = queue_stats.get(step, job_queue.QueueStats())
    workers = broker.get_workers(step)
    return QueueStatus(
        depth=stats.depth,
        oldest_wait_s=round(stats.oldest_wait_s, 1),
        oldest_live_wait_s=round(stats.oldest_live_wait_s, 1),
        messages=broker.message_counts.get(step, 0),
        workers=len(workers),
        processes=sum(worker.process_count for worker in workers),
    )


def _count_failures(connection: Connection) -> dict[str, int]:
    causes: Counter[str] = Counter()
    for reason, count in job_queue.count_failure_reasons(connection).items():
        causes[get_failure_cause(reason)] += count
    return dict(causes.most_common())


def _compute_fractions(connection: Connection) -> tuple[dict[str, float], float]:
    recent_outcomes = job_queue.list_recent_outcomes(connection, RECENT_PHOTOGRAPH_COUNT)
    selection_counts = Counter(row.method for row in recent_outcomes if row.method)
    review_count = sum(row.status == REVIEW for row in recent_outcomes)
    method_fractions = {
        method: selection_counts[method] / max(1, selection_counts.total()) for method in METHODS
    }
    return method_fractions, review_count / max(1, len(recent_outcomes))
