"""Pipeline outputs for labelled photographs: the input of `evaluate`, `tune` and `train`."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.evaluation.datasets import Label, load_photograph
from opticdisc.evaluation.parallel import map_in_parallel
from opticdisc.evaluation.segmentation_metrics import Reference, SegmentationMetrics
from opticdisc.shared.decision.calibration import CONSENSUS, GraderCalibration
from opticdisc.shared.decision.feature_matrix import FeatureMatrix, concatenate_features
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.method_names import CUP_METHOD, METHODS
from opticdisc.shared.domain.records import (
    CROP_DISC_DIAMETER_PX,
    CROP_SIZE_PX,
    Contour,
    Crop,
    Photograph,
    Segmentation,
)
from opticdisc.workers import pipeline
from opticdisc.workers.methods.classical.refined import RefinedSegmentation
from opticdisc.workers.prepare.field import Pyramid, find_field
from opticdisc.workers.training import augment
from opticdisc.workers.training.samples import Annotations, infer_macula_side

BASELINES = ("crop circle", "Hough circle", "SC before ASM")
# The disc that the locator implies, in the crop's pixels.
CROP_CIRCLE = geometry.make_ellipse((CROP_SIZE_PX - 1) / 2, CROP_DISC_DIAMETER_PX / 2)
_FIELD_SEARCH_ROWS = 128


@dataclass(frozen=True, kw_only=True)
class EvaluationSample:
    label: Label
    reference: Reference
    is_degraded: bool = False
    # The photograph's width and height.
    size_px: tuple[int, int] = (0, 0)
    # Why `prepare` found no disc, if it did not.
    rejection_reason: str = ""
    features: FeatureMatrix
    attributes: ImageAttributes = field(default_factory=ImageAttributes)
    # 1 if the image shows that the macula is to the right of the disc, -1 if to the left, else 0.
    visible_macula_side: int = 0
    # Uncalibrated contours, by method or baseline.
    discs: dict[str, Contour]
    cup: Contour | None
    # The grader calibration that is applied before scoring.
    calibration: GraderCalibration = CONSENSUS
    _metrics: dict[str, SegmentationMetrics] = field(default_factory=dict, init=False)

    def get_contours(self, name: str) -> tuple[Contour | None, Contour | None]:
        """Return the disc and the cup that would be reported with this method or baseline."""
        disc, cup = self.discs.get(name), self.cup
        if disc is None or name not in METHODS:
            return disc, cup
        disc = self.calibration.calibrate_disc(name, disc)
        if cup is not None:
            cdr = float(self.calibration.calibrate_cdr(name, self.features.get_cdr(name)[0], False))
            cup = self.calibration.calibrate_cup(cup, disc, cdr, is_supplied=False)
        return disc, cup

    def get_metrics(self, name: str) -> SegmentationMetrics:
        """Return the metrics of method or baseline `name`; "" gives those of a missing result."""
        if name not in self._metrics:
            self._metrics[name] = SegmentationMetrics(*self.get_contours(name), self.reference)
        return self._metrics[name]


class EvaluationSamples(tuple[EvaluationSample, ...]):
    """A sequence of samples with array accessors."""

    @cached_property
    def features(self) -> FeatureMatrix:
        # Aligning columns is slow, so rows that have the same ones are stacked first.
        groups = groupby((sample.features for sample in self), attrgetter("feature_names"))
        return concatenate_features(
            [
                FeatureMatrix(feature_names=names, values=np.vstack([row.values for row in rows]))
                for names, rows in groups
            ]
        )

    @cached_property
    def labels(self) -> list[Label]:
        return [sample.label for sample in self]

    @cached_property
    def set_names(self) -> NDArray[np.str_]:
        return np.array([label.set_name for label in self.labels])

    @cached_property
    def reference_cdr(self) -> Floats:
        return np.array([sample.reference.cdr for sample in self])

    @cached_property
    def has_reference_disc(self) -> NDArray[np.bool_]:
        return np.array([sample.reference.disc is not None for sample in self], bool)

    @cached_property
    def has_reference_cdr(self) -> NDArray[np.bool_]:
        return np.isfinite(self.reference_cdr)

    @cached_property
    def gradable(self) -> EvaluationSamples:
        """The samples in which `prepare` found a disc."""
        return EvaluationSamples(sample for sample in self if not sample.rejection_reason)

    @cached_property
    def clean(self) -> EvaluationSamples:
        """The gradable samples without their degraded copies."""
        return EvaluationSamples(sample for sample in self.gradable if not sample.is_degraded)

    def get_metric(self, name: str, method: str | Sequence[str] | NDArray[Any]) -> Floats:
        """Return a field of `SegmentationMetrics`, for one `method` or for one per sample."""
        methods = [method] * len(self) if isinstance(method, str) else method
        metrics = map(EvaluationSample.get_metrics, self, methods, strict=True)
        return np.array([getattr(sample_metrics, name) for sample_metrics in metrics])

    def replace_calibration(self, calibration: GraderCalibration) -> EvaluationSamples:
        if all(sample.calibration == calibration for sample in self):
            return self
        return EvaluationSamples(replace(sample, calibration=calibration) for sample in self)

    def select_rows(self, mask: Any) -> EvaluationSamples:
        return EvaluationSamples(sample for sample, keep in zip(self, mask, strict=True) if keep)


def _get_baseline_contours(
    crop: Crop, results: Mapping[str, Segmentation | None]
) -> dict[str, Contour]:
    refined = (results["asm"], results["sc"])
    initial_contours = (
        result.initial_contour if isinstance(result, RefinedSegmentation) else None
        for result in refined
    )
    return {
        name: crop.transform.to_photograph(contour)
        for name, contour in zip(BASELINES, (CROP_CIRCLE, *initial_contours), strict=True)
        if contour is not None
    }


def _degrade_photograph(
    photograph: Photograph, reference: Reference, seed: list[int]
) -> Photograph:
    """Return a degraded copy: good photographs have too few failures to fit an error model."""
    assert reference.disc is not None
    rng = np.random.default_rng(seed)
    diameter_px = geometry.get_diameter_px(reference.disc) / photograph.reduction
    rgb = augment.jitter_colour(photograph.rgb, rng, 1)
    rgb = augment.apply_blur(rgb, diameter_px * rng.uniform(0, 0.04) * rng.integers(2))
    rgb = augment.add_artefacts(rgb, rng, 1)
    return replace(photograph, rgb=rgb * (photograph.rgb.max(axis=2, keepdims=True) > 10))


def infer_visible_macula_side(photograph: Photograph, label: Label, disc: Contour | None) -> int:
    """Infer the macula's side from the fovea annotation or an off-centre disc, as training does."""
    step = max(1, len(photograph.rgb) // _FIELD_SEARCH_ROWS)
    thumbnail = np.ascontiguousarray(photograph.rgb[::step, ::step])
    if disc is None or (field := find_field(Pyramid(thumbnail))) is None:
        return 0
    fovea_xy_px = None if label.fovea_xy_px is None else np.array(label.fovea_xy_px)
    annotations = Annotations(disc=disc, is_outlined=False, fovea_xy_px=fovea_xy_px)
    return infer_macula_side(annotations, field * step * photograph.reduction)


def _evaluate_photograph(
    label: Label, models_dir: Path | None, degraded_copies: int
) -> list[EvaluationSample]:
    photograph, reference = load_photograph(label)
    seed = zlib.crc32(label.id.encode())
    indices = range(degraded_copies if reference.disc is not None else 0)
    copies = [_degrade_photograph(photograph, reference, [seed, index]) for index in indices]
    samples = []
    for variant in [photograph, *copies]:
        output = pipeline.segment_photograph(variant, models_dir)
        prepared, case = output.prepared, output.fusion_input
        discs = {name: result.disc for name, result in case.results.items() if result}
        discs |= _get_baseline_contours(prepared.crop, case.results) if prepared.crop else {}
        net_result = case.results[CUP_METHOD]
        attributes = ImageAttributes.from_features(
            prepared.signals, net_result.signals if net_result else None
        )
        best_disc = discs.get(CUP_METHOD) if reference.disc is None else reference.disc
        samples.append(
            EvaluationSample(
                label=label,
                reference=reference,
                is_degraded=variant is not photograph,
                size_px=(photograph.width_px, photograph.height_px),
                rejection_reason=prepared.rejection_reason,
                features=case.features,
                attributes=attributes,
                visible_macula_side=infer_visible_macula_side(photograph, label, best_disc),
                discs=discs,
                cup=case.cup,
            )
        )
    return samples


def evaluate_labels(
    labels: Sequence[Label], models_dir: Path | None, jobs: int | None, degraded_copies: int = 0
) -> EvaluationSamples:
    function = partial(_evaluate_photograph, models_dir=models_dir, degraded_copies=degraded_copies)
    batches = map_in_parallel(function, labels, jobs, "Measuring")
    return EvaluationSamples(sample for batch in batches for sample in batch)
