"""Means and intraclass correlations, each with its 95% bootstrap interval."""

import warnings
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from opticdisc.shared.decision.uncertainty_model import Floats

_RESAMPLE_COUNT, _RESAMPLES_PER_BATCH = 2000, 100


@dataclass(frozen=True)
class Estimate:
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan

    def __format__(self, format_spec: str) -> str:
        if not np.isfinite(self.value):
            return "-"
        value, low, high = (format(number, format_spec) for number in astuple(self))
        return f"{value} ({low}, {high})" if np.isfinite(self.low) else value


def _bootstrap_groups(terms: list[Floats], groups: Any, statistic: Callable[..., Any]) -> Estimate:
    """Resample whole `groups`; `statistic` gets the row count and the sum of each of `terms`."""
    is_valid = np.isfinite(np.array(terms)).all(axis=0)
    if not is_valid.any():
        return Estimate()
    groups = np.arange(len(is_valid)) if groups is None else groups
    indices = np.unique(groups[is_valid], return_inverse=True)[1]
    sums = [np.bincount(indices), *(np.bincount(indices, term[is_valid]) for term in terms)]

    def compute_statistic(*group_sums: Any, axis: int = -1) -> Any:
        return statistic(*(values.sum(axis) for values in group_sums))

    # The ICC of constant data is 0 / 0. Such resamples are left out of the interval.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        value = float(compute_statistic(*sums))
        if len(sums[0]) < 2 or not np.isfinite(value):
            return Estimate(value)
        result = bootstrap(
            sums,
            compute_statistic,
            n_resamples=_RESAMPLE_COUNT,
            batch=_RESAMPLES_PER_BATCH,
            paired=True,
            method="percentile",
            rng=0,
        )
    return Estimate(value, *np.nanquantile(result.bootstrap_distribution, [0.025, 0.975]))


def estimate_mean(values: Floats, groups: Any = None) -> Estimate:
    return _bootstrap_groups([values], groups, lambda count, total: total / count)


def _compute_icc_from_sums(
    count: Any, total: Any, total_squared: Any, difference: Any, difference_squared: Any
) -> Any:
    between_rows = (total_squared - total**2 / count) / (2 * (count - 1))
    between_raters = difference**2 / (2 * count)
    residual = (difference_squared - difference**2 / count) / (2 * (count - 1))
    denominator = between_rows + residual + 2 * (between_raters - residual) / count
    return (between_rows - residual) / denominator


def estimate_icc(first: Floats, second: Floats, groups: Any = None) -> Estimate:
    """Return ICC(2,1): the absolute agreement of two raters, so that a bias lowers it."""
    total, difference = first + second, first - second
    if np.isfinite(total).sum() < 3:
        return Estimate()
    return _bootstrap_groups(
        [total, total**2, difference, difference**2], groups, _compute_icc_from_sums
    )


def compute_icc(first: Floats, second: Floats) -> float:
    """Return the value of `estimate_icc` alone; a single group is not resampled."""
    return estimate_icc(first, second, groups=np.zeros(len(first))).value
