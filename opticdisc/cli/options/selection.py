"""The options that filter photographs by arrival date and source."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.stores import DATE_OPTION_SETTINGS
from opticdisc.orchestrator.intake.incoming import SOURCES, to_storable_text
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import files
from opticdisc.shared.store.bulk import Selection
from opticdisc.shared.store.database import Store

Since = Annotated[
    datetime | None,
    typer.Option(**DATE_OPTION_SETTINGS, help="Only what arrived on this day or later."),
]
Until = Annotated[
    datetime | None,
    typer.Option(**DATE_OPTION_SETTINGS, help="Only what arrived on this day or earlier."),
]
Sources = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Only what came by run, submit, watch, dicom or upload, or from this folder or AE "
        "title. May be repeated.",
    ),
]
_VALID_YEARS = range(1971, 3000)


def build_selection(
    store: Store, since: datetime | None, until: datetime | None, sources: list[str] | None
) -> Selection:
    """`since` and `until` are dates in the local time zone."""
    if invalid_dates := [date for date in (since, until) if date and date.year not in _VALID_YEARS]:
        raise OpticDiscError(
            f"Nothing arrives in the year {invalid_dates[0].year}. Check the date."
        )
    if since and until and since > until:
        raise OpticDiscError("--since is later than --until. Swap them.")
    return Selection(
        arrived_from=since.timestamp() if since else None,
        arrived_before=(until + timedelta(days=1)).timestamp() if until else None,
        sources=tuple(name.lower() for name in sources or () if name.lower() in SOURCES),
        origins=tuple(
            _resolve_origin(store, name) for name in sources or () if name.lower() not in SOURCES
        ),
    )


def _resolve_origin(store: Store, name: str) -> str:

    spellings = [to_storable_text(text) for text in (name, str(Path(name).resolve()))]
    if origin := files.find_known_origin(store, spellings):
        return origin
    raise OpticDiscError(
        f"--source: nothing came from {name!r}. Give one of {', '.join(SOURCES)}, or a folder or "
        "AE title from the column `folder` of results.csv."
    )
