"""`opticdisc forget`: permanent erasure of a patient or of old photographs."""

from datetime import datetime
from typing import Annotated

import typer

from opticdisc.cli.options.stores import (
    DATE_OPTION_SETTINGS,
    RunDirectory,
    dispatch_and_refresh,
    open_selected_store,
)
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.records import FILE_COLUMNS, MAX_ROWS, get_file_cells, print_table
from opticdisc.orchestrator.intake.own_output import EXPORT_INDEX_NAME
from opticdisc.orchestrator.review import erasure
from opticdisc.orchestrator.review.lookup import resolve_patient_id
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.shared.store import patients
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.erasure import (
    ErasureSelection,
    erase_patient_data,
    iter_assigned_files,
    select_older_than,
    vacuum_database,
)


def forget(
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="Everything of this patient.")
    ] = None,
    before: Annotated[
        datetime | None,
        typer.Option(
            help="Everything taken, or if undated arrived, before this day.", **DATE_OPTION_SETTINGS
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    run_directory: RunDirectory = None,
) -> None:
    """Remove a patient, or all that is older than a date, from the store for good.

    Pixels, results and paths all go. The same files are never taken in again.

    Example: opticdisc forget --patient 0012345
    """
    patient = patient and patient.strip()
    if bool(patient) == bool(before):
        raise OpticDiscError("Give either --patient ID or --before YYYY-MM-DD.")
    with open_selected_store(run_directory) as store:
        if before:
            plan = select_older_than(store, before.date())
        else:
            plan = _plan_patient_erasure(store, resolve_patient_id(store, patient or ""))
        _print_erasure_plan(store, plan)
        description = format_count(len(plan.photograph_ids), "photograph")
        if plan.file_ids:
            description += f" and {format_count(len(plan.file_ids), 'refused file')}"
        is_empty = not (plan.photograph_ids or plan.file_ids or plan.patient_id)
        if not (is_empty or yes):
            typer.confirm(f"Remove {description} for good?", abort=True)
        if yes or not is_empty:
            if run_directory and not path_exists(run_directory / EXPORT_INDEX_NAME):
                # If results.csv is missing too, only the store can still name the images.
                dispatch_and_refresh(store, run_directory)
            erase_patient_data(store, plan)
        # With --yes, vacuum even if nothing matched: an earlier `forget` may have been interrupted
        # before this step.
        is_vacuumed = (is_empty and not yes) or vacuum_database(store)
        dispatch_and_refresh(store, run_directory)
    if not is_vacuumed:
        raise OpticDiscError(
            f"Removed {description}, but a reader keeps a copy in the store's write-ahead log. "
            "Run the command again with --yes."
        )
    if is_empty and patient:
        raise OpticDiscError("The store has no such patient. Give the id as results.csv has it.")
    typer.echo(f"Removed {description}. Copies in earlier exports, backups and the PACS remain.")


def _plan_patient_erasure(store: Store, patient_id: str) -> ErasureSelection:
    """Return the erasure plan, and print the related records that it excludes."""
    with store.read() as connection:
        for namesake in patients.list_homonym_ids(connection, patient_id):
            typer.echo(f"{namesake!r} has this id from another issuer, and is not removed.")
    patient_records = erasure.plan_patient_erasure(store, patient_id)
    if patient_records.retained_files:
        typer.echo(
            "These stay, with their paths. If one is this patient's, say so with `opticdisc "
            "correct`, and forget the patient again."
        )
        rows = [(*get_file_cells(file), reason) for file, reason in patient_records.retained_files]
        print_table((*FILE_COLUMNS, "why"), rows)
    return patient_records.selection


def _print_erasure_plan(store: Store, plan: ErasureSelection) -> None:
    photograph_ids, file_ids = set(plan.photograph_ids), set(plan.file_ids)
    files = [
        file
        for file in iter_assigned_files(store)
        if file.photograph_id in photograph_ids or file.id in file_ids
    ]
    if files:
        typer.echo("To be removed:")
        print_table(FILE_COLUMNS, [get_file_cells(file) for file in files[:MAX_ROWS]], len(files))
