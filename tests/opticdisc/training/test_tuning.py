"""`tune` changes only what gains, and keeps each eye's status and flag."""

from dataclasses import replace

import numpy as np
import pytest

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.evaluation.segmentation_metrics import Reference
from opticdisc.shared.decision.calibration import CONSENSUS
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import load_policy, parse_policy
from opticdisc.training.shrinkage import shrink_deviation
from opticdisc.training.tuning import tune_policy
from opticdisc.training.tuning_table import describe_changes
from opticdisc.training.uncertainty import replace_section
from tests.opticdisc.training.test_training import generate_samples


@pytest.fixture(scope="module")
def samples():
    return generate_samples(30, seed=0)


def replace_references(samples, *, shift=0.0, slope=1.0, noise_sd=0.06, seed=0):
    """Return `samples` with reported CDRs only; the line passes through (0.5, 0.5 + `shift`)."""
    cdrs = 0.5 + shift + slope * (samples.features.get_cdr("net") - 0.5)
    cdrs += np.random.default_rng(seed).normal(0, noise_sd, len(samples))
    return EvaluationSamples(
        replace(sample, reference=Reference(reported_cdr=cdr))
        for sample, cdr in zip(samples, cdrs, strict=True)
    )


@pytest.mark.parametrize(
    ("deviation", "expected"), [(0, 0), (0.9, 0), (-1, 0), (2, 1.5), (-10, -9.9)]
)
def test_a_deviation_is_shrunk_by_its_standard_error(deviation, expected):
    assert shrink_deviation(deviation, standard_error=1) == pytest.approx(expected)


def test_noise_alone_rarely_changes_the_line(samples):
    calibrations = [
        tune_policy(load_policy(), replace_references(samples, seed=seed)).habit
        for seed in range(10)
    ]

    assert sum(calibration == CONSENSUS for calibration in calibrations) >= 8
    assert {calibration.cup_slope for calibration in calibrations} == {1}


def test_a_shift_is_learned_without_a_slope(samples):
    tuned = tune_policy(load_policy(), replace_references(samples, shift=0.1))

    assert tuned.habit.cup_intercept == pytest.approx(0.1, abs=0.02)
    assert tuned.habit.cup_slope == 1


def test_a_real_slope_is_learned(samples):
    tuned = tune_policy(load_policy(), replace_references(samples, slope=0.7, noise_sd=0.01))

    assert tuned.habit.cup_slope == pytest.approx(0.7, abs=0.05)


def test_unbiased_contours_change_neither_the_line_nor_the_thresholds(samples):
    base = load_policy()

    tuned = tune_policy(base, samples)

    assert (tuned.thresholds, tuned.flags) == (base.thresholds, base.flags)
    assert list(describe_changes(base, tuned))[1].startswith("The CDR's line is unchanged")


@pytest.mark.parametrize("noise_sd", [0.01, 0.15])
def test_a_new_error_probability_changes_no_status_and_no_flag(samples, noise_sd):
    median_risk = np.median(run_cascade(load_policy(), samples.features).cup_risk)
    base = replace_section(
        load_policy(), "review", max_cup_risk=float(median_risk), max_disc_risk=1.0
    )
    base = replace_section(base, "flags", cdr_limit=0.5)

    tuned = tune_policy(base, replace_references(samples, shift=0.1, noise_sd=noise_sd))

    tuned = parse_policy(tuned.to_toml())
    before, after = (run_cascade(policy, samples.features) for policy in (base, tuned))
    assert not np.allclose(after.cup_risk, before.cup_risk, rtol=0.2, atol=0)
    assert set(before.status) == {"measured", "review"}
    assert list(after.status) == list(before.status)
    assert list(after.cdr >= tuned.flags.cdr_limit) == list(before.cdr >= base.flags.cdr_limit)
