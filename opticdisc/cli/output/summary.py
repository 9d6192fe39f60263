"""The summary that `run`, `submit` and `export` print at the end."""

from pathlib import Path

import typer

from opticdisc.cli.output.plurals import format_count
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.screening.actions import ACTIONS, UNDER_CARE
from opticdisc.shared.domain.statuses import PENDING, STATUSES
from opticdisc.shared.paths import path_exists

_MAX_REASONS = 3
_OUTPUT_NAMES = {
    "Table": "results.csv",
    "Per eye": "eyes.csv",
    "Visits": "visits.csv",
    "Patients": "patients.csv",
    "Report": "report.html",
    "Pictures": "overlays",
}


def print_summary(summary: Summary, *, expects_patients: bool = False) -> None:
    """`expects_patients` is true if a manifest or a name pattern was given."""
    typer.echo(format_count(summary.statuses.total(), "file"))
    for status in (*STATUSES, PENDING):
        if not summary.statuses[status]:
            continue
        typer.echo(f"{summary.statuses[status]:>9,} {status}")
        reasons = [
            (reason, count)
            for (reason_status, reason), count in summary.reasons.most_common()
            if reason_status == status
        ]
        for reason, count in reasons[:_MAX_REASONS]:
            typer.echo(f"{count:>15,}: {reason}")
        if other_count := sum(count for _, count in reasons[_MAX_REASONS:]):
            typer.echo(f"{other_count:>15,}: other causes")
    if summary.actions:
        typer.echo(format_count(summary.actions.total(), "patient"))
        for action in (x for x in ACTIONS if x != UNDER_CARE or summary.actions[x]):
            typer.echo(f"{summary.actions[action]:>9,} {action}")
    if summary.without_patient_count and not expects_patients:
        typer.echo(
            f"No patient is known for {format_count(summary.without_patient_count, 'photograph')}, "
            "so they are on no referral list. Name the patients with --manifest names.csv, or with "
            "--name-pattern '(?P<patient>[^_/]+)_(?P<eye>[^_.]+)' for names such as 0042_left.jpg."
        )
    if expects_patients and summary.without_patient_count:
        typer.echo(
            f"No patient is known for {format_count(summary.without_patient_count, 'photograph')}. "
            "Check that --manifest or --name-pattern fits the files' names."
        )
    if summary.mixed_versions:
        typer.echo(
            f"These results mix model versions ({', '.join(summary.mixed_versions)}), and a change "
            "of model can look like a change in the eye. `opticdisc reprocess` brings a method "
            "up to date."
        )


def print_output_paths(output_directory: Path) -> None:
    for label, name in _OUTPUT_NAMES.items():
        if path_exists(output_directory / name):
            typer.echo(f"{label + ':':<10}{output_directory / name}")
