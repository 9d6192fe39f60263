"""Converting a grader's or another tool's disc and cup mask to contours."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import Contour
from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images.cup_masks import CUP, RIM, read_mask

_ADVICE = f"mark the background 0, the rim {RIM} and the cup {CUP}"
# The soft edge of a resized mask has many values, and none of them has this fraction of the pixels.
_MIN_LABEL_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class NerveMask:
    width_px: int
    height_px: int
    # Of the largest connected component of each. A mask with one label marks the disc alone.
    disc: Contour
    cup: Contour | None
    # The marked pixels, in a window that holds them all.
    top_left_xy_px: tuple[int, int]
    disc_pixels: NDArray[np.bool_]
    cup_pixels: NDArray[np.bool_]


def read_nerve_mask(source: bytes | NDArray[Any]) -> NerveMask:
    mask = np.ascontiguousarray(read_mask(source))
    if mask[[0, 0, -1, -1], [0, -1, 0, -1]].all():
        raise UnreadableError(f"the mask's corners are marked, as in an inverted one; {_ADVICE}")
    left, top, columns, rows = cv2.boundingRect(mask)
    disc_pixels, cup_pixels = _split_labels(mask[top : top + rows, left : left + columns])
    disc, cup = geometry.trace_contour(disc_pixels), geometry.trace_contour(cup_pixels)
    assert disc is not None
    if cup is not None and geometry.get_area_px2(cup) >= geometry.get_area_px2(disc):
        raise UnreadableError(f"the mask's cup surrounds its rim; {_ADVICE}")
    offset_px = np.array([left, top])
    return NerveMask(
        width_px=mask.shape[1],
        height_px=mask.shape[0],
        disc=disc + offset_px,
        cup=None if cup is None else cup + offset_px,
        top_left_xy_px=(left, top),
        disc_pixels=disc_pixels,
        cup_pixels=cup_pixels,
    )


def _split_labels(window: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the pixels of the disc and of the cup. Of two labels, the higher is the cup."""
    counts = np.bincount(window.ravel(), minlength=CUP + 1)
    counts[0] = 0
    levels = np.flatnonzero(counts).tolist()
    if not levels:
        raise UnreadableError(f"the mask is empty; {_ADVICE}")
    if len(levels) > 2:
        main_levels = np.flatnonzero(counts > _MIN_LABEL_FRACTION * counts.sum()).tolist()
        if not main_levels or not set(main_levels) <= {RIM - 1, RIM, CUP}:
            raise UnreadableError(f"the mask has {len(levels)} different values; {_ADVICE}")
        levels = [CUP] if main_levels == [CUP] else [RIM, CUP]
    is_cup = window > sum(levels) // 2 if len(levels) == 2 else np.zeros(window.shape, bool)
    return window > levels[0] // 2, is_cup
