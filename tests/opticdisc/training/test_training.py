"""`train`, `tune` and `evaluate`, on a set of synthetic photographs and masks."""

import os
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

import opticdisc
from opticdisc.evaluation import datasets
from opticdisc.evaluation.policy_metrics import compute_policy_metrics
from opticdisc.evaluation.samples import EvaluationSample, EvaluationSamples
from opticdisc.evaluation.segmentation_metrics import Reference, Region, SegmentationMetrics
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.feature_matrix import build_features
from opticdisc.shared.decision.policy import load_policy, parse_policy
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.domain.records import Segmentation
from opticdisc.shared.errors import OpticDiscError
from opticdisc.training.flag_limits import fit_flag_limits
from opticdisc.training.splits import split_by_grader_group, split_validation
from opticdisc.training.thresholds import fit_bands
from opticdisc.training.tuning import tune_and_validate, tune_policy
from opticdisc.training.tuning_set import match_tuning_set
from opticdisc.training.uncertainty import fit_uncertainty_model
from opticdisc.workers.models import get_model_version
from tests.helpers.photographs import get_disc_xy_px, make_jpeg

TRAIN_COUNT = 20


def run_cli(*arguments, models_dir=""):
    environment = {**os.environ, "OPTICDISC_MODELS_DIR": str(models_dir)}
    command_line = [sys.executable, "-m", "opticdisc", *map(str, arguments)]
    return subprocess.run(
        command_line, capture_output=True, text=True, env=environment, check=False
    )


@pytest.fixture(scope="module")
def labelled_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinic")
    (directory / "images").mkdir()
    (directory / "masks").mkdir()
    lines = ["id,split,cup,diagnosis"]
    for seed in range(TRAIN_COUNT + 2):
        (directory / "images" / f"eye{seed}.jpg").write_bytes(make_jpeg(seed))
        mask = np.zeros((640, 640), np.uint8)
        for radius_px, level in ((44, 128), (20, 255)):
            cv2.circle(
                mask, get_disc_xy_px(seed).round().astype(int).tolist(), radius_px, level, -1
            )
        cv2.imwrite(directory / "masks" / f"eye{seed}.png", mask)
        split = "train" if seed < TRAIN_COUNT else "test"
        lines.append(f"eye{seed},{split},1,{'glaucoma' if seed % 2 else 'normal'}")
    # One test photograph is blank, although its mask has a disc.
    cv2.imwrite(directory / "images" / f"eye{TRAIN_COUNT}.jpg", np.zeros((640, 640, 3), np.uint8))
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


def create_reference(disc, cup):
    disc_region, cup_region = (
        Region(geometry.fill_contour(contour, (200, 200))) for contour in (disc, cup)
    )
    return Reference(
        centre_xy_px=(100, 100), disc=disc, cup=cup, disc_region=disc_region, cup_region=cup_region
    )


def create_circle(radius_px):
    return geometry.make_ellipse((100, 100), radius_px)


def generate_samples(count, seed, *, disc_scale=1.0, cdr_shift=0.0, noise_scale=0.9, set_name="a"):
    """ASM beats SC only where it is confident; CDR errors grow with the network's uncertainty."""
    rng = np.random.default_rng(seed)
    samples = []
    for confidence, uncertainty, cdr in rng.uniform([0, 0.015, 0.35], [1, 0.06, 0.65], (count, 3)):
        radii_px = {name: 60 * rng.normal(1, 0.03) for name in METHODS}
        radii_px["asm"] = 60 * (1 + rng.choice([-1, 1]) * (0.005 if confidence > 0.6 else 0.13))
        results = {
            name: Segmentation(
                disc=create_circle(radius_px),
                cup=create_circle(cdr * radii_px["net"]),
                confidence=confidence if name == "asm" else 0.93,
                signals={"cup_doubt": uncertainty, "cup_view_spread": 0.01},
            )
            for name, radius_px in radii_px.items()
        }
        reference_cdr = np.clip(
            cdr + cdr_shift + rng.normal(0, noise_scale * uncertainty), 0.1, 0.95
        )
        samples.append(
            EvaluationSample(
                label=datasets.Label(set_name=set_name, id="", image=None),
                reference=create_reference(
                    create_circle(60 * disc_scale), create_circle(60 * disc_scale * reference_cdr)
                ),
                features=build_features(results, {"locator_doubt": 0.02, "sharpness": 1}),
                discs={name: result.disc for name, result in results.items()},
                cup=results["net"].cup,
            )
        )
    return EvaluationSamples(samples)


