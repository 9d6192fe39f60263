"""Refitting a policy's interval and error probability to one clinic, and the losses of both.

Only intercepts and factors are refitted: the weights need hundreds of photographs.
"""

from functools import partial
from typing import Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision import uncertainty_model
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import ErrorModel, Floats
from opticdisc.training.shrinkage import compute_standard_error, shrink_deviation
from opticdisc.training.uncertainty import compute_uncertainty_features, replace_section

type _Part = Literal["disc", "cup"]

_GROSS_ERRORS = {
    "disc": uncertainty_model.GROSS_DISC_ERROR,
    "cup": uncertainty_model.GROSS_CDR_ERROR,
}
# The 90th percentile of slightly heavy-tailed errors, in mean errors.
_HALF_WIDTH_IN_MEAN_ERRORS = 2.15
# With this many errors, their empirical 90th percentile has the weight of the parametric one.
_EQUAL_WEIGHT_COUNT = 60
# The prior's standard deviation for a clinic's log odds of a gross error, given its mean error.
_LOG_ODDS_PRIOR_SD = 1.5
_MIN_COUNT_TO_SHRINK = 100
# The error of the disc's height is about half its overlap error, even after calibration.
_MIN_SUPPLIED_FACTOR = 0.7


def _compute_errors(policy: Policy, samples: EvaluationSamples, part: _Part) -> Floats:
    """Return the disc's overlap errors or the CDR's errors; NaN without a label or a result."""
    decisions = run_cascade(policy, samples.features)
    if part == "cup":
        return np.abs(decisions.cdr - samples.reference_cdr)
    errors = samples.get_metric("disc_error", decisions.method)
    return np.where(decisions.method == "", np.nan, errors)


def _predict_errors(policy: Policy, samples: EvaluationSamples, part: _Part) -> Floats:
    uncertainty = compute_uncertainty_features(policy, samples)
    return uncertainty_model.predict_error(getattr(policy.trust, part), uncertainty)


def _shift_error_model(
    policy: Policy, part: _Part, *, intercept: float = 0, risk_offset: float = 0
) -> Policy:
    """Add to the two fields, and convert the risk limit so that no photograph's status changes.

    A `measured` eye that went to review could lose its referral, and one that left review would
    be cleared unseen.
    """
    model: ErrorModel = getattr(policy.trust, part)
    shifted = model.model_copy(
        update={
            "intercept": round(model.intercept + intercept, 3),
            "risk_offset": round(model.risk_offset + risk_offset, 3),
        }
    )
    if shifted == model:
        return policy
    log_odds_shift = shifted.risk_offset - model.risk_offset
    log_odds_shift += model.risk_slope * (shifted.intercept - model.intercept)
    limit_name = f"max_{part}_risk"
    limit = round(float(expit(logit(getattr(policy.review, limit_name)) + log_odds_shift)), 8)
    policy = replace_section(policy, "review", **{limit_name: limit})
    return replace_section(policy, "trust", **{part: shifted})


def _fit_expected_error(policy: Policy, samples: EvaluationSamples, part: _Part) -> Policy:
    ratios = _compute_errors(policy, samples, part) / _predict_errors(policy, samples, part)
    # A small set can underestimate the error: by chance, because the graders started from our
    # contours, or because the network was trained on it. So the expected error may fall below that
    # on the held-out cameras only as the sample count grows.
    min_ratio = min(1.0, (_MIN_COUNT_TO_SHRINK / len(ratios)) ** 0.25)
    ratio = 1 + shrink_deviation(ratios.mean() - 1, compute_standard_error(ratios))
    return _shift_error_model(policy, part, intercept=float(np.log(max(ratio, min_ratio))))


def _fit_risk_offset(policy: Policy, samples: EvaluationSamples, part: _Part) -> Policy:
    """Shift the risks towards the observed rate of gross errors, under a Gaussian prior."""
    expected = _predict_errors(policy, samples, part)
    log_odds = logit(uncertainty_model.compute_risk(getattr(policy.trust, part), expected))
    gross_error_count = np.sum(_compute_errors(policy, samples, part) > _GROSS_ERRORS[part])

    def compute_gradient(shift: float) -> float:
        excess = expit(log_odds + shift).sum() - gross_error_count
        return float(excess + shift / _LOG_ODDS_PRIOR_SD**2)

    bound = (len(samples) + 1) * _LOG_ODDS_PRIOR_SD**2
    return _shift_error_model(policy, part, risk_offset=brentq(compute_gradient, -bound, bound))


