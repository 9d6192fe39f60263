"""The long-running orchestrator."""

import logging
import os
import socket
import time
from contextlib import ExitStack
from functools import partial

from opticdisc.orchestrator.pacs.peers import Destination
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.orchestrator.service import retention
from opticdisc.orchestrator.service.metrics import serve_metrics
from opticdisc.orchestrator.service.pacs_tasks import PacsOptions, open_pacs_tasks
from opticdisc.orchestrator.service.periodic_tasks import PeriodicTask, run_periodic_tasks
from opticdisc.orchestrator.service.reconciler import RECONCILE_INTERVAL_S, Reconciler
from opticdisc.shared.broker import heartbeats
from opticdisc.shared.broker.app import create_celery_app, publish_jobs
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store, open_store
from opticdisc.shared.store.job_queue import mark_orchestrator_expected

log = logging.getLogger(__name__)


def run_orchestrator(
    settings: Settings, options: PacsOptions, *, metrics_host: str, metrics_port: int | None
) -> None:
    app = create_celery_app(settings)
    with ExitStack() as stack:
        reconciler = Reconciler(stack.enter_context(Store(settings.database_url)), app, settings)
        store = stack.enter_context(_wait_for_store(settings, reconciler))
        expire_originals = partial(
            retention.delete_expired_originals, store, settings.keep_bytes_days
        )
        refresh_summaries = partial(SummaryRefresher(store).refresh_summaries, timeout_s=2)
        tasks = [
            PeriodicTask(
                name="reconciler",
                run_once=reconciler.reconcile_jobs,
                interval_s=RECONCILE_INTERVAL_S,
            ),
            PeriodicTask(name="retention", run_once=expire_originals, interval_s=600),
            PeriodicTask(name="lists", run_once=refresh_summaries, interval_s=2),
            *stack.enter_context(
                open_pacs_tasks(options, store, settings, partial(publish_jobs, app))
            ),
        ]

        def get_node_status() -> heartbeats.NodeStatus:
            faults = {task.name: task.get_fault(settings.stall_after_s) for task in tasks}
            return heartbeats.NodeStatus(
                name=f"orchestrator-{os.getpid()}@{socket.gethostname()}",
                faults={name: cause for name, cause in faults.items() if cause},
                destinations=[Destination.parse(text).ae_title for text in options.send_to or ()],
            )

        def send_heartbeat() -> None:
            heartbeats.publish_heartbeat(app, get_node_status())

        tasks.append(PeriodicTask(name="presence", run_once=send_heartbeat, interval_s=2))
        # Started last, because `up` treats a response on this port as a successful start-up.
        if metrics_port is not None:
            serve_metrics(settings, host=metrics_host, port=metrics_port)
        mark_orchestrator_expected(store)
        run_periodic_tasks(tasks)
        heartbeats.deregister_node(app, get_node_status())


def _wait_for_store(settings: Settings, reconciler: Reconciler) -> Store:
    while True:
        try:
            return open_store(settings.database_url)
        except TRANSIENT_DATABASE_ERRORS:
            log.warning("waiting for the store; `opticdisc status` says why", exc_info=True)
            reconciler.record_outage()
            time.sleep(RECONCILE_INTERVAL_S)
