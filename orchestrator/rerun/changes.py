"""Statistics of changed decisions, aggregated in constant memory."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.decision.cascade import DecisionBatch

MAX_CHANGES_LISTED = 10
# Inclusive upper edges of the histogram bins for the absolute change in CDR.
CDR_DELTA_BIN_EDGES = (0.01, 0.02, 0.05, 0.1, 1.0)


@dataclass(frozen=True, kw_only=True)
class DecisionChange:
    """One photograph's change. Each pair is (before, after)."""

    photograph_id: int
    cdr: tuple[float, float]
    method: tuple[str, str]
    status: tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class DecisionChanges:
    # The number of replaced decisions, by their policy id.
    old_policy_counts: Counter[int] = field(default_factory=Counter)
    # Counts by (before, after), where the two differ.
    method_transitions: Counter[tuple[str, str]] = field(default_factory=Counter)
    status_transitions: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Counts by (upper bin edge, whether the CDR increased).
    cdr_delta_histogram: Counter[tuple[float, bool]] = field(default_factory=Counter)
    cdr_delta_sum: float = 0.0
    largest_changes: tuple[DecisionChange, ...] = ()
    # The number of intervals whose width changes, and the sum of those widths before and after.
    resized_interval_count: int = 0
    old_width_sum: float = 0.0
    new_width_sum: float = 0.0

    @property
    def photograph_count(self) -> int:
        return self.old_policy_counts.total()

    @classmethod
    def from_batches(
        cls, old: DecisionBatch, new: DecisionBatch, mask: NDArray[np.bool_] | None = None
    ) -> DecisionChanges:
        mask = np.ones(len(old), bool) if mask is None else mask

        def count_transitions(before: NDArray[np.object_], after: NDArray[np.object_]) -> Counter:
            differs = mask & (before != after)
            return Counter(zip(before[differs], after[differs], strict=True))

        # A change from or to NaN counts as a change of status, not of CDR.
        deltas = np.where(mask, np.nan_to_num(new.cdr - old.cdr), 0)
        changed_indices = np.flatnonzero(deltas)
        magnitudes = np.abs(deltas[changed_indices])
        bin_indices = 2 * np.searchsorted(CDR_DELTA_BIN_EDGES, magnitudes) + (
            deltas[changed_indices] > 0
        )
        histogram = zip(
            product(CDR_DELTA_BIN_EDGES, (False, True)),
            np.bincount(bin_indices).tolist(),
            strict=False,
        )
        width = new.interval_width
        is_resized = mask & (np.nan_to_num(width - old.interval_width) != 0)
        return cls(
            resized_interval_count=int(is_resized.sum()),
            old_width_sum=float(old.interval_width[is_resized].sum()),
            new_width_sum=float(width[is_resized].sum()),
            old_policy_counts=Counter(old.policy_id[mask].tolist()),
            method_transitions=count_transitions(old.method, new.method),
            status_transitions=count_transitions(old.status, new.status),
            cdr_delta_histogram=+Counter(dict(histogram)),
            cdr_delta_sum=float(deltas.sum()),
            largest_changes=tuple(
                DecisionChange(
                    photograph_id=int(old.photograph_id[index]),
                    cdr=(float(old.cdr[index]), float(new.cdr[index])),
                    method=(old.method[index], new.method[index]),
                    status=(old.status[index], new.status[index]),
                )
                for index in changed_indices[
                    np.lexsort((old.photograph_id[changed_indices], -magnitudes))[
                        :MAX_CHANGES_LISTED
                    ]
                ]
            ),
        )

    def __add__(self, other: DecisionChanges) -> DecisionChanges:
        largest = sorted(
            self.largest_changes + other.largest_changes,
            key=lambda change: (-abs(change.cdr[1] - change.cdr[0]), change.photograph_id),
        )
        return DecisionChanges(
            old_policy_counts=self.old_policy_counts + other.old_policy_counts,
            method_transitions=self.method_transitions + other.method_transitions,
            status_transitions=self.status_transitions + other.status_transitions,
            cdr_delta_histogram=self.cdr_delta_histogram + other.cdr_delta_histogram,
            cdr_delta_sum=self.cdr_delta_sum + other.cdr_delta_sum,
            resized_interval_count=self.resized_interval_count + other.resized_interval_count,
            old_width_sum=self.old_width_sum + other.old_width_sum,
            new_width_sum=self.new_width_sum + other.new_width_sum,
            largest_changes=tuple(largest[:MAX_CHANGES_LISTED]),
        )
