"""The search that fits a shape to the rim. It is the last step of ASM and SC."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from opticdisc.shared.domain.records import Contour, TrainingExample
from opticdisc.workers.methods.classical import profiles, shapes
from opticdisc.workers.methods.classical.imaging import Floats, View
from opticdisc.workers.methods.classical.profiles import Profiles
from opticdisc.workers.methods.classical.shapes import Shapes

# For each level and each round in it: how far a landmark is expected to move, in samples.
_EXPECTED_MOVES = ((2.0, 1.5, 1.0), (3.0, 2.0, 2.0))
# Neighbouring profiles are correlated, so each counts for less than its full likelihood.
_LIKELIHOOD_WEIGHT = 0.3
_SHAPE_WEIGHT = 2.0
# Keeps one landmark with a low variance from outweighing the rest.
_MIN_VARIANCE_SAMPLES2 = 2.0


@dataclass(frozen=True, kw_only=True)
class ActiveShape:
    shapes: Shapes
    profiles: Profiles

    def deform_shape(self, view: View, parameters: Floats, first_level: int = 0) -> Contour:
        """Fit a shape to the rim, coarse to fine, and return its landmarks."""
        for level in range(first_level, len(profiles.SPACINGS_PX)):
            parameters = self._search_level(view, parameters, level)
        return self.shapes.basis @ parameters

    def _search_level(self, view: View, parameters: Floats, level: int) -> Floats:
        landmarks = self.shapes.basis @ parameters
        normals = shapes.compute_normals(landmarks)
        costs = _LIKELIHOOD_WEIGHT * self.profiles.compute_costs(view, level, landmarks, normals)
        # Lengths are in samples along each landmark's normal from here on.
        spacing_px = profiles.SPACINGS_PX[level]
        jacobian = np.einsum("lx,lxp->lp", normals / spacing_px, self.shapes.basis)
        start = jacobian @ parameters
        prior_precision = _SHAPE_WEIGHT * self.shapes.compute_precision(parameters)
        for expected_move in _EXPECTED_MOVES[level]:
            moves = profiles.OFFSETS - (jacobian @ parameters - start)[:, None]
            energy = costs + 0.5 * (moves / expected_move) ** 2
            posterior = np.exp(energy.min(axis=1, keepdims=True) - energy)
            posterior /= posterior.sum(axis=1, keepdims=True)
            targets = posterior @ profiles.OFFSETS
            # A landmark with a high variance, as under a vessel, gets less weight.
            variances = posterior @ profiles.OFFSETS**2 - targets**2 + _MIN_VARIANCE_SAMPLES2
            weighted = jacobian.T / variances
            system, rhs = weighted @ jacobian + prior_precision, weighted @ (start + targets)
            parameters = cv2.solve(system, rhs[:, None], flags=cv2.DECOMP_CHOLESKY)[1].ravel()
        return parameters


def fit_active_shape(examples: Sequence[TrainingExample]) -> ActiveShape:
    return ActiveShape(shapes=shapes.fit_shapes(examples), profiles=profiles.fit_profiles(examples))
