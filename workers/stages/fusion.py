"""The `fusion` stage: stores the features and the active policy's decision for stored results."""

from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from opticdisc.shared.broker.steps import FUSION, Step
from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.images.cup_masks import CupError, SuppliedCup
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import decisions, job_queue, policies, preparations, segmentations
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.preparations import PreparedImageInfo
from opticdisc.shared.store.segmentations import NewEvidence, StoredCup, StoredSegmentation
from opticdisc.workers import fusion


class _FusionOutput(NamedTuple):
    fusion_input: fusion.FusionInput
    evidence: NewEvidence


# By photograph id; a string is the cause of a failure.
type _Outputs = dict[int, _FusionOutput | str]


class _StageInput(NamedTuple):
    image_info: PreparedImageInfo
    results: dict[str, StoredSegmentation]
    cup: StoredCup | None


class FusionStage:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings
        self._register_feature_names = cache(partial(segmentations.register_feature_names, store))
        self._get_policy = cache(self._read_policy)
        self._active_policy_id: int | None = None

    def load(self, photograph_ids: list[int]) -> dict[int, _StageInput]:
        with self.store.read() as connection:
            image_info = preparations.list_image_info(connection, photograph_ids)
            method_results = segmentations.get_latest_segmentations(connection, photograph_ids)
            supplied_cups = segmentations.get_latest_cups(connection, photograph_ids)
        return {
            row.photograph_id: _StageInput(
                row, method_results[row.photograph_id], supplied_cups.get(row.photograph_id)
            )
            for row in image_info
            if row.photograph_id in method_results
        }

    def compute(self, stage_input: _StageInput) -> _FusionOutput | str:
        image_info, method_results, cup = stage_input
        if all(row.failure for row in method_results.values()):
            return "every method failed"
        fusion_input = fusion.make_fusion_input(
            {method: method_results[method].segmentation for method in sorted(method_results)},
            image_info.signals,
            (image_info.width_px, image_info.height_px),
            _to_supplied_cup(cup),
        )
        new_row = NewEvidence(
            photograph_id=image_info.photograph_id,
            layout_id=self._register_feature_names(fusion_input.features.feature_names),
            newest_result_id=max(row.id for row in method_results.values()),
            cup_id=cup.id if cup and fusion_input.cup_is_supplied else None,
            cup_rejection_reason=fusion_input.cup_rejection,
            values=fusion_input.features.values,
        )
        return _FusionOutput(fusion_input=fusion_input, evidence=new_row)

    def make_failure(self, cause: str) -> str:
        return cause

    def commit(self, claimed_jobs: list[job_queue.ClaimedJob], outputs: _Outputs) -> None:
        """Decide outside the transaction, and again if the active policy has changed meanwhile."""
        while True:
            results_by_id = self._decide_results(outputs)
            with self.store.write() as connection:
                active_policy_id = policies.lock_active_policy(self.store, connection)
                if active_policy_id == self._active_policy_id:
                    ids = sorted(job_queue.complete_jobs(connection, claimed_jobs) & outputs.keys())
                    rows = [x.evidence for id_ in ids if not isinstance(x := outputs[id_], str)]
                    row_ids = segmentations.add_evidence(connection, rows)
                    new = [replace(results_by_id[id_], evidence_id=row_ids.get(id_)) for id_ in ids]
                    decisions.save_decisions(connection, new)
                    return
            self._active_policy_id = active_policy_id

    def list_ready_steps(self, connection: Connection, photograph_ids: list[int]) -> list[Step]:
        return []

    def _read_policy(self, active_policy_id: int | None) -> tuple[Policy, int]:
        policy = policies.get_policy(self.store, active_policy_id, self.settings)
        return policy, active_policy_id or policies.register_policy(self.store, policy)

    def _decide_results(self, outputs: _Outputs) -> dict[int, PhotographResult]:
        policy, policy_id = self._get_policy(self._active_policy_id)
        results_by_id: dict[int, PhotographResult] = {}
        groups: dict[tuple[str, ...], dict[int, fusion.FusionInput]] = defaultdict(dict)
        for id_, output in outputs.items():
            if isinstance(output, str):
                results_by_id[id_] = PhotographResult.from_crash(id_, FUSION, output)
            else:
                groups[output.fusion_input.features.feature_names][id_] = output.fusion_input
        for feature_names, inputs in groups.items():
            values = np.vstack([fusion_input.features.values for fusion_input in inputs.values()])
            batch = run_cascade(policy, FeatureMatrix(feature_names=feature_names, values=values))
            for index, (id_, fusion_input) in enumerate(inputs.items()):
                result = fusion.build_result(fusion_input, batch, index, policy)
                results_by_id[id_] = replace(result, photograph_id=id_, policy_id=policy_id)
        return results_by_id


def _to_supplied_cup(cup: StoredCup | None) -> SuppliedCup | CupError | None:
    if cup is None:
        return None
    if cup.rejection_reason:
        return CupError(cup.rejection_reason)
    return SuppliedCup(contour=cup.contour, width_px=cup.width_px, height_px=cup.height_px)
