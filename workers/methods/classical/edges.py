"""Canny edges, each with a learned probability of being the rim."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from opticdisc.shared.broker.steps import MAX_BATCH_SIZE
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import TrainingExample
from opticdisc.workers.inference import sigmoid
from opticdisc.workers.methods.classical import fitting, imaging
from opticdisc.workers.methods.classical.imaging import Floats, View

# Red shows the rim best and the cup least.
_GREY_MIX = np.array([[0.7, 0.3, 0, 0]])
_BLUR_VIEW_PX = 0.7
# Canny's thresholds, in standard deviations of the crop per pixel of the view.
_LOW_THRESHOLD, _HIGH_THRESHOLD = 0.03, 0.045
# Canny takes its gradients as 16-bit integers.
_GRADIENT_SCALE = 2000
# The offsets along each point's gradient at which the colour is sampled.
_PROFILE_OFFSETS_PX = np.array([-14, -8, -4, -2, 0, 2, 4, 8, 14])
_ON_RIM_PX = 4.0
_MIN_PROBABILITY = 0.08
_TRAINING_POINTS = 40_000


@dataclass(frozen=True, kw_only=True)
class Edges:
    """Edge points in crop pixels, one per row."""

    xy_px: Floats
    # Unit vectors towards the brighter side.
    gradient_xy: Floats
    # The weight of each point's vote, from 0 to 1.
    weights: Floats


@dataclass(frozen=True, kw_only=True)
class EdgeModel:
    """Two linear functions of the colour across an edge."""

    # The log odds that the edge is the rim.
    rim_odds: Floats
    # The rim's offset along the gradient: graders draw a soft edge beyond its steepest point.
    rim_shift_px: Floats


def find_edges(view: View, model: EdgeModel) -> Edges:
    """Return the edges that could be the rim."""
    detection = _detect_canny_edges(view)
    if detection is None:
        return Edges(xy_px=np.empty((0, 2)), gradient_xy=np.empty((0, 2)), weights=np.empty(0))
    xy_px, gradient_xy, features = detection
    probabilities = sigmoid(features @ model.rim_odds)
    shifts_px = np.clip(features @ model.rim_shift_px, -_ON_RIM_PX, _ON_RIM_PX)
    is_kept = probabilities > _MIN_PROBABILITY
    return Edges(
        xy_px=(xy_px + gradient_xy * shifts_px[:, None])[is_kept],
        gradient_xy=gradient_xy[is_kept],
        # The square root lets a long faint rim outvote a short sharp arc.
        weights=np.sqrt(probabilities[is_kept]),
    )


# ASM and EHT use the same edges. `imaging._build_view` states what the cache saves.
@lru_cache(maxsize=MAX_BATCH_SIZE)
def _detect_canny_edges(view: View) -> tuple[Floats, Floats, Floats] | None:
    """Return the edge points, their gradient directions and their features."""
    grey = cv2.GaussianBlur(cv2.transform(view.channels, _GREY_MIX), (0, 0), _BLUR_VIEW_PX)
    dx = cv2.Sobel(grey, cv2.CV_32F, 1, 0, scale=1 / 8)
    dy = cv2.Sobel(grey, cv2.CV_32F, 0, 1, scale=1 / 8)
    edge_map = cv2.Canny(
        (dx * _GRADIENT_SCALE).astype(np.int16),
        (dy * _GRADIENT_SCALE).astype(np.int16),
        _LOW_THRESHOLD * _GRADIENT_SCALE,
        _HIGH_THRESHOLD * _GRADIENT_SCALE,
        L2gradient=True,
    )
    index = np.flatnonzero(edge_map > 0)
    if not len(index):
        return None
    magnitudes = np.sqrt(dx * dx + dy * dy)
    magnitude = magnitudes.take(index)
    gradient_xy = (np.array([dx.take(index), dy.take(index)]) / magnitude).T
    xy_px = imaging.to_crop(np.array(np.divmod(index, edge_map.shape[1])[::-1], np.float32).T)
    # The vertex of a parabola through the neighbouring magnitudes gives the subpixel position.
    below, above = imaging.sample_lines(magnitudes, xy_px, gradient_xy, np.array([-2, 2]))
    vertex_px = (above - below) / np.maximum(2 * magnitude - below - above, 1e-6)
    xy_px += gradient_xy * np.clip(vertex_px, -1, 1)[:, None]

    # Features are built as rows, so that NumPy's inner loops are long.
    profiles = imaging.sample_lines(view.channels, xy_px, gradient_xy, _PROFILE_OFFSETS_PX)
    profiles = np.ascontiguousarray(profiles.mT)
    steps = (np.diff(profiles, axis=0) / (4 * magnitude + 0.3)).reshape(-1, len(index))
    signed = np.vstack([steps, profiles[len(profiles) // 2], np.log(magnitude) + 2])
    return xy_px, gradient_xy, np.vstack([signed, np.abs(signed), np.ones_like(magnitude)]).T


def fit_edge_model(examples: Sequence[TrainingExample]) -> EdgeModel:
    # Imported here: scikit-learn takes 1.3 s to import, and only training needs it.
    from sklearn.linear_model import LogisticRegression, Ridge

    rng = np.random.default_rng(0)
    samples = []
    for example, weight in zip(examples, fitting.compute_sample_weights(examples), strict=True):
        detection = _detect_canny_edges(imaging.get_view(example.rgb))
        if detection is None:
            continue
        xy_px, gradient_xy, features = detection
        centre_xy_px = geometry.get_centre_xy_px(example.disc)
        x_px, y_px = (xy_px - centre_xy_px).T
        radii_px = np.hypot(x_px, y_px) + 1e-6
        outside_px = radii_px - geometry.compute_radii_px(
            example.disc, centre_xy_px, np.arctan2(y_px, x_px)
        )
        inward = -(x_px * gradient_xy[:, 0] + y_px * gradient_xy[:, 1]) / radii_px
        on_rim = (np.abs(outside_px) < _ON_RIM_PX) & (inward > 0.7)
        # The edges that can mislead a vote, such as the cup's, run alongside the rim.
        priors = np.where((np.abs(outside_px) < 25) & (inward > 0.5), 1, 0.15)
        indices = rng.choice(
            len(priors), int(weight * _TRAINING_POINTS) + 1, p=priors / priors.sum()
        )
        samples.append((features[indices].astype(float), on_rim[indices], outside_px[indices]))
    features, on_rim, outside_px = map(np.concatenate, zip(*samples, strict=True))
    odds = LogisticRegression(fit_intercept=False, solver="newton-cholesky").fit(features, on_rim)
    shift = Ridge(10, fit_intercept=False).fit(features[on_rim], outside_px[on_rim])
    return EdgeModel(
        rim_odds=odds.coef_[0].astype(np.float32), rim_shift_px=shift.coef_.astype(np.float32)
    )
