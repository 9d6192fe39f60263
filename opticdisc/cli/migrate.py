"""`opticdisc migrate`: upgrading the store."""

import typer

from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import get_schema_revision, open_store


def migrate() -> None:
    """Upgrade the store, queued work included.

    Stop the service and back the store up first.

    Example: opticdisc migrate
    """
    with open_store(load_settings().database_url, upgrade=True) as store:
        typer.echo(f"The store is up to date, at revision {get_schema_revision(store)}.")