def _fit_disc_risk(policy: Policy, samples: EvaluationSamples) -> Policy:
    return _fit_risk_offset(_fit_expected_error(policy, samples, "disc"), samples, "disc")


def _compute_log_loss(policy: Policy, samples: EvaluationSamples, part: _Part) -> Floats:
    errors, expected = (
        _compute_errors(policy, samples, part),
        _predict_errors(policy, samples, part),
    )
    model: ErrorModel = getattr(policy.trust, part)
    log_odds = model.risk_offset + model.risk_slope * np.log(expected)
    losses = np.logaddexp(0, log_odds) - log_odds * (errors > _GROSS_ERRORS[part])
    return np.where(np.isfinite(errors), losses, np.nan)


def _estimate_interval_factor(ratios: Floats, default: float) -> float:
    """Return the 90th percentile of future `ratios`; for few, mostly from their mean."""
    count = len(ratios)
    parametric = _HALF_WIDTH_IN_MEAN_ERRORS * ratios.mean()
    empirical = np.quantile(ratios, uncertainty_model.INTERVAL_COVERAGE)
    weight = count / (count + _EQUAL_WEIGHT_COUNT)
    # The calibration was fitted on these samples, so out-of-sample errors are slightly larger.
    factor = ((1 - weight) * parametric + weight * empirical) * (1 + 2.5 / count)
    standard_error = _HALF_WIDTH_IN_MEAN_ERRORS * compute_standard_error(ratios)
    return round(default + shrink_deviation(factor - default, standard_error), 3)


def _compute_interval_score(errors: Floats, half_widths: Floats) -> Floats:
    """Return the half-width plus a penalty for a miss; minimal at the nominal coverage."""
    misses = np.maximum(errors - half_widths, 0)
    return half_widths + misses / (1 - uncertainty_model.INTERVAL_COVERAGE)


def _compute_half_widths(policy: Policy, samples: EvaluationSamples) -> Floats:
    model, expected = policy.trust, _predict_errors(policy, samples, "cup")
    return np.hypot(model.interval_factor * expected, model.unfamiliar_half_width)


def _fit_interval(policy: Policy, samples: EvaluationSamples) -> Policy:
    # The default for shrinkage includes the allowance for unknown graders, which is dropped here.
    default_half_width = _compute_half_widths(policy, samples).mean()
    policy = _fit_expected_error(policy, samples, "cup")
    expected = _predict_errors(policy, samples, "cup")
    ratios = _compute_errors(policy, samples, "cup") / expected
    factor = _estimate_interval_factor(ratios, float(default_half_width / expected.mean()))
    factor = max(factor, policy.trust.interval_factor)
    return replace_section(policy, "trust", interval_factor=factor, unfamiliar_half_width=0.0)


def _score_interval(policy: Policy, samples: EvaluationSamples) -> Floats:
    errors = _compute_errors(policy, samples, "cup")
    return _compute_interval_score(errors, _compute_half_widths(policy, samples))


def _compute_supplied_errors(policy: Policy, samples: EvaluationSamples) -> tuple[Floats, Floats]:
    """Return the CDR's errors with the graders' own cups, and the half-widths at a factor of 1."""
    methods = run_cascade(policy, samples.features).method
    errors = np.abs(samples.get_metric("supplied_cdr_error", methods))
    return errors, _predict_errors(policy, samples, "disc") * samples.reference_cdr


def _fit_supplied_interval(policy: Policy, samples: EvaluationSamples) -> Policy:
    ratios = np.divide(*_compute_supplied_errors(policy, samples))
    factor = _estimate_interval_factor(ratios, policy.trust.supplied_cup_interval_factor)
    factor = max(factor, _MIN_SUPPLIED_FACTOR)
    return replace_section(policy, "trust", supplied_cup_interval_factor=factor)


def _score_supplied_interval(policy: Policy, samples: EvaluationSamples) -> Floats:
    errors, unit_widths = _compute_supplied_errors(policy, samples)
    return _compute_interval_score(errors, policy.trust.supplied_cup_interval_factor * unit_widths)


# (fit, loss) pairs, in order. A fit expects only samples whose loss is finite.
STEPS = (
    (_fit_disc_risk, partial(_compute_log_loss, part="disc")),
    (_fit_supplied_interval, _score_supplied_interval),
    (_fit_interval, _score_interval),
    (partial(_fit_risk_offset, part="cup"), partial(_compute_log_loss, part="cup")),
)
