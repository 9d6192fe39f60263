"""After `fuse` or `reprocess`: updating the directory of --run, and the PACS with --resend."""

import sys
from pathlib import Path

import typer

from opticdisc.cli.options.stores import dispatch_and_refresh
from opticdisc.cli.output.plurals import format_count
from opticdisc.local.export import refresh_summaries
from opticdisc.orchestrator.pacs import scheduling
from opticdisc.shared.store import outbox
from opticdisc.shared.store.database import Store


def propagate_changes(store: Store, run_directory: Path | None, resend: bool) -> None:
    """Refresh the outputs that were derived from the previous decisions."""
    if run_directory:
        dispatch_and_refresh(store, run_directory)
        typer.echo(f"{run_directory / 'results.csv'} and the pictures are up to date.")
    elif outbox.count_deliveries(store):
        # A report whose action has changed is stale too.
        refresh_summaries(store)
    stale_count = scheduling.count_stale_reports(store)
    if stale_count or resend:
        typer.echo(f"A PACS holds an earlier result of {format_count(stale_count, 'photograph')}.")
    if stale_count and not resend:
        typer.echo("To replace them, run this command again with --resend.")
    elif stale_count and (not sys.stdin.isatty() or typer.confirm("Replace them?")):
        resent_count = scheduling.resend_stale_reports(store)
        typer.echo(f"The orchestrator will send {format_count(resent_count, 'result')}.")
