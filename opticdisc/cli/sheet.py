"""`opticdisc sheet`: a one-page report on a patient."""

from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, open_selected_store
from opticdisc.orchestrator.export.patient_report import render_patient_report
from opticdisc.orchestrator.screening.history import load_patient_history
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import audit_log, policies
from opticdisc.shared.store.audit_log import AuditEvent


def sheet(
    patient: Annotated[str, typer.Argument(metavar="PATIENT", help="The id in patients.csv.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")],
    run_directory: RunDirectory = None,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Use the pseudonym of `export --anonymous`.")
    ] = False,
) -> None:
    """Write a patient's action, eyes and trend on one A4 page, to print or to hand on.

    Example: opticdisc sheet 0012345 --out sheet.html --run results/
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise OpticDiscError(
            "The sheet is a web page, so end --out in .html. For a PDF, print it from a browser."
        )
    with open_selected_store(run_directory) as store:
        history = load_patient_history(store, policies.get_active_policy(store), patient)
        html = render_patient_report(store, history, anonymous=anonymous)
        audit_log.record_command(store, AuditEvent.DOWNLOAD, "sheet", patient_id=history.patient_id)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(html, "utf-8")
    typer.echo(
        f"Action: {history.recommendation.action}. {history.recommendation.reason}\nSheet: {out}"
    )
