"""`opticdisc evaluate`: scoring against graders' annotations."""

from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import Jobs, OutputDirectory
from opticdisc.cli.options.labelled_sets import PolicyName, SetDirectories, Split
from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.datasets import read_sets
from opticdisc.evaluation.report import write_report
from opticdisc.evaluation.samples import evaluate_labels
from opticdisc.evaluation.systems import find_baselines, score_baseline
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.settings import load_settings
from opticdisc.training.tuning_set import match_tuning_set

_BaselineDirectories = Annotated[
    list[Path] | None,
    typer.Option(
        "--beside",
        metavar="DIR",
        help="Also score another tool's folder of masks, or an output folder of `run`. Repeatable.",
    ),
]


def evaluate(
    sets: SetDirectories,
    split: Split = "test",
    policy: PolicyName = "default",
    baseline_directories: _BaselineDirectories = None,
    out: OutputDirectory = Path("evaluation"),
    jobs: Jobs = None,
) -> None:
    """Score every method and the fusion against graders' marks.

    Prints a summary and every table that the labels allow. Writes them to a folder, with the plots
    and with photographs.csv, which has every error of every photograph.

    Example: opticdisc evaluate fundus/drishti-gs fundus/refuge --split test
    """
    models_dir = load_settings().models_dir
    policy_names = ("default" if policy.lower() == "paper" else "paper", policy)
    policies = tuple(load_policy(name, models_dir) for name in policy_names)
    labels = read_sets(sets, split)
    baselines = find_baselines(baseline_directories or [], labels)
    out.mkdir(parents=True, exist_ok=True)
    samples = evaluate_labels(labels, models_dir, jobs).replace_calibration(policies[-1].habit)
    report = write_report(
        Evaluation(samples, policies),
        [score_baseline(baseline, samples, jobs) for baseline in baselines],
        match_tuning_set(policies[-1], labels),
        out,
    )
    typer.echo(report.text)
    for warning in report.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(f"The tables, the plots and photographs.csv are in {out}.", err=True)
