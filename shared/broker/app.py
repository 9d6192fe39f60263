"""The Celery app, and publishing steps to their queues. Messages carry photograph ids only."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from celery import Celery
from kombu import Connection, Exchange, Queue

from opticdisc.shared.broker.connection import (
    TRANSIENT_BROKER_ERRORS,
    TRANSPORT_OPTIONS,
    BrokerTlsError,
    connect_to_redis,
    find_tls_error,
    get_tls_options,
    validate_broker_url,
)
from opticdisc.shared.broker.steps import MAX_BATCH_SIZE, STEPS, Step, group_into_batches
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.timeout import WALL_TIME_FACTOR

log = logging.getLogger(__name__)


class _BrokerConnection(Connection):
    def ensure_connection(
        self, errback: Callable[..., None] | None = None, *args: Any, **options: Any
    ) -> Any:
        def on_error(error: Exception, interval_s: float) -> None:
            # Celery's own log line gives only the class of the error.
            if tls_error := find_tls_error(self, error):
                log.error("TLS connection failed", extra={"cause": str(tls_error)})
            if errback:
                errback(error, interval_s)

        # Kombu backs off to 30 s between reconnections, and Celery has no setting for that.
        return super().ensure_connection(on_error, *args, **{"interval_max": 4, **options})


def get_task_name(step: str) -> str:
    return f"opticdisc.{step}"


def create_celery_app(settings: Settings) -> Celery:
    app = Celery("opticdisc", fixups=[])
    configure_app(app, settings)
    return app


def configure_app(app: Celery, settings: Settings) -> None:
    validate_broker_url(settings.broker_url)
    app.conf.update(
        broker_url=settings.broker_url,
        task_queues=[Queue(step, Exchange(step), routing_key=step) for step in STEPS],
        task_default_queue=STEPS[0],
        task_ignore_result=True,
        task_acks_late=True,
        # The store counts attempts and the reconciler republishes; the broker must not as well.
        task_reject_on_worker_lost=False,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0, "interval_step": 0},
        # The worker's heartbeat kills a task that times out. This is the fallback if it stops.
        task_time_limit=WALL_TIME_FACTOR * settings.step_time_limit_s,
        # A spawned process, or one on a busy machine, needs more than Celery's 4 s to start.
        worker_proc_alive_timeout=120,
        # Otherwise tasks are hidden until Flower enables events.
        worker_send_task_events=True,
        worker_prefetch_multiplier=1,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # Retry while Redis is full or read-only, as while it is down.
        broker_channel_error_retry=True,
        broker_transport_options=dict(TRANSPORT_OPTIONS),
        broker_use_ssl=get_tls_options(settings.broker_url),
    )
    app.amqp.Connection = _BrokerConnection


def publish_jobs(app: Celery, steps: Iterable[Step], batch_size: int = MAX_BATCH_SIZE) -> bool:
    """Publish committed steps. Return False if the broker is down; the reconciler then retries."""
    try:
        for batch in group_into_batches(steps, batch_size):
            app.send_task(
                get_task_name(batch.name),
                args=[batch.photograph_ids],
                queue=batch.name,
                priority=batch.priority,
                ignore_result=True,
            )
    except TRANSIENT_BROKER_ERRORS:
        log.warning("the broker is down; the reconciler will send these steps", exc_info=True)
        return False
    return True


def require_broker(app: Celery) -> None:
    try:
        with connect_to_redis(app.conf.broker_url):
            pass
    except BrokerTlsError:
        raise
    except TRANSIENT_BROKER_ERRORS as error:
        raise OpticDiscError(
            f"The broker at {app.connection_for_write().as_uri()} cannot be used ({error}). "
            "Start the service with `opticdisc up`, or set OPTICDISC_BROKER_URL to your Redis. "
            "`opticdisc run` needs no server."
        ) from None
