"""`opticdisc status`: the health of the service."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from opticdisc.cli.output.status import format_status
from opticdisc.orchestrator.service.problems import Cause
from opticdisc.orchestrator.service.status import read_status
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import (
    TRANSIENT_DATABASE_ERRORS,
    describe_database_error,
    open_store,
)


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show counts, queues, workers and failures.

    The exit code is 0 if the service is healthy and 1 if not, for health checks.

    Example: opticdisc status --json
    """
    settings = load_settings()
    try:
        if settings.database_url == settings.default_database_url and not path_exists(
            settings.home
        ):
            raise OpticDiscError(
                "No service has run here. Start one with `opticdisc up`, or name yours with "
                "OPTICDISC_DATABASE_URL and OPTICDISC_BROKER_URL."
            )
        with open_store(settings.database_url, create=False) as store:
            service_status = read_status(store, settings)
    except (OpticDiscError, *TRANSIENT_DATABASE_ERRORS) as error:
        if as_json:
            problem = (
                str(error) if isinstance(error, OpticDiscError) else describe_database_error(error)
            )
            error_payload = {"healthy": False, "problems": [problem], "causes": [Cause.STORE]}
            typer.echo(json.dumps(error_payload, indent=2))
        raise
    payload = {"healthy": not service_status.problems, **asdict(service_status)}
    typer.echo(json.dumps(payload, indent=2) if as_json else format_status(service_status))
    raise typer.Exit(1 if service_status.problems else 0)
