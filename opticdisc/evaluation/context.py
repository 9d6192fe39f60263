"""Evaluation samples together with the policies' decisions on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.evaluation.policy_metrics import PolicyMetrics, compute_policy_metrics
from opticdisc.evaluation.samples import BASELINES, EvaluationSamples
from opticdisc.shared.decision.cascade import DecisionBatch, run_cascade
from opticdisc.shared.decision.policy import BANDS, Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.image_attributes import MACULA_SIDE_BY_LATERALITY
from opticdisc.shared.domain.method_names import METHODS

type RowMask = NDArray[np.bool_]


@dataclass(frozen=True)
class Evaluation:
    # Under the calibration of `policy`.
    samples: EvaluationSamples
    # The last is the one that is evaluated; the others appear only in the contour tables.
    policies: tuple[Policy, ...]

    @property
    def policy(self) -> Policy:
        return self.policies[-1]

    @cached_property
    def decisions(self) -> DecisionBatch:
        return run_cascade(self.policy, self.samples.features)

    @cached_property
    def metrics(self) -> PolicyMetrics:
        return compute_policy_metrics(self.policy, self.samples)

    @cached_property
    def fusions(self) -> dict[str, Policy]:
        """The policies by their row titles in the contour tables."""
        return {f"fused: {policy.name}": policy for policy in self.policies}

    def compare_methods(self, metric: str) -> dict[str, Floats]:
        """Return `metric` of each method, baseline and fusion, and of the oracle's choice."""
        samples = self.samples
        values = {name: samples.get_metric(metric, name) for name in (*METHODS, *BASELINES)}
        for title, policy in self.fusions.items():
            methods = run_cascade(policy, samples.features).method
            values[title] = samples.replace_calibration(policy.habit).get_metric(metric, methods)
        errors = np.nan_to_num([samples.get_metric("disc_error", name) for name in METHODS])
        best_methods = np.array(METHODS)[errors.argmin(axis=0)]
        return values | {"best choice": samples.get_metric(metric, best_methods)}

    def group_rows_by_set(self, mask: Any = True) -> dict[str, RowMask]:
        """Return the rows of `mask` in each set that has any, and in "all" for several sets."""
        names = self.samples.set_names
        groups = {str(name): (names == name) & mask for name in dict.fromkeys(names)}
        groups = {name: rows for name, rows in groups.items() if rows.any()}
        if len(groups) > 1:
            groups["all"] = np.any(list(groups.values()), axis=0)
        return groups

    @cached_property
    def patient_indices(self) -> NDArray[np.intp]:
        """The index of each sample's patient. A sample without a patient gets its own index."""
        keys = [
            f"{sample.label.set_name}/{sample.label.patient or f'/{row}'}"
            for row, sample in enumerate(self.samples)
        ]
        return np.unique(keys, return_inverse=True)[1]

    @cached_property
    def reference_macula_sides(self) -> NDArray[np.int_]:
        """The image takes precedence over the laterality, since some cameras store it inverted."""
        return np.array(
            [
                sample.visible_macula_side
                or MACULA_SIDE_BY_LATERALITY.get(sample.label.laterality, 0)
                for sample in self.samples
            ]
        )

    def get_errors_by_band(self, method: str) -> list[Floats]:
        """Return the overlap errors within each confidence band, in ascending order of band."""
        confidence = self.samples.features.get_confidence(method)
        bands = np.array([self.policy.get_band(method, value) for value in confidence])
        errors = self.samples.get_metric("disc_error", method)
        return [errors[(bands == band) & np.isfinite(errors + confidence)] for band in BANDS]
