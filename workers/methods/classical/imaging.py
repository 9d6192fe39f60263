"""Preprocessing a crop for the classical methods."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.broker.steps import MAX_BATCH_SIZE
from opticdisc.shared.domain.records import CROP_SIZE_PX, Rgb
from opticdisc.shared.images.samples import halve_image

# Loosely typed, since OpenCV does not declare the dtype that it returns.
type Floats = NDArray[Any]

# Crop pixels per pixel of a view.
REDUCTION = 2
SIDE_PX = CROP_SIZE_PX // REDUCTION
# The widest vessels are about a tenth of a disc across.
_VESSEL_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
# Keeps the noise of a flat or saturated channel from being stretched into edges.
_MIN_DEVIATION_LEVELS = 4.0
_SATURATED_LEVEL = 245
# Green replaces red between these saturated fractions of the crop. The disc is a fifth of it.
_SATURATED_FRACTIONS = (0.1, 0.3)


@dataclass(frozen=True, kw_only=True, eq=False)
class View:
    """A crop at half its size, where a disc is still about 48 px across. Methods share it."""

    rgb: Rgb
    # Standardised red, green and blue with the vessels removed, then the vessels' contrast.
    channels: Floats


def get_view(rgb: Rgb) -> View:
    return _build_view(halve_image(rgb).tobytes())


# The three methods process a batch in turn. This cache (2 x 0.3 ms) and that of the Canny edges,
# which is keyed by its views (1.0 ms), save 1.5 ms for each photograph: 3% of `run`.
@lru_cache(maxsize=MAX_BATCH_SIZE)
def _build_view(pixels: bytes) -> View:
    halved = np.frombuffer(pixels, np.uint8).reshape(SIDE_PX, SIDE_PX, 3)
    closed = cv2.morphologyEx(halved, cv2.MORPH_CLOSE, _VESSEL_KERNEL)
    # A mean of 0 and a standard deviation of about 1 remove the camera's tint and exposure.
    mean, deviation = cv2.meanStdDev(closed)
    gain = 1 / (deviation + _MIN_DEVIATION_LEVELS)
    matrix = np.hstack([np.diagflat(gain), -gain * mean])
    # Saturated red ends where the glare does, not at the rim, so green replaces it.
    saturated_fraction = np.count_nonzero(closed[..., 0] >= _SATURATED_LEVEL) / closed[..., 0].size
    green_weight = np.interp(saturated_fraction, _SATURATED_FRACTIONS, (0, 1))
    matrix[0] += green_weight * (matrix[1] - matrix[0])
    colour = cv2.transform(closed.astype(np.float32), matrix)
    vessels = (closed[..., 1] - halved[..., 1]).astype(np.float32)
    vessels /= 3 * vessels.mean() + 1
    channels = cv2.merge([colour, vessels])
    channels.flags.writeable = False
    return View(rgb=halved, channels=channels)


def sample_lines(image: Floats, xy_px: Floats, directions_xy: Floats, offsets_px: Floats) -> Floats:
    """Interpolate a view's image along lines given in crop pixels: (offsets, lines, channels)."""
    starts = (xy_px.T.astype(np.float32) + 0.5) / REDUCTION - 0.5
    steps = (offsets_px / REDUCTION).astype(np.float32)[:, None]
    x, y = starts[:, None] + directions_xy.T.astype(np.float32)[:, None] * steps
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def to_crop(view_xy_px: Floats) -> Floats:
    return (view_xy_px + 0.5) * REDUCTION - 0.5
