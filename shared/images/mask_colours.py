"""Finding the rim and the cup in a mask that marks them with colours."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb
from opticdisc.shared.errors import UnreadableError

# In grey levels. Compression moves a solid colour by less than this.
_SAME_COLOUR_LEVELS = 24
# Compression and anti-aliasing artefacts along an edge are narrower than this kernel.
_KERNEL = np.ones((5, 5), np.uint8)
_MIN_INSIDE_FRACTION = 0.75
_ADVICE = "mark the cup alone, or the rim in one colour and the cup inside it in another"

type Region = NDArray[np.bool_]


def split_rim_and_cup(colours: Rgb) -> tuple[Region, Region] | None:
    """Return None for a mask that is grey or has one colour.

    The colours may be any two: the cup is the one that lies inside the other.
    """
    red, green, blue = cv2.split(colours)
    if max(cv2.norm(red, green, cv2.NORM_INF), cv2.norm(green, blue, cv2.NORM_INF)) <= 8:
        return None
    background = colours[0, 0]
    left, top, width_px, height_px = cv2.boundingRect(255 - _match_colour(colours, background))
    if not width_px:
        return None
    box = np.s_[top : top + height_px, left : left + width_px]
    window = np.ascontiguousarray(colours[box])
    labels = _find_solid_colours(window, background)
    if len(labels) > 2:
        raise UnreadableError(f"it has more than two colours; {_ADVICE}")
    if len(labels) < 2:
        if labels and _has_lines_inside(window, background, labels[0]):
            raise UnreadableError(f"it has lines or specks of a second colour; {_ADVICE}")
        return None
    to_background, to_first, to_second = (
        _compute_distance(window, colour) for colour in (background, *labels)
    )
    # A blend of the two colours can be as near to the background as to either, so fill the whole.
    marked = _fill_holes(np.minimum(to_first, to_second) < to_background)
    first, second = marked & (to_first <= to_second), marked & (to_first > to_second)
    first_is_inside, second_is_inside = _is_inside(first, second), _is_inside(second, first)
    if first_is_inside == second_is_inside:
        raise UnreadableError(f"neither of its two colours lies inside the other; {_ADVICE}")
    rim, cup = np.zeros((2, *colours.shape[:2]), bool)
    rim[box], cup[box] = (second, first) if first_is_inside else (first, second)
    return rim, cup


def _match_colour(
    colours: Rgb, colour: NDArray[Any], levels: int = _SAME_COLOUR_LEVELS
) -> NDArray[Any]:
    """Return 255 where a pixel has this colour, and 0 elsewhere."""
    centre = colour.astype(float)
    return cv2.inRange(colours, centre - levels, centre + levels)


def _compute_distance(colours: Rgb, colour: NDArray[Any]) -> NDArray[Any]:
    differences = cv2.absdiff(colours, np.full_like(colours, colour))
    return differences.sum(axis=2, dtype=np.uint16)


def _find_solid_colours(colours: Rgb, background: NDArray[Any]) -> list[NDArray[Any]]:
    """Return up to three colours that fill an area, other than the background."""
    variation = cv2.morphologyEx(colours, cv2.MORPH_GRADIENT, _KERNEL)
    unmatched = _match_colour(variation, np.zeros(3), _SAME_COLOUR_LEVELS // 2)
    unmatched &= ~_match_colour(colours, background)
    labels: list[NDArray[Any]] = []
    while len(labels) < 3 and len(solid := colours[unmatched > 0]) >= _KERNEL.size:
        # The median of the sorted colours is a colour that occurs in the mask.
        points = solid[:: 1 + len(solid) // 1000]
        labels.append(points[np.lexsort(points.T)[len(points) // 2]])
        unmatched &= ~_match_colour(colours, labels[-1], 2 * _SAME_COLOUR_LEVELS)
    return labels


def _has_lines_inside(colours: Rgb, background: NDArray[Any], label: NDArray[Any]) -> bool:
    """A disc with the cup's contour drawn on it must not be accepted as a cup."""
    marked = _fill_holes(_compute_distance(colours, label) < _compute_distance(colours, background))
    inside = cv2.erode(marked.view(np.uint8), _KERNEL, iterations=2, borderValue=(0,)) > 0
    matched = _match_colour(colours, label, 64) | _match_colour(colours, background, 64)
    return bool(np.count_nonzero(inside & (matched == 0)) > _KERNEL.size)


def _fill_holes(region: Region) -> Region:
    contours, _ = cv2.findContours(
        region.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return cv2.drawContours(np.zeros(region.shape, np.uint8), contours, -1, (1,), cv2.FILLED) > 0


def _is_inside(inner: Region, outer: Region) -> bool:
    """Test against the convex hull, since a notch may interrupt the rim."""
    # Blended pixels along the edges may have been given the wrong colour.
    solid = cv2.erode(outer.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,))
    if (points := cv2.findNonZero(solid)) is None:
        return False
    hull = cv2.fillConvexPoly(np.zeros(outer.shape, np.uint8), cv2.convexHull(points), (1,))
    return bool(hull[inner].sum() > _MIN_INSIDE_FRACTION * inner.sum())
