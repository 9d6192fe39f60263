"""`opticdisc submit`: queueing photographs for the workers."""

from functools import partial
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import (
    Cups,
    Manifest,
    NamePattern,
    Paths,
    open_input,
    print_skipped_inputs,
)
from opticdisc.cli.output.plurals import format_count
from opticdisc.cli.output.summary import print_summary
from opticdisc.local.progress import show_progress
from opticdisc.local.submit import Submitter
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.shared.broker.app import create_celery_app, require_broker
from opticdisc.shared.broker.steps import BACKLOG, LIVE, MAX_LIVE_FILES
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store.database import open_store


def submit(
    paths: Paths,
    cups: Cups = None,
    name_pattern: NamePattern = None,
    manifest: Manifest = None,
    wait: Annotated[bool, typer.Option("--wait", help="Stay until every file is done.")] = False,
    live: Annotated[
        bool | None,
        typer.Option(
            "--live/--backlog",
            help=f"Live goes first. [default: live up to {MAX_LIVE_FILES} files]",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Queue photographs for the workers.

    They go to the service of `opticdisc up`, or to OPTICDISC_DATABASE_URL and
    OPTICDISC_BROKER_URL. `opticdisc export` then writes the results.

    Example: opticdisc submit photographs/ --wait
    """
    settings = load_settings()
    files, metadata_resolver = open_input(paths, cups, name_pattern, manifest)
    priority = LIVE if (files.file_count <= MAX_LIVE_FILES if live is None else live) else BACKLOG
    app = create_celery_app(settings)
    require_broker(app)
    with open_store(settings.database_url) as store:
        intake = Intake(store, settings, metadata_resolver)
        submitter = Submitter(intake, app, partial(typer.echo, err=True))
        with show_progress("Submitting", files.file_count) as on_progress:
            submitter.submit_files(files, priority, on_progress)
        new_count, total_count = submitter.new_file_count, len(submitter.file_ids)
        suffix = f"; {total_count - new_count:,} known already" if total_count > new_count else ""
        typer.echo(f"Took in {format_count(new_count, 'file')}{suffix}.")
        print_skipped_inputs(files)
        if wait:
            summary = Summary()
            with show_progress("Measuring", total_count) as on_progress:
                for finished_files in submitter.iter_finished_files():
                    on_progress(len(finished_files))
                    for file in finished_files:
                        summary.add_result(file.result)
            print_summary(summary, expects_patients=metadata_resolver is not None)
        else:
            submitter.check_workers()
    typer.echo("`opticdisc status` shows the queues; `opticdisc export --out DIR` writes results.")
