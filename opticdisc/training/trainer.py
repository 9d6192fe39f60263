"""The training pipeline: the locator, then the methods on its crops, then the policies."""

import importlib.util
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from opticdisc.evaluation.datasets import Label, load_photograph
from opticdisc.evaluation.parallel import map_in_parallel
from opticdisc.evaluation.samples import CROP_CIRCLE, EvaluationSamples, evaluate_labels
from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.domain.records import TrainingExample
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.training.policies import fit_policies
from opticdisc.training.splits import split_by_grader_group, split_validation
from opticdisc.workers.models import clear_model_cache, get_model_path, import_model_module
from opticdisc.workers.prepare.crop import prepare_photograph
from opticdisc.workers.training.samples import Annotations, TrainingSample, create_sample

PARTS = ("locator", *METHODS, "folds", "policies")
_NETWORKS = ("locator", "net")
_MIN_MASKS = 15
# The names of the sets that a fold holds out.
type _Fold = Collection[str]


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The networks' training settings."""

    # `pretrained`, `scratch`, `shipped`, or a network's file.
    start: str | Path
    steps: int
    locator_steps: int
    batch_size: int
    # Steps on all photographs, after the policies have been fitted on the validation split.
    last_steps: int = 0
    # If not 0, there is no validation split: the policies are fitted by cross-validation.
    fold_steps: int = 0


def _load_training_sample(label: Label, grader_groups: Mapping[str, str]) -> TrainingSample | None:
    """Where no grader outlined the disc, the shipped locator gives its position and size."""
    photograph, reference = load_photograph(label)
    disc = reference.disc
    if disc is None:
        if (crop := prepare_photograph(photograph, seed_xy_px=label.disc_xy_px).crop) is None:
            return None
        disc = crop.transform.to_photograph(CROP_CIRCLE)
    annotations = Annotations(
        disc=disc,
        is_outlined=reference.disc is not None,
        cup=reference.cup,
        fovea_xy_px=None if label.fovea_xy_px is None else np.array(label.fovea_xy_px),
        laterality=label.laterality,
    )
    return create_sample(
        photograph, annotations, label.set_name, grader_groups.get(label.set_name, label.set_name)
    )


def _load_example(label: Label, models_dir: Path) -> TrainingExample | None:
    """Return the locator's crop, or None if it misses the disc."""
    photograph, reference = load_photograph(label)
    crop = prepare_photograph(photograph, models_dir).crop
    if crop is None or reference.disc is None:
        return None
    disc = crop.transform.to_crop(reference.disc)
    if disc.min() < 0 or disc.max() > len(crop.rgb) or geometry.get_diameter_px(disc) < 48:
        return None
    cup = None if reference.cup is None else crop.transform.to_crop(reference.cup)
    return TrainingExample(rgb=crop.rgb, disc=disc, cup=cup, set_name=label.set_name)


