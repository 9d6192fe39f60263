"""`opticdisc flower`: monitoring the queues."""

import os
from typing import Annotated

import typer

from opticdisc.cli.options.ports import FLOWER_PORT, create_port_option
from opticdisc.orchestrator.addresses import LOOPBACK
from opticdisc.orchestrator.service.flower import serve_flower
from opticdisc.shared.broker.app import create_celery_app
from opticdisc.shared.logs import configure_logging
from opticdisc.shared.settings import load_settings


def flower(
    port: Annotated[int, create_port_option("The port to listen on.")] = FLOWER_PORT,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            envvar="OPTICDISC_FLOWER_HOST",
            help="Any but loopback needs OPTICDISC_FLOWER_LOGIN=user:password.",
        ),
    ] = LOOPBACK,
) -> None:
    """Show the queues, workers and tasks in Flower.

    Example: opticdisc flower --port 5555
    """
    configure_logging()
    credentials = os.environ.get("OPTICDISC_FLOWER_LOGIN")
    serve_flower(create_celery_app(load_settings()), host=host, port=port, login=credentials)
