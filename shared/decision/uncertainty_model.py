"""The uncertainty model: the expected errors of a disc and a CDR, from stored features only.

Each uncertainty feature increases with the error. A policy weights them into an expected error,
which gives both the probability of a gross error and the width of the CDR's interval.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.decision.policy_table import PolicyTable, UnitInterval
from opticdisc.shared.domain.method_names import CUP_METHOD, METHODS

type Floats = NDArray[np.float64]

# Gross errors: the largest overlap error that Cheng et al. accept, and a CDR error of over twice
# the difference between graders.
GROSS_DISC_ERROR = 0.20
GROSS_CDR_ERROR = 0.15
INTERVAL_COVERAGE = 0.90
# For Gaussian errors at that coverage.
HALF_WIDTH_IN_MEAN_ERRORS = 2.06

AGREEMENT_FEATURES = ("nearest_disagreement", "mean_disagreement", "net_disagreement", "cdr_spread")
CONFIDENCE_FEATURES = {method: f"{method}_doubt" for method in METHODS}
FEATURES = (
    *AGREEMENT_FEATURES,
    *CONFIDENCE_FEATURES.values(),
    "cup_doubt",
    "cup_view_spread",
    "locator_doubt",
    "blur",
)


def _validate_feature_name(name: str) -> str:
    if name not in FEATURES:
        raise ValueError(f"unknown measure of doubt; use one of {', '.join(FEATURES)}")
    return name


class ErrorModel(PolicyTable):
    """Expected error = exp(intercept + weights . uncertainty features)."""

    intercept: float
    risk_offset: float
    risk_slope: float
    weights: dict[Annotated[str, AfterValidator(_validate_feature_name)], float]


class UncertaintyModel(PolicyTable):
    # Half the interval's width, in expected errors: the conformal quantiles.
    interval_factor: Annotated[float, Field(ge=0)]
    supplied_cup_interval_factor: Annotated[float, Field(ge=0)]
    # The allowance for unknown graders' bias, added in quadrature. `tune` sets it to 0.
    unfamiliar_half_width: UnitInterval
    disc: ErrorModel
    cup: ErrorModel


def _to_log_scale(value: Floats, floor: float) -> Floats:
    """NaN counts as 1, the worst value. `floor` stops a value near 0 from dominating the sum."""
    return np.log(np.fmin(value, 1) + floor)


def select_by_method(per_method: list[Any], method_indices: NDArray[np.intp]) -> Floats:
    """Select each photograph's value from `per_method`, which has one array for each method."""
    return np.array(per_method)[method_indices, ..., np.arange(len(method_indices))]


def compute_uncertainty_features(
    features: FeatureMatrix, method_indices: NDArray[np.intp]
) -> dict[str, Floats]:
    """Return the uncertainty features, given each photograph's index into `features.methods`."""
    methods = features.methods
    overlaps = select_by_method(
        [[features.get_overlap(a, b) for b in methods] for a in methods], method_indices
    )
    overlaps = np.nan_to_num(overlaps)
    network_overlaps = [
        np.ones(len(features)) if name == CUP_METHOD else features.get_overlap(name, CUP_METHOD)
        for name in methods
    ]
    cdrs = [features.get_cdr(name) for name in methods]
    cdr_differences = np.fmin(
        np.abs(np.array(cdrs) - select_by_method(cdrs, method_indices)), GROSS_CDR_ERROR
    )
    return {
        "nearest_disagreement": _to_log_scale(1 - overlaps.max(axis=1), 0.03),
        "mean_disagreement": _to_log_scale(
            1 - overlaps.sum(axis=1) / max(len(methods) - 1, 1), 0.03
        ),
        "net_disagreement": _to_log_scale(
            1 - select_by_method(network_overlaps, method_indices), 0.07
        ),
        "cdr_spread": _to_log_scale(cdr_differences.mean(axis=0), 0.03),
        **{
            feature: _to_log_scale(1 - features.get_confidence(method), 0.02)
            for method, feature in CONFIDENCE_FEATURES.items()
        },
        "cup_doubt": _to_log_scale(features.get_column(f"{CUP_METHOD}.cup_doubt"), 0.01),
        "cup_view_spread": _to_log_scale(
            features.get_column(f"{CUP_METHOD}.cup_view_spread"), 0.02
        ),
        "locator_doubt": _to_log_scale(features.get_column("locator_doubt"), 0.03),
        "blur": _to_log_scale(1 - features.get_column("sharpness"), 0.5),
    }


def predict_error(model: ErrorModel, uncertainty_features: dict[str, Floats]) -> Floats:
    intercept = np.full(len(uncertainty_features["blur"]), model.intercept)
    # Sorted, so that a policy and its stored copy give bit-identical sums.
    weights = sorted(model.weights.items())
    return np.exp(sum((weight * uncertainty_features[name] for name, weight in weights), intercept))


def compute_risk(model: ErrorModel, expected: Floats) -> Floats:
    """Return the probability of a gross error: a logistic function of log(`expected`)."""
    return 0.5 + 0.5 * np.tanh((model.risk_offset + model.risk_slope * np.log(expected)) / 2)


def compute_adjusted_cup_risk(model: UncertaintyModel, cdr_error: Floats) -> Floats:
    """Return the cup's risk, including the allowance for unknown graders' bias."""
    allowance = model.unfamiliar_half_width / HALF_WIDTH_IN_MEAN_ERRORS
    return compute_risk(model.cup, np.hypot(cdr_error, allowance))


def compute_half_width(
    model: UncertaintyModel,
    features: FeatureMatrix,
    cdr: Floats,
    disc_error: Floats,
    cdr_error: Floats,
) -> Floats:
    """Return half the width of the CDR's interval, from the expected errors."""
    network_cup = np.hypot(model.interval_factor * cdr_error, model.unfamiliar_half_width)
    # A supplied cup is assumed correct, so only the disc's height is uncertain.
    supplied_cup = model.supplied_cup_interval_factor * disc_error * cdr
    return np.where(features.has_supplied_cup, supplied_cup, network_cup)
