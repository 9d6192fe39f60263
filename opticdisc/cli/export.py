"""`opticdisc export`: writing a store's results into a directory."""

from typing import Annotated

import typer

from opticdisc.cli.options.inputs import Jobs, OutputDirectory
from opticdisc.cli.options.stores import RunDirectory
from opticdisc.cli.output.summary import print_output_paths, print_summary
from opticdisc.local.export import export_store
from opticdisc.shared.settings import load_settings


def export(
    out: OutputDirectory,
    run_directory: RunDirectory = None,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Replace paths and identifiers by pseudonyms.")
    ] = False,
    dicom: Annotated[
        bool, typer.Option("--dicom", help="Also write the results as DICOM, in DIR/dicom.")
    ] = False,
    labels: Annotated[
        bool,
        typer.Option("--labels", help="Also write graders' decisions as a set, in DIR/labels."),
    ] = False,
    jobs: Jobs = None,
) -> None:
    """Write what `run` writes, from any store.

    The store is that of OPTICDISC_DATABASE_URL. Pictures that are up to date are left alone. Once
    a folder has dicom/ or labels/, every command keeps them up to date too.

    Example: opticdisc export --out results/
    """
    result = export_store(
        load_settings(),
        out,
        run_directory,
        anonymous=anonymous,
        dicom=dicom,
        labels=labels,
        process_count=jobs,
    )
    print_summary(result.summary)
    print_output_paths(out)
    for message in result.messages:
        typer.echo(message)
