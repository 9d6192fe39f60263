"""Statistical models of the profile along a landmark's normal, on the rim and off it."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from opticdisc.shared.domain.records import Contour, TrainingExample
from opticdisc.workers.methods.classical import fitting, imaging, shapes
from opticdisc.workers.methods.classical.imaging import Floats, View

# Crop pixels between the samples of each level, coarse to fine.
SPACINGS_PX = (4.5, 2.0)
_MAX_OFFSET = 8
# A landmark's candidate offsets, in samples outwards.
OFFSETS = np.arange(-_MAX_OFFSET, _MAX_OFFSET + 1.0)
# A profile has this many gradient samples on each side of its centre.
_HALF_LENGTH = 4
_MIN_CONTRAST = 0.15
# The standard deviation, in landmarks, of the Gaussian that pools neighbours' statistics.
_POOLING_SIGMA = 4.0
# The shrinkage of each covariance towards the mean of the on-rim and off-rim covariances.
_SHRINKAGE = 0.6
_RIDGE = 3e-3


@dataclass(frozen=True, kw_only=True)
class Profiles:
    """One Gaussian for on-rim profiles and one for off-rim profiles, per level and landmark."""

    # (levels, LANDMARKS, n + 1, n + 1). For a profile g and h = (g, 1), hᵀQh is the Mahalanobis
    # distance (g - ḡ)ᵀ S⁻¹ (g - ḡ) to the on-rim model minus that to the off-rim model.
    forms: Floats

    def compute_costs(self, view: View, level: int, landmarks: Contour, normals: Floats) -> Floats:
        """Return the cost of each offset along each normal: (LANDMARKS, OFFSETS)."""
        samples = _sample_profiles(view, level, landmarks, normals)
        return np.einsum("lpi,lpi->lp", samples @ self.forms[level], samples)


def _sample_profiles(view: View, level: int, landmarks: Contour, normals: Floats) -> Floats:
    """Return the profile at each offset: its normalised slopes, its colour, and a 1."""
    spacing_px, max_offset = SPACINGS_PX[level], _MAX_OFFSET + _HALF_LENGTH
    image = cv2.GaussianBlur(view.channels, (5, 5), 0.6 * spacing_px / imaging.REDUCTION)
    offsets_px = np.arange(-max_offset, max_offset + 1) * spacing_px
    values = imaging.sample_lines(image, landmarks, normals, offsets_px).swapaxes(0, 1)
    windows = np.arange(len(OFFSETS))[:, None] + np.arange(2 * _HALF_LENGTH)
    slopes = np.diff(values, axis=1).take(windows, axis=1).reshape(len(normals), len(OFFSETS), -1)
    contrast = np.einsum("lpi->lp", np.abs(slopes))[..., None] / slopes.shape[2] + _MIN_CONTRAST
    colours = values[:, _HALF_LENGTH:-_HALF_LENGTH]
    return np.concatenate([slopes / contrast, colours, np.ones_like(contrast)], axis=2)


def fit_profiles(examples: Sequence[TrainingExample]) -> Profiles:
    classes = np.array([OFFSETS == 0, np.abs(OFFSETS) >= 2])
    class_weights = (classes / classes.sum(axis=1, keepdims=True)).astype(np.float32)
    # Second moments of h, with the axes (on or off the rim, level, landmark).
    moments: Floats = np.zeros(1)
    for example, weight in zip(examples, fitting.compute_sample_weights(examples), strict=True):
        view, landmarks = imaging.get_view(example.rgb), shapes.sample_landmarks(example.disc)
        normals = shapes.compute_normals(landmarks)
        levels = range(len(SPACINGS_PX))
        samples = np.array([_sample_profiles(view, level, landmarks, normals) for level in levels])
        moments = moments + weight * np.array([samples.mT * row @ samples for row in class_weights])
    moments = np.einsum("lm,cvmij->cvlij", _compute_pooling_weights(), moments)
    means = moments[..., -1]
    covariances = moments - means[..., :, None] * means[..., None, :]
    moments += _SHRINKAGE * (covariances.mean(axis=0) - covariances)
    # The inverse of the moments of h is the quadratic form of the Mahalanobis distance, plus 1.
    on_rim, off_rim = np.linalg.inv(moments + _RIDGE * np.eye(moments.shape[-1]))
    return Profiles(forms=(on_rim - off_rim).astype(np.float32))


def _compute_pooling_weights() -> Floats:
    """Return the weights that pool each landmark with its neighbours and their mirror images."""
    index = np.arange(shapes.LANDMARKS)
    distances = np.abs(index[:, None] - index)
    distances = np.minimum(distances, shapes.LANDMARKS - distances)
    weights = np.exp(-0.5 * (distances / _POOLING_SIGMA) ** 2)
    weights += weights[shapes.MIRRORED]
    return weights / weights.sum(axis=1, keepdims=True)
