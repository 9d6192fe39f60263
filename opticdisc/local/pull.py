"""Retrieving a list of studies into the service's store, or into an output directory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opticdisc.local.export import write_results
from opticdisc.local.output_directory import lock_directories, mark_stale, open_directory_store
from opticdisc.local.progress import show_progress
from opticdisc.local.runner import Runner
from opticdisc.local.submit import Submitter
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.pacs.client import Client
from opticdisc.orchestrator.pacs.peers import AllowedCaller, TlsConfig
from opticdisc.orchestrator.pacs.query import Study
from opticdisc.orchestrator.pacs.receiver import Receiver
from opticdisc.orchestrator.pacs.retrieval import RetrievalCounts, Retriever
from opticdisc.orchestrator.pacs.storage import ObjectStorage
from opticdisc.shared.broker.app import create_celery_app, publish_jobs, require_broker
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue
from opticdisc.shared.store.database import open_store

_CAPACITY_POLL_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Pull:
    settings: Settings
    client: Client
    tls: TlsConfig
    studies: Sequence[Study]
    # The host and port on which to receive by C-MOVE. None prefers C-GET.
    move_address: tuple[str, int] | None
    counts: RetrievalCounts = field(default_factory=RetrievalCounts)

    def retrieve_into_service(self, log_warning: Callable[[str], None]) -> None:
        app = create_celery_app(self.settings)
        require_broker(app)
        with open_store(self.settings.database_url) as store:
            intake = Intake(store, self.settings)
            submitter, has_waited = Submitter(intake, app, log_warning), False

            def wait_for_capacity() -> None:
                nonlocal has_waited
                if not has_waited:
                    log_warning("The backlog is full. Waiting for the workers.")
                has_waited = True
                submitter.sleep_and_reconcile(_CAPACITY_POLL_INTERVAL_S)

            storage = ObjectStorage(intake, partial(publish_jobs, app))
            # The service's receiver may be the destination of a C-MOVE.
            self._retrieve_studies(storage, wait_for_capacity, can_move=True)
            submitter.check_workers()

    def retrieve_into_directory(self, directory: Path) -> Summary:
        """Also measure and export, as `run` does."""
        directory.mkdir(parents=True, exist_ok=True)
        with (
            open_directory_store(directory, create=True) as store,
            lock_directories(directory),
            Runner(store.url, self.settings) as runner,
        ):
            mark_stale(directory)
            # The runner reads the pending jobs from the store, so none is published.
            storage = ObjectStorage(Intake(store, self.settings), lambda steps: None)
            self._retrieve_studies(storage, partial(runner.run_jobs, store), can_move=False)
            pending_count = job_queue.get_backlog(store).photograph_count
            with show_progress("Measuring", pending_count) as on_progress:
                runner.run_jobs(store, on_progress=on_progress)
            return write_results(store, runner, directory).summary

    def _retrieve_studies(
        self, storage: ObjectStorage, wait_for_capacity: Callable[[], object], *, can_move: bool
    ) -> None:
        with ExitStack() as stack:
            if self.move_address:
                receiver = Receiver(
                    storage,
                    host=self.move_address[0],
                    port=self.move_address[1],
                    ae_title=self.client.ae_title,
                    callers=[AllowedCaller(ae_title=self.client.node.ae_title)],
                    tls=self.tls,
                )
                receiver.start()
                stack.callback(receiver.shutdown)
            retriever = Retriever(
                self.client,
                storage,
                wait_for_capacity,
                can_get=not self.move_address,
                can_move=can_move or bool(self.move_address),
            )
            on_progress = stack.enter_context(show_progress("Retrieving", len(self.studies)))
            for study in self.studies:
                retriever.retrieve_study(study, self.counts)
                on_progress(1)
