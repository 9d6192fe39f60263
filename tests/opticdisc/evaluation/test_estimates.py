"""The statistics, against their textbook forms."""

import numpy as np
import pytest

from opticdisc.evaluation.estimates import estimate_icc, estimate_mean


def test_icc_matches_the_two_way_analysis_of_variance():
    rng = np.random.default_rng(0)
    ratings = rng.normal(0.5, 0.1, (40, 1)) + rng.normal([0, 0.05], 0.04, (40, 2))
    row_means, rater_means, grand_mean = (
        ratings.mean(axis=1, keepdims=True),
        ratings.mean(axis=0),
        ratings.mean(),
    )
    between_rows, between_raters = 2 * row_means.var(ddof=1), 40 * rater_means.var(ddof=1)
    residual = ((ratings - row_means - rater_means + grand_mean) ** 2).sum() / 39

    estimate = estimate_icc(*ratings.T)

    denominator = between_rows + residual + 2 * (between_raters - residual) / 40
    assert estimate.value == pytest.approx((between_rows - residual) / denominator)
    assert estimate.low < estimate.value < estimate.high < 1


def test_repeated_samples_of_the_same_patients_do_not_narrow_the_interval():
    values = np.append(np.random.default_rng(0).normal(0, 1, 400), np.nan)

    once = estimate_mean(values)
    repeated = estimate_mean(np.repeat(values, 4), np.repeat(np.arange(401), 4))

    assert once.high - once.low == pytest.approx(2 * 1.96 / 20, rel=0.1)
    assert repeated.high - repeated.low == pytest.approx(once.high - once.low)
    assert f"{estimate_mean(np.array([np.nan])):.1f} {estimate_mean(np.ones(1)):.1f}" == "- 1.0"
