"""`opticdisc explain`: the reasons for a photograph's result."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, open_selected_store
from opticdisc.cli.output.cells import escape_text
from opticdisc.cli.output.explanation import format_explanation
from opticdisc.cli.output.records import print_metadata_assertions
from opticdisc.orchestrator.review.explanation import explain_result as explain_photograph
from opticdisc.orchestrator.review.explanation import write_comparison_image
from opticdisc.orchestrator.review.lookup import find_file
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import audit_log, photographs
from opticdisc.shared.store.audit_log import AuditEvent


def explain(
    photograph: Annotated[
        str, typer.Argument(metavar="FILE_OR_ID", help="A file, its path in results.csv, or id:N.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="PNG", dir_okay=False, help="The picture. [default: explain-ID.png]"),
    ] = None,
    run_directory: RunDirectory = None,
) -> None:
    """Show why a photograph has its result, with a picture of all outlines.

    Example: opticdisc explain clinic/0042.jpg --run results/
    """
    if out and out.suffix.lower() != ".png":
        raise OpticDiscError(f"The picture is a PNG. Give --out {out.with_suffix('.png')}.")
    with open_selected_store(run_directory) as store:
        file = find_file(store, photograph)
        audit_log.record_command(store, AuditEvent.VIEW, "explain", file_id=file.id)
        typer.echo(escape_text(f"File: {file.path} (by {file.source}, from {file.origin or '-'})"))
        if file.photograph_id is None:
            typer.echo(escape_text(f"Status: {file.status} ({file.reason})"))
            return
        explanation = explain_photograph(store, file.photograph_id)
        with store.read() as connection:
            assertions = photographs.list_assertions(connection, file.photograph_id)
    typer.echo(f"Photograph: id:{file.photograph_id}")
    print_metadata_assertions(assertions)
    typer.echo("\n".join(format_explanation(explanation)))
    if explanation.previews and explanation.previews.preview_jpeg:
        # In the input directory, the image would be ingested as a photograph.
        is_in_input = Path(file.origin).is_absolute() and Path.cwd().is_relative_to(file.origin)
        if out is None:
            directory = Path(tempfile.mkdtemp(prefix="opticdisc-") if is_in_input else "")
            out = directory / f"explain-{file.photograph_id}.png"
        out.parent.mkdir(parents=True, exist_ok=True)
        write_comparison_image(explanation, out)
        typer.echo(f"\nThe outlines side by side: {out}")
