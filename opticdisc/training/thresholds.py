"""Search for a cascade's order and thresholds, shared by `train` and `tune`."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.cascade import choose_methods
from opticdisc.shared.decision.policy import BANDS, Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.training.uncertainty import compute_set_weights

# A method that is nearly always best needs thresholds finer than its lowest band.
_TAIL_QUANTILES = (0.02, 0.05, 0.1, 0.9, 0.95)


def _compute_confidence_quantiles(
    samples: EvaluationSamples, method: str, fractions: Sequence[float]
) -> list[float]:
    confidences = np.nan_to_num(samples.features.get_confidence(method))
    return np.quantile(confidences, fractions).round(4).tolist()


def fit_bands(samples: EvaluationSamples) -> dict[str, Any]:
    """Return bands that each contain a fifth of `samples`."""
    return {
        method: tuple(_compute_confidence_quantiles(samples, method, (0.2, 0.4, 0.6, 0.8)))
        for method in samples.features.methods
    }


class _CascadeSearch:
    """Scores cascades by their mean overlap error on `samples`."""

    def __init__(self, samples: EvaluationSamples) -> None:
        self.samples = samples.select_rows(samples.has_reference_disc)
        methods = (*self.samples.features.methods, "")
        errors = [self.samples.get_metric("disc_error", method) for method in methods]
        self.errors_by_method = np.array(errors)
        self.weights = compute_set_weights(self.samples)

    def get_errors(self, policy: Policy) -> Floats:
        method_indices, _ = choose_methods(policy, self.samples.features)
        return self.errors_by_method[method_indices, np.arange(len(method_indices))]

    def compute_mean_error(self, policy: Policy) -> float:
        return float(self.get_errors(policy) @ self.weights)

    def run_coordinate_descent(self, policy: Policy) -> Policy:
        """Optimise one threshold at a time, until convergence."""
        previous = None
        while policy != previous:
            previous = policy
            for method in policy.order:
                bands = BANDS if method in policy.bands else ()
                quantiles = _compute_confidence_quantiles(self.samples, method, _TAIL_QUANTILES)
                candidates = (
                    policy.model_copy(update={"thresholds": {**policy.thresholds, method: value}})
                    for value in (*bands, *quantiles, 1.0)
                )
                policy = min(policy, *candidates, key=self.compute_mean_error)
        return policy

    def select_if_significant(self, old: Policy, new: Policy, standard_errors: float = 1) -> Policy:
        """Return `new` if it improves on `old` by more than `standard_errors`, else `old`."""
        gains = self.get_errors(old) - self.get_errors(new)
        gain = gains @ self.weights
        standard_error = np.linalg.norm((gains - gain) * self.weights)
        return new if gain > standard_errors * standard_error + 1e-9 else old


def fit_thresholds(policy: Policy, samples: EvaluationSamples) -> Policy:
    search = _CascadeSearch(samples)
    return search.select_if_significant(policy, search.run_coordinate_descent(policy))


def fit_paper_cascade(policy: Policy, samples: EvaluationSamples) -> Policy:
    """Keep the paper's order and fallback, and start from its published bands."""
    published = {"asm": "very high", "sc": "medium", "eht": "high"}
    policy = policy.model_copy(update={"thresholds": published})
    return _CascadeSearch(samples).run_coordinate_descent(policy)


def fit_best_cascade(policy: Policy, samples: EvaluationSamples) -> Policy:
    """Return the best cascade over all methods, if it significantly beats the best single one."""
    search = _CascadeSearch(samples)
    methods = samples.features.methods
    ranked = tuple(methods[i] for i in np.argsort(search.errors_by_method[:-1] @ search.weights))
    strict = dict.fromkeys(ranked, BANDS[-1])
    policy = policy.model_copy(
        update={"order": ranked, "fallback": ranked[0], "thresholds": strict}
    )
    best_single = policy.model_copy(update={"thresholds": strict | {ranked[0]: BANDS[0]}})
    initial = (policy.model_copy(update={"order": order}) for order in permutations(ranked))
    best_cascade = min(map(search.run_coordinate_descent, initial), key=search.compute_mean_error)
    # The best of so many cascades gains one standard error by chance alone.
    return search.select_if_significant(best_single, best_cascade, standard_errors=3)
