"""Classifying an image by its colours: single-channel, or unlike any fundus."""

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb
from opticdisc.shared.errors import NotAPhotographError

_GREY_REASON = "not a colour photograph: the picture is grey"
_TINTED_REASON = (
    "not a colour photograph: the picture is one channel with a tint, "
    "as red-free, infrared and autofluorescence pictures are"
)

# In grey levels. Compression leaves a grey image a little colour, and a blank one some noise.
_GREY_CHROMA = 4
_BLANK_CONTRAST = 24

# A tint is judged on the mean colours of a grid of cells, since JPEG keeps only those exactly.
_CELLS, _SAMPLES_PER_CELL = 24, 8
_CELLS_PER_GROUP = 16
_MIN_CELLS = 96
# The maximum scatter of the cells around one colour curve: in grey levels, and as a fraction of the
# image's contrast. Both must hold. No training photograph is below either limit.
_MAX_SCATTER_LEVELS = 1.1
_MAX_SCATTER_FRACTION = 0.03
# A few cells may be outliers, under a caption for example.
_OUTLIER_LEVELS, _MAX_OUTLIER_FRACTION = 6, 0.1
_MIN_CONTRAST_LEVELS = 6

# `may_show_fundus` samples a square grid. Levels are grey levels of the brightest channel.
_GRID_SIDE, _CORNER_SIDE = 96, 4
_MAX_BLACK_LEVEL = 32
_MIN_LIT_FRACTION = 0.02
_MIN_WARM_FRACTION = 0.6
# A fundus in a screenshot or a hand-held lens fills only part of the image.
_MIN_REGION_FRACTION = 0.02
# The orange fraction of a region's convex hull. The lowest among 981 fundus photographs is 0.70.
_MIN_SOLIDITY = 0.66


def may_show_fundus(rgb: Rgb) -> bool:
    """Return False only for an image that is clearly no fundus photograph, even a failed one."""
    points = cv2.resize(rgb, (_GRID_SIDE,) * 2, interpolation=cv2.INTER_NEAREST).astype(int)
    is_lit = points.max(axis=2) > _MAX_BLACK_LEVEL
    red, green, blue = points.transpose(2, 0, 1)
    is_orange = is_lit & (red > 1.1 * green) & (red > 1.5 * blue)
    if is_lit.mean() < _MIN_LIT_FRACTION or _has_solid_region(is_orange):
        return True
    # A pale, hazy or wrongly coloured fundus still has the camera's black mask in the corners.
    edges = np.r_[:_CORNER_SIDE, -_CORNER_SIDE:0]
    if is_lit[np.ix_(edges, edges)].mean() > 0.3:
        return False
    centre = slice(_GRID_SIDE // 3, -_GRID_SIDE // 3)
    is_warm = (red > 1.1 * blue) & (red > 0.9 * green)
    return bool(is_lit[centre, centre].all() or is_warm[is_lit].mean() > _MIN_WARM_FRACTION)


def _has_solid_region(mask: NDArray[np.bool_]) -> bool:
    """A fundus is one convex region, whereas the sclera, iris and lashes interrupt the skin."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if not contours:
        return False
    hull = cv2.convexHull(max(contours, key=cv2.contourArea))
    is_inside = cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, (1,)) > 0
    return bool(is_inside.mean() > _MIN_REGION_FRACTION and mask[is_inside].mean() > _MIN_SOLIDITY)


def check_is_colour(rgb: Rgb) -> None:
    if _is_grey(rgb):
        raise NotAPhotographError(_GREY_REASON)
    if _is_tinted(rgb):
        raise NotAPhotographError(_TINTED_REASON)


def _is_grey(rgb: Rgb) -> bool:
    """A small coloured caption is ignored. A blank frame is a failed photograph, not a grey one."""
    step = max(1, min(rgb.shape[:2]) // 48)
    channels = rgb[::step, ::step].reshape(-1, 3).T.copy()
    brightest = channels.max(axis=0)
    if np.mean(brightest - channels.min(axis=0) > _GREY_CHROMA) > 0.01:
        return False
    dark, bright = np.percentile(brightest, [1, 99])
    return bool(bright - dark > _BLANK_CONTRAST)


def _is_tinted(rgb: Rgb) -> bool:
    """Whether brightness alone decides the colour, whatever curve the tint follows."""
    colours = _sample_cell_colours(rgb)
    if len(colours) < _MIN_CELLS:
        return False
    # Among cells of similar brightness the curve is nearly straight, so fit a line to each group.
    groups = colours[len(colours) % _CELLS_PER_GROUP :].reshape(-1, _CELLS_PER_GROUP, 3)
    groups = groups - groups.mean(axis=1, keepdims=True)
    brightness = groups.sum(axis=2, keepdims=True)
    norms = (brightness**2).sum(1, keepdims=True) + 1e-3
    slopes = (groups * brightness).sum(1, keepdims=True) / norms
    squared_distances = ((groups - brightness * slopes) ** 2).sum(axis=2)
    scatter = np.sqrt(np.sort(squared_distances.mean(axis=1))[len(groups) // 2])
    decile = len(colours) // 10
    contrast = (colours[-decile] - colours[decile]).mean()
    return bool(
        contrast > _MIN_CONTRAST_LEVELS
        and scatter < min(_MAX_SCATTER_LEVELS, _MAX_SCATTER_FRACTION * contrast)
        and np.mean(squared_distances > _OUTLIER_LEVELS**2) < _MAX_OUTLIER_FRACTION
    )


def _sample_cell_colours(rgb: Rgb) -> Rgb:
    """Return (N, 3) colours, darkest first, without the dark border or a window's panels."""
    side_px = _CELLS * _SAMPLES_PER_CELL
    points = cv2.resize(rgb, (side_px, side_px), interpolation=cv2.INTER_NEAREST)
    cells = cv2.resize(points.astype(np.float32), (_CELLS, _CELLS), interpolation=cv2.INTER_AREA)
    red, green, blue = cv2.split(cells)
    brightness = red + green + blue
    is_kept = np.maximum(abs(red - green), abs(green - blue)) > 0.5
    # Neighbours that are exactly equal belong to a panel or a drawing.
    for keep_mask, cell in ((is_kept, brightness), (is_kept.T, brightness.T)):
        differs = cell[1:] != cell[:-1]
        keep_mask[1:] &= differs
        keep_mask[:-1] &= differs
    colours, brightness = cells[is_kept], brightness[is_kept]
    if len(colours) < _MIN_CELLS:
        return colours
    order = np.argsort(brightness)
    percentile_95 = brightness[order[-len(order) // 20]]
    # As one nested expression, this takes mypy a minute to check.
    is_lit = brightness[order] > percentile_95 / 3
    lit_order = order[is_lit]
    return colours[lit_order]
