"""The measures of the nerve head, on shapes with known values."""

import numpy as np
import pytest

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.image_attributes import ImageAttributes
from opticdisc.shared.domain.measures import compute_rim_profile, measure_contours
from opticdisc.shared.domain.nerve_head import NerveHead
from opticdisc.shared.results import PhotographResult

CENTRE = np.array([500.0, 400.0])
IMAGE_COORDINATE_MEASURES = ("disc_x_px", "disc_y_px", "fovea_x_px", "fovea_y_px", "rim_left_px")


def make_left_eye(flip=(1, 1), label="L", **fields):
    """The cup is shifted up and towards the macula, and the disc tilts 20 degrees towards it."""
    disc = geometry.make_ellipse((0, 0), (50, 60), np.deg2rad(20))
    cup = geometry.make_ellipse((10, -6), 25)
    disc, cup, fovea = (CENTRE + np.multiply(points, flip) for points in (disc, cup, (300, 40)))
    attributes = ImageAttributes(macula_side=flip[0], fovea_xy_px=tuple(fovea))
    return PhotographResult(
        status="measured",
        drawn_disc=disc,
        drawn_cup=cup,
        eye=label,
        attributes=attributes,
        **fields,
    )


def test_a_known_nerve_head_gives_its_measures():
    actual = make_left_eye(spacing_x_mm=0.01, spacing_y_mm=0.02).get_measures()

    assert actual["disc_ovality"] == pytest.approx(1.2, abs=0.001)
    assert actual["disc_tilt_deg"] == pytest.approx(20, abs=0.1)
    assert actual["cup_area_px2"] == pytest.approx(np.pi * 25**2, rel=0.002)
    assert actual["rim_area_mm2"] == pytest.approx(np.pi * (50 * 60 - 25**2) * 2e-4, rel=0.003)
    assert actual["fovea_distance_diameters"] == pytest.approx(302.65 / 109.54, rel=0.002)
    assert actual["fovea_distance_mm"] == pytest.approx(np.hypot(3, 0.8), abs=0.001)
    assert actual["fovea_angle_deg"] == pytest.approx(7.6)
    assert 0 < actual["rim_min_angle_deg"] < 45
    assert actual["isnt"] == 0


@pytest.mark.parametrize("seed", range(20))
def test_the_thinnest_rim_lies_where_the_cup_is_shifted_to(seed):
    """With a shift above 20 px, the disc's centre lies outside the cup."""
    shift_px, angle_deg = np.random.default_rng(seed).uniform([3, 0], [29, 360])
    direction = np.array([np.cos(np.deg2rad(angle_deg)), -np.sin(np.deg2rad(angle_deg))])
    disc = geometry.make_ellipse(CENTRE, 50)
    cup = geometry.make_ellipse(CENTRE + shift_px * direction, 20)

    actual = PhotographResult(
        status="measured", drawn_disc=disc, drawn_cup=cup, eye="L"
    ).get_measures()

    assert actual["rim_to_disc_min"] == pytest.approx((30 - shift_px) / 100, abs=0.001)
    assert abs((actual["rim_min_angle_deg"] - angle_deg + 180) % 360 - 180) < 3


def test_isnt_holds_only_in_that_order_and_needs_the_laterality():
    disc = geometry.make_ellipse(CENTRE, (50, 60))
    cup = geometry.make_ellipse(CENTRE + np.array([4, -2]), 20)

    isnt_values = [
        PhotographResult(status="measured", drawn_disc=disc, drawn_cup=cup, eye=x).get_measures()[
            "isnt"
        ]
        for x in ("L", "R", "")
    ]

    assert isnt_values == [1, 0, None]


@pytest.mark.parametrize(
    ("flip", "label", "note"),
    [
        ((1, 1), "", ""),
        ((-1, 1), "R", ""),
        ((-1, 1), "", ""),
        ((-1, 1), "L", "labelled as the left eye, but looks like a right; check the label"),
        ((-1, -1), "L", "upside down"),
    ],
)
def test_sector_names_are_anatomical_in_any_image_orientation(flip, label, note):
    upright, stored = make_left_eye(), make_left_eye(flip, label)

    expected, actual = upright.get_measures(), stored.get_measures()

    for name in expected.keys() - {*IMAGE_COORDINATE_MEASURES, "rim_right_px"}:
        assert actual[name] == pytest.approx(expected[name], abs=0.011), name
    profiles = [compute_rim_profile(NerveHead(x.disc, x.cup), x.context) for x in (upright, stored)]
    assert profiles[1] == pytest.approx(profiles[0], abs=2e-4)
    assert note in stored.laterality_note
    assert bool(note) == bool(stored.laterality_note)


def test_measures_missing_from_a_stored_row_are_computed_from_its_contours():
    unstored = make_left_eye()
    stored = {
        name: value
        for name, value in measure_contours(NerveHead(unstored.disc, unstored.cup)).items()
        if name.endswith("_px")
    }

    assert make_left_eye(stored_measures=stored).get_measures() == unstored.get_measures()
