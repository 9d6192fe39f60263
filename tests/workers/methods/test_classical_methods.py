"""ASM, EHT and SC on synthetic discs with seeded noise."""

from importlib import import_module

import cv2
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.records import CROP_SIZE_PX, TrainingExample
from opticdisc.shared.images.samples import halve_image
from opticdisc.workers.methods import asm, sc
from opticdisc.workers.methods.classical import edges, fitting, hough, imaging, shapes, superpixels

SHAPE = (CROP_SIZE_PX, CROP_SIZE_PX)
NAMES = ("asm", "eht", "sc")


def draw_example(seed, *, centre_xy_px=None, hidden_deg=0, set_name="drawn"):
    """Draw a disc with a cup and vessels. A bright patch occludes `hidden_deg` of its rim."""
    rng = np.random.default_rng(seed)
    centre = np.array(centre_xy_px or rng.normal(95.5, 3, 2))
    semi_axes_px = rng.uniform(44, 52) * np.array([1, rng.uniform(1, 1.15)])
    disc = geometry.make_ellipse(centre, semi_axes_px, rng.normal(0, 0.4))
    cup = geometry.make_ellipse(centre + rng.normal(0, 3, 2), semi_axes_px * 0.5)
    bright = geometry.fill_contour(disc, SHAPE).astype(np.uint8)
    if hidden_deg:
        cv2.ellipse(bright, centre.astype(int), (75, 75), 0, -hidden_deg / 2, hidden_deg / 2, 1, -1)
    rgb = rng.uniform(0.8, 1.2, 3) * (150, 65, 30) + bright[..., None] * (55, 45, 25)
    rgb += geometry.fill_contour(cup, SHAPE)[..., None] * (10, 35, 30)
    vessels = np.zeros(SHAPE, np.uint8)
    for angle_rad in rng.uniform(0, 2 * np.pi, 6):
        end = centre + 150 * np.array([np.cos(angle_rad), np.sin(angle_rad)])
        cv2.line(vessels, centre.astype(int), end.astype(int), 1, int(rng.integers(2, 5)))
    rgb *= 1 - vessels[..., None] * (0.15, 0.45, 0.4)
    rgb = cv2.GaussianBlur(rgb, (0, 0), 1.2) + rng.normal(0, 3, rgb.shape)
    rgb = rgb.clip(0, 255).astype(np.uint8)
    rgb.flags.writeable = False
    return TrainingExample(rgb=rgb, disc=disc, cup=cup, set_name=set_name)


def compute_overlap_error(result, reference):
    return 1 - geometry.compute_iou_matrix([result, reference])[0, 1]


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """Models fitted on as few as ten examples."""
    models_directory = tmp_path_factory.mktemp("models")
    for name in NAMES:
        module = import_module(f"opticdisc.workers.methods.{name}")
        module.fit([draw_example(seed) for seed in range(10)], models_directory / module.MODEL_FILE)
    return models_directory


@pytest.fixture(scope="module", params=NAMES)
def method(request):
    return import_module(f"opticdisc.workers.methods.{request.param}")


@pytest.fixture(scope="module")
def segment(method, models_directory):
    model = method.load(models_directory / method.MODEL_FILE)
    return lambda rgb: method.segment(rgb, model)


def test_an_unseen_disc_is_segmented_despite_its_cup_and_vessels(segment):
    examples = [draw_example(seed) for seed in range(100, 110)]
    assert (
        max(compute_overlap_error(segment(example.rgb).disc, example.disc) for example in examples)
        < 0.05
    )


@pytest.mark.parametrize("centre_xy_px", [(68, 120), (125, 70)])
def test_a_disc_far_from_the_middle_of_the_crop_is_found(segment, centre_xy_px):
    example = draw_example(100, centre_xy_px=centre_xy_px)
    assert compute_overlap_error(segment(example.rgb).disc, example.disc) < 0.06


@pytest.mark.parametrize("gains", [(0.4, 0.4, 0.4), (0.8, 1.3, 2), (2, 1, 1)])
def test_a_dark_tinted_or_saturated_camera_gives_the_same_disc(segment, gains):
    example = draw_example(101)
    rgb = (example.rgb * gains).clip(0, 255).astype(np.uint8)
    assert compute_overlap_error(segment(rgb).disc, example.disc) < 0.06


def test_a_mirrored_crop_gives_the_mirrored_contour(segment):
    rgb = draw_example(102).rgb
    mirrored = segment(rgb[:, ::-1]).disc * (-1, 1) + (CROP_SIZE_PX - 1, 0)
    assert compute_overlap_error(mirrored, segment(rgb).disc) < 0.01


