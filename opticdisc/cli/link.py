"""`opticdisc link`: a new link that logs in to the review page."""

import socket
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from opticdisc.orchestrator.web.session_manager import create_link_key
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import accounts, database, sessions
from opticdisc.shared.store.database import get_run_store_url, open_store

_CONNECT_TIMEOUT_S = 3


def link(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="The --out of a run. [default: the service's store]"),
    ] = None,
    log_out_all: Annotated[
        bool, typer.Option("--log-out-all", help="First end every login, and the start-up link.")
    ] = False,
) -> None:
    """Print a link that logs in to the review page.

    The link works for an hour. A browser that opens it stays logged in for 14 days. Once an
    account exists no link logs in, and this prints the page's address.

    Example: opticdisc link results/
    """
    url = load_settings().database_url if directory is None else get_run_store_url(directory)
    with open_store(url, create=False) as store:
        if log_out_all:
            sessions.delete_all_sessions(store)
        if not (address := database.get_property(store, database.WEB_ADDRESS)):
            raise OpticDiscError(
                "This store's page has not been started, or lets in only a proxy. Start it with "
                "`opticdisc web` or `opticdisc up`, or log in at the proxy."
            )
        if not _is_listening(address):
            if log_out_all:
                typer.echo("Every login has ended. The page is not running.", err=True)
                return
            raise OpticDiscError(
                f"Nothing answers at {address}, where this store's page last ran. Start it with "
                "`opticdisc web` or `opticdisc up`, or run this command where it is running."
            )
        if accounts.has_accounts(store):
            typer.echo(address)
            typer.echo("This store has accounts, so log in there by name and password.", err=True)
        else:
            typer.echo(f"{address}?token={create_link_key(store)}")


def _is_listening(address: str) -> bool:
    url = urlsplit(address)
    try:
        with socket.create_connection((url.hostname, url.port or 80), _CONNECT_TIMEOUT_S):
            return True
    except OSError:
        return False
