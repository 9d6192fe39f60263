"""A programme's volume and rates, in total and by month, site, camera and photographer."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

import numpy as np

from opticdisc.orchestrator.screening.actions import REFER
from opticdisc.orchestrator.statistics.drift import Drift, find_drifts, get_day
from opticdisc.orchestrator.statistics.graders import GraderStatistics, summarise_graders
from opticdisc.orchestrator.statistics.rates import Rate
from opticdisc.shared.domain.referrals import GLAUCOMA, NORMAL, OUTCOMES, SUSPECT
from opticdisc.shared.domain.statuses import FAILED, MEASURED, REVIEW, UNGRADABLE
from opticdisc.shared.store import policies, statistics
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.statistics import PhotographRow

_HISTOGRAM_BINS, _MAX_TIMELINE_MONTHS = 20, 36
_GROUP_KEYS: dict[str, Callable[[PhotographRow], str]] = {
    "month": lambda row: get_day(row).isoformat()[:7],
    **{name: attrgetter(name) for name in ("site", "camera", "photographer")},
}


@dataclass(frozen=True, kw_only=True)
class GroupStatistics:
    """The fields are the columns of `opticdisc stats`, which docs/statistics.md defines."""

    photographs: int
    retake_rate: Rate
    review_rate: Rate
    visits: int
    referral_rate: Rate
    confirmed_rate: Rate
    median_quality: float | None
    median_cdr: float | None
    median_hours_to_decision: float | None


@dataclass(frozen=True, kw_only=True)
class ProgrammeStatistics:
    computed_at: float
    total: GroupStatistics
    # By a key of `_GROUP_KEYS`, and then by its value, which is empty if unknown.
    groups: dict[str, dict[str, GroupStatistics]]
    # The latest months in succession, including those without a photograph.
    timeline: dict[str, GroupStatistics]
    graders: dict[str, GraderStatistics]
    drifts: list[Drift]
    # As fractions of all photographs, and of all recorded outcomes.
    retake_causes: dict[str, Rate]
    outcomes: dict[str, Rate]
    # Equal bins from 0 to 1.
    quality_histogram: list[int]
    cdr_histogram: list[int]


def compute_statistics(store: Store) -> ProgrammeStatistics:
    computed_at = time.time()
    rows, gradings = list(statistics.iter_photographs(store)), list(statistics.iter_gradings(store))
    outcomes = statistics.get_referral_outcomes(store)
    min_quality = policies.get_active_policy(store).review.min_quality
    causes = {x.id: cause for x in rows if (cause := _get_retake_cause(x, min_quality))}
    first_graded_at = {x.photograph_id: x.created_at for x in reversed(gradings)}

    def summarise_group(group: Sequence[PhotographRow]) -> GroupStatistics:
        reviewed = [x for x in group if x.program_status == REVIEW]
        actions = {(x.patient_id, x.day): x.visit_action for x in group if x.visit_action}
        referred_ids = [patient_id for (patient_id, _), x in actions.items() if x == REFER]
        outcome_counts = Counter(map(outcomes.get, set(referred_ids)))
        confirmed_count = outcome_counts[GLAUCOMA] + outcome_counts[SUSPECT]
        waits_s = [
            first_graded_at[x.id] - x.arrived_at for x in reviewed if x.id in first_graded_at
        ]
        return GroupStatistics(
            photographs=len(group),
            retake_rate=Rate(sum(x.id in causes for x in group), len(group)),
            review_rate=Rate(len(reviewed), len(group)),
            visits=len(actions),
            referral_rate=Rate(len(referred_ids), len(actions)),
            confirmed_rate=Rate(confirmed_count, confirmed_count + outcome_counts[NORMAL]),
            median_quality=_compute_median(_list_qualities(group)),
            median_cdr=_compute_median(_list_cdrs(group)),
            median_hours_to_decision=_compute_median([x / 3600 for x in waits_s]),
        )

    def summarise_groups(get_key: Callable[[PhotographRow], str]) -> dict[str, GroupStatistics]:
        groups = defaultdict(list)
        for row in rows:
            groups[get_key(row)].append(row)
        return {key: summarise_group(groups[key]) for key in sorted(groups)}

    groups = {name: summarise_groups(get_key) for name, get_key in _GROUP_KEYS.items()}
    months = groups["month"]
    all_outcomes = Counter(outcomes.values())
    return ProgrammeStatistics(
        computed_at=computed_at,
        total=summarise_group(rows),
        groups=groups,
        timeline={x: months.get(x) or summarise_group([]) for x in _list_months(list(months))},
        graders=summarise_graders(gradings),
        drifts=find_drifts(rows),
        retake_causes={x: Rate(n, len(rows)) for x, n in Counter(causes.values()).most_common()},
        outcomes={x: Rate(all_outcomes[x], len(outcomes)) for x in OUTCOMES if outcomes},
        quality_histogram=_compute_histogram(_list_qualities(rows)),
        cdr_histogram=_compute_histogram(_list_cdrs(rows)),
    )


def _list_months(sorted_months: Sequence[str]) -> list[str]:
    if not sorted_months:
        return []
    months = np.arange(
        np.datetime64(sorted_months[0]), np.datetime64(sorted_months[-1]) + np.timedelta64(1, "M")
    )
    return [str(month) for month in months[-_MAX_TIMELINE_MONTHS:]]


def _get_retake_cause(row: PhotographRow, min_quality: float) -> str:
    """Return "" for a usable photograph. A grader's reason is free text, so it is not quoted."""
    if row.status == FAILED:
        return "the file could not be measured"
    if row.by_person:
        return "a grader found it ungradable" if row.status == UNGRADABLE else ""
    is_poor = row.status == REVIEW and row.quality is not None and row.quality < min_quality
    return row.reason.partition(";")[0] if is_poor or row.status == UNGRADABLE else ""


def _list_qualities(rows: Sequence[PhotographRow]) -> list[float]:
    return [x.quality for x in rows if x.quality is not None]


def _list_cdrs(rows: Sequence[PhotographRow]) -> list[float]:
    return [x.cdr for x in rows if x.cdr is not None and x.status == MEASURED]


def _compute_median(values: Sequence[float]) -> float | None:
    return median(values) if values else None


def _compute_histogram(values: Sequence[float]) -> list[int]:
    counts = Counter(min(int(x * _HISTOGRAM_BINS), _HISTOGRAM_BINS - 1) for x in values)
    return [counts[index] for index in range(_HISTOGRAM_BINS)]
