"""Normalising the orientation, bit depth and size of decoded samples."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Rgb
from opticdisc.shared.errors import UnreadableError

_MIN_REDUCED_SIDE_PX = 1000
_BAND_PIXELS = 2**17
# Cameras store 10, 12 or 14 bits in 16, and PNG and TIFF do not declare that.
_COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16, 31, 32)
# Resizing and sharpening push floats past their range, by up to this fraction of it.
_MAX_OVERSHOOT = 0.5

# Whether to reverse the stored rows, reverse the columns, and then transpose.
type Orientation = tuple[bool, bool, bool]
DEFAULT_ORIENTATION: Orientation = (False, False, False)
# By the value of the orientation tag of EXIF and TIFF.
ORIENTATIONS: dict[int, Orientation] = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def apply_orientation(samples: NDArray[Any], orientation: Orientation) -> NDArray[Any]:
    reverses_rows, reverses_columns, transposes = orientation
    if samples.dtype != np.uint8:
        # A view, since a copy of a high-bit-depth image could take hundreds of megabytes.
        samples = samples[:: -1 if reverses_rows else 1, :: -1 if reverses_columns else 1]
        return samples.swapaxes(0, 1) if transposes else samples
    if reverses_rows:
        samples = cv2.flip(samples, 0)
    if reverses_columns:
        samples = cv2.flip(samples, 1)
    return cv2.transpose(samples) if transposes else samples


def choose_reduction(width_px: int, height_px: int) -> int:
    longer_px = max(width_px, height_px)
    return next((factor for factor in (8, 4, 2) if longer_px // factor >= _MIN_REDUCED_SIDE_PX), 1)


def halve_image(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return the mean of each complete block of 2 x 2 pixels."""
    rows, columns = pixels.shape[0] // 2, pixels.shape[1] // 2
    even = pixels[: 2 * rows, : 2 * columns]
    return cv2.resize(even, (columns, rows), interpolation=cv2.INTER_AREA)


def reduce_image(pixels: NDArray[Any], reduction: int) -> NDArray[Any]:
    """Divide each side by `reduction`, which is a power of 2."""
    for _ in range(reduction.bit_length() - 1):
        pixels = halve_image(pixels)
    return pixels


def convert_in_bands(convert: Callable[[NDArray[Any]], NDArray[Any]], samples: NDArray[Any]) -> Any:
    """Convert a band of rows at a time, so that the temporary arrays stay small."""
    rows = max(1, _BAND_PIXELS // samples.shape[1])
    first = convert(samples[:rows])
    if len(samples) <= rows:
        return first
    converted = np.zeros((len(samples), *first.shape[1:]), first.dtype)
    converted[:rows] = first
    for start in range(rows, len(samples), rows):
        converted[start : start + rows] = convert(samples[start : start + rows])
    return converted


def to_8_bits(samples: NDArray[Any], bits: int | None = None) -> Rgb:
    """`bits` is the depth that a header states; without it, the brightest sample decides."""
    if samples.dtype == np.uint8:
        return samples
    gain = 255 / _find_white_level(samples, bits)
    if samples.dtype == np.uint16 and samples.flags.c_contiguous:
        return cv2.convertScaleAbs(samples, alpha=gain)

    def convert(band: NDArray[Any]) -> Rgb:
        # fmax also turns NaN, which marks what lies outside the field, into black.
        return cv2.convertScaleAbs(np.fmax(band.astype(np.float32, order="C"), 0), alpha=gain)

    return convert_in_bands(convert, samples)


def _find_white_level(samples: NDArray[Any], bits: int | None) -> int:
    levels = [2**depth - 1 for depth in ((bits,) if bits else _COMMON_BIT_DEPTHS)]
    if samples.dtype.kind == "f":
        minimum, maximum = np.fmin.reduce(samples, axis=None), np.fmax.reduce(samples, axis=None)
        for level in (1, *levels[:5]):
            if (
                -_MAX_OVERSHOOT * min(level, maximum)
                <= minimum
                <= maximum
                <= level * (1 + _MAX_OVERSHOOT)
            ):
                return level
    elif samples.dtype.kind in "biu":
        minimum, maximum = int(samples.min()), int(samples.max())
        if minimum >= 0 and (bits or maximum <= levels[-1]):
            return next((level for level in levels if maximum <= level), levels[-1])
    else:
        minimum = maximum = "unknown"
    raise UnreadableError(
        f"the pixels are {samples.dtype} from {minimum} to {maximum}; "
        "give uint8, uint16, or floats from 0 to 1"
    )
