"""The geometry of a disc with its cup."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour

# Sides of the image. A quadrant's rim is the mean over the 90 degrees about its axis.
_QUADRANTS = ("right", "bottom", "left", "top")
_QUADRANT_ANGLES_RAD = np.deg2rad(np.arange(4)[:, None] * 90 + np.arange(-42, 45, 6))
# Clockwise in the image, from its right.
PROFILE_ANGLES_DEG = np.arange(0, 360, 2)
_MAX_CUP_POINTS = 400
# Rim-to-disc ratios that differ by at most this count as equal.
_RIM_RATIO_TOLERANCE = 0.005
# The major axis of a rounder disc has no stable direction.
_MIN_OVALITY_FOR_TILT = 1.05


@dataclass(frozen=True)
class NerveHead:
    disc: Contour
    # Unclipped, so it may cross the disc's edge.
    cup: Contour | None

    @cached_property
    def centre_xy_px(self) -> list[float]:
        return geometry.get_centre_xy_px(self.disc).tolist()

    @cached_property
    def clipped_cup(self) -> Contour:
        """The cup, clipped to the disc."""
        assert self.cup is not None
        return geometry.clip_contour(self.cup, self.disc)

    def compute_ratio(self, get_size: Callable[[Contour], float]) -> float:
        return min(1.0, get_size(self.clipped_cup) / get_size(self.disc))

    @cached_property
    def quadrant_rims_px(self) -> dict[str, float]:
        # The rays start at the cup's centre, because the disc's centre can lie outside the cup.
        origin_xy_px = geometry.get_centre_xy_px(self.clipped_cup)
        disc_px, cup_px = (
            geometry.compute_radii_px(contour, origin_xy_px, _QUADRANT_ANGLES_RAD)
            for contour in (self.disc, self.clipped_cup)
        )
        widths_px = np.maximum(disc_px - cup_px, 0).mean(axis=1).tolist()
        return dict(zip(_QUADRANTS, widths_px, strict=True))

    @cached_property
    def rim_to_disc(self) -> NDArray[np.float64]:
        """The rim's width over the disc's diameter, along `PROFILE_ANGLES_DEG` from its centre."""
        angles_rad = np.deg2rad(PROFILE_ANGLES_DEG)
        disc_px = geometry.compute_radii_px(self.disc, self.centre_xy_px, angles_rad)
        # A large mask's contour has thousands of points, and each ray is tested against all.
        is_dense = len(self.clipped_cup) > _MAX_CUP_POINTS
        cup = (
            geometry.resample_contour(self.clipped_cup, _MAX_CUP_POINTS)
            if is_dense
            else self.clipped_cup
        )
        cup_px = geometry.compute_exit_distances_px(cup, self.centre_xy_px, angles_rad)
        return np.maximum(disc_px - cup_px, 0) / (disc_px + np.roll(disc_px, len(disc_px) // 2))

    @property
    def thinnest_rim_deg(self) -> float:
        """The thinnest rim's angle in the image; for an equally thin arc, its midpoint."""
        min_deg = PROFILE_ANGLES_DEG[self.rim_to_disc.argmin()]
        offsets_deg = (PROFILE_ANGLES_DEG - min_deg + 180) % 360 - 180
        is_minimal = self.rim_to_disc <= self.rim_to_disc.min() + _RIM_RATIO_TOLERANCE
        # Search in both directions from the minimum until the rim widens.
        wider_deg = offsets_deg[~is_minimal]
        before, after = wider_deg[wider_deg < 0], wider_deg[wider_deg > 0]
        return float(min_deg + (before.max(initial=-180) + after.min(initial=180)) / 2) % 360

    @cached_property
    def _major_axis(self) -> tuple[float, float]:
        return geometry.compute_major_axis(self.disc)

    @property
    def ovality(self) -> float:
        return self._major_axis[0]

    @property
    def tilt_deg(self) -> float | None:
        """The tilt of the major axis's top towards the image's right, from -90 to 90."""
        ovality, angle_rad = self._major_axis
        return float(np.rad2deg(angle_rad) % 180 - 90) if ovality >= _MIN_OVALITY_FOR_TILT else None


def compute_vertical_cdr(disc: Contour, cup: Contour) -> float:
    return NerveHead(disc, cup).compute_ratio(geometry.get_height_px)
