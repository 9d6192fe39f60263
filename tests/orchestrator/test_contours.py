"""Drawing contours on an image."""

import numpy as np
import pytest

from opticdisc.orchestrator.contours import draw_contour
from opticdisc.shared.domain import geometry


@pytest.mark.parametrize("intensity", [15, 240])
def test_cup_contour_is_visible_on_dark_and_bright_images(intensity):
    image = np.full((64, 64, 3), intensity, np.uint8)
    draw_contour(image, geometry.make_ellipse((32, 32), 20), 1, (20, 30, 160))
    assert np.abs(image[32].mean(axis=1) - intensity).max() > 100
