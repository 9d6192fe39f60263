"""The options that name photographs, their patients and the output directory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opticdisc.cli.output.plurals import format_count

if TYPE_CHECKING:
    from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
    from opticdisc.orchestrator.intake.manifest import MetadataResolver


Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Photographs, or folders.")]

OutputDirectory = Annotated[
    Path, typer.Option(metavar="DIR", help="Where to write.", file_okay=False)
]

Cups = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Cup masks with the photographs' relative paths and stems."),
]

NamePattern = Annotated[
    str | None,
    typer.Option(
        metavar="REGEX", help="Reads the groups patient, eye and date from each file's name."
    ),
]

Manifest = Annotated[
    Path | None,
    typer.Option(metavar="CSV", help="A table with the columns file, patient_id, eye and date."),
]

Jobs = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Processes to use. [default: every usable core]"),
]


def open_input(
    paths: list[Path],
    cups: Path | None,
    name_pattern: str | None,
    manifest: Path | None,
    files_from: Path | None = None,
) -> tuple[DirectoryIntake, MetadataResolver]:
    # Imported here, so that `--help` does not load NumPy and SQLAlchemy.
    from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
    from opticdisc.orchestrator.intake.manifest import MetadataResolver
    from opticdisc.orchestrator.intake.path_list import read_path_list

    files = DirectoryIntake(
        paths,
        listed_paths=read_path_list(files_from) if files_from else (),
        cups_directory=cups,
        excluded_paths=[path for path in (manifest, files_from) if path],
    )
    return files, MetadataResolver(name_pattern, manifest, files.paths)


def print_skipped_inputs(files: DirectoryIntake) -> None:
    if count := files.erased_file_count:
        typer.echo(f"Left out {format_count(count, 'file')} that `opticdisc forget` removed.")
    if masks := files.cups.list_unmatched_masks() if files.cups else []:
        typer.echo(
            f"{format_count(len(masks), 'cup mask')} matched no photograph, such as {masks[0]}."
        )
