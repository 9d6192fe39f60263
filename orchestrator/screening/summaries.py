"""Turning assessments into the stored summaries, and refreshing those that are stale."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from opticdisc.orchestrator.screening.actions import ACTIONS
from opticdisc.orchestrator.screening.assessment import PatientAssessment, VisitDay, assess_patient
from opticdisc.orchestrator.screening.change import OTHER_EYE
from opticdisc.orchestrator.screening.eyes import get_reliability_rank
from opticdisc.orchestrator.screening.flags import CDR_DECIMALS
from opticdisc.orchestrator.screening.recommendation import Recommendation
from opticdisc.orchestrator.screening.registration import ImageRegistrar
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import policies, referrals, result_reader, summaries
from opticdisc.shared.store.database import Store, read_with_index_scans
from opticdisc.shared.store.summaries import EyeSummary, PatientSummary, VisitSummary
from opticdisc.shared.version import get_software_version

VISIT_COLUMNS = ("patient_id", "date", "action", "reason", "cdr_right", "cdr_left", "retake")
PATIENT_COLUMNS = (*VISIT_COLUMNS, "referral", "referral_date", "next_due")
EYE_COLUMNS = (
    *("patient_id", "date", "eye", "flag", "flag_reason", "cdr", "cdr_low", "cdr_high"),
    *("other_eye_cdr", "cdr_asymmetry", "status", "reason", "reviewed_by", "photographs"),
)
CHANGE_COLUMNS = (
    *("previous_date", "previous_cdr", "cdr_change", "change", "change_reason"),
    *("baseline_date", "baseline_cdr", "cdr_slope_per_year", "iop_mmhg"),
)

# Greater than any urgency, so that the action dominates the sort key.
_ACTION_WEIGHT = 10
_NO_CDR = -1.0
# A batch doubles while it takes less than this, since only patients with new pairs are slow.
_TARGET_BATCH_S = 0.25
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 256


def get_rules_version(policy: Policy) -> str:
    """Return all that the summaries depend on, besides the patients' own photographs."""
    rules = f"{policy.flags} {policy.follow_up} {policy.review.min_quality} {policy.habit}"
    return f"{get_software_version()} {rules}"


def summarise_patient(assessment: PatientAssessment) -> PatientSummary:
    recommendation = assessment.recommendation
    referral = recommendation.state.referral
    return PatientSummary(
        **_summarise_day(assessment.days[-1], recommendation),
        max_referring_limit=recommendation.max_referring_limit,
        referral_margin=recommendation.referral_margin,
        referral=referral.status,
        referral_date=referral.since,
        next_due=recommendation.next_due,
    )


def summarise_visits(assessment: PatientAssessment) -> Iterator[VisitSummary]:
    for index, day in enumerate(assessment.days):
        yield VisitSummary(**_summarise_day(day, day.initial), visit_index=index)


def _summarise_day(day: VisitDay, recommendation: Recommendation) -> dict[str, Any]:
    latest, action = [eye.measurement for eye in day.eyes], recommendation.action
    # Where a day has several visits, the most reliable photograph of each eye comes last.
    cdrs = {x.eye: x.cdr for x in sorted(latest, key=get_reliability_rank, reverse=True)}
    return {
        "patient_id": latest[-1].patient_id,
        "date": next((x.acquisition_date for x in latest if x.acquisition_date), None),
        "action": action,
        "reason": recommendation.reason,
        "cdr_right": _round_ratio(cdrs.get("R")),
        "cdr_left": _round_ratio(cdrs.get("L")),
        "retake": recommendation.state.retake,
        "sort_date": day.sort_date,
        "visit_id": latest[-1].visit_id or 0,
        "sort_key": _ACTION_WEIGHT * ACTIONS.index(action) - recommendation.urgency,
        "largest_cdr": max(x.cdr or _NO_CDR for x in latest),
    }


