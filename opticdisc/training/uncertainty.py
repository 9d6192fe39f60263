"""Fitting a policy's error models, intervals and risk limits on held-out samples."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision import uncertainty_model
from opticdisc.shared.decision.cascade import choose_methods, run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import ErrorModel, Floats
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.training.grader_calibration import fit_cdr_calibration

# A conformal quantile of fewer samples is dominated by sampling noise.
_MIN_SAMPLES = 30
# Each of the two risks may send these fractions to review: of all photographs, and of one set.
_REVIEW_FRACTION, _REVIEW_FRACTION_PER_SET = 0.05, 0.12
# A risk limit is clipped to the range in which a gross error is neither negligible nor likely.
_RISK_LIMIT_RANGE = (0.05, 0.25)
# An operator may change thresholds, so the methods that were not selected get some weight too.
_UNSELECTED_WEIGHT = 0.1
_L2_PENALTY = 2e-3


def replace_section(policy: Policy, section: str, **fields: Any) -> Policy:
    """Return `policy` with `fields` replaced in its nested model `section`."""
    return policy.model_copy(update={section: getattr(policy, section).model_copy(update=fields)})


def compute_set_weights(samples: EvaluationSamples) -> Floats:
    """Return sample weights that sum to 1 and weight each set by the square root of its size."""
    sizes = Counter(samples.set_names)
    weights = np.array([sizes[name] ** -0.5 for name in samples.set_names])
    return weights / weights.sum()


def compute_uncertainty_features(policy: Policy, samples: EvaluationSamples) -> dict[str, Floats]:
    """Return the uncertainty features of the method that `policy` selects for each sample."""
    return uncertainty_model.compute_uncertainty_features(
        samples.features, choose_methods(policy, samples.features)[0]
    )


def _fit_regressions(
    features: Floats, errors: Floats, weights: Floats, gross_error_threshold: float
) -> ErrorModel:
    """Fit a gamma regression of the error, then a logistic regression of a gross error.

    scikit-learn's estimators support neither non-negative slopes nor a non-zero prior mean.
    """
    weights = weights / weights.sum()
    feature_means = weights @ features
    design = np.column_stack([np.ones(len(errors)), features - feature_means])

    def compute_deviance(coefficients: Floats) -> tuple[float, Floats]:
        log_expected, slopes = design @ coefficients, np.r_[0, coefficients[1:]]
        ratio = (errors + 1e-3) * np.exp(-log_expected)
        value = weights @ (ratio + log_expected) + _L2_PENALTY * slopes @ slopes
        return value, design.T @ (weights * (1 - ratio)) + 2 * _L2_PENALTY * slopes

    initial = np.r_[np.log(weights @ errors + 1e-3), np.zeros(features.shape[1])]
    # More uncertainty must never predict less error.
    bounds = [(None, None), *[(0, None)] * features.shape[1]]
    fitted = minimize(compute_deviance, initial, jac=True, bounds=bounds).x
    log_ratios = design @ fitted - np.log(gross_error_threshold)
    is_gross_error = errors > gross_error_threshold

    def compute_log_loss(coefficients: Floats) -> float:
        logits = coefficients[0] + coefficients[1] * log_ratios
        # The penalty towards typical coefficients matters only if there are few gross errors.
        l2_penalty = 1e-4 * np.sum((coefficients - [0, 4]) ** 2)
        return weights @ (np.logaddexp(0, logits) - logits * is_gross_error) + l2_penalty

    offset, slope = minimize(compute_log_loss, [0, 4]).x
    slopes = zip(uncertainty_model.FEATURES, fitted[1:], strict=True)
    return ErrorModel(
        intercept=round(fitted[0] - fitted[1:] @ feature_means, 3),
        risk_offset=round(offset - slope * np.log(gross_error_threshold), 3),
        risk_slope=round(slope, 3),
        weights={name: round(weight, 3) for name, weight in slopes if weight > 0.005},
    )


def _fit_error_model(
    policy: Policy, samples: EvaluationSamples, metric: str, gross_error_threshold: float
) -> ErrorModel | None:
    """Return the error model of `metric`; None if fewer than `_MIN_SAMPLES` have its label."""
    # Count photographs, not their degraded copies. With too few, the interval factor is left
    # unchanged, and so must be the model that it was fitted for.
    if np.isfinite(samples.clean.get_metric(metric, CUP_METHOD)).sum() < _MIN_SAMPLES:
        return None
    features, set_weights = samples.features, compute_set_weights(samples)
    selected, _ = choose_methods(policy, features)
    rows, errors, weights = [], [], []
    for index, method in enumerate(features.methods):
        uncertainty = uncertainty_model.compute_uncertainty_features(
            features, np.full(len(samples), index)
        )
        error = np.abs(samples.get_metric(metric, method))
        output = (
            features.get_cdr(method) if metric == "cdr_error" else features.get_confidence(method)
        )
        is_valid = np.isfinite(error + output)
        rows.append(
            np.column_stack([uncertainty[name] for name in uncertainty_model.FEATURES])[is_valid]
        )
        errors.append(error[is_valid])
        weights.append((set_weights * np.where(selected == index, 1, _UNSELECTED_WEIGHT))[is_valid])
    if sum(map(len, errors)) < _MIN_SAMPLES:
        return None
    return _fit_regressions(
        np.vstack(rows), np.hstack(errors), np.hstack(weights), gross_error_threshold
    )


def _compute_conformal_quantile(scores: Floats, default: float) -> float:
    """Return the split-conformal quantile (Vovk et al., 2005), or `default` for too few scores."""
    scores = np.sort(scores[np.isfinite(scores)])
    if len(scores) < _MIN_SAMPLES:
        return default
    return round(
        float(scores[math.ceil((len(scores) + 1) * uncertainty_model.INTERVAL_COVERAGE) - 1]), 3
    )


def _calibrate_cups_by_set(policy: Policy, samples: EvaluationSamples) -> EvaluationSamples:
    """Return `samples` with each set scored under its own graders' cup calibration."""
    clean = samples.clean
    by_set = {
        name: fit_cdr_calibration(policy, clean.select_rows(clean.set_names == name))
        for name in set(clean.set_names)
    }
    return EvaluationSamples(
        replace(sample, calibration=by_set.get(sample.label.set_name, policy.habit))
        for sample in samples
    )


