"""`opticdisc reprocess`: running one method again on the stored crops."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from opticdisc.cli.options.fusion import DryRun, Resend
from opticdisc.cli.options.resending import propagate_changes
from opticdisc.cli.options.selection import Since, Sources, Until, build_selection
from opticdisc.cli.options.stores import RunDirectory, open_selected_store
from opticdisc.cli.output.changes import print_changes
from opticdisc.cli.output.plurals import format_count
from opticdisc.local.reprocess import run_reprocessing
from opticdisc.orchestrator.rerun.reprocess import ReprocessingJob, get_changes_since
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import decisions
from opticdisc.workers import models


def reprocess(
    method: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(METHODS)}.")],
    include_current: Annotated[
        bool, typer.Option("--all", help="Also where the result is by this model already.")
    ] = False,
    since: Since = None,
    until: Until = None,
    source: Sources = None,
    dry_run: DryRun = False,
    resend: Resend = False,
    run_directory: RunDirectory = None,
) -> None:
    """Run one retrained method on the stored crops, and fuse again.

    The model is that of OPTICDISC_MODELS_DIR; restart the workers with it first. They do the work,
    after today's photographs. With no service, or with --run, this machine does. Old results are
    kept. If it is interrupted, the same command finishes the job.

    Example: OPTICDISC_MODELS_DIR=models/ opticdisc reprocess --method net
    """
    if (method := method.strip().lower()) not in METHODS:
        raise OpticDiscError(
            f"--method: unknown method {method!r}; use one of {', '.join(METHODS)}."
        )

    version = models.get_model_version(method, load_settings().models_dir)
    with open_selected_store(run_directory) as store:
        selection = build_selection(store, since, until, source)
        stale_job = ReprocessingJob(
            store=store, method=method, selection=selection, model_version=version
        )
        job = replace(stale_job, model_version=None) if include_current else stale_job
        if not (photograph_count := job.count_photographs()):
            typer.echo(
                f"No photograph needs {version}. If you expected another model, set "
                "OPTICDISC_MODELS_DIR to the folder that `opticdisc train` wrote."
            )
        else:
            typer.echo(f"{format_count(photograph_count, 'photograph')} to run through {version}.")
        if dry_run:
            return
        if photograph_count:
            newest_id = decisions.get_latest_decision_id(store)
            run_reprocessing(
                job,
                photograph_count,
                locally=bool(run_directory),
                log_message=typer.echo,
                log_warning=partial(typer.echo, err=True),
            )
            print_changes(store, get_changes_since(store, newest_id))
        propagate_changes(store, run_directory, resend)
        if photograph_count and (remaining_count := stale_job.count_photographs()):
            raise OpticDiscError(
                f"There is still no result by {version} for "
                f"{format_count(remaining_count, 'photograph')}. Restart every worker with this "
                "OPTICDISC_MODELS_DIR, look for failures in `opticdisc status`, and run the "
                "command again."
            )