def summarise_eyes(assessment: PatientAssessment) -> Iterator[EyeSummary]:
    actions = {day.sort_date: day.final.action for day in assessment.days}
    for index, eye in enumerate(assessment.eyes):
        measurement, repeats, other_eye, flag_result, change, (baseline, _, slope) = eye
        previous = change.previous
        yield EyeSummary(
            patient_id=measurement.patient_id,
            date=measurement.acquisition_date,
            eye=measurement.eye,
            flag=flag_result.flag,
            flag_reason=flag_result.reason,
            cdr=_round_ratio(measurement.cdr),
            cdr_low=_round_ratio(measurement.cdr_low),
            cdr_high=_round_ratio(measurement.cdr_high),
            other_eye_cdr=_round_ratio(other_eye.cdr) if other_eye else None,
            cdr_asymmetry=flag_result.asymmetry,
            status=measurement.status,
            reason=measurement.reason,
            reviewed_by=measurement.person,
            photographs=1 + len(repeats),
            previous_date=previous.acquisition_date if previous else None,
            previous_cdr=_round_ratio(previous.cdr)
            if previous and change.kind != OTHER_EYE
            else None,
            cdr_change=change.cdr_change,
            change=change.kind,
            change_reason=change.reason,
            baseline_date=baseline.acquisition_date if baseline else None,
            baseline_cdr=_round_ratio(baseline.cdr) if baseline else None,
            cdr_slope_per_year=slope,
            sort_date=measurement.sort_date,
            visit_id=measurement.visit_id or 0,
            sort_key=index,
            largest_cdr=measurement.cdr or _NO_CDR,
            photograph_id=measurement.photograph_id,
            file_id=measurement.file_id,
            action=actions[measurement.sort_date],
            iop_mmhg=next((x.iop_mmhg for x in (measurement, *repeats) if x.iop_mmhg), None),
        )


def assess_patients(
    store: Store, policy: Policy, histories: Sequence[list[EyeMeasurement]], thread_count: int = 1
) -> list[PatientAssessment]:
    """Call `assess_patient` on each history, and store the registrations that this needed."""
    registrar = ImageRegistrar(store, histories)
    with store.read() as connection:
        events = referrals.get_events(connection, {history[0].patient_id for history in histories})

    def assess(history: list[EyeMeasurement]) -> PatientAssessment:
        return assess_patient(policy, history, registrar.is_same_eye, events[history[0].patient_id])

    # OpenCV releases the GIL during a registration.
    with ThreadPoolExecutor(thread_count) as pool:
        assessments = list((pool.map if thread_count > 1 else map)(assess, histories))
    registrar.save()
    return assessments


class SummaryRefresher:
    """Any number of instances may work on one store."""

    def __init__(self, store: Store, thread_count: int = 1) -> None:
        self._store, self._thread_count = store, thread_count
        self._get_policy = cache(partial(policies.get_policy, store))

    def count_stale(self) -> int:
        self._apply_current_policy()
        with self._store.read() as connection:
            return summaries.count_stale_patients(connection)

    def refresh_summaries(
        self, timeout_s: float = math.inf, on_progress: Callable[[int], None] = lambda count: None
    ) -> None:
        """Recompute stale summaries, until none is left or about `timeout_s` has passed."""
        deadline_s, batch_size = time.monotonic() + timeout_s, _MIN_BATCH_SIZE
        self._apply_current_policy()
        while (start_s := time.monotonic()) < deadline_s:
            with read_with_index_scans(self._store) as connection:
                if not (revisions := summaries.get_stale_revisions(connection, batch_size)):
                    return
                histories = list(
                    result_reader.get_patient_histories(connection, revisions).values()
                )
            # Read after the revisions, so that a later policy leaves a later revision.
            policy = self._apply_current_policy()
            assessments = assess_patients(self._store, policy, histories, self._thread_count)
            rows: list[summaries.Summary] = []
            for assessment in assessments:
                rows.append(summarise_patient(assessment))
                rows += summarise_visits(assessment)
                rows += summarise_eyes(assessment)
            summaries.save_summaries(self._store, revisions, rows)
            on_progress(len(revisions))
            factor = 2 if time.monotonic() - start_s < _TARGET_BATCH_S else 0.5
            batch_size = min(max(int(batch_size * factor), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

    def _apply_current_policy(self) -> Policy:
        with self._store.read() as connection:
            policy_id = policies.get_active_policy_id(connection)
        policy = self._get_policy(policy_id)
        summaries.set_rules_version(self._store, get_rules_version(policy))
        return policy


def _round_ratio(ratio: float | None) -> float | None:
    return None if ratio is None else round(ratio, CDR_DECIMALS)
