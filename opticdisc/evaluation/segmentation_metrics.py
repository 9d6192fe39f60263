"""Segmentation metrics of a disc and a cup against the graders' annotations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import directed_hausdorff

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.nerve_head import compute_vertical_cdr
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.images.nerve_masks import NerveMask

_HAUSDORFF_POINTS = 256


class Region:
    """The annotated pixels of a mask, cropped to their bounding box."""

    def __init__(
        self,
        pixels: NDArray[np.bool_],
        top_left_xy_px: tuple[int, int] = (0, 0),
        size_px: tuple[int, int] | None = None,
    ) -> None:
        """`pixels` is the whole mask, or a window of a mask of `size_px` (width, height)."""
        self._size_px = size_px or pixels.shape[::-1]
        rows, columns = (np.flatnonzero(pixels.any(axis=axis)) for axis in (1, 0))
        self._top_left_xy_px = top_left_xy_px[0] + columns[0], top_left_xy_px[1] + rows[0]
        self._pixels = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()

    def compute_overlap_error(self, contour: Contour) -> float:
        """Return 1 - intersection / union, with `contour` rasterised as in an exported mask."""
        corners = [contour.min(axis=0), contour.max(axis=0) + 1]
        (left, top), (right, bottom) = np.clip(corners, 0, self._size_px).astype(int)
        area = geometry.fill_contour(contour, (bottom - top, right - left), (left, top)).sum()
        filled = geometry.fill_contour(contour, self._pixels.shape, self._top_left_xy_px)
        intersection = (filled & self._pixels).sum()
        return float(1 - intersection / (area + self._pixels.sum() - intersection))


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The graders' annotations, in the photograph's pixels."""

    centre_xy_px: tuple[float, float] | None = None
    disc: Contour | None = None
    cup: Contour | None = None
    disc_region: Region | None = None
    cup_region: Region | None = None
    # Used where the graders reported a CDR and drew no cup.
    reported_cdr: float | None = None

    @classmethod
    def from_mask(cls, mask: NerveMask, *, has_cup: bool, reported_cdr: float | None) -> Reference:
        window = mask.top_left_xy_px, (mask.width_px, mask.height_px)
        cup = mask.cup if has_cup else None
        x_px, y_px = geometry.get_centre_xy_px(mask.disc)
        return cls(
            centre_xy_px=(x_px, y_px),
            disc=mask.disc,
            cup=cup,
            disc_region=Region(mask.disc_pixels, *window),
            cup_region=None if cup is None else Region(mask.cup_pixels, *window),
            reported_cdr=reported_cdr if has_cup else None,
        )

    @cached_property
    def cdr(self) -> float:
        if self.disc is None or self.cup is None:
            return np.nan if self.reported_cdr is None else self.reported_cdr
        return geometry.get_height_px(self.cup) / geometry.get_height_px(self.disc)


@dataclass(frozen=True)
class SegmentationMetrics:
    """One disc and cup against the reference. NaN where the set has no such label.

    A missing disc or cup counts as an empty mask, whose CDR is 0. Most callers need only a few
    metrics, so each is computed lazily.
    """

    disc: Contour | None
    cup: Contour | None
    reference: Reference

    @cached_property
    def centre_inside(self) -> float:
        if (centre_xy_px := self.reference.centre_xy_px) is None:
            return np.nan
        return float(self.disc is not None and geometry.contains_point(self.disc, centre_xy_px))

    @cached_property
    def disc_error(self) -> float:
        if (region := self.reference.disc_region) is None:
            return np.nan
        return 1.0 if self.disc is None else region.compute_overlap_error(self.disc)

    @cached_property
    def area_difference(self) -> float:
        if self.reference.disc is None:
            return np.nan
        area_px2 = 0.0 if self.disc is None else geometry.get_area_px2(self.disc)
        return area_px2 / geometry.get_area_px2(self.reference.disc) - 1

    @cached_property
    def hausdorff_px(self) -> float:
        if self.disc is None or self.reference.disc is None:
            return np.nan
        contours = [
            geometry.resample_contour(disc, _HAUSDORFF_POINTS)
            for disc in (self.disc, self.reference.disc)
        ]
        return max(directed_hausdorff(*contours)[0], directed_hausdorff(*contours[::-1])[0])

    @cached_property
    def cup_error(self) -> float:
        if (region := self.reference.cup_region) is None:
            return np.nan
        if self.disc is None or self.cup is None:
            return 1.0
        return region.compute_overlap_error(geometry.clip_contour(self.cup, self.disc))

    @cached_property
    def cdr_error(self) -> float:
        if self.disc is None or self.cup is None or np.isnan(self.reference.cdr):
            return -self.reference.cdr
        return compute_vertical_cdr(self.disc, self.cup) - self.reference.cdr

    @cached_property
    def supplied_cdr_error(self) -> float:
        """The CDR's error if the graders' own cup had been supplied."""
        if self.disc is None or self.cup is None or self.reference.cup is None:
            return np.nan
        return compute_vertical_cdr(self.disc, self.reference.cup) - self.reference.cdr


def compute_dice(overlap_error: Any) -> Any:
    """Convert 1 - intersection / union to the Dice coefficient."""
    return 2 * (1 - overlap_error) / (2 - overlap_error)
