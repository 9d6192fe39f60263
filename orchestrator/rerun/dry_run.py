"""Predicting the effect of `fuse` on decisions, flags, actions and the referral list.

The store is scanned once, one page of patients at a time, and only counts are retained.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opticdisc.orchestrator.rerun.batch_fusion import BatchFusion
from opticdisc.orchestrator.rerun.changes import DecisionChanges
from opticdisc.orchestrator.screening.actions import REFER
from opticdisc.orchestrator.screening.assessment import PatientAssessment, assess_patient
from opticdisc.orchestrator.screening.eyes import EyeIndex
from opticdisc.orchestrator.screening.flags import get_min_cdr_near_limit
from opticdisc.orchestrator.screening.registration import ImageRegistrar
from opticdisc.orchestrator.screening.summaries import get_rules_version, summarise_patient
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import bulk, patients, policies, referrals, result_reader, summaries
from opticdisc.shared.store.bulk import ALL_PHOTOGRAPHS, FusionInput, Selection
from opticdisc.shared.store.database import Store, read_with_index_scans
from opticdisc.shared.store.summaries import PatientSummary, ScreeningSummary

MAX_REFERRALS_LISTED = 20
_NO_POLICY_ID = 0
# The fields of an `EyeMeasurement` that the cascade decides.
_DECIDED_FIELDS = ("status", "reason", "doubt", "cdr", "cdr_low", "cdr_high")

# New values of `_DECIDED_FIELDS`, by photograph id.
type _Overrides = dict[int, tuple[Any, ...]]


@dataclass(frozen=True, kw_only=True)
class ActionChanges:
    """Each pair is (before, after)."""

    # Eye counts by flag pair, and patient counts by action pair.
    eyes: Counter[tuple[str, str]] = field(default_factory=Counter)
    patients: Counter[tuple[str, str]] = field(default_factory=Counter)
    # (old action, new summary) of the first patients added to or removed from the referral list.
    referrals: list[tuple[str, PatientSummary]] = field(default_factory=list)
    # Patient counts by their `referral_margin` afterwards.
    referral_margins: Counter[float] = field(default_factory=Counter)

    def add_patient(self, old: ScreeningSummary, new: ScreeningSummary) -> None:
        self.eyes.update(zip(old.flags, new.flags, strict=True))
        self.patients[old.action, new.action] += 1
        self.referral_margins[new.referral_margin] += 1


def preview_fusion(
    store: Store,
    policy: Policy,
    selection: Selection = ALL_PHOTOGRAPHS,
    on_progress: Callable[[int], None] = lambda photograph_count: None,
) -> tuple[DecisionChanges, ActionChanges]:
    """Return what `fuse` would change. Nothing is stored."""
    dry_run = _DryRun(store, policy, selection, on_progress)
    for patient_ids in patients.iter_patient_id_pages(store):
        dry_run.add_patients(patient_ids)
    for measurements in result_reader.iter_unfiled_flag_inputs(store):
        dry_run.add_unassigned(measurements)
    return dry_run.changes, dry_run.action_changes


class _DryRun:
    def __init__(
        self, store: Store, policy: Policy, selection: Selection, on_progress: Callable[[int], None]
    ) -> None:
        self.changes, self.action_changes = DecisionChanges(), ActionChanges()
        self._store, self._selection, self._on_progress = store, selection, on_progress
        self._fusion, self._calibration = BatchFusion(store, policy), policy.habit
        self._policy_id = policies.find_policy_id(store, policy) or _NO_POLICY_ID
        self._old_policy = policies.get_active_policy(store)
        # Actions follow the current policy, which a filtered `fuse` does not change.
        self._new_policy = policy if selection == ALL_PHOTOGRAPHS else self._old_policy
        self._rules_version = get_rules_version(self._old_policy)

    def add_patients(self, ids: Sequence[str]) -> None:
        """Assess a patient only where the stored summaries are stale or could change."""
        store, listed = self._store, self.action_changes.referrals
        overrides = self._decide_page(
            bulk.get_patient_fusion_inputs(store, ids, self._selection, self._policy_id)
        )
        stored_conclusions = summaries.get_current_screening_summaries(
            store, self._rules_version, ids
        )
        stale_ids = set(ids) - stored_conclusions.keys()
        affected_ids = self._get_affected_ids(ids, stale_ids, overrides)
        with read_with_index_scans(store) as connection:
            histories = result_reader.get_patient_histories(connection, affected_ids | stale_ids)
            events = referrals.get_events(connection, histories)
        is_same_eye = ImageRegistrar(store, list(histories.values())).is_same_eye
        for patient_id in ids:
            history, old, new = histories.get(patient_id), stored_conclusions.get(patient_id), None
            if history and patient_id in affected_ids:
                proposed = [
                    self._apply_overrides(overrides, measurement) for measurement in history
                ]
                new = _to_conclusion(
                    assessment := assess_patient(
                        self._new_policy, proposed, is_same_eye, events[patient_id]
                    )
                )
            # The eye counts differ if a photograph was added or deleted between the two queries.
            if history and (not old or (new and len(old.flags) != len(new.flags))):
                old = _to_conclusion(
                    assess_patient(self._old_policy, history, is_same_eye, events[patient_id])
                )
            if old:
                self.action_changes.add_patient(old, new := new or old)
                is_referral_changed = (old.action == REFER) != (new.action == REFER)
                if is_referral_changed and len(listed) < MAX_REFERRALS_LISTED:
                    listed.append((old.action, summarise_patient(assessment)))

    def add_unassigned(self, measurements: Sequence[EyeMeasurement]) -> None:
        """Add photographs that have no patient, each of which is flagged alone."""
        ids = range(measurements[0].photograph_id or 0, (measurements[-1].photograph_id or 0) + 1)
        page = bulk.get_unassigned_fusion_inputs(self._store, ids, self._selection, self._policy_id)
        overrides = self._decide_page(page)
        old_index, new_index = EyeIndex(self._old_policy, ()), EyeIndex(self._new_policy, ())
        self.action_changes.eyes.update(
            (
                old_index.compute_flag(x).flag,
                new_index.compute_flag(self._apply_overrides(overrides, x)).flag,
            )
            for x in measurements
        )

    def _get_affected_ids(
        self, ids: Sequence[str], stale_ids: set[str], overrides: _Overrides
    ) -> set[str]:
        """Return the ids of the patients whose flags or action could change."""
        policy_at_old_limit = self._new_policy.replace_cdr_limit(self._old_policy.flags.cdr_limit)
        if get_rules_version(policy_at_old_limit) != self._rules_version:
            return set(ids)
        with self._store.read() as connection:
            affected_ids = patients.get_owner_ids(connection, overrides)
        if self._new_policy.flags != self._old_policy.flags:
            min_cdr = min(
                get_min_cdr_near_limit(x.flags) for x in (self._old_policy, self._new_policy)
            )
            affected_ids |= stale_ids | summaries.filter_by_min_cdr(self._store, ids, min_cdr)
        return affected_ids

    def _decide_page(self, page: Iterable[FusionInput]) -> _Overrides:
        """Count these decisions, and return the new values of those that would change."""
        overrides: _Overrides = {}
        for old, features in page:
            new, is_changed = self._fusion.decide_batch(old, features)
            self.changes += DecisionChanges.from_batches(old, new)
            self._on_progress(len(old))
            columns = (getattr(new, name)[is_changed] for name in _DECIDED_FIELDS)
            # The cascade returns NaN for a missing number.
            values = (np.where(x == x, x, np.array(None)).tolist() for x in columns)
            ids = old.photograph_id[is_changed].tolist()
            overrides |= zip(ids, zip(*values, strict=True), strict=True)
        return overrides

    def _apply_overrides(
        self, overrides: _Overrides, measurement: EyeMeasurement
    ) -> EyeMeasurement:
        if (values := overrides.get(measurement.photograph_id or 0)) is None:
            return measurement
        fields = dict(zip(_DECIDED_FIELDS, values, strict=True))
        # A photograph that had no CDR, and now has one, uses the network's cup.
        cup_source = measurement.cup_source or ("" if fields["cdr"] is None else CUP_METHOD)
        return measurement._replace(**fields, cup_source=cup_source, calibration=self._calibration)


def _to_conclusion(assessment: PatientAssessment) -> ScreeningSummary:
    flags = [eye.flag_result.flag for eye in assessment.eyes]
    recommendation = assessment.recommendation
    return ScreeningSummary(recommendation.action, recommendation.referral_margin, flags)
