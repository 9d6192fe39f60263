"""`opticdisc settle`: resolving a conflict between two files with one SOP Instance UID."""

import getpass
from enum import StrEnum
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, dispatch_and_refresh, open_selected_store
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.records import FILE_COLUMNS, get_photograph_cells, print_table
from opticdisc.orchestrator.review import corrections
from opticdisc.orchestrator.review.lookup import find_photograph_id
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import photographs
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.photographs import Conflict


class KeepChoice(StrEnum):
    FIRST = "first"
    LATER = "later"
    BOTH = "both"


def settle(
    photograph: Annotated[
        str | None, typer.Argument(metavar="[FILE_OR_ID]", help="The later of the two.")
    ] = None,
    keep: Annotated[KeepChoice | None, typer.Option(help="Which of the two to measure.")] = None,
    run_directory: RunDirectory = None,
) -> None:
    """List or settle conflicts: two files with one SOP Instance UID that differ.

    The one that is not kept is set aside, and its result is withdrawn from the PACS.

    Example: opticdisc settle id:42 --keep later
    """
    if (photograph is None) != (keep is None):
        raise OpticDiscError("Give both a photograph and --keep, or neither to list the conflicts.")
    with open_selected_store(run_directory) as store:
        if photograph is None or keep is None:
            _print_conflicts(store)
            return
        later_id = find_photograph_id(store, photograph)
        conflict, steps = corrections.resolve_conflict(
            store, later_id, keep.value, getpass.getuser()
        )
        _print_conflict(store, conflict, keep)
        dispatch_and_refresh(store, run_directory, steps)
    typer.echo("Settled." + (" The later file is queued." if steps and not run_directory else ""))


def _print_conflict(store: Store, conflict: Conflict, keep: KeepChoice | None = None) -> None:
    rows = []
    instance_ids = {KeepChoice.LATER: conflict.later_id, KeepChoice.FIRST: conflict.first_id}
    for instance, instance_id in instance_ids.items():
        resolution = keep and ("kept" if keep in (instance, KeepChoice.BOTH) else "set aside")
        rows.append((instance.value, *get_photograph_cells(store, instance_id), resolution or ""))
    print_table(("", *FILE_COLUMNS, ""), rows)


def _print_conflicts(store: Store) -> None:
    with store.read() as connection:
        conflicts = photographs.list_conflicts(connection)
    for conflict in conflicts:
        _print_conflict(store, conflict)
        typer.echo(f"  opticdisc settle id:{conflict.later_id} --keep first|later|both\n")
    typer.echo(f"{format_count(len(conflicts), 'conflict')}.")
