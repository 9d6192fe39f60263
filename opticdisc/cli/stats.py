"""`opticdisc stats`: a screening programme's volume and rates."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from opticdisc.cli.options.stores import RunDirectory, open_store_without_refresh
from opticdisc.cli.output.records import print_table
from opticdisc.orchestrator.export.csv_writer import write_table
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.orchestrator.statistics import table
from opticdisc.orchestrator.statistics.programme import compute_statistics
from opticdisc.orchestrator.statistics.rates import Rate
from opticdisc.shared.errors import OpticDiscError

Grouping = Literal["month", "site", "camera", "photographer", "grader"]
_RESERVED_NAMES = ("results.csv", "patients.csv", "visits.csv", "eyes.csv")


def stats(
    by: Annotated[Grouping, typer.Option(help="One row for each.")] = "month",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write it as CSV.")
    ] = None,
    run_directory: RunDirectory = None,
) -> None:
    """Show the volume, and the rates of retake, review and referral.

    Each rate has its 95% interval. A camera or photographer whose quality or CDRs have left their
    own past is named below the table.

    Example: opticdisc stats --by camera --run results/
    """
    if out and (out.name in _RESERVED_NAMES or out.suffix == ".db"):
        raise OpticDiscError(f"--out would overwrite a {out.name}. Use a name such as stats.csv.")
    with open_store_without_refresh(run_directory) as store:
        SummaryRefresher(store).refresh_summaries()
        statistics = compute_statistics(store)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_table(out, table.list_columns(by), table.list_rows(statistics, by))
    if records := table.get_records(statistics, by):
        headings = [by, *(x.replace("_", " ") for x in vars(next(iter(records.values()))))]
        rows = [
            [key or "not stated", *map(_format_cell, vars(record).values())]
            for key, record in records.items()
        ]
        print_table([x.removesuffix(" rate").removeprefix("median ") for x in headings], rows)
    else:
        typer.echo(f"No photograph has been {'graded' if by == 'grader' else 'measured'} yet.")
    for drift in statistics.drifts:
        typer.echo(drift.description)


def _format_cell(value: Rate | float | None) -> str:
    if isinstance(value, Rate):
        low, high = value.interval
        return f"{value.value:.1%} ({low:.1%}-{high:.1%})" if value.denominator else "-"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
