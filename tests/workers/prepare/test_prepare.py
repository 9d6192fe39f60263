"""The locator, the gradability checks and the network, with the shipped models."""

import cv2
import numpy as np
import pytest
from skimage import data, exposure

import opticdisc
from opticdisc.shared.domain import geometry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.decode import from_array
from opticdisc.workers.models import get_model_version
from opticdisc.workers.prepare.crop import prepare_photograph
from opticdisc.workers.prepare.field import (
    Pyramid,
    fill_outside,
    is_in_field,
    make_field_mask,
    make_transform,
)
from tests.helpers.photographs import encode_image

RETINA = data.retina()
SMALL = cv2.resize(RETINA, (600, 600), interpolation=cv2.INTER_AREA)
DISC_XY_PX = np.array([225, 642])


@pytest.fixture(scope="module")
def baseline():
    return opticdisc.analyse(RETINA)


def add_border(level):
    framed = np.where(RETINA.max(axis=2, keepdims=True) < 20, level, RETINA).astype(np.uint8)
    return np.pad(framed, ((60, 60), (60, 60), (0, 0)), constant_values=level)


def embed_in_page(*images):
    """A light window with a blue title bar."""
    page = np.full((1500, 2000, 3), 235, np.uint8)
    page[:50] = (40, 80, 160)
    for index, rgb in enumerate(images):
        page[100 + index // 2 * 650 :, 500 + index % 2 * 650 :][:600, :600] = rgb
    return page


def embed_in_lens():
    room = cv2.circle(cv2.resize(data.coffee(), (1600, 1100)), (700, 500), 330, (15, 15, 15), -1)
    room[200:800, 400:1000][SMALL.max(axis=2) > 40] = SMALL[SMALL.max(axis=2) > 40]
    return room


def apply_gains(*gains):
    return (SMALL * np.array(gains)).clip(0, 255).astype(np.uint8)


def draw_spot():
    rgb = np.zeros((600, 600, 3), np.uint8)
    cv2.circle(rgb, (300, 300), 290, (190, 80, 40), -1)
    return cv2.GaussianBlur(cv2.circle(rgb, (200, 300), 45, (250, 220, 150), -1), (0, 0), 2)


def test_every_method_segments_the_retinas_disc(baseline):
    assert baseline.status == "measured"
    assert baseline.cdr_low < baseline.cdr < baseline.cdr_high
    for candidate in baseline.candidates.values():
        assert np.hypot(*(geometry.get_centre_xy_px(candidate.disc) - DISC_XY_PX)) < 30


@pytest.mark.parametrize(
    "make_image",
    [
        pytest.param(lambda: RETINA[:, ::-1], id="mirrored"),
        pytest.param(lambda: cv2.resize(RETINA, (600, 600), interpolation=3), id="smaller"),
        pytest.param(lambda: cv2.resize(RETINA, (4100, 4100)), id="larger"),
        pytest.param(lambda: np.pad(RETINA, ((90, 0), (300, 500), (0, 0))), id="padded"),
        pytest.param(lambda: add_border(255), id="white border"),
        pytest.param(lambda: add_border(128), id="grey border"),
        pytest.param(lambda: encode_image(RETINA), id="JPEG"),
        pytest.param(lambda: RETINA[..., ::-1], id="red and blue swapped"),
        pytest.param(lambda: embed_in_page(SMALL), id="screenshot"),
        pytest.param(embed_in_lens, id="hand-held lens"),
    ],
)
def test_the_cdr_is_robust_to_encoding_and_framing(baseline, make_image):
    result = opticdisc.analyse(make_image())

    assert (result.status, result.cdr) == ("measured", pytest.approx(baseline.cdr, abs=0.02))


@pytest.mark.parametrize(
    ("make_image", "reason"),
    [
        (lambda: np.rot90(SMALL), "on its side"),
        (lambda: exposure.equalize_adapthist(SMALL, clip_limit=0.03), "enhanced"),
        (lambda: apply_gains(0.7, 1.5, 0), "two-laser"),
    ],
)
def test_an_altered_image_needs_review_with_the_reason(make_image, reason):
    result = opticdisc.analyse(make_image())

    assert result.status == "review"
    assert reason in result.reason


@pytest.mark.parametrize(
    ("make_image", "advice"),
    [
        (lambda: apply_gains(0.15, 0.15, 0.15), "more flash"),
        (lambda: apply_gains(1.8, 1.8, 1.8), "less flash"),
        (lambda: cv2.GaussianBlur(SMALL, (0, 0), 2.6), "focus on"),
        (lambda: apply_gains(0.2, 0.2, 0.2) + np.uint8([170, 150, 130]), "hazy"),
    ],
    ids=["dark", "bright", "blurred", "hazy"],
)
def test_a_poor_photograph_has_a_low_quality_and_retake_advice(baseline, make_image, advice):
    result = opticdisc.analyse(make_image())

    assert result.status != "measured"
    assert advice in result.reason
    assert result.quality < 0.3 < baseline.quality


def test_a_disc_cut_only_at_its_side_keeps_its_vertical_cdr(baseline):
    result = opticdisc.analyse(
        RETINA[:, round(baseline.disc_x_px - 0.4 * baseline.disc_width_px) :]
    )

    assert result.cdr == pytest.approx(baseline.cdr, abs=0.05)
    assert result.disc_width_px is result.cdr_area is result.rim_left_px is None
    assert result.rim_right_px > 0


def test_laterality_and_fovea_are_detected_in_an_image_and_its_mirror(baseline):
    mirrored = opticdisc.analyse(RETINA[:, ::-1])

    assert (baseline.eye_seen, mirrored.eye_seen) == ("L", "R")
    assert (baseline.fovea_x_px, baseline.fovea_y_px) == pytest.approx((700, 700), abs=70)
    assert mirrored.rim_nasal_px == pytest.approx(baseline.rim_nasal_px, abs=2)


@pytest.mark.parametrize("diameters", [1.25, 1.7])
def test_a_crop_around_the_disc_gives_the_same_disc(baseline, diameters):
    half_px = round(diameters * baseline.disc_height_px / 2)
    left, top = round(baseline.disc_x_px) - half_px, round(baseline.disc_y_px) - half_px

    cropped = opticdisc.analyse(RETINA[top : top + 2 * half_px, left : left + 2 * half_px])

    assert (
        geometry.compute_iou_matrix([baseline.disc, cropped.disc + np.array([left, top])])[0, 1]
        > 0.9
    )
    assert cropped.cdr == pytest.approx(baseline.cdr, abs=0.05)


@pytest.mark.parametrize(
    ("make_image", "reason"),
    [
        (lambda: RETINA // 20, "black"),
        (lambda: np.full((600, 600, 3), 255, np.uint8), "blank"),
        (lambda: cv2.GaussianBlur(RETINA[::2, ::2], (0, 0), 9), "blurred"),
        (lambda: RETINA[:, 500:], "no optic disc"),
        (lambda: RETINA[:, 235:], "cut by the edge"),
        (lambda: RETINA[600:], "cut by the edge"),
        (lambda: np.hstack([SMALL, SMALL[:, ::-1]]), "two discs"),
        (lambda: embed_in_page(SMALL, SMALL[:, ::-1], SMALL, SMALL), "two discs"),
        (lambda: cv2.resize(RETINA, (180, 180), interpolation=3), "px across"),
        (data.astronaut, "not a fundus"),
        (data.coffee, "not a fundus"),
        (data.chelsea, "not a fundus"),
        (draw_spot, "not a fundus"),
    ],
)
def test_an_ungradable_image_has_a_reason_and_no_cdr(make_image, reason):
    result = opticdisc.analyse(make_image())

    assert (result.status, result.cdr) == ("ungradable", None)
    assert reason in result.reason


def test_a_seed_point_selects_the_disc():
    two_eyes = from_array(np.hstack([RETINA, RETINA]))

    for x_px, y_px in (DISC_XY_PX, DISC_XY_PX + np.array([RETINA.shape[1], 0])):
        crop = prepare_photograph(two_eyes, seed_xy_px=(x_px, y_px)).crop
        assert crop.transform.to_crop(np.array([x_px, y_px])) == pytest.approx([96, 96], abs=12)


@pytest.mark.parametrize("margin_px", [215, 235])
def test_a_seed_point_gives_a_crop_where_the_detected_field_cuts_the_disc(margin_px):
    rgb = RETINA.copy()
    rgb[:, :margin_px] = rgb[:, :margin_px, 1:2]
    rgb[:630] = rgb[:630, :, 1:2]
    photograph = from_array(rgb)
    assert prepare_photograph(photograph).crop is None

    crop = prepare_photograph(photograph, seed_xy_px=tuple(DISC_XY_PX)).crop

    assert crop.transform.to_crop(DISC_XY_PX) == pytest.approx([96, 96], abs=40)


@pytest.mark.parametrize("side_px", [100, 333, 900])
def test_a_view_is_consistent_with_its_transform(side_px):
    rgb = np.zeros((1000, 1000, 3), np.uint8)
    rgb[500:531, 470:501] = 255
    transform = make_transform((480.3, 510.7), side_px, 192)

    moments = cv2.moments(Pyramid(rgb).sample_view(transform, 192)[..., 0])

    centroid_xy_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    assert transform.to_photograph(centroid_xy_px) == pytest.approx(
        [485, 515], abs=0.1 * transform.scale
    )


def test_a_view_is_within_the_field_exactly_when_its_mask_is_full():
    rng, field = np.random.default_rng(0), geometry.make_ellipse((500, 400), (450, 350), 0.3)
    views = [make_transform(rng.uniform(200, 700, 2), rng.uniform(50, 400), 40) for _ in range(200)]

    within = [is_in_field(field, view, 40) for view in views]

    assert within == [make_field_mask(field, view, 40).all() for view in views]
    assert 50 < sum(within) < 150


def test_the_border_leaves_no_edge_in_a_crop():
    inside = np.zeros((192, 192), bool)
    inside[:, 70:] = True
    rgb = np.where(inside[..., None], [180, 90, 40], 255).astype(np.uint8)

    assert np.abs(fill_outside(rgb, inside).astype(int) - [180, 90, 40]).max() <= 2


def test_the_error_for_a_corrupt_model_names_its_file(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"not a model")

    with pytest.raises(OpticDiscError, match=r"net\.onnx cannot be read"):
        get_model_version("net", tmp_path)
