"""The image quality of a crop. Each defect is scored from 0 (unusable) to 1 (absent)."""

import cv2
import numpy as np

from opticdisc.shared.domain.records import CROP_DISC_DIAMETER_PX, CROP_SIZE_PX, Rgb

_SIDE_PX = 128
_MARGIN_PX = (CROP_SIZE_PX - _SIDE_PX) // 2
_RADII = np.hypot(*np.mgrid[:_SIDE_PX, :_SIDE_PX] - (_SIDE_PX - 1) / 2) / (
    CROP_DISC_DIAMETER_PX / 2
)
_DISC = np.flatnonzero(_RADII < 0.95)
# Vessels cross the disc's edge in every eye, however large its cup.
_EDGE = np.flatnonzero((_RADII > 0.7) & (_RADII < 1.2))
_VESSEL_KERNEL = np.ones((11, 11), np.uint8)
_BLURS_PX = (0.8, 1.6, 3.2)
_CLIPPED_LEVEL = 248
# Keeps the noise of a dark image from counting as contrast.
_NOISE_LEVELS = 10

# Piecewise linear maps from a measurement to its score. About one screening photograph in fifty
# scores below 0.3 on any of them.
_BRIGHTNESS = ((25, 60, 110, 200), (0, 0.3, 0.8, 1))
_CLIPPED_FRACTION = ((0, 0.1, 0.3, 0.7), (1, 0.9, 0.3, 0))
_FINE_OVER_COARSE = ((0.32, 0.385, 0.45, 0.6), (0, 0.3, 0.8, 1))
_VESSEL_CONTRAST = ((0.015, 0.038, 0.08, 0.2), (0, 0.3, 0.65, 1))


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    return float(np.sort(values)[int(fraction * len(values))])


def assess_quality(rgb: Rgb) -> dict[str, float]:
    """Return the score of each defect, and `quality`, which is their minimum."""
    red, green, blue = cv2.split(rgb[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX])
    # Green shows the vessels best. Red is often clipped in a good photograph.
    fine, middle, coarse = (
        cv2.GaussianBlur(green.astype(np.float32), (0, 0), x) for x in _BLURS_PX
    )
    tissue = cv2.morphologyEx(fine, cv2.MORPH_CLOSE, _VESSEL_KERNEL)
    fine, middle, coarse, tissue = (image.take(_EDGE) for image in (fine, middle, coarse, tissue))
    fine_detail, coarse_detail = (
        np.mean(np.abs(detail) / (coarse + _NOISE_LEVELS))
        for detail in (fine - middle, middle - coarse)
    )
    brightness = _get_quantile(cv2.max(cv2.max(red, green), blue).take(_DISC), 0.75)
    contrast = _get_quantile((tissue - fine) / (tissue + _NOISE_LEVELS), 0.9)
    scores = {
        "light": np.interp(brightness, *_BRIGHTNESS),
        "highlights": np.interp(np.mean(green.take(_DISC) >= _CLIPPED_LEVEL), *_CLIPPED_FRACTION),
        "focus": np.interp(fine_detail / (coarse_detail + 1e-6), *_FINE_OVER_COARSE),
        "clarity": np.interp(contrast, *_VESSEL_CONTRAST),
    }
    return {name: float(x) for name, x in (scores | {"quality": min(scores.values())}).items()}
