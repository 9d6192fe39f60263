"""Graders' and other tools' masks."""

import cv2
import numpy as np
import pytest

from opticdisc.shared.errors import UnreadableError
from opticdisc.shared.images.nerve_masks import read_nerve_mask


def draw_mask(top, bottom):
    mask = np.zeros((1500, 1500), np.uint8)
    mask[top:bottom, 300:500] = 128
    mask[top + 40 : top + 90, 350:450] = 255
    return mask


@pytest.mark.parametrize("rows", [(600, 800), (0, 200), (1300, 1500)])
@pytest.mark.parametrize("png_filter", ["NONE", "SUB", "UP", "AVG", "PAETH"])
def test_a_large_png_gives_the_contours_of_its_pixels_under_every_filter(rows, png_filter):
    option = [cv2.IMWRITE_PNG_FILTER, getattr(cv2, f"IMWRITE_PNG_FILTER_{png_filter}")]
    png = cv2.imencode(".png", draw_mask(*rows), option)[1].tobytes()

    from_file, from_pixels = read_nerve_mask(png), read_nerve_mask(draw_mask(*rows))

    for name, expected in vars(from_pixels).items():
        assert np.array_equal(getattr(from_file, name), expected), name


def test_a_corrupt_large_png_is_rejected():
    png = bytearray(cv2.imencode(".png", draw_mask(600, 800))[1].tobytes())
    png[200:260] = bytes(range(60))

    with pytest.raises(UnreadableError):
        read_nerve_mask(bytes(png))


def test_a_blurred_edge_is_thresholded_at_its_midpoint():
    soft = read_nerve_mask(cv2.GaussianBlur(draw_mask(600, 800), (0, 0), 1.5))

    assert (np.ptp(soft.disc[:, 1]), np.ptp(soft.cup[:, 1])) == (200, 50)