def test_segmentation_metrics_match_their_definitions():
    reference = create_reference(create_circle(80), create_circle(40))

    small = SegmentationMetrics(create_circle(64), create_circle(40), reference)
    missing = SegmentationMetrics(None, None, reference)

    assert small.disc_error == pytest.approx(0.36, abs=0.005)
    assert small.area_difference == pytest.approx(-0.36)
    assert small.hausdorff_px == pytest.approx(16, abs=0.1)
    assert small.cdr_error == pytest.approx(0.125)
    assert (missing.disc_error, missing.cup_error, missing.cdr_error) == (1, 1, -0.5)


@pytest.mark.parametrize("centre_xy_px", [(100, 100), (130, 80), (5, 190), (400, 400)])
def test_overlap_error_equals_that_of_the_rasterised_masks(centre_xy_px):
    contour = geometry.make_ellipse(centre_xy_px, (70, 50), 0.4)
    predicted = geometry.fill_contour(contour, (200, 200))
    reference = geometry.fill_contour(create_circle(60), (200, 200))

    error = Region(reference).compute_overlap_error(contour)

    assert error == pytest.approx(1 - (predicted & reference).sum() / (predicted | reference).sum())


def test_tuning_finds_the_confidence_threshold_of_a_method():
    policy = load_policy("paper").replace_thresholds({"asm": 0.0, "sc": 0.0})
    samples = generate_samples(100, seed=0)
    policy = policy.model_copy(update={"bands": fit_bands(samples)})

    result = tune_and_validate(policy, samples)

    assert result.policy.get_threshold("asm") == pytest.approx(0.6, abs=0.1)
    assert result.cross_validated.disc_error.mean() < 0.6 * result.before.disc_error.mean()


@pytest.mark.parametrize("name", ["default", "paper"])
def test_tuning_on_few_contours_fits_the_grader_bias_and_a_calibrated_interval(name):
    grader_bias = {"disc_scale": 0.9, "cdr_shift": -0.1}
    base_policy, test_samples = load_policy(name), generate_samples(200, seed=2, **grader_bias)

    result = tune_and_validate(base_policy, generate_samples(20, seed=1, **grader_bias))

    tuned = parse_policy(result.policy.to_toml())
    before, after = (
        compute_policy_metrics(base_policy, test_samples),
        compute_policy_metrics(tuned, test_samples),
    )
    assert tuned.habit.disc_scale["sc"] == pytest.approx(0.9, abs=0.02)
    assert abs(after.cdr_bias.mean()) < 0.03 < 0.08 < before.cdr_bias.mean()
    assert after.disc_error.mean() < 0.5 * before.disc_error.mean()
    assert after.covered.mean() > 0.85
    assert after.interval_width.mean() < 0.9 * before.interval_width.mean()
    assert after.interval_width.mean() == pytest.approx(
        result.in_sample.interval_width.mean(), rel=0.25
    )


def test_tuning_without_samples_raises_an_error_with_the_minimum_count():
    with pytest.raises(OpticDiscError, match="at least 15 photographs"):
        tune_and_validate(load_policy(), EvaluationSamples())


def test_noisier_graders_get_a_wider_interval_and_a_higher_error_probability():
    low_noise, high_noise = (
        tune_policy(load_policy(), generate_samples(40, seed=1, noise_scale=value))
        for value in (0.9, 3)
    )
    test_samples = generate_samples(200, seed=2, noise_scale=3)

    low, high = (
        compute_policy_metrics(low_noise, test_samples),
        compute_policy_metrics(high_noise, test_samples),
    )

    assert low.covered.mean() < 0.8 < high.covered.mean() < 0.97
    assert high.error_probability.mean() > 1.5 * low.error_probability.mean()


