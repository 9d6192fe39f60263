"""A grader calibration changes the row, the contours and the mask consistently."""

import cv2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opticdisc
from opticdisc.shared.decision.calibration import GraderCalibration
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.nerve_head import compute_vertical_cdr
from tests.helpers.local import read_results_csv, run_cli
from tests.helpers.photographs import make_jpeg

CALIBRATED_POLICY = "[habit]\ndisc_scale = {net = 0.9}\ncup_intercept = 0.1\ncup_widening = 1.1"


@given(st.floats(0.05, 0.9), st.floats(-25, 25), st.floats(-25, 25), st.floats(8, 45))
def test_the_cup_is_scaled_to_the_cdr_even_if_the_disc_clips_it(cdr, x_px, y_px, radius_px):
    disc = geometry.make_ellipse((0, 0), 50)
    network_cup = geometry.make_ellipse((x_px, y_px), radius_px)

    cup = GraderCalibration(cup_widening=1.1).calibrate_cup(
        network_cup, disc, cdr, is_supplied=False
    )

    assert compute_vertical_cdr(disc, cup) == pytest.approx(cdr, abs=0.001)


def test_fuse_calibrates_row_and_mask_as_analyse_does_and_is_reversible(tmp_path):
    (photograph := tmp_path / "a.jpg").write_bytes(make_jpeg(1))
    (policy := tmp_path / "clinic.toml").write_text(CALIBRATED_POLICY)
    output_directory = tmp_path / "out"
    run_cli("run", photograph, "--out", output_directory)
    (before,) = read_results_csv(output_directory)

    run_cli("fuse", "--run", output_directory, "--policy", policy)

    (row,) = read_results_csv(output_directory)
    cdr, height_px = float(row["cdr"]), float(row["disc_height_px"])
    assert cdr == pytest.approx(float(before["cdr"]) + 0.1, abs=2e-4)
    assert height_px == pytest.approx(0.9 * float(before["disc_height_px"]), abs=0.02)
    assert float(row["cup_height_px"]) == pytest.approx(cdr * height_px, abs=0.03)
    mask = cv2.imread(output_directory / row["mask"], cv2.IMREAD_GRAYSCALE)
    assert (mask == 255).any(axis=1).sum() == pytest.approx(cdr * height_px, abs=1.5)
    result = opticdisc.analyse(photograph, policy=policy)
    assert (result.cdr, result.disc_height_px) == (cdr, height_px)
    assert (result.mask() == mask).all()

    run_cli("fuse", "--run", output_directory, "--policy", "default")
    assert read_results_csv(output_directory) == [before]