class Trainer:
    def __init__(
        self,
        labels: Sequence[Label],
        output_directory: Path,
        config: TrainingConfig,
        *,
        normative_set: Sequence[Label],
        grader_groups: Mapping[str, str],
        jobs: int | None,
        log_message: Callable[[str], None],
    ) -> None:
        """`normative_set` is used only for the flag limits. `grader_groups` maps the names of sets
        that the same graders annotated to one group name."""
        if sum(label.mask is not None for label in labels) < _MIN_MASKS:
            raise OpticDiscError(f"Training needs at least {_MIN_MASKS} photographs with masks.")
        self.labels, self.output_directory, self.config = labels, output_directory, config
        self.normal_labels = [label for label in labels if label.has_glaucoma is False]
        self.normal_labels += [label for label in normative_set if not label.has_glaucoma]
        self.grader_groups, self.jobs, self.log_message = grader_groups, jobs, log_message
        self.folds = split_by_grader_group(labels, grader_groups) if config.fold_steps else []
        self.training_split, self.validation_split = (
            (labels, []) if self.folds else split_validation(labels)
        )
        self.outlined_labels = [label for label in self.training_split if label.mask]

    def run(self, parts: Collection[str]) -> None:
        """Train `parts`; the others come from `output_directory`, or are the shipped ones."""
        networks = [name for name in _NETWORKS if name in parts]
        folds = self.folds if "folds" in parts else []
        if (networks or folds) and importlib.util.find_spec("torch") is None:
            raise OpticDiscError(
                "Training the networks needs PyTorch: install the `train` extra "
                "(in a clone: make install-train), or name the other parts with --only."
            )
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self.log_message(
            f"{len(self.training_split)} photographs for the models, "
            f"{len(self.validation_split)} set aside for the policies."
        )
        config, directory = self.config, self.output_directory
        if "locator" in parts:
            self._train_network("locator", self.training_split, config.start, config.locator_steps)
        if classical := [name for name in METHODS if name in parts and name not in _NETWORKS]:
            examples = self._load_examples()
            for method in classical:
                self.log_message(f"Fitting {method} on {len(examples)} crops.")
                import_model_module(method).fit(
                    examples, directory / import_model_module(method).MODEL_FILE
                )
        if "net" in parts:
            self._train_network("net", self.outlined_labels, config.start, config.steps)
        for fold in folds:
            labels = [label for label in self.outlined_labels if label.set_name not in fold]
            # The shipped network may have been trained on the held-out sets.
            start = "scratch" if config.start == "scratch" else "pretrained"
            self._train_network("net", labels, start, config.fold_steps, fold)
        clear_model_cache()
        if "policies" in parts:
            self._fit_policies()
        for name in networks if config.last_steps else ():
            labels = [label for label in self.labels if label.mask or name == "locator"]
            checkpoint = directory / import_model_module(name).MODEL_FILE
            self._train_network(name, labels, checkpoint, config.last_steps)

    def _create_fold_directory(self, fold: _Fold) -> Path:
        directory = self.output_directory / "without" / "+".join(sorted(fold))
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def _load_examples(self) -> list[TrainingExample]:
        clear_model_cache()
        load_example = partial(_load_example, models_dir=self.output_directory)
        results = map_in_parallel(load_example, self.outlined_labels, self.jobs, "Cropping")
        examples = [example for example in results if example]
        if len(examples) < len(self.outlined_labels) / 2:
            raise OpticDiscError(
                f"The locator finds only {len(examples)} of {len(self.outlined_labels)} discs. "
                "Check the masks, or train it for more --steps or with --start shipped."
            )
        return examples

    def _train_network(
        self, name: str, labels: Sequence[Label], start: str | Path, steps: int, fold: _Fold = ()
    ) -> None:
        # torch is an optional dependency.
        from opticdisc.workers.training.loop import train_network

        load_sample = partial(_load_training_sample, grader_groups=self.grader_groups)
        samples = list(filter(None, map_in_parallel(load_sample, labels, self.jobs, "Reading")))
        directory = self._create_fold_directory(fold) if fold else self.output_directory
        path, batch_size = directory / import_model_module(name).MODEL_FILE, self.config.batch_size
        self.log_message(
            f"Training {path.relative_to(self.output_directory)} for {steps} steps of {batch_size}."
        )
        for step, loss in train_network(
            name,
            samples,
            path,
            start=get_model_path(name) if start == "shipped" else start,
            steps=steps,
            batch_size=batch_size,
            worker_count=(self.jobs or get_cpu_count()) // 3,
        ):
            self.log_message(f"  step {step}: loss {loss:.3f}")

    def _fit_policies(self) -> None:
        self.log_message("Learning the policies.")
        evaluate = partial(evaluate_labels, models_dir=self.output_directory, jobs=self.jobs)
        if self.folds:
            fold_samples = EvaluationSamples(chain(*map(self._evaluate_fold, self.folds)))
            final_samples = evaluate(self.outlined_labels)
        else:
            fold_samples, final_samples = None, evaluate(self.validation_split, degraded_copies=4)
        evaluated = {sample.label: sample for sample in final_samples if not sample.is_degraded}
        remaining = evaluate([label for label in self.normal_labels if label not in evaluated])
        reused = (evaluated[label] for label in self.normal_labels if label in evaluated)
        normal_samples = EvaluationSamples([*reused, *remaining])
        for name, policy in fit_policies(final_samples, fold_samples, normal_samples).items():
            (self.output_directory / f"{name}.toml").write_text(policy.to_toml(), "utf-8")

    def _evaluate_fold(self, fold: _Fold) -> EvaluationSamples:
        directory = self._create_fold_directory(fold)
        if not path_exists(directory / import_model_module("net").MODEL_FILE):
            raise OpticDiscError(f"{directory} holds no network. Add --only folds.")
        # Only `net` is trained again. The other models are the final ones.
        for name in {"locator", *METHODS} - {"net"}:
            shutil.copy(get_model_path(name, self.output_directory), directory)
        labels = [label for label in self.outlined_labels if label.set_name in fold]
        return evaluate_labels(labels, directory, self.jobs, degraded_copies=1)
