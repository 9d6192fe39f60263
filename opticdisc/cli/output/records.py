"""Tables of files and photographs, identified by path, patient, laterality and date."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import typer

from opticdisc.cli.output.cells import format_table
from opticdisc.shared.store import files, photographs
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.erasure import AssignedFile
from opticdisc.shared.store.photographs import (
    METADATA_FIELDS,
    MetadataAssertion,
    PhotographMetadata,
)

FILE_COLUMNS = ("ID", "file", "patient", "eye", "date")
MAX_ROWS = 20


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], total_count: int = 0) -> None:
    """With `total_count`, print at most `MAX_ROWS` rows and the number omitted."""
    visible_rows = rows if not total_count else rows[:MAX_ROWS]
    if visible_rows:
        typer.echo("\n".join(format_table([header, *visible_rows])))
    if total_count > len(visible_rows):
        typer.echo(f"  and {total_count - len(visible_rows):,} more")


def print_metadata_assertions(assertions: Sequence[MetadataAssertion]) -> None:
    """Print a photograph's metadata by source. A later row takes precedence."""
    rows = []
    for assertion in assertions:
        values = (getattr(assertion, name) for name in METADATA_FIELDS)
        cells = ("" if value is None else str(value or "unknown") for value in values)
        rows.append((f"{assertion.source} {assertion.author}".strip(), *cells))
    print_table(("said by", "patient", "name", "eye", "date"), rows)


def format_change(before: str, after: str) -> str:
    return before if before == after else f"{before or 'none'} -> {after or 'none'}"


def get_metadata_cells(metadata: PhotographMetadata | AssignedFile) -> tuple[str, str, str]:
    return (
        metadata.patient_id or "unknown",
        metadata.eye or "unknown",
        str(metadata.acquisition_date or "undated"),
    )


def get_file_cells(file: AssignedFile) -> tuple[str, ...]:
    id_cell = f"id:{file.photograph_id}" if file.photograph_id else ""
    return (id_cell, str(PurePosixPath(file.origin, file.path)), *get_metadata_cells(file))


def get_photograph_cells(store: Store, photograph_id: int) -> tuple[str, ...]:
    with store.read() as connection:
        metadata = photographs.get_metadata(connection, photograph_id)
    cells = get_metadata_cells(metadata) if metadata else ("", "", "")
    return (f"id:{photograph_id}", files.get_first_path(store, photograph_id), *cells)
