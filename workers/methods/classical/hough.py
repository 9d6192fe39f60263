"""Hough transforms for a bright circle and a bright ellipse."""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_DISC_DIAMETER_PX, CROP_SIZE_PX, Contour
from opticdisc.workers.methods.classical.edges import Edges
from opticdisc.workers.methods.classical.imaging import REDUCTION, Floats

# Nearly every disc is within these; wider limits let in the pale halo around it.
RADIUS_LIMITS_PX = (0.86 * CROP_DISC_DIAMETER_PX / 2, 1.14 * CROP_DISC_DIAMETER_PX / 2)
_CIRCLE_RADII_PX = np.linspace(*RADIUS_LIMITS_PX, 9, dtype=np.float32)
_CIRCLE_CELL_PX = 3

# Fractions of the radius. Each iteration searches two steps either way in centre and shape.
_STEPS = (0.1, 0.04, 0.015)
_SECTORS = 48
# Radii are counted in bins of half a step, evenly spaced in their logarithm.
_BINS = 64
_SIZES = 16
# A vote's weight is 61% at this distance from the ellipse, as a fraction of the radius.
_TOLERANCE = 0.04
# A vote is weighted by this power of the cosine between the edge and the rim.
_DIRECTION_POWER = 4
# Votes are summed as 16-bit integers, which is three times as fast.
_FULL_VOTE = 2**16 // _SECTORS


@dataclass(frozen=True, kw_only=True)
class Ellipse:
    """The points `centre + axes @ u` for every unit vector `u`."""

    centre_xy_px: Floats
    axes_px: Floats
    # The accumulator's peak, as a fraction of what a perfect rim would collect.
    votes: float = 0.0

    @property
    def radius_px(self) -> float:
        """The radius of the circle of equal area."""
        (a, b), (c, d) = self.axes_px.tolist()
        return math.sqrt(a * d - b * c)

    def to_unit_circle(self, points_xy_px: Floats) -> Floats:
        """Return the points, as (2, N), in the frame where this ellipse is the unit circle."""
        return cv2.invert(self.axes_px)[1] @ (points_xy_px - self.centre_xy_px).T

    def to_contour(self) -> Contour:
        return geometry.make_ellipse((0, 0), (1, 1)) @ self.axes_px.T + self.centre_xy_px


def find_circle(edges: Edges) -> Ellipse | None:
    """Let each edge point vote, for each radius, for the centre along its gradient."""
    side = CROP_SIZE_PX // _CIRCLE_CELL_PX
    x, y = (
        np.floor((px + 0.5 + _CIRCLE_RADII_PX[:, None] * gradient) / _CIRCLE_CELL_PX).astype(int)
        for px, gradient in zip(edges.xy_px.T, edges.gradient_xy.T, strict=True)
    )
    inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < side)
    if not inside.any():
        return None
    radius_count = len(_CIRCLE_RADII_PX)
    cells = (y * side + x) * radius_count + np.arange(radius_count)[:, None]
    weights = edges.weights / np.sqrt(_CIRCLE_RADII_PX[:, None])
    votes = np.bincount(cells[inside], weights[inside], side * side * radius_count)
    # A gradient's direction is a few degrees off, and a disc is not exactly circular.
    blurred = cv2.GaussianBlur(votes.astype(np.float32).reshape(side, side, -1), (7, 7), 1.3)
    row, column, radius = np.unravel_index(blurred.argmax(), blurred.shape)
    return Ellipse(
        centre_xy_px=(np.array([column, row]) + 0.5) * _CIRCLE_CELL_PX - 0.5,
        axes_px=np.eye(2) * _CIRCLE_RADII_PX[radius],
    )


