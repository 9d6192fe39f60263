"""Fitting the calibration for a clinic's graders, from their contours or their CDRs alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.stats import trim_mean

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.calibration import GraderCalibration
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain import geometry
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.domain.records import Contour
from opticdisc.training.shrinkage import compute_standard_error, shrink_deviation

MIN_FIT_SAMPLES = 10
# The standard deviation of the slope's prior around 1, which dominates for few samples.
_SLOPE_PRIOR_SD = 0.15
_HUBER_THRESHOLD_SD = 1.5
_REWEIGHTING_ITERATIONS = 20
# At each end.
_TRIMMED_FRACTION = 0.15
_DIGITS = 4


def _compute_log_ratios(
    pairs: list[tuple[Any, Any]], get_size: Callable[[Contour], float]
) -> Floats:
    """Return the log size ratio of each (reference, predicted) pair; NaN if either is None."""
    ratios = [
        np.nan
        if reference is None or predicted is None
        else get_size(reference) / get_size(predicted)
        for reference, predicted in pairs
    ]
    return np.log(np.array(ratios))


def _estimate_ratio(log_ratios: Floats) -> float:
    """Return the trimmed geometric mean of the ratios, shrunk towards 1."""
    log_ratios = log_ratios[np.isfinite(log_ratios)]
    if len(log_ratios) < MIN_FIT_SAMPLES:
        return 1.0
    # A trimmed mean's standard error comes from the winsorised values.
    bounds = np.quantile(log_ratios, [_TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION])
    error = compute_standard_error(np.clip(log_ratios, *bounds)) / (1 - 2 * _TRIMMED_FRACTION)
    ratio = np.exp(shrink_deviation(trim_mean(log_ratios, _TRIMMED_FRACTION), error))
    return round(float(np.clip(ratio, 0.5, 2)), _DIGITS)


def _compute_aspect_ratio(contour: Contour) -> float:
    """Return a value proportional to width / height for an ellipse of this height and area."""
    return geometry.get_area_px2(contour) / geometry.get_height_px(contour) ** 2


def _fit_robust_line(
    predicted: Floats, reference: Floats, *, fit_slope: bool
) -> tuple[float, float]:
    """Return (intercept, slope) by Huber regression, shrunk towards the identity."""
    is_valid = np.isfinite(predicted + reference)
    if is_valid.sum() < MIN_FIT_SAMPLES:
        return 0.0, 1.0
    mean_cdr, differences = predicted[is_valid].mean(), (reference - predicted)[is_valid]
    design = np.column_stack(
        [np.ones(len(differences)), fit_slope * (predicted[is_valid] - mean_cdr)]
    )
    prior_precision = np.diag([0, _SLOPE_PRIOR_SD**-2])
    line = np.array([np.median(differences), 0])
    for _ in range(_REWEIGHTING_ITERATIONS):
        residuals = np.abs(differences - design @ line)
        # The standard deviation of the residuals, from their median absolute value.
        scale = max(1.48 * np.median(residuals), 1e-3)
        weights = scale**-2 / np.maximum(residuals / (_HUBER_THRESHOLD_SD * scale), 1)
        covariance = np.linalg.inv(design.T * weights @ design + prior_precision)
        line = covariance @ (design.T @ (weights * differences))
    shift, slope = map(shrink_deviation, line, np.sqrt(np.diag(covariance)), strict=True)
    slope = float(np.clip(slope, -0.5, 0.5))
    intercept = np.clip(shift - slope * mean_cdr, -0.5, 0.5)
    return round(float(intercept), _DIGITS), round(1 + slope, _DIGITS)


def fit_disc_calibration(policy: Policy, samples: EvaluationSamples) -> GraderCalibration:
    """Return the calibration of `policy` with the disc's fields refitted, for every method."""
    pairs_by_method = {
        method: [(sample.reference.disc, sample.discs.get(method)) for sample in samples]
        for method in samples.features.methods
    }
    widening = _estimate_ratio(
        _compute_log_ratios(pairs_by_method[CUP_METHOD], _compute_aspect_ratio)
    )
    scales = {
        method: _estimate_ratio(
            _compute_log_ratios(pairs, geometry.get_diameter_px) - np.log(widening) / 2
        )
        for method, pairs in pairs_by_method.items()
    }
    scales = {method: scale for method, scale in scales.items() if scale != 1}
    return policy.habit.model_copy(update={"disc_scale": scales, "disc_widening": widening})


def fit_cdr_calibration(
    policy: Policy, samples: EvaluationSamples, *, fit_slope: bool = True
) -> GraderCalibration:
    """Return the calibration of `policy` with the CDR's line refitted, for its selected discs."""
    without_line = policy.habit.model_copy(update={"cup_intercept": 0.0, "cup_slope": 1.0})
    decisions = run_cascade(policy.model_copy(update={"habit": without_line}), samples.features)
    intercept, slope = _fit_robust_line(decisions.cdr, samples.reference_cdr, fit_slope=fit_slope)
    return policy.habit.model_copy(update={"cup_intercept": intercept, "cup_slope": slope})


def compute_cup_log_widenings(samples: EvaluationSamples) -> Floats:
    """Return the log of each reference cup's aspect ratio over the network's; NaN without one."""
    pairs = [(sample.reference.cup, sample.cup) for sample in samples]
    return _compute_log_ratios(pairs, _compute_aspect_ratio)


def fit_cup_widening(policy: Policy, samples: EvaluationSamples) -> GraderCalibration:
    """Return the calibration of `policy` with `cup_widening` refitted."""
    widening = _estimate_ratio(compute_cup_log_widenings(samples))
    return policy.habit.model_copy(update={"cup_widening": widening})