def test_reported_cdrs_alone_calibrate_the_cup_and_preserve_the_flags():
    with_contours, base_policy = generate_samples(30, seed=1, cdr_shift=0.1), load_policy()
    samples = EvaluationSamples(
        replace(sample, reference=Reference(reported_cdr=sample.reference.cdr))
        for sample in with_contours
    )
    base_policy = base_policy.model_copy(
        update={"flags": base_policy.flags.model_copy(update={"cdr_limit": 0.5})}
    )

    tuned = tune_policy(base_policy, samples)

    assert tuned.habit.disc_scale == {}
    assert tuned.habit.convert_consensus_cdr(0.5) == pytest.approx(0.6, abs=0.02)
    before, after = (
        run_cascade(policy, samples.features).cdr >= policy.flags.cdr_limit
        for policy in (base_policy, tuned)
    )
    assert before.any()
    assert (before == after).all()


def test_fitted_intervals_cover_held_out_samples_and_widen_with_uncertainty():
    policy = fit_uncertainty_model(load_policy(), generate_samples(300, seed=1))
    test_samples = generate_samples(300, seed=2)

    metrics = compute_policy_metrics(policy, test_samples)
    uncertainty = test_samples.features.get_column("net.cup_doubt")

    assert metrics.covered.mean() == pytest.approx(0.9, abs=0.05)
    assert np.corrcoef(uncertainty, metrics.interval_width)[0, 1] > 0.8


def test_grader_bias_widens_the_interval_without_changing_the_statuses():
    def fit_with_shift(shift):
        sets = [
            generate_samples(80, index, cdr_shift=index * shift, set_name=f"{index}")
            for index in (0, 1)
        ]
        return fit_uncertainty_model(
            load_policy(), EvaluationSamples(sum(sets, ())), has_unseen_graders=True
        )

    unbiased, biased = fit_with_shift(0), fit_with_shift(0.12)

    assert unbiased.trust.unfamiliar_half_width < 0.05 < 0.1 < biased.trust.unfamiliar_half_width
    features = generate_samples(50, seed=3).features
    assert (run_cascade(biased, features).doubt > run_cascade(unbiased, features).doubt).all()
    assert (
        np.mean(run_cascade(biased, features).status == run_cascade(unbiased, features).status)
        > 0.9
    )


def test_flag_limits_are_the_975th_percentile_of_normal_eyes_and_of_their_pairs():
    samples = EvaluationSamples(
        replace(
            sample, label=replace(sample.label, patient=f"{index // 2}", laterality="LR"[index % 2])
        )
        for index, sample in enumerate(generate_samples(400, seed=1))
    )
    permissive = parse_policy("[review]\nmax_disc_risk = 1\nmax_cup_risk = 1")

    flags = fit_flag_limits(permissive, samples).flags

    # The CDRs are spread evenly from 0.35 to 0.65.
    assert flags.cdr_limit == pytest.approx(0.35 + 0.975 * 0.3, abs=0.01)
    assert flags.asymmetry_limit == pytest.approx(0.3 * (1 - 0.025**0.5), abs=0.025)
    assert fit_flag_limits(permissive, EvaluationSamples(samples[:40])).flags == permissive.flags


def test_each_fold_holds_out_one_whole_grader_group():
    cups = {"a": True, "a-crops": True, "b": True, "discs": False}
    labels = [
        datasets.Label(set_name=name, id="", image=None, mask="mask", has_cup_annotation=has_cup)
        for name, has_cup in cups.items()
    ]

    folds = split_by_grader_group(labels, {"a-crops": "a"})

    assert folds == [{"a", "a-crops", "discs"}, {"b"}]


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [("tset,normal", "split is 'tset'"), ("train,ill", "diagnosis is 'ill'")],
)
def test_invalid_label_value_raises_an_error_with_its_line_number(
    labelled_set, tmp_path, cells, expected_message
):
    for name in ("images", "masks"):
        (tmp_path / name).symlink_to(labelled_set / name)
    text = "id,split,diagnosis\neye0,Training,Glaucomatous\n"
    (tmp_path / "labels.csv").write_text(text)
    assert [label.has_glaucoma for label in datasets.read_set(tmp_path, "train")] == [True]

    (tmp_path / "labels.csv").write_text(f"{text}eye1,{cells}")
    with pytest.raises(OpticDiscError, match=f"line 3: {expected_message}"):
        datasets.read_set(tmp_path, "train")


