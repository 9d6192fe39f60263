import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.measures import measure_contours
from opticdisc.shared.domain.nerve_head import NerveHead, compute_vertical_cdr
from opticdisc.shared.domain.records import CropTransform

coordinates = st.floats(80, 120)
semi_axes = st.floats(15, 60)
ellipses = st.builds(
    geometry.make_ellipse,
    st.tuples(coordinates, coordinates),
    st.tuples(semi_axes, semi_axes),
    st.floats(0, np.pi),
)


def make_circle(x_px, y_px, radius_px):
    return geometry.make_ellipse((x_px, y_px), radius_px)


@given(ellipses)
def test_a_contour_round_trips_through_a_mask(contour):
    mask = geometry.fill_contour(contour, (200, 200))
    traced = geometry.trace_contour(mask)

    assert np.array_equal(geometry.fill_contour(traced, (200, 200)), mask)
    assert geometry.get_height_px(traced) == mask.any(axis=1).sum()
    assert mask.sum() == pytest.approx(geometry.get_area_px2(contour), rel=0.02)


@given(ellipses, ellipses)
def test_the_overlap_of_contours_is_that_of_their_masks(first, second):
    a, b = (geometry.fill_contour(4 * contour, (800, 800)) for contour in (first, second))

    overlaps = geometry.compute_iou_matrix([first, second])

    assert (
        overlaps[0, 1] == overlaps[1, 0] == pytest.approx((a & b).sum() / (a | b).sum(), abs=0.01)
    )
    assert np.diag(overlaps) == pytest.approx(1)


@given(ellipses, ellipses)
def test_a_clipped_cup_lies_inside_the_disc(disc, cup):
    centre = geometry.get_centre_xy_px(disc)

    enlarged_disc = centre + 1.02 * (disc - centre)
    assert all(
        geometry.contains_point(enlarged_disc, point) for point in NerveHead(disc, cup).clipped_cup
    )
    assert 0 <= compute_vertical_cdr(disc, cup) <= 1


@given(ellipses, st.floats(0.2, 20), coordinates)
def test_a_crop_transform_round_trips_points(contour, scale, origin_px):
    transform = CropTransform(origin_x_px=origin_px, origin_y_px=-origin_px, scale=scale)

    assert transform.to_crop(transform.to_photograph(contour)) == pytest.approx(contour)


def test_each_ratio_uses_its_own_axis():
    disc, cup = make_circle(0, 0, 50), geometry.make_ellipse((0, 0), (20, 30))
    measures = measure_contours(NerveHead(disc, cup))

    assert compute_vertical_cdr(disc, cup) == pytest.approx(0.6)
    assert measures["cdr_horizontal"] == pytest.approx(0.4)
    assert measures["cdr_area"] == pytest.approx(0.24)


def test_an_inferior_cup_thins_the_inferior_rim():
    measures = measure_contours(NerveHead(make_circle(0, 0, 50), make_circle(0, 20, 25)))

    assert measures["rim_inferior_px"] < 8
    assert measures["rim_superior_px"] > 40
    assert measures["rim_left_px"] == pytest.approx(measures["rim_right_px"])


def test_tracing_returns_the_largest_component_or_none():
    mask = np.zeros((50, 50), bool)
    assert geometry.trace_contour(mask) is None

    mask[2:5, 2:5] = mask[20:40, 10:20] = True
    assert geometry.get_centre_xy_px(geometry.trace_contour(mask)) == pytest.approx([14.5, 29.5])
