"""`opticdisc merge-patients`: two ids that are one person."""

import getpass
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, dispatch_and_refresh, open_selected_store
from opticdisc.cli.output.records import print_table
from opticdisc.orchestrator.intake.incoming import to_storable_text
from opticdisc.orchestrator.review import merges
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store.database import Store


def merge_patients(
    old: Annotated[str | None, typer.Argument(metavar="[OLD]", help="The id to retire.")] = None,
    new: Annotated[str | None, typer.Argument(metavar="[NEW]", help="The id to keep.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Separate OLD from NEW again.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    run_directory: RunDirectory = None,
) -> None:
    """File all of one patient under another, or list likely merges.

    Photographs and referrals move to NEW, and so does every file that arrives later under OLD. A
    result that a PACS holds is replaced. With no ids, it lists the patients who may be one person.

    Example: opticdisc merge-patients TEMP17 0012345 --run results/
    """
    if undo and old is None:
        raise OpticDiscError("--undo needs OLD, the id that was merged.")
    if not undo and old is not None and new is None:
        raise OpticDiscError("Give both OLD and NEW, or neither to list likely merges.")
    new = to_storable_text(new or "")
    with open_selected_store(run_directory) as store:
        if old is None:
            _print_likely_merges(store)
            return
        old = to_storable_text(old)
        if undo:
            merge = merges.find_merge(store, old, new)
            if not yes:
                typer.confirm(f"Separate {merge.old_id} from {merge.new_id}?", abort=True)
            merges.undo_merge(store, old, new, getpass.getuser())
            message = f"Separated {merge.old_id} from {merge.new_id}."
        else:
            if not yes:
                typer.confirm(merges.describe_merge(store, old, new), abort=True)
            new_id = merges.merge_patients(store, old, new, getpass.getuser())
            message = f"Merged {old} into {new_id}. The same command with --undo reverses it."
        dispatch_and_refresh(store, run_directory)
    typer.echo(message)


def _print_likely_merges(store: Store) -> None:
    if likely_merges := merges.list_likely_merges(store):
        print_table(("patient", "other patient", "they have"), likely_merges)
        typer.echo("If two are one person, run `opticdisc merge-patients OLD NEW`.")
    else:
        typer.echo("No two patients have the same photograph, or the same name and birth date.")
