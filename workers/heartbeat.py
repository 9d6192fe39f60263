"""The heartbeat that a worker's main process sends every two seconds while it consumes tasks."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil
from celery import Celery, signals
from celery.worker import state

from opticdisc.shared.broker import heartbeats
from opticdisc.shared.timeout import JobWatchdog
from opticdisc.workers.models import ModelError

log = logging.getLogger(__name__)


class Heartbeat:
    """Kills tasks that time out, and reports the others as active, however slow they are."""

    def __init__(
        self,
        app: Celery,
        worker: heartbeats.NodeStatus,
        time_limit_s: float,
        check_models: Callable[[], None],
    ) -> None:
        self._app, self._worker, self._time_limit_s = app, worker, time_limit_s
        self._check_models = check_models
        self._watchdogs: dict[str, JobWatchdog] = {}

    def connect_signals(self) -> None:
        """Call before the worker starts."""
        for signal in (signals.worker_ready, signals.heartbeat_sent):
            signal.connect(lambda **_: self._send_heartbeat(), weak=False)
        signals.worker_shutdown.connect(
            lambda **_: heartbeats.deregister_node(self._app, self._worker), weak=False
        )

    def _send_heartbeat(self) -> None:
        active_jobs: dict[str, list[int]] = {}
        previous, self._watchdogs = self._watchdogs, {}
        for request in [request for request in tuple(state.active_requests) if request.worker_pid]:
            step, (photograph_ids,) = request.name.rpartition(".")[2], request.args
            watchdog = previous.get(request.id) or JobWatchdog(
                request.worker_pid, self._time_limit_s
            )
            self._watchdogs[request.id] = watchdog
            if watchdog.has_timed_out():
                log.error("overran", extra={"step": step, "photograph_ids": photograph_ids})
                with suppress(psutil.Error):
                    psutil.Process(request.worker_pid).kill()
            elif psutil.pid_exists(request.worker_pid):
                active_jobs.setdefault(step, []).extend(photograph_ids)
        heartbeats.publish_heartbeat(self._app, replace(self._worker, active_jobs=active_jobs))
        try:
            self._check_models()
        except ModelError as error:
            heartbeats.report_fault(self._app, self._worker.name, str(error))
