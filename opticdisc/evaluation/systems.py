"""The systems that are scored: opticdisc, and external baselines (masks or an earlier run)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

from opticdisc.evaluation.context import Evaluation
from opticdisc.evaluation.datasets import Label
from opticdisc.evaluation.parallel import map_in_parallel
from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.evaluation.segmentation_metrics import SegmentationMetrics
from opticdisc.orchestrator.intake import walker
from opticdisc.shared.csv_input import iter_table
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.nerve_masks import read_nerve_mask
from opticdisc.shared.paths import is_directory, path_exists

_OWN_NAME = "opticdisc"
_MASK_SUFFIXES = (".png", ".bmp", ".gif", ".tif", ".tiff", ".jpg", ".jpeg", ".webp")
# A mask of another size is scaled, unless its aspect ratio differs from the photograph's by more.
_ASPECT_RATIO_TOLERANCE = 0.01


@dataclass(frozen=True, kw_only=True)
class EvaluatedSystem:
    name: str
    metrics: Sequence[SegmentationMetrics]
    # For each photograph, why there is no result; empty where there is one.
    error_messages: Sequence[str]
    # Values that replace those computed from the contours, by `SegmentationMetrics` field.
    overrides: Mapping[str, Floats] = field(default_factory=dict)

    def get_metric(self, name: str) -> Floats:
        if name in self.overrides:
            return self.overrides[name]
        return np.array([getattr(sample_metrics, name) for sample_metrics in self.metrics])


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """An external baseline's result for one photograph."""

    # Disambiguates equal ids in two sets.
    path: PurePath
    mask: Path | None
    cdr: float | None = None


@dataclass(frozen=True)
class ExternalBaseline:
    name: str
    # One for each label.
    predictions: Sequence[Prediction | None]


def score_own_system(evaluation: Evaluation) -> EvaluatedSystem:
    samples, decisions = evaluation.samples, evaluation.decisions
    metrics, error_messages = [], []
    for sample, method, reason in zip(samples, decisions.method, decisions.reason, strict=True):
        metrics.append(sample.get_metrics(method))
        error_messages.append("" if method else sample.rejection_reason or reason)
    return EvaluatedSystem(name=_OWN_NAME, metrics=metrics, error_messages=error_messages)


def find_baselines(directories: Sequence[Path], labels: Sequence[Label]) -> list[ExternalBaseline]:
    """Match each directory's files to `labels`. It reads no mask, so a wrong path fails fast."""
    paths = list(dict.fromkeys(directory.resolve() for directory in directories))
    names = [_OWN_NAME, *(directory.name for directory in paths)]
    return [
        ExternalBaseline(
            str(path) if names.count(path.name) > 1 else path.name, _find_predictions(path, labels)
        )
        for path in paths
    ]


def _find_predictions(directory: Path, labels: Sequence[Label]) -> list[Prediction | None]:
    if not is_directory(directory):
        raise OpticDiscError(f"--beside: there is no folder {directory}. Check the path.")
    by_name: dict[str, list[Prediction]] = defaultdict(list)
    is_run = path_exists(directory / "results.csv") and is_directory(directory / "overlays")
    if is_run:
        for row in iter_table(directory / "results.csv", ("file", "mask"), ("cdr", "folder")):
            image_path = PurePath(row["folder"], row["file"].removeprefix("'"))
            mask = directory / row["mask"] if row["mask"] else None
            by_name[image_path.name.casefold()].append(
                Prediction(path=image_path, mask=mask, cdr=row.parse_number("cdr"))
            )
    else:
        for path in (Path(entry.full_path) for entry in walker.walk_files([directory])):
            if path.suffix.lower() in _MASK_SUFFIXES:
                by_name[path.stem.casefold()].append(Prediction(path=path, mask=path))
    predictions = [
        _select_match(label, by_name[label.image.name.casefold()] or by_name[label.id.casefold()])
        for label in labels
    ]
    if not any(predictions):
        raise OpticDiscError(
            f"--beside: {directory.name} has nothing for these photographs. Name each mask after "
            f"its id, as in {labels[0].id}.png, or give an output folder of `opticdisc run`."
        )
    return predictions


def _select_match(label: Label, matches: list[Prediction]) -> Prediction | None:
    for part in (label.set_name, label.image.parent.name):
        matches = [match for match in matches if part in match.path.parts] or matches
    if len(matches) > 1:
        raise OpticDiscError(
            f"--beside: {matches[0].path} and {matches[1].path} both fit the id {label.id}. "
            "Keep one, or put each set's masks in a folder named after the set."
        )
    return matches[0] if matches else None


def _read_contours(
    job: tuple[Path | None, tuple[int, int]],
) -> tuple[Contour, Contour | None] | str:
    """Return the disc and the cup in the photograph's pixels, or an error message."""
    path, size_px = job
    if path is None:
        return "there is no mask"
    try:
        mask = read_nerve_mask(path.read_bytes())
    except OSError as error:
        return walker.describe_open_error(error)
    except OpticDiscError as error:
        return str(error)
    scale = np.divide(size_px, (mask.width_px, mask.height_px))
    if abs(scale[0] / scale[1] - 1) > _ASPECT_RATIO_TOLERANCE:
        return "the mask has another shape than the photograph; undo the tool's cropping"
    cup = None if mask.cup is None else (mask.cup + 0.5) * scale - 0.5
    return (mask.disc + 0.5) * scale - 0.5, cup


def score_baseline(
    baseline: ExternalBaseline, samples: EvaluationSamples, jobs: int | None
) -> EvaluatedSystem:
    masks = [prediction.mask if prediction else None for prediction in baseline.predictions]
    mask_jobs = list(zip(masks, (sample.size_px for sample in samples), strict=True))
    results = map_in_parallel(_read_contours, mask_jobs, jobs, "Reading masks")
    contours = ((None, None) if isinstance(result, str) else result for result in results)
    metrics = [
        SegmentationMetrics(disc, cup, sample.reference)
        for (disc, cup), sample in zip(contours, samples, strict=True)
    ]
    overrides = {}
    if all(sample_metrics.cup is None for sample_metrics in metrics):
        # A tool that draws only discs is not scored on cups.
        overrides = dict.fromkeys(("cup_error", "cdr_error"), np.full(len(metrics), np.nan))
    cdrs = np.array([prediction and prediction.cdr for prediction in baseline.predictions], float)
    if np.isfinite(cdrs).any():
        # A run's `cdr` column is more precise than its rasterised masks.
        overrides["cdr_error"] = np.nan_to_num(cdrs) - samples.reference_cdr
    error_messages = [result if isinstance(result, str) else "" for result in results]
    return EvaluatedSystem(
        name=baseline.name, metrics=metrics, error_messages=error_messages, overrides=overrides
    )
