"""Drawing a contour on an image, for the export, the PACS and `explain`."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.domain.records import Contour

_SUBPIXEL_BITS = 4
# The cup's dark line is visible on a bright cup. A light edge keeps it visible on a dark image.
_DARK_THRESHOLD, _EDGE_COLOUR = 80, (235, 235, 235)


def draw_contour(
    image: NDArray[Any], contour: Contour, scale: float, colour: tuple[int, ...], width_px: int = 1
) -> None:
    """Draw in place. `scale` is the number of pixels of `image` per unit of `contour`."""
    # The origin is the first pixel's centre, whereas scaling is about the image's corner.
    points = np.rint(((contour + 0.5) * scale - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    if np.mean(colour) < _DARK_THRESHOLD:
        # OpenCV draws a width of 2 three pixels wide.
        edge_px = width_px + (1 if width_px == 1 else 2)
        cv2.polylines(image, [points], True, _EDGE_COLOUR, edge_px, cv2.LINE_AA, _SUBPIXEL_BITS)
    cv2.polylines(image, [points], True, colour, width_px, cv2.LINE_AA, _SUBPIXEL_BITS)