def find_ellipse(edges: Edges, start: Ellipse, first_round: int = 0) -> Ellipse:
    """Return the highest cell of the accumulator over (x, y, a, b, φ), coarse to fine.

    Each round works in the frame where the best ellipse so far is the unit circle. Ellipses stay
    ellipses there, so one table of the cells around a circle serves every crop.
    """
    best = start
    for step in _STEPS[first_round:]:
        shifts, stretches, bins = _build_cells(step)
        polar = _compute_polar_votes(edges, best, step)
        # Row i holds bin i and those that follow it.
        by_size = np.ndarray((polar.size - _SIZES + 1, _SIZES), np.uint16, polar, strides=(2, 2))
        votes = by_size.copy().take(bins, axis=0).sum(axis=0, dtype=np.uint16)
        sizes = np.exp((np.arange(_SIZES) - _SIZES // 2) * step / 2)
        radii_px = sizes * best.radius_px
        is_allowed = (radii_px > RADIUS_LIMITS_PX[0] - 0.5) & (radii_px < RADIUS_LIMITS_PX[1] + 0.5)
        # Of two ellipses with about the same votes, the rounder is the likelier disc.
        axes = (stretches.reshape(-1, 2) @ (best.axes_px.T / best.radius_px)).reshape(-1, 4)
        roundness = 2 - np.vecdot(axes, axes) / 2
        scores = (votes + 1) * roundness[:, None] * is_allowed
        cell, size = divmod(scores.argmax(), _SIZES)
        best = Ellipse(
            centre_xy_px=best.centre_xy_px + best.axes_px @ shifts[cell] * sizes[size],
            axes_px=best.axes_px @ stretches[cell] * sizes[size],
            votes=float(votes[cell, size]) / (_SECTORS * _FULL_VOTE),
        )
    return best


def _compute_polar_votes(edges: Edges, frame: Ellipse, step: float) -> NDArray[np.uint16]:
    """Return each sector's vote for a rim at each radius, capped at _FULL_VOTE."""
    u, v = frame.to_unit_circle(edges.xy_px)
    gradient_u, gradient_v = (edges.gradient_xy @ frame.axes_px).T
    radius = np.sqrt(u * u + v * v) + 1e-9
    inward = -(u * gradient_u + v * gradient_v) / (radius * np.sqrt(gradient_u**2 + gradient_v**2))
    ring = np.rint(np.log(radius) / (step / 2)).astype(int) + _BINS // 2
    is_kept = (inward > 0) & (ring >= 0) & (ring < _BINS)
    sector = (
        np.floor(np.arctan2(v[is_kept], u[is_kept]) * (_SECTORS / 2 / np.pi)).astype(int) % _SECTORS
    )
    # Canny leaves one point per pixel of the view along an unbroken edge.
    points_per_sector = radius[is_kept] * (2 * np.pi * frame.radius_px / REDUCTION / _SECTORS)
    weights = edges.weights[is_kept] * inward[is_kept] ** _DIRECTION_POWER / points_per_sector
    votes = np.bincount(sector * _BINS + ring[is_kept], weights, _SECTORS * _BINS)
    smoothed = votes.reshape(_SECTORS, _BINS) @ _build_vote_kernel(step)
    return (np.minimum(smoothed, 1) * _FULL_VOTE).astype(np.uint16)


@cache
def _build_vote_kernel(step: float) -> Floats:
    """Return the weight of a point in one bin for a rim in another."""
    distances = np.subtract.outer(np.arange(_BINS), np.arange(_BINS)) * step / 2
    return np.exp(-0.5 * np.minimum((distances / max(_TOLERANCE, 0.7 * step)) ** 2, 50))


@cache
def _build_cells(step: float) -> tuple[Floats, Floats, NDArray[np.intp]]:
    """Return the ellipses around the unit circle, and the bin of each in every sector."""
    grid = np.indices((5, 5, 5, 5)).reshape(4, -1) - 2
    x, y, stretch, shear = grid[:, (grid**2).sum(axis=0) <= 8] * step
    shifts = np.column_stack([x, y])
    diagonal = np.sqrt(1 + stretch**2 + shear**2)
    stretches = np.array([[diagonal + stretch, shear], [shear, diagonal - stretch]]).T.copy()
    angles_rad = (np.arange(_SECTORS) + 0.5) * (2 * np.pi / _SECTORS)
    # The ray r·d meets the ellipse where |S⁻¹(r·d - shift)| = 1, a quadratic in r.
    rays = np.linalg.solve(stretches, np.array([[np.cos(angles_rad), np.sin(angles_rad)]]))
    origins = np.linalg.solve(stretches, shifts[..., None])
    a, b, c = (rays**2).sum(axis=1), (rays * origins).sum(axis=1), (origins**2).sum(axis=1) - 1
    radii = (b + np.sqrt(b * b - a * c)) / a
    first_bins = np.rint(np.log(radii) / (step / 2)).astype(np.intp) + (_BINS - _SIZES) // 2
    return shifts, stretches, np.ascontiguousarray((first_bins + np.arange(_SECTORS) * _BINS).T)
