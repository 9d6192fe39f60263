"""Running the cascade on stored evidence, for `fuse` and for its dry run."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.decision.cascade import DecisionBatch, run_cascade
from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import Store


class BatchFusion:
    def __init__(self, store: Store, policy: Policy) -> None:
        self._policy = policy
        self._has_other_calibration = cache(
            lambda policy_id: policies.get_policy(store, policy_id).habit != policy.habit
        )

    def decide_batch(
        self, old: DecisionBatch, features: FeatureMatrix
    ) -> tuple[DecisionBatch, NDArray[np.bool_]]:
        """Return the new decisions, and a mask of those that differ in more than the policy id."""
        new = run_cascade(self._policy, features)
        policy_ids = list(filter(self._has_other_calibration, np.unique(old.policy_id).tolist()))
        return new, old.differs_from(new) | np.isin(old.policy_id, policy_ids)
