"""The option --run, which selects an output directory's store in place of the service's.

The exporter and Celery are imported only when needed, for the start-up time of `explain`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from opticdisc.local.output_directory import is_up_to_date, lock_directories, open_directory_store
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import Store, open_store

RunDirectory = Annotated[
    Path | None,
    typer.Option("--run", metavar="DIR", help="Use this output folder of `run`, not the service."),
]
DATE_OPTION_SETTINGS: dict[str, Any] = {"metavar": "YYYY-MM-DD", "formats": ["%Y-%m-%d"]}


@contextmanager
def open_selected_store(run_directory: Path | None) -> Iterator[Store]:
    """Lock `run_directory` during the block, and refresh it afterwards, even after an error."""
    if run_directory is None:
        with open_store(load_settings().database_url, create=False) as store:
            yield store
        return
    with open_directory_store(run_directory) as store, lock_directories(run_directory):
        try:
            yield store
        # Not `finally`: Ctrl-C must return at once, and the next command refreshes the directory.
        except Exception:
            dispatch_and_refresh(store, run_directory)
            raise
        dispatch_and_refresh(store, run_directory)


def open_store_without_refresh(run_directory: Path | None) -> Store:
    """For a command that changes nothing that is exported, and so needs no lock."""
    if run_directory is None:
        return open_store(load_settings().database_url, create=False)
    return open_directory_store(run_directory)


def dispatch_and_refresh(
    store: Store, run_directory: Path | None, steps: Sequence[Step] = ()
) -> None:
    """Run `steps` and refresh `run_directory`, or publish `steps` to the service if it is None."""
    if run_directory and (steps or not is_up_to_date(store, run_directory)):
        from opticdisc.local.export import refresh_directory

        refresh_directory(store, run_directory, measure=bool(steps))
    elif steps:
        from opticdisc.shared.broker.app import create_celery_app, publish_jobs

        publish_jobs(create_celery_app(load_settings()), steps)
