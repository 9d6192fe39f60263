"""`opticdisc audit`: exporting the audit log."""

import csv
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, open_store_without_refresh
from opticdisc.orchestrator.export.audit_csv import AUDIT_COLUMNS, iter_audit_rows
from opticdisc.orchestrator.review.lookup import resolve_patient_id
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.spreadsheet import escape_formula
from opticdisc.shared.store import audit_log
from opticdisc.shared.store.audit_log import AuditEvent, AuditFilter


def audit(
    out: Annotated[
        Path, typer.Option(metavar="FILE", dir_okay=False, help="The CSV file to write.")
    ],
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this patient's entries.")
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this user's entries.")
    ] = None,
    run_directory: RunDirectory = None,
) -> None:
    """Export the audit log: who viewed or changed what, and when.

    Example: opticdisc audit --out audit.csv --run results/
    """
    if any(value is not None and not value.strip() for value in (patient, user)):
        raise OpticDiscError("--patient or --user is empty. Give a value, or omit the option.")
    with open_store_without_refresh(run_directory) as store:
        if store.path and out.resolve() == store.path.resolve():
            raise OpticDiscError(f"--out {out} is the store itself. Give a CSV file.")
        filters = AuditFilter(resolve_patient_id(store, patient or ""), (user or "").strip())
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(mode=0o600)
        row_count = 0
        with out.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(AUDIT_COLUMNS)
            for row in iter_audit_rows(store, filters):
                writer.writerow(escape_formula(row[column]) for column in AUDIT_COLUMNS)
                row_count += 1
        audit_log.record_command(store, AuditEvent.DOWNLOAD, "audit", patient_id=filters.patient_id)
    typer.echo(f"Wrote {row_count:,} {'entry' if row_count == 1 else 'entries'} to {out}.")
