"""`opticdisc retry`: retrying failed photographs."""

import typer

from opticdisc.cli.options.stores import RunDirectory, dispatch_and_refresh, open_selected_store
from opticdisc.cli.output.records import FILE_COLUMNS, MAX_ROWS, get_photograph_cells, print_table
from opticdisc.orchestrator.rerun.retry import retry_failures
from opticdisc.shared.settings import load_settings


def retry(run_directory: RunDirectory = None) -> None:
    """Send failed photographs and failed methods through again.

    Example: opticdisc retry
    """
    with open_selected_store(run_directory) as store:
        result = retry_failures(store)
        photograph_ids = sorted({step.photograph_id for step in result.steps})
        typer.echo(f"Photographs to try again: {len(photograph_ids)}.")
        rows = [get_photograph_cells(store, id_) for id_ in photograph_ids[:MAX_ROWS]]
        print_table(FILE_COLUMNS, rows, len(photograph_ids))
        # The orchestrator publishes the remaining steps.
        dispatch_and_refresh(
            store, run_directory, result.steps[: load_settings().backlog_limit_photographs]
        )
    if result.missing_original_count:
        typer.echo(
            f"Failed files that the store does not hold: {result.missing_original_count}. "
            f"{'results.csv' if run_directory else '`opticdisc export`'} names them and the cause; "
            f"mend them and {'run' if run_directory else 'submit'} them again."
        )
