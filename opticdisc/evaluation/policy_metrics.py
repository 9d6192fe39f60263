"""Per-photograph metrics of a policy's decisions."""

from dataclasses import dataclass

import numpy as np

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.statuses import MEASURED


@dataclass(frozen=True, kw_only=True)
class PolicyMetrics:
    """NaN where there is no label or no CDR."""

    disc_error: Floats
    # The ratio of the disc's area to the reference's, minus 1.
    disc_bias: Floats
    cup_error: Floats
    cdr_error: Floats
    cdr_bias: Floats
    covered: Floats
    interval_width: Floats
    error_probability: Floats
    measured: Floats


def compute_policy_metrics(policy: Policy, samples: EvaluationSamples) -> PolicyMetrics:
    samples = samples.replace_calibration(policy.habit)
    decisions, reference_cdr = run_cascade(policy, samples.features), samples.reference_cdr
    covered = (decisions.cdr_low <= reference_cdr) & (reference_cdr <= decisions.cdr_high)
    cdr_bias = samples.get_metric("cdr_error", decisions.method)
    return PolicyMetrics(
        disc_error=samples.get_metric("disc_error", decisions.method),
        disc_bias=samples.get_metric("area_difference", decisions.method),
        cup_error=samples.get_metric("cup_error", decisions.method),
        cdr_error=np.abs(cdr_bias),
        cdr_bias=cdr_bias,
        covered=np.where(np.isfinite(reference_cdr + decisions.cdr), covered, np.nan),
        interval_width=decisions.cdr_high - decisions.cdr_low,
        error_probability=decisions.doubt,
        measured=(decisions.status == MEASURED).astype(float),
    )
