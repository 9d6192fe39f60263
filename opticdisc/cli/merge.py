"""`opticdisc merge`: one output directory from those of several runs."""

from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import Jobs, OutputDirectory
from opticdisc.cli.output.summary import print_output_paths, print_summary
from opticdisc.local.merge import merge_directories
from opticdisc.shared.settings import load_settings


def merge(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Output directories of `run`.")
    ],
    out: OutputDirectory,
    allow_mixed: Annotated[
        bool, typer.Option("--allow-mixed", help="Accept different models or policies.")
    ] = False,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Accept shards that do not cover one input.")
    ] = False,
    jobs: Jobs = None,
) -> None:
    """Combine the shards of a run, or several runs, into one output directory.

    Measures nothing again. Graders' decisions and referrals are kept.

    Example: opticdisc merge shards/* --out results/
    """
    summary = merge_directories(
        load_settings(),
        directories,
        out,
        allow_mixed=allow_mixed,
        allow_partial=allow_partial,
        process_count=jobs,
        log_message=typer.echo,
    )
    print_summary(summary)
    print_output_paths(out)
