"""`assess_patient`: from a patient's whole history to flags, changes, a referral and an action."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import accumulate, groupby
from typing import NamedTuple

from opticdisc.orchestrator.screening.change import (
    LARGER,
    NOT_COMPARABLE,
    OTHER_EYE,
    STABLE,
    EyeChange,
    IsSameEye,
    Trend,
    find_changes,
    fit_trend,
    has_low_quality,
    is_usable,
)
from opticdisc.orchestrator.screening.eyes import EyeAssessment, EyeIndex, get_reliability_rank
from opticdisc.orchestrator.screening.identity import filter_same_person
from opticdisc.orchestrator.screening.recommendation import Recommendation
from opticdisc.orchestrator.screening.referrals import ReferralTracker
from opticdisc.orchestrator.screening.signs import (
    MAX_EARLIER_PHOTOGRAPHS,
    REPEAT_MISMATCH,
    SignFinder,
)
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.referrals import ReferralEvent
from opticdisc.shared.domain.statuses import REVIEW
from opticdisc.shared.results import EyeMeasurement

# Right before left, as clinics write them.
_EYE_ORDER = {"R": 0, "L": 1, "": 2}


class VisitDay(NamedTuple):
    """Undated photographs can make several visits on one day. Their order is unknown."""

    sort_date: date
    # Each photograph of unknown laterality has its own entry.
    eyes: list[EyeAssessment]
    # As it stood on that day, and after the events that were recorded before the next visit.
    initial: Recommendation
    final: Recommendation


@dataclass(frozen=True)
class PatientAssessment:
    policy: Policy
    # Oldest first.
    days: Sequence[VisitDay]

    @property
    def eyes(self) -> list[EyeAssessment]:
        return [eye for day in self.days for eye in day.eyes]

    @property
    def recommendation(self) -> Recommendation:
        return self.days[-1].final


def assess_patient(
    policy: Policy,
    history: Iterable[EyeMeasurement],
    is_same_eye: IsSameEye,
    events: Sequence[ReferralEvent] = (),
) -> PatientAssessment:
    """Assess one patient. Every list, table, sheet and DICOM report is derived from this.

    The order of `history` does not matter. `events` has the oldest first.
    """
    index = EyeIndex(policy, sorted(history, key=_get_sort_key))
    finder, tracker = SignFinder(policy, is_same_eye), ReferralTracker(policy, events)
    event_indexes = _schedule_events(index.measurements, events)
    for event_index in event_indexes[date.min]:
        tracker.apply_event(event_index)
    latest: dict[str, EyeAssessment] = {}
    series: dict[str, list[EyeMeasurement]] = defaultdict(list)
    days = []
    for sort_date, group in groupby(index.measurements, lambda x: x.sort_date):
        photographs = list(group)
        ranked = sorted(photographs, key=lambda x: _get_rank_key(index, x))
        tracker.add_day(ranked, finder.find_signs(ranked, tracker.baselines))
        eyes = []
        for measurement in (x for x in photographs if not x.eye or index.is_best(x)):
            has_visits = bool(measurement.eye) and measurement.eye in latest
            change = _summarise_change(policy, finder, measurement, is_same_eye, has_visits)
            eye_series, trend = series[measurement.eye], Trend()
            if measurement.eye and is_usable(policy, measurement) and change.kind != OTHER_EYE:
                earlier = filter_same_person(measurement, eye_series[-MAX_EARLIER_PHOTOGRAPHS:])
                trend = fit_trend(measurement, earlier)
                eye_series.append(measurement)
            repeats, other_eye = index.list_repeats(measurement), index.get_other_eye(measurement)
            flag_result = index.compute_flag(measurement)
            eyes.append(EyeAssessment(measurement, repeats, other_eye, flag_result, change, trend))
        finder.finish_day(ranked)
        latest |= {x.measurement.eye: x for x in sorted(eyes, key=lambda x: x.measurement.cdr or 0)}
        initial = final = Recommendation(
            policy=policy,
            state=tracker.get_state(),
            sort_date=sort_date,
            latest={eye: latest[eye] for eye in _EYE_ORDER if eye in latest},
            is_paired=any(x.photograph_id in finder.paired_ids for x in photographs),
        )
        for event_index in event_indexes[sort_date]:
            tracker.apply_event(event_index)
            final = replace(initial, state=tracker.get_state())
        days.append(VisitDay(sort_date, eyes, initial, final))
    return PatientAssessment(policy, days)


def withhold_unreviewed_cdr(policy: Policy, measurement: EyeMeasurement) -> EyeMeasurement:
    """Remove a CDR that awaits review, for a reason that leaves the program."""
    if measurement.status != REVIEW:
        return measurement
    is_poor = has_low_quality(policy, measurement)
    reason = "it is too poor to grade" if is_poor else "it awaits review"
    return measurement._replace(cdr=None, reason=reason)


def _get_sort_key(x: EyeMeasurement) -> tuple[object, ...]:
    return x.sort_date, x.visit_id, _EYE_ORDER[x.eye], x.photograph_id or 0, x.reason, x.file_id


def _get_rank_key(index: EyeIndex, x: EyeMeasurement) -> tuple[object, ...]:
    return x.visit_id, _EYE_ORDER[x.eye], not index.is_best(x), get_reliability_rank(x)


def _schedule_events(
    history: Sequence[EyeMeasurement], events: Sequence[ReferralEvent]
) -> dict[date, list[int]]:
    """Return the events' indexes by the last visit that their authors had, whatever the clock."""
    last_dates = (
        max(
            (x.sort_date for x in history if x.photograph_id in event.photographs), default=date.min
        )
        for event in events
    )
    indexes = defaultdict(list)
    for index, last_date in enumerate(accumulate(last_dates, max)):
        indexes[last_date].append(index)
    return indexes


def _summarise_change(
    policy: Policy,
    finder: SignFinder,
    measurement: EyeMeasurement,
    is_same_eye: IsSameEye,
    has_earlier_visits: bool,
) -> EyeChange:
    """Return the change in eyes.csv: since the previous visit, or else growth since any."""
    if (measurement.visit_id, measurement.eye) in finder.mismatched_visits:
        return EyeChange(OTHER_EYE, REPEAT_MISMATCH, needs_review=True)
    change = finder.changes.get(measurement.photograph_id)
    if has_earlier_visits and not (change and change.kind):
        subject = "no earlier visit has a" if change else "this visit has no"
        return EyeChange(NOT_COMPARABLE, f"{subject} usable CDR")
    if change and change.kind == STABLE:
        earlier = finder.list_references(measurement)
        for other in find_changes(policy, measurement, earlier, is_same_eye):
            if other.kind == LARGER and not other.needs_review:
                return change._replace(kind=LARGER, reason=other.reason)
    return change or EyeChange()
