"""`opticdisc train`: the models and their policies."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.inputs import Jobs, OutputDirectory
from opticdisc.cli.options.labelled_sets import SetDirectories, Split
from opticdisc.evaluation.datasets import read_sets
from opticdisc.shared.errors import OpticDiscError
from opticdisc.training.trainer import PARTS, Trainer, TrainingConfig


class InitialWeights(StrEnum):
    PRETRAINED = "pretrained"
    SHIPPED = "shipped"
    SCRATCH = "scratch"


def train(
    sets: SetDirectories,
    out: OutputDirectory = Path("models"),
    split: Split = "train",
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help="locator, a method, folds or policies; repeatable."),
    ] = None,
    start: Annotated[
        InitialWeights,
        typer.Option(help="The networks' first weights; pretrained downloads an encoder."),
    ] = InitialWeights.PRETRAINED,
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="For each network.")] = 4000,
    locator_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For the locator. [default: --steps]")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=2, help="Views in a step.")] = 16,
    last_steps: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Then go on with the fifth that was set aside as well."
        ),
    ] = 0,
    fold_steps: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            help="Set nothing aside. Learn the policies on each group of graders in turn, with a "
            "network that is trained without it for this many steps.",
        ),
    ] = 0,
    same_graders: Annotated[
        list[str] | None,
        typer.Option(metavar="SET,SET", help="Sets that the same people marked. Repeatable."),
    ] = None,
    normative_sets: Annotated[
        list[Path] | None,
        typer.Option(
            "--survey", metavar="SET", help="Ordinary eyes, used only for the limits. Repeatable."
        ),
    ] = None,
    jobs: Jobs = None,
) -> None:
    """Train the locator and the methods, and learn the policies.

    A fixed fifth of each set is kept from the models, and the policies are learned on it.
    With few photographs of your own, use --start shipped.

    Example: opticdisc train clinic-set/ --start shipped --steps 500 --out models/
    """
    parts = [part.strip().lower() for text in only or PARTS for part in text.split(",")]
    if unknown := set(parts) - set(PARTS):
        raise OpticDiscError(f"--only: there is no part {unknown.pop()!r}; use {', '.join(PARTS)}.")
    if last_steps and "policies" not in parts:
        raise OpticDiscError(
            "After --last-steps no photograph is left to learn the policies on. "
            "Add --only policies."
        )
    if last_steps and fold_steps:
        raise OpticDiscError("With --fold-steps nothing is set aside. Leave out --last-steps.")
    labels = read_sets(sets, split)
    groups = [[name.strip() for name in text.split(",")] for text in same_graders or ()]
    grader_groups = {name: group[0] for group in groups for name in group}
    if unknown := grader_groups.keys() - {label.set_name for label in labels}:
        raise OpticDiscError(f"--same-graders: no set's folder is called {unknown.pop()!r}.")
    config = TrainingConfig(
        start=start,
        steps=steps,
        locator_steps=locator_steps or steps,
        batch_size=batch_size,
        last_steps=last_steps,
        fold_steps=fold_steps,
    )
    trainer = Trainer(
        labels,
        out,
        config,
        normative_set=read_sets(normative_sets, split) if normative_sets else [],
        grader_groups=grader_groups,
        jobs=jobs,
        log_message=typer.echo,
    )
    trainer.run(parts)
    typer.echo(f"Done. To use these models and policies, set OPTICDISC_MODELS_DIR={out.resolve()}")
