"""Republishes the jobs that are pending in the store and absent from the broker.

The store is the source of truth, and a message is only a notification. A job is lost in two ways:

- Its message is lost. It is then ready, yet in no queue. The queues are read to detect that, so
  a job may wait in a long queue for days and never be published twice.
- Its worker dies. It is then still marked as started after the time limit, and no worker's
  heartbeat lists it as active.
"""

import base64
import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from celery import Celery

from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import publish_jobs
from opticdisc.shared.broker.connection import TRANSIENT_BROKER_ERRORS, get_queue_key
from opticdisc.shared.broker.steps import BACKLOG, LIVE, STEPS, Step, choose_batch_size
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store, get_database_time

# Between passes. A job is republished only if it is missing in two consecutive passes: every job is
# briefly in no queue, before its message is published and just before it is claimed.
RECONCILE_INTERVAL_S = 2.0

log = logging.getLogger(__name__)


def iter_queued_ids(redis: Any, step: str, priority: int) -> Iterator[int]:
    for message in redis.lrange(get_queue_key(step, priority), 0, -1):
        (photograph_ids,), _, _ = json.loads(base64.b64decode(json.loads(message)["body"]))
        yield from photograph_ids


class Reconciler:
    """Give it a dedicated `store`: it detects an outage by its connections being dropped."""

    def __init__(self, store: Store, app: Celery, settings: Settings) -> None:
        self._store = store
        self._app = app
        self._abandoned_after_s = settings.step_time_limit_s
        # The maximum number of jobs that it keeps in one queue, however many are pending.
        self._max_queued_jobs = settings.backlog_limit_photographs
        self._missing: set[Step] = set()
        self._outage_ended_at = -math.inf
        self._dropped_connection_count = store.dropped_connection_count

    def reconcile_jobs(self) -> None:
        """Run one pass. Raises if the store or the broker is down."""
        try:
            # An idle orchestrator writes nothing, so only this lets `status` report a migration.
            self._store.verify_identity()
            # Released jobs are published at once, since their earlier message has been consumed.
            released = self._release_abandoned_jobs()
            missing = self._find_missing_jobs()
        except (*TRANSIENT_DATABASE_ERRORS, *TRANSIENT_BROKER_ERRORS):
            self.record_outage()
            raise
        lost = [
            step
            for step in missing
            if step in self._missing or (step.photograph_id, step.name) in released
        ]
        self._missing = set(missing).difference(lost)
        if lost and publish_jobs(self._app, lost, choose_batch_size(len(lost))):
            log.info("sent steps that were in no queue", extra={"steps": len(lost)})

    def record_outage(self) -> None:
        self._outage_ended_at = math.inf

    def _release_abandoned_jobs(self) -> set[tuple[int, str]]:
        with self._store.read() as connection:
            now = get_database_time(connection)
        if self._dropped_connection_count != self._store.dropped_connection_count:
            self._dropped_connection_count = self._store.dropped_connection_count
            self.record_outage()
        with heartbeats.connect_to_broker(self._app) as redis:
            active_jobs = {
                (photograph_id, step)
                for node in heartbeats.list_nodes(redis)
                for step, photograph_ids in node.active_jobs.items()
                for photograph_id in photograph_ids
            }
        self._outage_ended_at = min(self._outage_ended_at, now)
        # An outage may be why a job never finished, so attempts from before its end do not count.
        released = job_queue.release_abandoned_jobs(
            self._store,
            started_before=now - self._abandoned_after_s,
            count_attempts_after=max(self._outage_ended_at, 0),
            active_jobs=active_jobs,
        )
        if released:
            log.warning("released steps whose worker is gone", extra={"steps": len(released)})
        return released

    def _find_missing_jobs(self) -> list[Step]:
        missing: list[Step] = []
        with heartbeats.connect_to_broker(self._app) as redis, self._store.read() as connection:
            for priority in (LIVE, BACKLOG):
                for name in STEPS:
                    ready = job_queue.list_oldest_ready_jobs(
                        connection, name, priority, self._max_queued_jobs
                    )
                    if ready:
                        queued_id_set = set(iter_queued_ids(redis, name, priority))
                        missing += [
                            step for step in ready if step.photograph_id not in queued_id_set
                        ]
        return missing
