"""`opticdisc correct`: a wrong patient, eye or date."""

import getpass
from typing import TYPE_CHECKING, Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, dispatch_and_refresh, open_selected_store
from opticdisc.cli.output.plurals import format_count
from opticdisc.shared.dates import DateParser
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.metadata import parse_eye, parse_patient_id, validate_dicom_text

if TYPE_CHECKING:
    from opticdisc.orchestrator.review.corrections import MetadataChange
    from opticdisc.shared.store.database import Store


def correct(
    photographs: Annotated[list[str], typer.Argument(metavar="FILE_OR_ID...")],
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Whose it is.")] = None,
    name: Annotated[
        str | None, typer.Option(metavar="FAMILY^GIVEN", help="The patient's name.")
    ] = None,
    eye: Annotated[str | None, typer.Option(metavar="L|R|unknown", help="Which eye it is.")] = None,
    date: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The day it was taken.")
    ] = None,
    run: RunDirectory = None,
) -> None:
    """Correct whose photograph it is, which eye, or its date.

    Your word outranks the file's header, a manifest and a name pattern from now on. The file itself
    is not changed. A result that a PACS holds is replaced.

    Example: opticdisc correct clinic/0042.jpg --patient 0012345 --eye R
    """
    # Imported here and below, so that `--help` does not load SQLAlchemy.
    from opticdisc.orchestrator.review import corrections
    from opticdisc.orchestrator.review.lookup import find_photograph_id
    from opticdisc.shared.store.photographs import MetadataCorrection

    try:
        eye = eye and parse_eye(eye)
    except ValueError:
        raise OpticDiscError(f"--eye is {eye!r}. Give L, R or unknown.") from None
    try:
        validate_dicom_text(name or "")
        correction = MetadataCorrection(
            patient_id=patient and parse_patient_id(patient),
            patient_name=name,
            eye=eye,
            acquisition_date=None if date is None else DateParser().parse(date),
        )
    except ValueError as error:
        message = str(error)
        raise OpticDiscError(f"{message[0].upper()}{message[1:]}.") from None
    if correction == MetadataCorrection():
        raise OpticDiscError("Nothing to correct. Give --patient, --name, --eye or --date.")
    with open_selected_store(run) as store:
        photograph_ids = sorted({find_photograph_id(store, text) for text in photographs})
        changes = corrections.correct_metadata(store, photograph_ids, correction, getpass.getuser())
        _print_changes(store, changes)
        dispatch_and_refresh(store, run)
    typer.echo(f"Corrected {format_count(len(photograph_ids), 'photograph')}.")


def _print_changes(store: Store, changes: list[MetadataChange]) -> None:
    """Print a line for every file, since a photograph's copies are corrected with it."""
    from opticdisc.cli.output.records import (
        FILE_COLUMNS,
        format_change,
        get_metadata_cells,
        print_table,
    )
    from opticdisc.shared.store import files

    rows = []
    with store.read() as connection:
        for change in changes:
            before, after = (
                (*get_metadata_cells(metadata), metadata.patient_name)
                for metadata in (change.before, change.after)
            )
            rows += [
                (
                    f"id:{change.after.id}",
                    file.path,
                    *map(format_change, before, after, strict=False),
                )
                for file in files.list_photograph_files(connection, change.after.id)
            ]
    print_table((*FILE_COLUMNS, "name"), rows)
