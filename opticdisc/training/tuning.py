"""Fitting a policy to one clinic's camera and graders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from opticdisc.evaluation.policy_metrics import PolicyMetrics, compute_policy_metrics
from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.calibration import GraderCalibration
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.errors import OpticDiscError
from opticdisc.training import tuning_uncertainty
from opticdisc.training.grader_calibration import (
    MIN_FIT_SAMPLES,
    compute_cup_log_widenings,
    fit_cdr_calibration,
    fit_cup_widening,
    fit_disc_calibration,
)
from opticdisc.training.shrinkage import compute_standard_error
from opticdisc.training.thresholds import fit_thresholds
from opticdisc.training.uncertainty import replace_section

FOLD_COUNT = 5
MIN_PHOTOGRAPHS = 15
# The cross-validated gain that a change needs, in standard errors. A slope moves the largest cups
# most, and a threshold gives some eyes another CDR, so for those two any gain is not enough.
_SLOPE_MIN_STANDARD_ERRORS = 1.0
_THRESHOLD_MIN_STANDARD_ERRORS = 2.0

type _Fit = Callable[[Policy, EvaluationSamples], Policy]
# One loss per sample; NaN where the sample lacks the label.
type _Loss = Callable[[Policy, EvaluationSamples], Floats]


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    policy: Policy
    before: PolicyMetrics
    # Of `policy` itself, on the photographs that it was fitted on.
    in_sample: PolicyMetrics
    # Of each photograph, under a policy that was fitted without its fold.
    cross_validated: PolicyMetrics


def tune_and_validate(policy: Policy, samples: EvaluationSamples) -> TuningResult:
    samples = samples.select_rows(samples.has_reference_disc | samples.has_reference_cdr)
    if len(samples) < MIN_PHOTOGRAPHS:
        raise OpticDiscError(
            f"Tuning needs at least {MIN_PHOTOGRAPHS} photographs with a mask or a grader's cdr, "
            f"and there are {len(samples)}. Add more, or give --split all."
        )
    folds = _assign_folds(samples)
    fold_metrics = [
        compute_policy_metrics(
            tune_policy(policy, samples.select_rows(folds != fold)),
            samples.select_rows(folds == fold),
        )
        for fold in range(FOLD_COUNT)
    ]
    order = np.argsort(np.argsort(folds, kind="stable"))
    out_of_fold = {
        name: np.concatenate([getattr(metrics, name) for metrics in fold_metrics])[order]
        for name in vars(fold_metrics[0])
    }
    tuned = tune_policy(policy, samples)
    return TuningResult(
        policy=tuned,
        before=compute_policy_metrics(policy, samples),
        in_sample=compute_policy_metrics(tuned, samples),
        cross_validated=PolicyMetrics(**out_of_fold),
    )


def _assign_folds(samples: EvaluationSamples) -> NDArray[np.intp]:
    """Keep a patient's photographs in one fold, if there are at least two patients per fold."""
    keys = [sample.label.patient or f"{index}th" for index, sample in enumerate(samples)]
    patients, indices = np.unique(keys, return_inverse=True)
    return (indices if len(patients) >= 2 * FOLD_COUNT else np.arange(len(samples))) % FOLD_COUNT


def tune_policy(policy: Policy, samples: EvaluationSamples) -> Policy:
    """Refit each group of numbers in turn, and keep those that gain in cross-validation."""
    samples = samples.gradable
    if len(samples) < MIN_FIT_SAMPLES:
        raise OpticDiscError("Too few of these photographs are gradable to tune on. Add more.")
    # Discs are scored without their cups, since calibrating each cup is slow.
    discs = EvaluationSamples(replace(sample, cup=None) for sample in samples)
    policy = _refit_calibration(policy, discs, fit_disc_calibration, _compute_disc_errors)
    discs = discs.replace_calibration(policy.habit)
    policy = _refit_if_validated(
        policy, discs, fit_thresholds, _compute_disc_errors, _THRESHOLD_MIN_STANDARD_ERRORS
    )
    # A slope has to improve on a plain shift, or it would be accepted for the shift's gain.
    fit_shift = partial(fit_cdr_calibration, fit_slope=False)
    policy = _refit_calibration(policy, samples, fit_shift, _compute_cdr_errors)
    policy = _refit_calibration(
        policy, samples, fit_cdr_calibration, _compute_cdr_errors, _SLOPE_MIN_STANDARD_ERRORS
    )
    policy = _refit_calibration(policy, samples, fit_cup_widening, _compute_cup_shape_errors)
    samples = samples.replace_calibration(policy.habit)
    for fit, compute_loss in tuning_uncertainty.STEPS:
        policy = _refit_if_validated(policy, samples, fit, compute_loss)
    return policy


def _refit_if_validated(
    policy: Policy,
    samples: EvaluationSamples,
    fit: _Fit,
    compute_loss: _Loss,
    min_standard_errors: float = 0,
) -> Policy:
    """Return the result of `fit` if it lowers the loss on held-out folds, else `policy`."""
    gains = compute_loss(policy, samples)
    is_labelled = np.isfinite(gains)
    if is_labelled.sum() < MIN_FIT_SAMPLES:
        return policy
    if not is_labelled.all():
        samples, gains = samples.select_rows(is_labelled), gains[is_labelled]
    if (candidate := fit(policy, samples)) == policy:
        return policy
    folds = _assign_folds(samples)
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        fitted = fit(policy, samples.select_rows(~is_held_out))
        gains[is_held_out] -= compute_loss(fitted, samples.select_rows(is_held_out))
    min_gain = min_standard_errors * compute_standard_error(gains)
    return candidate if gains.mean() > min_gain else policy


def _refit_calibration(
    policy: Policy,
    samples: EvaluationSamples,
    fit_calibration: Callable[[Policy, EvaluationSamples], GraderCalibration],
    compute_loss: _Loss,
    min_standard_errors: float = 0,
) -> Policy:
    def fit(base: Policy, training_samples: EvaluationSamples) -> Policy:
        return _replace_calibration(base, fit_calibration(base, training_samples))

    return _refit_if_validated(policy, samples, fit, compute_loss, min_standard_errors)


def _compute_disc_errors(policy: Policy, samples: EvaluationSamples) -> Floats:
    methods = run_cascade(policy, samples.features).method
    return samples.replace_calibration(policy.habit).get_metric("disc_error", methods)


def _compute_cdr_errors(policy: Policy, samples: EvaluationSamples) -> Floats:
    return np.abs(run_cascade(policy, samples.features).cdr - samples.reference_cdr)


def _compute_cup_shape_errors(policy: Policy, samples: EvaluationSamples) -> Floats:
    return np.abs(compute_cup_log_widenings(samples) - np.log(policy.habit.cup_widening))


def _replace_calibration(policy: Policy, calibration: GraderCalibration) -> Policy:
    """Convert the CDR limits to the new `calibration` too, so that the same eyes are flagged."""
    previous = policy.habit

    def convert_cdr(cdr: float) -> float:
        if cdr in (0, 1):
            return cdr
        return round(float(np.clip(calibration.convert_cdr(cdr, previous), 0, 1)), 5)

    cdr_range = tuple(map(convert_cdr, policy.review.cdr_range))
    policy = replace_section(policy, "review", cdr_range=cdr_range)
    flags = policy.flags.convert_limits(convert_cdr, calibration.cup_slope / previous.cup_slope)
    return policy.model_copy(update={"habit": calibration, "flags": flags})
