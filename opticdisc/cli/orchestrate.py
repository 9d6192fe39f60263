"""`opticdisc orchestrate`: ingestion, recovery and delivery."""

from typing import Annotated

import typer

from opticdisc.cli.options import pacs
from opticdisc.cli.options.ports import create_port_option
from opticdisc.orchestrator.addresses import LOOPBACK
from opticdisc.orchestrator.service import main
from opticdisc.orchestrator.service.pacs_tasks import PacsOptions
from opticdisc.shared.logs import configure_logging
from opticdisc.shared.settings import load_settings


def orchestrate(
    watch: pacs.Watch = None,
    name_pattern: pacs.NamePattern = None,
    manifest: pacs.Manifest = None,
    dicom_port: pacs.DicomPort = None,
    dicom_host: pacs.DicomHost = LOOPBACK,
    ae_title: pacs.AeTitle = "OPTICDISC",
    allow: pacs.Allow = None,
    send_to: pacs.SendTo = None,
    send_since: pacs.SendSince = None,
    commit_to: pacs.CommitTo = None,
    pull_from: pacs.PullFrom = None,
    review_wait_hours: pacs.ReviewWaitHours = 24.0,
    tls_certificate: pacs.TlsCertificate = None,
    tls_key: pacs.TlsKey = None,
    tls_authority: pacs.TlsAuthority = None,
    metrics_port: Annotated[
        int | None, create_port_option("Serve Prometheus metrics.", envvar="OPTICDISC_METRICS_PORT")
    ] = None,
    metrics_host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", envvar="OPTICDISC_METRICS_HOST", help="The metrics' address."
        ),
    ] = LOOPBACK,
) -> None:
    """Take photographs in, see that none is lost, and deliver results.

    Runs until stopped. Every service needs one, as it sends again what a crash has lost.

    Example: opticdisc orchestrate --watch /mnt/pacs-export --metrics-port 9464
    """
    configure_logging()
    options = PacsOptions(
        watch=watch,
        name_pattern=name_pattern,
        manifest=manifest,
        dicom_port=dicom_port,
        dicom_host=dicom_host,
        ae_title=ae_title,
        allow=allow,
        send_to=send_to,
        send_since=send_since,
        commit_to=commit_to,
        pull_from=pull_from,
        review_wait_hours=review_wait_hours,
        tls_certificate=tls_certificate,
        tls_key=tls_key,
        tls_authority=tls_authority,
    )
    main.run_orchestrator(
        load_settings(), options, metrics_host=metrics_host, metrics_port=metrics_port
    )