def test_validation_split_is_a_deterministic_fifth(labelled_set):
    labels = datasets.read_sets([labelled_set], "train")

    training, validation = split_validation(labels)

    assert (len(training), len(validation)) == (16, 4)
    assert set(split_validation(labels[::-1])[1]) == set(validation)


def test_labels_are_read_from_a_spreadsheet_csv_dialect(labelled_set, tmp_path):
    copy_directory = tmp_path / labelled_set.name
    copy_directory.mkdir()
    for name in ("images", "masks"):
        (copy_directory / name).symlink_to(labelled_set / name)
    text = (labelled_set / "labels.csv").read_text().upper().replace(",", ";")
    (copy_directory / "labels.csv").write_text(
        f"Our set;;;\n\n{text}\n;;;\n", "utf-8-sig", newline="\r\n"
    )

    def read_label_fields(directory):
        return [
            (label.id, label.has_cup_annotation, label.has_glaucoma)
            for label in datasets.read_set(directory, "train")
        ]

    assert read_label_fields(copy_directory) == read_label_fields(labelled_set)
    (copy_directory / "labels.csv").write_text("id,split\neye1,train\neye99,train")
    with pytest.raises(OpticDiscError, match="line 3: there is no images/eye99"):
        read_label_fields(copy_directory)


def test_evaluate_scores_a_missing_result_as_the_maximum_error(labelled_set, tmp_path):
    process = run_cli("evaluate", labelled_set, "--out", tmp_path)

    assert process.returncode == 0, process.stderr
    table = process.stdout.split("### Policy default: errors")[1].splitlines()
    _, _, photographs, disc_error, *_ = (cell.strip() for cell in table[4].split("|"))
    assert photographs == "2"
    assert 50 < float(disc_error.rstrip("%")) < 65
    assert {"bland-altman.png", "error-by-band.png"} < {path.name for path in tmp_path.iterdir()}


def test_too_few_samples_leave_the_uncertainty_model_unchanged():
    samples = generate_samples(10, seed=1)
    with_copies = EvaluationSamples(
        [*samples, *(replace(sample, is_degraded=True) for sample in samples * 4)]
    )

    assert fit_uncertainty_model(load_policy(), with_copies).trust == load_policy().trust


def test_tune_writes_a_loadable_policy(labelled_set, tmp_path):
    process = run_cli("tune", labelled_set, "--policy", "paper", "--out", tmp_path / "own.toml")

    assert "cross-validated" in process.stdout, process.stderr
    policy = load_policy(tmp_path / "own.toml")
    assert policy.order == ("asm", "sc", "eht")
    in_tuning_set = match_tuning_set(policy, labels := datasets.read_set(labelled_set, "all"))
    assert in_tuning_set == [int(label.id.removeprefix("eye")) < TRAIN_COUNT for label in labels]


def test_train_writes_a_usable_models_directory(labelled_set, tmp_path):
    pytest.importorskip("torch")
    options = ("--start", "shipped", "--steps", 2, "--batch-size", 4, "--last-steps", 1)

    process = run_cli("train", labelled_set, "--out", tmp_path, *options)

    assert process.returncode == 0, process.stderr
    assert process.stdout.split("Learning the policies")[1].count("for 1 steps") == 2
    for name in ("locator", *METHODS):
        assert get_model_version(name, tmp_path) != get_model_version(name)
    assert load_policy("default", tmp_path).bands != load_policy("default").bands
    trained, shipped = (
        opticdisc.analyse(make_jpeg(50), models_dir=tmp_path),
        opticdisc.analyse(make_jpeg(50)),
    )
    assert geometry.compute_iou_matrix([trained.candidates["net"].disc, shipped.disc])[0, 1] > 0.85
