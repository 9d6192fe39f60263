"""`opticdisc up`: the whole service on one machine."""

import os
from typing import Annotated

import typer

from opticdisc.cli.options import pacs
from opticdisc.cli.options.ports import (
    FLOWER_PORT,
    METRICS_PORT,
    WEB_PORT,
    create_default_port_option,
)
from opticdisc.orchestrator.addresses import choose_port
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings


def up(
    watch: pacs.Watch = None,
    name_pattern: pacs.NamePattern = None,
    manifest: pacs.Manifest = None,
    dicom_port: pacs.DicomPort = None,
    send_to: pacs.SendTo = None,
    pull_from: pacs.PullFrom = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Worker processes. Default: one a core.")
    ] = None,
    web_port: Annotated[int | None, create_default_port_option("the review page", WEB_PORT)] = None,
    flower_port: Annotated[int | None, create_default_port_option("Flower", FLOWER_PORT)] = None,
    metrics_port: Annotated[
        int | None, create_default_port_option("the metrics", METRICS_PORT)
    ] = None,
) -> None:
    """Run the whole service on this machine.

    Starts the orchestrator, workers, Flower and the review page, and restarts what dies. They use
    SQLite and a private Redis in ~/.opticdisc (OPTICDISC_HOME), unless OPTICDISC_DATABASE_URL and
    OPTICDISC_BROKER_URL are set. The environment variables of `orchestrate` apply too.

    Example: opticdisc up --watch /mnt/pacs-export
    """
    if os.name != "posix":
        raise OpticDiscError(
            "`up` needs Linux or macOS. Use `opticdisc run`, or deploy/compose.yaml."
        )
    # Imported after that check, since it needs fcntl and supervisor.
    from opticdisc.local.service import Ports, run_service

    forwarded_options = [
        *(("--watch", directory) for directory in watch or ()),
        *(("--send-to", node) for node in send_to or ()),
        *(("--pull-from", node) for node in pull_from or ()),
        ("--name-pattern", name_pattern),
        ("--manifest", manifest),
        ("--dicom-port", dicom_port),
    ]
    run_service(
        load_settings(),
        Ports(
            web=choose_port(web_port, WEB_PORT, "--web-port"),
            flower=choose_port(flower_port, FLOWER_PORT, "--flower-port"),
            metrics=choose_port(metrics_port, METRICS_PORT, "--metrics-port"),
        ),
        worker_options=[f"--concurrency={concurrency}"] if concurrency else [],
        orchestrator_options=[f"{option}={value}" for option, value in forwarded_options if value],
        log_message=typer.echo,
    )
