"""SC: superpixel classification (Cheng et al., section II-B)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour, Rgb, TrainingExample
from opticdisc.shared.images.samples import halve_image
from opticdisc.workers.methods.classical import (
    active_shape,
    fitting,
    hough,
    imaging,
    shapes,
    superpixels,
    svm,
)
from opticdisc.workers.methods.classical.active_shape import ActiveShape
from opticdisc.workers.methods.classical.edges import Edges
from opticdisc.workers.methods.classical.imaging import Floats, View
from opticdisc.workers.methods.classical.refined import RefinedSegmentation
from opticdisc.workers.methods.classical.svm import Svm

MODEL_FILE = "sc.npz"

_SMOOTHING_PX = 3.0
# The decision values at these quantiles stand for the background and for the disc.
_LEVEL_QUANTILES = (0.6, 0.93)
# With levels closer than this, no region of the crop is distinct enough to be a disc.
_MIN_CONTRAST = 0.2
_RAW_POINTS = 192
# The paper's T: 5 px for a disc 350 px across.
_TOLERANCE_DIAMETERS = 5 / 350
_TRAINING_SUPERPIXELS = 30_000


@dataclass(frozen=True, kw_only=True)
class ScModel:
    classifier: Svm
    shape: ActiveShape


def load(path: Path) -> ScModel:
    return fitting.load_model(ScModel, path)


def segment(rgb: Rgb, model: ScModel) -> RefinedSegmentation | None:
    """Return the raw estimate refined by the ASM. The confidence says how elliptical it was."""
    view = imaging.get_view(rgb)
    raw = _classify_superpixels(view, model.classifier)
    if raw is None:
        return None
    # The raw estimate is close, and the coarse level would only bias it towards atrophy.
    initial = model.shape.shapes.project_contour(raw)
    disc = geometry.fit_ellipse(model.shape.deform_shape(view, initial, first_level=1))
    return RefinedSegmentation(
        disc=disc, confidence=compute_inlier_fraction(raw), initial_contour=raw
    )


def compute_inlier_fraction(raw: Contour) -> float:
    """Return the fraction of the points of `raw` within T of their Hough ellipse (eq. 7 and 8).

    The threshold is soft, with weight 0.5 at T, so that scores seldom tie.
    """
    gradient_xy = -shapes.compute_normals(raw)
    points = Edges(xy_px=raw, gradient_xy=gradient_xy, weights=np.full(len(raw), 0.6))
    radius_px = np.clip(geometry.get_diameter_px(raw) / 2, *hough.RADIUS_LIMITS_PX)
    circle = hough.Ellipse(
        centre_xy_px=geometry.get_centre_xy_px(raw), axes_px=np.eye(2) * radius_px
    )
    ellipse = hough.find_ellipse(points, circle, first_round=1)
    residuals = (np.hypot(*ellipse.to_unit_circle(raw)) - 1) / 2
    return float(np.mean(1 / (1 + (residuals / _TOLERANCE_DIAMETERS) ** 4)))


def fit(examples: Sequence[TrainingExample], path: Path) -> None:
    augmented = fitting.vary_exposure(examples)
    rng = np.random.default_rng(0)
    counts = np.ceil(fitting.compute_sample_weights(augmented) * _TRAINING_SUPERPIXELS).astype(int)
    samples = map(partial(_sample_superpixels, rng=rng), augmented, counts, strict=True)
    features, disc_fractions = map(np.concatenate, zip(*samples, strict=True))
    classifier = svm.fit_svm(features, disc_fractions > 0.5)
    shape = active_shape.fit_active_shape(augmented)
    fitting.save_model(ScModel(classifier=classifier, shape=shape), path)


def _classify_superpixels(view: View, classifier: Svm) -> Contour | None:
    labels = superpixels.compute_labels(view)
    decisions = classifier.compute_decisions(superpixels.compute_features(view, labels))
    # A threshold between the crop's own two levels still finds a disc whose scores are all low.
    levels = np.sort(decisions)[[int(fraction * len(decisions)) for fraction in _LEVEL_QUANTILES]]
    if np.ptp(levels) < _MIN_CONTRAST:
        return None
    decision_map = np.clip(decisions - np.clip(levels, -1, 1).mean(), -1, 1)[labels]
    smoothed = cv2.GaussianBlur(decision_map, (0, 0), _SMOOTHING_PX / imaging.REDUCTION)
    contour = geometry.trace_contour(cv2.resize(smoothed, (CROP_SIZE_PX, CROP_SIZE_PX)) > 0)
    if contour is None or geometry.get_diameter_px(contour) < hough.RADIUS_LIMITS_PX[0]:
        return None
    return geometry.resample_contour(contour, _RAW_POINTS)


def _sample_superpixels(
    example: TrainingExample, count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the features of `count` random superpixels, and the disc fraction of each."""
    view = imaging.get_view(example.rgb)
    labels = superpixels.compute_labels(view)
    disc = halve_image(
        geometry.fill_contour(example.disc, example.rgb.shape[:2]).astype(np.float32)
    )
    masks = np.dstack([disc, cv2.GaussianBlur(disc, (0, 0), 5)])
    inside, near = superpixels.compute_means(labels, masks).T
    # Most are drawn near the rim, where the errors are made.
    weights = (0.04 + near * (1 - near)) * (superpixels.count_pixels(labels) > 0)
    indices = rng.choice(len(weights), min(count, len(weights)), p=weights / weights.sum())
    return superpixels.compute_features(view, labels)[indices], inside[indices]
