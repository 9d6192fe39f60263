"""The service's status as Prometheus metrics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from opticdisc.orchestrator.addresses import report_bind_error
from opticdisc.orchestrator.service.problems import Cause
from opticdisc.orchestrator.service.status import RECENT_PHOTOGRAPH_COUNT, read_status
from opticdisc.orchestrator.statistics import drift
from opticdisc.orchestrator.statistics.cache import BackgroundCache
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import statistics
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store, StoreChangedError

_QUEUE_METRICS = {
    "depth": ("queue_depth", "Photographs for which the step is due or running"),
    "messages": ("queue_messages", "Messages in the broker"),
    "workers": ("queue_workers", "Workers that serve the queue"),
    "processes": ("queue_processes", "Processes of those workers"),
    "oldest_wait_s": ("queue_oldest_wait_seconds", "Age of the oldest due step"),
    "oldest_live_wait_s": ("queue_oldest_live_wait_seconds", "The same, without the backlog"),
}


def _make_gauge(name: str, help_text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"opticdisc_{name}", help_text, value=value)


def _make_labelled_gauge(
    name: str, help_text: str, label: str, values: Mapping[str, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"opticdisc_{name}", help_text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _make_drift_gauge(drifts: Sequence[drift.Drift]) -> GaugeMetricFamily:
    """Only counts, since a photographer's name, or even a camera's, identifies a person."""
    help_text = "Cameras or photographers that have left their own past; `stats` names them"
    family = GaugeMetricFamily("opticdisc_drift", help_text, labels=["source", "measure"])
    for labels in product(drift.SOURCES, drift.MEASURES):
        family.add_metric(labels, sum((x.source, x.measure) == labels for x in drifts))
    return family


class StatusCollector(Collector):
    """Reads the store at each scrape, so the values cover all workers and survive restarts."""

    def __init__(self, settings: Settings) -> None:
        # A separate connection pool, since stalled periodic tasks may have exhausted theirs.
        self._store = Store(settings.database_url)
        self._settings = settings
        self._drifts = BackgroundCache(
            lambda: drift.find_drifts(statistics.iter_photographs(self._store, labelled_only=True))
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            self._store.verify_identity()
            status = read_status(self._store, self._settings)
            drifts = self._drifts.get_value()
        except (*TRANSIENT_DATABASE_ERRORS, StoreChangedError):
            status = None
        yield _make_gauge("store_up", "1 if the store answers", status is not None)
        yield _make_gauge(
            "healthy", "1 if `status` finds no problem", bool(status and not status.problems)
        )
        causes = status.causes if status else [Cause.STORE]
        is_present = {cause.value: float(cause in causes) for cause in Cause}
        yield _make_labelled_gauge(
            "problem", "1 while `status` finds such a problem", "cause", is_present
        )
        if status is None:
            return
        yield _make_gauge("broker_up", "1 if the broker answers", status.broker_up)
        yield _make_labelled_gauge(
            "photographs", "Photographs and refused files", "status", status.counts
        )
        for field, (name, help_text) in _QUEUE_METRICS.items():
            values = {step: getattr(queue, field) for step, queue in status.queues.items()}
            yield _make_labelled_gauge(name, help_text, "queue", values)
        yield _make_labelled_gauge(
            "failures", "Failed photographs and files", "cause", status.failures
        )
        method_failures = {
            name: sum(counts.values()) for name, counts in status.method_failures.items()
        }
        yield _make_labelled_gauge(
            "method_failures", "Photographs on which it failed", "method", method_failures
        )
        help_prefix = f"Share of the newest {RECENT_PHOTOGRAPH_COUNT} photographs"
        yield _make_labelled_gauge(
            "method_share", f"{help_prefix} that it won", "method", status.method_shares
        )
        yield _make_gauge("review_share", f"{help_prefix} that are in review", status.review_share)
        yield _make_drift_gauge(drifts)
        undelivered = {name: backlog.results for name, backlog in status.undelivered.items()}
        yield _make_labelled_gauge(
            "undelivered", "Results not yet sent", "destination", undelivered
        )


def serve_metrics(settings: Settings, *, host: str, port: int) -> None:
    """Serve in a daemon thread."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(settings))
    with report_bind_error(host, port, "--metrics-port"):
        start_http_server(port, host, registry)
