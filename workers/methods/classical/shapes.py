"""The point distribution model: the shapes that a disc can take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour, TrainingExample
from opticdisc.workers.methods.classical import fitting
from opticdisc.workers.methods.classical.imaging import Floats

LANDMARKS = 48
_ANGLES_RAD = np.arange(LANDMARKS) * (2 * np.pi / LANDMARKS)
_RAYS_XY = np.column_stack([np.cos(_ANGLES_RAD), np.sin(_ANGLES_RAD)])
# The index of each landmark's mirror image.
MIRRORED = (LANDMARKS // 2 - np.arange(LANDMARKS)) % LANDMARKS
_EXPLAINED_VARIANCE = 0.99
# The columns of the basis that come before the modes: x, y and size.
_POSE = 3


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """Landmarks are `basis @ (x, y, radius, b...)`: a shift, the scaled mean, and the modes Φ."""

    # (LANDMARKS, 2, _POSE + modes)
    basis: Floats
    # Of each mode, for a disc of radius 1.
    variances: Floats

    def place_mean(self, centre_xy_px: Floats, radius_px: float) -> Floats:
        """Return the parameters of the mean shape on a circle."""
        return np.concatenate([centre_xy_px, [radius_px], np.zeros(len(self.variances))])

    def project_contour(self, contour: Contour) -> Floats:
        """Return the parameters of the least-squares fit to `contour`."""
        return self._inverse_basis @ sample_landmarks(contour).ravel()

    @cached_property
    def _inverse_basis(self) -> Floats:
        return np.linalg.pinv(self.basis.reshape(2 * LANDMARKS, -1))

    def compute_precision(self, parameters: Floats) -> Floats:
        """Return the inverse covariance of the parameters at this size. The pose is free."""
        mode_precisions = 1 / (self.variances * parameters[_POSE - 1] ** 2)
        return np.diag(np.concatenate([np.zeros(_POSE), mode_precisions]))


def sample_landmarks(contour: Contour) -> Contour:
    """Return points at equal angles about the centre, clockwise from the right."""
    centre_xy_px = geometry.get_centre_xy_px(contour)
    return (
        centre_xy_px
        + _RAYS_XY * geometry.compute_radii_px(contour, centre_xy_px, _ANGLES_RAD)[:, None]
    )


def compute_normals(landmarks: Contour) -> Floats:
    """Return outward unit vectors."""
    index = np.arange(len(landmarks))
    dx, dy = (landmarks.take(index + 2, axis=0, mode="wrap") - landmarks[index - 2]).T
    return np.column_stack([dy, -dx]) / (np.hypot(dx, dy)[:, None] + 1e-9)


def fit_shapes(examples: Sequence[TrainingExample]) -> Shapes:
    """Align the reference contours and their mirror images, and keep the main modes."""
    points = np.array([sample_landmarks(example.disc) for example in examples])
    points -= points.mean(axis=1, keepdims=True)
    points /= np.sqrt((points**2).sum(axis=2).mean(axis=1))[:, None, None]
    aligned = np.vstack([points, points[:, MIRRORED] * (-1, 1)]).reshape(-1, 2 * LANDMARKS)
    weights = np.tile(fitting.compute_sample_weights(examples), 2) / 2
    mean = weights @ aligned
    _, singular_values, modes = np.linalg.svd((aligned - mean) * np.sqrt(weights)[:, None], False)
    variances = singular_values**2 + 1e-12
    mode_count = np.searchsorted(np.cumsum(variances), _EXPLAINED_VARIANCE * variances.sum()) + 1
    basis = np.column_stack([np.tile(np.eye(2), (LANDMARKS, 1)), mean, modes[:mode_count].T])
    return Shapes(basis=basis.reshape(LANDMARKS, 2, -1), variances=variances[:mode_count])
