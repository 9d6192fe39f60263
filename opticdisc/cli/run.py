"""`opticdisc run`: measuring a directory with no server."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import (
    Cups,
    Jobs,
    Manifest,
    NamePattern,
    OutputDirectory,
    open_input,
    print_skipped_inputs,
)
from opticdisc.cli.output.summary import print_output_paths, print_summary
from opticdisc.local.run import measure_files
from opticdisc.orchestrator.intake.own_output import validate_output_directory
from opticdisc.orchestrator.intake.shards import parse_shard
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.settings import load_settings
from opticdisc.workers.models import read_version_from_disk


def run(
    context: typer.Context,
    out: OutputDirectory,
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Photographs, or folders.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="default, paper or a TOML file. [default: the one used last]"
        ),
    ] = None,
    cups: Cups = None,
    name_pattern: NamePattern = None,
    manifest: Manifest = None,
    jobs: Jobs = None,
    files_from: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="More paths, one on each line; - is standard input."),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Only share I (from 1) of N of the patients; see merge."),
    ] = None,
) -> None:
    """Measure photographs on this machine, with no server.

    Writes results.csv, masks and overlays. A second run does only what is new or has changed.

    Example: opticdisc run photographs/ --out results/
    """
    if not (paths or files_from):
        context.fail("Missing argument 'PATH...'. Give photographs, directories or --files-from.")
    settings = load_settings()
    selected_shard = None if shard is None else parse_shard(shard)
    files, metadata_resolver = open_input(paths or [], cups, name_pattern, manifest, files_from)
    validate_output_directory(out, files.paths, cups)
    summary = measure_files(
        settings,
        files,
        metadata_resolver,
        out,
        policy_name=policy,
        process_count=jobs,
        log_message=typer.echo,
        shard=selected_shard,
    )
    print_summary(summary, expects_patients=metadata_resolver is not None)
    cup_model_versions = summary.model_versions.get(CUP_METHOD, set())
    if cup_model_versions - {read_version_from_disk(CUP_METHOD, settings.models_dir)}:
        typer.echo(
            "Some CDRs are from another model than the installed one, so its limits may not fit "
            f"them. Renew them with: opticdisc reprocess --method {CUP_METHOD} --run "
            f"{shlex.quote(str(out))}"
        )
    print_skipped_inputs(files)
    print_output_paths(out)
    if selected_shard:
        typer.echo(f"This is shard {selected_shard}. `opticdisc merge` combines the shards.")
    elif summary.statuses["review"]:
        typer.echo(f"To review the doubtful ones: opticdisc web {shlex.quote(str(out))}")
