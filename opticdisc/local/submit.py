"""Submitting files to the queues, and waiting for their results."""

import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress

from celery import Celery

from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
from opticdisc.orchestrator.intake.incoming import SUBMIT
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.service.reconciler import RECONCILE_INTERVAL_S, Reconciler
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import publish_jobs
from opticdisc.shared.broker.connection import TRANSIENT_BROKER_ERRORS, BrokerTlsError
from opticdisc.shared.broker.steps import STEPS, choose_batch_size
from opticdisc.shared.store import result_reader
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS
from opticdisc.shared.store.files import get_unfinished_file_ids
from opticdisc.shared.store.result_reader import FileResult

_MAX_POLLED_FILES = 200
_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.01, 0.5
# Workers that started at the same moment need time to publish their first heartbeat.
_FIRST_CHECK_DELAY_S = 5


class Submitter:
    """Blocks during a full backlog or an outage, and calls `log_warning` once per cause."""

    def __init__(self, intake: Intake, app: Celery, log_warning: Callable[[str], None]) -> None:
        self._intake, self._app, self._log_warning = intake, app, log_warning
        self.file_ids = array("q")
        self.new_file_count = 0
        self._warnings: set[str] = set()
        self._next_check_s = time.monotonic() + _FIRST_CHECK_DELAY_S
        self._reconciler: Reconciler | None = None

    def submit_files(
        self, files: DirectoryIntake, priority: int, on_progress: Callable[[int], None]
    ) -> None:
        while True:
            try:
                return self._ingest_and_publish(files, priority, on_progress)
            except TRANSIENT_DATABASE_ERRORS:
                # Restarting is cheap, since ingested files are not read again.
                on_progress(-len(self.file_ids))
                self.file_ids = array("q")
                self._wait_for_store()

    def iter_finished_files(self) -> Iterator[list[FileResult]]:
        """Yield the submitted files in batches, as their last steps finish."""
        polled_ids: list[int] = []
        offset, poll_interval_s = 0, _MIN_POLL_INTERVAL_S
        while polled_ids or offset < len(self.file_ids):
            next_ids = self.file_ids[offset : offset + _MAX_POLLED_FILES - len(polled_ids)]
            polled_ids, offset = [*polled_ids, *next_ids], offset + len(next_ids)
            try:
                with self._intake.store.read() as connection:
                    unfinished_ids = get_unfinished_file_ids(connection, polled_ids)
                    finished_ids = [id_ for id_ in polled_ids if id_ not in unfinished_ids]
                    results = (
                        result_reader.list_file_results(connection, finished_ids)
                        if finished_ids
                        else []
                    )
            except TRANSIENT_DATABASE_ERRORS:
                self._wait_for_store()
                continue
            yield results
            if polled_ids := sorted(unfinished_ids):
                self.sleep_and_reconcile(poll_interval_s)
                poll_interval_s = min(1.1 * poll_interval_s, _MAX_POLL_INTERVAL_S)

    def check_workers(self) -> list[heartbeats.NodeStatus]:
        """Warn of queues that have no worker, and return the running nodes."""
        try:
            with heartbeats.connect_to_broker(self._app) as redis:
                nodes = heartbeats.list_nodes(redis)
        except BrokerTlsError as error:
            self._warn_once(str(error))
            return []
        except TRANSIENT_BROKER_ERRORS:
            self._warn_once("The broker is down. The photographs are stored, and wait for it.")
            return []
        served_queues = {queue for node in nodes for queue in node.queues}
        if unserved_queues := ", ".join(step for step in STEPS if step not in served_queues):
            self._warn_once(
                f"No worker serves {unserved_queues}. The photographs wait for `opticdisc worker`."
            )
        return nodes

    def _ingest_and_publish(
        self, files: DirectoryIntake, priority: int, on_progress: Callable[[int], None]
    ) -> None:
        file_capacity, byte_capacity = self._wait_for_capacity(priority)
        for batch in files.ingest_batches(
            self._intake, SUBMIT, priority, choose_batch_size(files.file_count)
        ):
            publish_jobs(self._app, batch.steps)
            self.file_ids.extend(batch.file_ids)
            self.new_file_count += batch.new_file_count
            on_progress(len(batch.file_ids))
            file_capacity -= batch.new_file_count
            byte_capacity -= batch.new_bytes
            if min(file_capacity, byte_capacity) <= 0 and len(self.file_ids) < files.file_count:
                file_capacity, byte_capacity = self._wait_for_capacity(priority)

    def _wait_for_capacity(self, priority: int) -> tuple[int, int]:
        while min(capacity := self._intake.get_remaining_capacity(priority)) <= 0:
            self._warn_once("The backlog is full, so the rest goes in as the workers make room.")
            self.sleep_and_reconcile(RECONCILE_INTERVAL_S)
        return capacity

    def _wait_for_store(self) -> None:
        self._warn_once("The store is down or full. Waiting for it; Ctrl-C loses nothing.")
        if self._reconciler:
            self._reconciler.record_outage()
        time.sleep(RECONCILE_INTERVAL_S)

    def sleep_and_reconcile(self, duration_s: float) -> None:
        """Sleep for `duration_s`, and periodically check the workers and reconcile."""
        time.sleep(duration_s)
        if time.monotonic() < self._next_check_s:
            return
        self._next_check_s = time.monotonic() + RECONCILE_INTERVAL_S
        # With no orchestrator, one lost message would block forever, so reconcile here.
        if all(node.queues for node in self.check_workers()) and not self._reconciler:
            self._reconciler = Reconciler(self._intake.store, self._app, self._intake.settings)
        if self._reconciler:
            with suppress(*TRANSIENT_DATABASE_ERRORS, *TRANSIENT_BROKER_ERRORS):
                self._reconciler.reconcile_jobs()

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            self._log_warning(warning)
