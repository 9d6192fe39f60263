"""`eye_seen`, from the two networks' macula directions."""

import pytest

from opticdisc.shared.domain.image_attributes import ImageAttributes


@pytest.mark.parametrize(
    ("locator_x", "network_x", "expected"),
    [
        (0.9, 0.3, "L"),
        (-0.3, -0.9, "R"),
        (0.9, None, "L"),
        (0.9, -0.4, ""),
        (0.05, 0.9, ""),
        (-0.2, -0.2, ""),
        (None, None, ""),
    ],
)
def test_eye_seen_needs_both_networks_to_agree(locator_x, network_x, expected):
    attributes = ImageAttributes.from_features({"macula_x": locator_x}, {"macula_x": network_x})

    assert attributes.eye_seen == expected
