"""The periodic tasks of the directory watchers, the DICOM receiver and the DICOM clients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from opticdisc.orchestrator.addresses import LOOPBACK
from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.watcher import Watcher
from opticdisc.orchestrator.pacs.client import Client
from opticdisc.orchestrator.pacs.commitment import CommitmentService
from opticdisc.orchestrator.pacs.delivery import Delivery
from opticdisc.orchestrator.pacs.peers import (
    DEFAULT_AE_TITLE,
    AllowedCaller,
    Destination,
    TlsConfig,
    validate_ae_title,
)
from opticdisc.orchestrator.pacs.prefetch import Prefetcher
from opticdisc.orchestrator.pacs.receiver import Receiver
from opticdisc.orchestrator.pacs.retrieval import RESPONSE_TIMEOUT_S
from opticdisc.orchestrator.pacs.storage import ObjectStorage
from opticdisc.orchestrator.service.periodic_tasks import PeriodicTask
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import Store

_POLL_INTERVAL_S = 1.0


@dataclass(frozen=True, kw_only=True)
class PacsOptions:
    """The options of the same names; `opticdisc.cli.options.pacs` explains them."""

    watch: Sequence[Path] | None = None
    name_pattern: str | None = None
    manifest: Path | None = None
    dicom_port: int | None = None
    dicom_host: str = LOOPBACK
    ae_title: str = DEFAULT_AE_TITLE
    allow: Sequence[str] | None = None
    send_to: Sequence[str] | None = None
    send_since: datetime | None = None
    commit_to: Sequence[str] | None = None
    pull_from: Sequence[str] | None = None
    review_wait_hours: float = 24.0
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    tls_authority: Path | None = None


@contextmanager
def open_pacs_tasks(
    options: PacsOptions,
    store: Store,
    settings: Settings,
    publish_steps: Callable[[Sequence[Step]], object],
) -> Iterator[list[PeriodicTask]]:
    """Validate `options` and yield the tasks. The receiver listens until the block exits."""
    tasks = []
    has_metadata = options.name_pattern or options.manifest
    directories = walker.resolve_input_paths(options.watch or ())
    for number, directory in enumerate(directories, 1):
        resolver = (
            MetadataResolver(options.name_pattern, options.manifest, directories)
            if has_metadata
            else None
        )
        watcher = Watcher(directory, Intake(store, settings, resolver), publish_steps)
        name = f"watch folder {number}" if len(directories) > 1 else "watch"
        tasks.append(_create_watch_task(name, watcher))

    tls = TlsConfig(
        certificate=options.tls_certificate, key=options.tls_key, authority=options.tls_authority
    )
    ae_title = validate_ae_title(options.ae_title)
    destinations, sources = _parse_nodes(options.send_to), _parse_nodes(options.pull_from)
    requesters = [*sources, *destinations, *_parse_nodes(options.commit_to)]
    tasks += [_create_delivery_task(node, options, store, tls) for node in destinations]
    for node in sources:
        client, can_move = Client(node, ae_title, tls, RESPONSE_TIMEOUT_S), bool(options.dicom_port)
        prefetcher = Prefetcher(client, Intake(store, settings), publish_steps, can_move=can_move)
        tasks.append(_create_pull_task(node, prefetcher))
    if options.dicom_port is None:
        yield tasks
        return

    if options.tls_key and not options.tls_certificate:
        raise OpticDiscError("--tls-key needs its certificate. Add --tls-certificate.")
    commitment = CommitmentService(store, [Client(node, ae_title, tls) for node in requesters])
    receiver = Receiver(
        ObjectStorage(Intake(store, settings), publish_steps),
        host=options.dicom_host,
        port=options.dicom_port,
        ae_title=ae_title,
        callers=[AllowedCaller.parse(text) for text in options.allow or ()],
        tls=tls,
        commitment=commitment,
    )
    tasks += [
        PeriodicTask(name="receive", run_once=receiver.check_health, interval_s=_POLL_INTERVAL_S),
        PeriodicTask(
            name="storage commitment",
            run_once=commitment.send_reports,
            interval_s=_POLL_INTERVAL_S / 4,
            blocked_on="the requester, or for the store",
        ),
    ]
    receiver.start()
    try:
        yield tasks
    finally:
        receiver.shutdown()


def _parse_nodes(texts: Sequence[str] | None) -> list[Destination]:
    nodes = [Destination.parse(text) for text in texts or ()]
    if len({node.ae_title for node in nodes}) < len(nodes):
        raise OpticDiscError("Two destinations have one AE title. Give each its own.")
    return nodes


def _create_pull_task(source: Destination, prefetcher: Prefetcher) -> PeriodicTask:
    return PeriodicTask(
        name=f"pull from {source.ae_title}",
        run_once=prefetcher.retrieve_earlier_visits,
        interval_s=_POLL_INTERVAL_S,
        get_progress_time_s=lambda: prefetcher.progress_time_s,
        blocked_on="the PACS, or for the store",
    )


def _create_watch_task(name: str, watcher: Watcher) -> PeriodicTask:
    return PeriodicTask(
        name=name,
        run_once=watcher.poll_directory,
        interval_s=_POLL_INTERVAL_S,
        get_progress_time_s=lambda: watcher.advanced_at_s,
        blocked_on="the watched folder's disk or share, or for the store",
    )


def _create_delivery_task(
    destination: Destination, options: PacsOptions, store: Store, tls: TlsConfig
) -> PeriodicTask:
    review_wait_s = options.review_wait_hours * 3600
    since = options.send_since.timestamp() if options.send_since else None
    delivery = Delivery(store, destination, options.ae_title, tls, review_wait_s, since)
    return PeriodicTask(
        name=f"deliver to {destination.ae_title}",
        run_once=delivery.deliver_results,
        interval_s=_POLL_INTERVAL_S,
        get_progress_time_s=lambda: delivery.progress_time_s,
        blocked_on="the destination, or for the store",
    )
