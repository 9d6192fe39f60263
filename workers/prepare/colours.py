"""Detecting colours that no ordinary fundus camera produces."""

import cv2
import numpy as np

from opticdisc.shared.domain.records import CROP_SIZE_PX, Rgb

_MAX_DARK_LEVEL = 25
# Red and green lasers leave blue empty. So do some flash cameras, but their retina is far redder.
_MAX_BLUE_OVER_GREEN, _MIN_GREEN_OVER_RED = 0.12, 0.62
_CENTRE = slice(3 * CROP_SIZE_PX // 8, 5 * CROP_SIZE_PX // 8)


class ColourStatistics:
    """The median colour of a thumbnail's pixels that are neither dark nor grey."""

    def __init__(self, thumbnail: Rgb) -> None:
        pixels = thumbnail[::6, ::6].reshape(-1, 3).T.copy()
        brightest = pixels.max(axis=0)
        is_coloured = (brightest > _MAX_DARK_LEVEL) & (brightest - pixels.min(axis=0) > 6)
        coloured = np.sort(pixels.compress(is_coloured, axis=1))
        pixel_count = coloured.shape[1]
        median: list[int] = coloured[:, pixel_count // 2].tolist() if pixel_count else [0, 0, 0]
        self._red, self._green, self._blue = median
        self._blue_percentile_90 = int(coloured[2, int(0.9 * pixel_count)]) if pixel_count else 0

    @property
    def is_blue(self) -> bool:
        """True of a retina whose red and blue channels are swapped."""
        return self._blue > self._red

    @property
    def is_two_laser(self) -> bool:
        lacks_blue = self._blue_percentile_90 < _MAX_BLUE_OVER_GREEN * self._green
        return lacks_blue and self._green > _MIN_GREEN_OVER_RED * self._red


def has_blue_disc(crop_rgb: Rgb) -> bool:
    """Haze can turn a retina blue, but never the disc."""
    red, _, blue, _ = cv2.mean(crop_rgb[_CENTRE, _CENTRE])
    return blue > 1.05 * red
