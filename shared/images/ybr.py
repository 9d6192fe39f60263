"""Distinguishing YBR from RGB samples by the black border, since DICOM labels are often wrong."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.pixels import convert_color_space

from opticdisc.shared.domain.records import Rgb
from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images import colour, samples

_RGB_BLACK, _YBR_BLACK = (0, 0, 0), (0, 128, 128)
# RGB black after a conversion from YBR to RGB.
_CONVERTED_RGB_BLACK = (0, 135, 0)
_TOLERANCE_LEVELS = 32
_MIN_BORDER_FRACTION = 0.02


def convert_to_rgb(pixels: Rgb) -> Rgb:
    convert = partial(convert_color_space, current="YBR_FULL", desired="RGB")
    rgb: Rgb = samples.convert_in_bands(convert, pixels)
    return rgb


def is_rgb_already(pixels: Rgb, *, default: bool) -> bool:
    """Classify `pixels` that are labelled YBR. Return `default` if they have no border."""
    points = _sample_points(pixels)
    rgb_fraction = _match_colour(points, _RGB_BLACK).mean()
    ybr_fraction = _match_colour(points, _YBR_BLACK).mean()
    if max(rgb_fraction, ybr_fraction) < _MIN_BORDER_FRACTION:
        return default
    return bool(rgb_fraction > ybr_fraction)


def correct_decoded(pixels: Rgb) -> Rgb:
    """Return RGB for `pixels` that were decoded as RGB. Raise if a wrong conversion clipped them.

    The interior must agree with the border, so that a screenshot's background is not mistaken.
    """
    points = _sample_points(pixels)
    min_fraction = max(_MIN_BORDER_FRACTION, _match_colour(points, _RGB_BLACK).mean())
    is_border = _match_colour(points, _YBR_BLACK)
    # In a fundus Cr exceeds Cb, whereas blue is below green.
    if min_fraction < is_border.mean() < 1 and _is_dominant(points[~is_border], 2, over=1):
        return convert_to_rgb(pixels)
    is_border = _match_colour(points, _CONVERTED_RGB_BLACK)
    if min_fraction < is_border.mean() < 1 and _is_dominant(points[~is_border], 1, over=0):
        # A green-tinted red-free image has these colours too.
        colour.check_is_colour(pixels)
        raise UnreadableError(
            "its RGB samples are labelled as YBR or were converted from YBR twice; "
            "export it again with the correct PhotometricInterpretation"
        )
    return pixels


def _sample_points(pixels: Rgb) -> NDArray[Any]:
    step = max(1, min(pixels.shape[:2]) // 48)
    return pixels[::step, ::step].reshape(-1, 3).astype(int)


def _match_colour(points: NDArray[Any], levels: tuple[int, int, int]) -> NDArray[np.bool_]:
    return np.less(np.abs(points - levels).max(axis=1), _TOLERANCE_LEVELS)


def _is_dominant(points: NDArray[Any], channel: int, *, over: int) -> bool:
    return bool(np.mean(points[:, channel] > points[:, over]) > 0.8)
