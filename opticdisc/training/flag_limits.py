"""Flag limits as in prevalence surveys: the 97.5th percentile of normal eyes.

Foster, Buhrmann, Quigley and Johnson, British Journal of Ophthalmology 86:238, 2002.
"""

from collections import defaultdict

import numpy as np

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.training.uncertainty import compute_set_weights, replace_section

_PERCENTILE = 0.975
# With fewer, the percentile depends on one or two eyes.
_MIN_EYES, _MIN_PAIRS = 200, 80


def fit_flag_limits(policy: Policy, samples: EvaluationSamples) -> Policy:
    """`samples` are eyes without glaucoma. With too few of them, a limit is left unchanged."""
    if not samples:
        return policy
    decisions = run_cascade(policy, samples.features)
    is_measured = decisions.status == MEASURED
    samples, cdrs = samples.select_rows(is_measured), decisions.cdr[is_measured]
    limits = {}
    if len(cdrs) >= _MIN_EYES:
        limits["cdr_limit"] = np.quantile(
            cdrs, _PERCENTILE, weights=compute_set_weights(samples), method="inverted_cdf"
        )
    patients: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for label, cdr in zip(samples.labels, cdrs, strict=True):
        if label.patient and label.laterality:
            patients[label.set_name, label.patient][label.laterality] = cdr
    asymmetries = [abs(pair["R"] - pair["L"]) for pair in patients.values() if len(pair) == 2]
    if len(asymmetries) >= _MIN_PAIRS:
        limits["asymmetry_limit"] = np.quantile(asymmetries, _PERCENTILE)
    rounded = {name: round(float(limit), 2) for name, limit in limits.items()}
    return replace_section(policy, "flags", **rounded)