def _fit_intervals(
    policy: Policy, samples: EvaluationSamples, *, has_unseen_graders: bool
) -> Policy:
    """Fit the interval to each photograph's own error, then add a term for grader bias."""
    model, methods = policy.trust, run_cascade(policy, samples.features).method
    uncertainty = compute_uncertainty_features(policy, samples)
    expected = np.where(
        methods == "", np.nan, uncertainty_model.predict_error(model.cup, uncertainty)
    )
    calibrated = _calibrate_cups_by_set(policy, samples) if has_unseen_graders else samples
    ratios = np.abs(calibrated.get_metric("cdr_error", methods)) / expected
    factor = _compute_conformal_quantile(ratios, model.interval_factor)
    half_width = model.unfamiliar_half_width
    if has_unseen_graders:
        excess = samples.get_metric("cdr_error", methods) ** 2 - (factor * expected) ** 2
        half_width = _compute_conformal_quantile(np.sqrt(np.maximum(excess, 0)), half_width)
    elif np.isfinite(expected + samples.reference_cdr).sum() >= _MIN_SAMPLES:
        half_width = 0.0
    supplied_ratios = np.abs(samples.get_metric("supplied_cdr_error", methods))
    supplied_ratios /= (
        uncertainty_model.predict_error(model.disc, uncertainty) * samples.reference_cdr
    )
    # The disc's bias is constant within a set, so use the set with the largest errors.
    supplied_factor = max(
        _compute_conformal_quantile(supplied_ratios[samples.set_names == name], 0)
        for name in set(samples.set_names)
    )
    return replace_section(
        policy,
        "trust",
        interval_factor=factor,
        unfamiliar_half_width=half_width,
        supplied_cup_interval_factor=supplied_factor or model.supplied_cup_interval_factor,
    )


def _fit_risk_limit(risks: Floats, samples: EvaluationSamples) -> float:
    set_limits = (
        np.nanquantile(risks[samples.set_names == name], 1 - _REVIEW_FRACTION_PER_SET)
        for name in set(samples.set_names)
    )
    limit = max(np.nanquantile(risks, 1 - _REVIEW_FRACTION), *set_limits)
    return round(float(np.clip(limit, *_RISK_LIMIT_RANGE)), 3)


def fit_uncertainty_model(
    policy: Policy, samples: EvaluationSamples, *, has_unseen_graders: bool = False
) -> Policy:
    """Return `policy` with its error models, intervals and risk limits refitted.

    `has_unseen_graders` means that no sample's network was trained on that sample's set.
    """
    samples = samples.replace_calibration(policy.habit)
    cup_samples = _calibrate_cups_by_set(policy, samples) if has_unseen_graders else samples
    disc = _fit_error_model(policy, samples, "disc_error", uncertainty_model.GROSS_DISC_ERROR)
    cup = _fit_error_model(policy, cup_samples, "cdr_error", uncertainty_model.GROSS_CDR_ERROR)
    policy = replace_section(
        policy, "trust", disc=disc or policy.trust.disc, cup=cup or policy.trust.cup
    )
    policy = _fit_intervals(policy, samples.clean, has_unseen_graders=has_unseen_graders)
    decisions = run_cascade(policy, samples.clean.features)
    return replace_section(
        policy,
        "review",
        max_disc_risk=_fit_risk_limit(decisions.disc_risk, samples.clean),
        max_cup_risk=_fit_risk_limit(decisions.cup_risk, samples.clean),
    )


def transfer_error_models(
    policy: Policy, fold_samples: EvaluationSamples, final_samples: EvaluationSamples
) -> Policy:
    """Shift the error models, which were fitted on the folds' networks, to the final network.

    The final network is trained for longer and so has sharper edges. That does not imply smaller
    errors on new cameras, so it gets the same median expected error on the same photographs.
    """

    def compute_median_log_error(model: ErrorModel, samples: EvaluationSamples) -> float:
        uncertainty = compute_uncertainty_features(policy, samples.clean)
        return float(np.median(np.log(uncertainty_model.predict_error(model, uncertainty))))

    def shift_intercept(model: ErrorModel) -> ErrorModel:
        shift = compute_median_log_error(model, fold_samples)
        shift -= compute_median_log_error(model, final_samples)
        return model.model_copy(update={"intercept": round(model.intercept + shift, 3)})

    disc, cup = shift_intercept(policy.trust.disc), shift_intercept(policy.trust.cup)
    return replace_section(policy, "trust", disc=disc, cup=cup)
