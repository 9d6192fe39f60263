"""`opticdisc tune`: a policy for a clinic's own camera and graders."""

from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import Jobs
from opticdisc.cli.options.labelled_sets import PolicyName, SetDirectories, Split
from opticdisc.evaluation.datasets import read_sets
from opticdisc.evaluation.samples import evaluate_labels
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.settings import load_settings
from opticdisc.training.tuning import tune_and_validate
from opticdisc.training.tuning_set import record_tuning_set
from opticdisc.training.tuning_table import build_tuning_table, describe_changes


def tune(
    sets: SetDirectories,
    policy: PolicyName = "default",
    output_path: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="The policy to write.", dir_okay=False)
    ] = Path("tuned.toml"),
    split: Split = "train",
    jobs: Jobs = None,
) -> None:
    """Fit a policy to your own camera and graders.

    It learns how they draw the disc and the cup, the CDR's interval, the doubt and the thresholds.
    It changes only what gains in cross-validation.
    It needs 15 photographs with masks, or with the graders' CDR in the column cdr of labels.csv.

    Example: opticdisc tune clinic-set/ --out clinic.toml
    """
    models_dir = load_settings().models_dir
    base_policy = load_policy(policy, models_dir)
    labels = read_sets(sets, split)
    sampled_labels = [label for label in labels if label.is_sampled]
    if excluded_count := len(labels) - len(sampled_labels):
        typer.echo(
            f"Left out {excluded_count} photographs that are not of the random sample "
            "(`sampled` is 0): they are not typical. Outline the sample in `opticdisc web`."
        )
    result = tune_and_validate(base_policy, evaluate_labels(sampled_labels, models_dir, jobs))
    typer.echo(build_tuning_table(result))
    for line in describe_changes(base_policy, result.policy):
        typer.echo(line)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(record_tuning_set(result.policy, sampled_labels).to_toml(), "utf-8")
    typer.echo(
        f"Wrote {output_path}. See what it would change: "
        f"opticdisc fuse --policy {output_path} --dry-run"
    )