def test_confidence_falls_when_atrophy_hides_the_rim(segment):
    clear = [segment(draw_example(seed).rgb).confidence for seed in range(100, 105)]
    hidden = [
        segment(draw_example(seed, hidden_deg=100).rgb).confidence for seed in range(100, 105)
    ]
    assert max(hidden) < min(clear)
    assert len(set(clear)) == len(clear)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_flat_crop_has_no_disc(segment, level):
    assert segment(np.full((*SHAPE, 3), level, np.uint8)) is None


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), cells=st.integers(2, CROP_SIZE_PX))
def test_any_image_gives_none_or_a_valid_result(segment, seed, cells):
    noise = np.random.default_rng(seed).integers(0, 256, (cells, cells, 3), np.uint8)
    result = segment(cv2.resize(noise, SHAPE))
    if result is not None:
        assert 0 <= result.confidence <= 1
        assert 0 < geometry.get_diameter_px(result.disc) < 2 * CROP_SIZE_PX


def test_fitting_again_writes_the_same_bytes(method, models_directory, tmp_path):
    method.fit([draw_example(seed) for seed in range(10)], tmp_path / "again.npz")
    assert (tmp_path / "again.npz").read_bytes() == (
        models_directory / method.MODEL_FILE
    ).read_bytes()


def test_the_baselines_are_near_the_disc_but_worse_than_their_methods(models_directory):
    examples = [draw_example(seed) for seed in range(100, 110)]
    for module in (asm, sc):
        model = module.load(models_directory / module.MODEL_FILE)
        pairs = [(module.segment(example.rgb, model), example.disc) for example in examples]
        initial = np.mean(
            [compute_overlap_error(result.initial_contour, disc) for result, disc in pairs]
        )
        final = np.mean([compute_overlap_error(result.disc, disc) for result, disc in pairs])
        assert final < initial < 0.15


@given(
    width_px=st.floats(42, 52),
    aspect=st.floats(1, 1.25),
    angle_rad=st.floats(0, np.pi),
    shift_px=st.floats(-20, 20),
)
def test_the_hough_transform_recovers_an_ellipse_among_clutter(
    width_px, aspect, angle_rad, shift_px
):
    assume(width_px * aspect**0.5 <= hough.RADIUS_LIMITS_PX[1])
    rng = np.random.default_rng(0)
    rim = geometry.make_ellipse((96 + shift_px, 90), (width_px, width_px * aspect), angle_rad, 160)
    angles_rad = rng.uniform(0, 2 * np.pi, 300)
    points = edges.Edges(
        xy_px=np.vstack([rim + rng.normal(0, 0.4, rim.shape), rng.uniform(0, 191, (300, 2))]),
        gradient_xy=np.vstack(
            [-shapes.compute_normals(rim), np.c_[np.cos(angles_rad), np.sin(angles_rad)]]
        ),
        weights=np.full(460, 0.7),
    )
    ellipse = hough.find_ellipse(points, hough.find_circle(points))
    assert compute_overlap_error(ellipse.to_contour(), rim) < 0.035


def test_points_displaced_from_the_ellipse_are_not_inliers():
    contour = geometry.make_ellipse((96, 96), (46, 50), point_count=192)
    assert sc.compute_inlier_fraction(contour) > 0.95
    contour[:48] += 12 * shapes.compute_normals(contour)[:48]
    assert 0.65 < sc.compute_inlier_fraction(contour) < 0.76


def test_superpixels_follow_the_rim():
    example = draw_example(103)
    labels = superpixels.compute_labels(imaging.get_view(example.rgb))
    disc = halve_image(geometry.fill_contour(example.disc, SHAPE).astype(np.float32)) > 0.5
    grid = np.kron(np.arange(superpixels.COUNT).reshape(24, 24), np.ones((4, 4), int))

    def count_mislabelled(labels):
        return np.sum(
            (superpixels.compute_means(labels, disc.astype(np.float32))[labels, 0] > 0.5) != disc
        )

    assert count_mislabelled(labels) < count_mislabelled(grid) / 2


def test_a_small_set_has_the_same_total_weight_as_a_large_one():
    examples = [draw_example(0, set_name="small"), *[draw_example(1, set_name="large")] * 4]
    assert fitting.compute_sample_weights(examples) == pytest.approx(
        [0.5, 0.125, 0.125, 0.125, 0.125]
    )


def test_an_overwritten_array_does_not_get_a_cached_result(segment):
    first, second = (
        draw_example(40, centre_xy_px=(85, 85)),
        draw_example(41, centre_xy_px=(105, 105)),
    )
    rgb = first.rgb.copy()
    segment(rgb)

    rgb[:] = second.rgb

    assert compute_overlap_error(segment(rgb).disc, second.disc) < 0.12
