"""Comparing an eye's photograph with those of its earlier visits."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opticdisc.orchestrator.screening.flags import CDR_DECIMALS
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.method_names import CUP_METHOD, PERSON, SUPPLIED
from opticdisc.shared.domain.statuses import MEASURED, REVIEW
from opticdisc.shared.results import EyeMeasurement

LARGER, SMALLER, OTHER_EYE, NOT_COMPARABLE, STABLE = CHANGES = (
    "larger",
    "smaller",
    "other_eye",
    "not_comparable",
    "stable",
)
# 90% of one grader's CDRs are within this of the mean of three others (DRISHTI-GS, train).
GRADER_HALF_WIDTH = 0.14
# A search gives up after this many mismatches, since a placeholder id may be on a whole archive.
MAX_COMPARISONS = 4
_DAYS_PER_YEAR = 365.25
# Over a shorter span, the scatter of repeat photographs would read as a steep slope.
_MIN_SLOPE_SPAN_DAYS = 180
_CUP_SOURCES = {CUP_METHOD: "the program", SUPPLIED: "a supplied mask", PERSON: "a grader"}

# Returns None if either image has too few keypoints.
type IsSameEye = Callable[[EyeMeasurement, EyeMeasurement], bool | None]


class EyeChange(NamedTuple):
    # One of CHANGES; empty at a first visit.
    kind: str = ""
    reason: str = ""
    previous: EyeMeasurement | None = None
    # This CDR minus that of `previous`.
    cdr_change: float | None = None
    # A grader must confirm the change before it leads to a referral.
    needs_review: bool = False


class Trend(NamedTuple):
    """An eye's CDR over all of its comparable visits so far."""

    baseline: EyeMeasurement | None = None
    cdr_change: float | None = None
    cdr_slope_per_year: float | None = None


def has_low_quality(policy: Policy, measurement: EyeMeasurement) -> bool:
    """Whether the photograph needs a retake. A grader's approval overrides its quality."""
    is_low = measurement.quality is not None and measurement.quality < policy.review.min_quality
    return is_low and measurement.status == REVIEW


def is_usable(policy: Policy, measurement: EyeMeasurement) -> bool:
    return measurement.cdr is not None and not has_low_quality(policy, measurement)


def format_visit_date(measurement: EyeMeasurement) -> str:
    return str(measurement.acquisition_date or f"an undated visit ({measurement.sort_date})")


def compare_with_previous(
    policy: Policy,
    measurement: EyeMeasurement,
    earlier: Sequence[EyeMeasurement],
    is_same_eye: IsSameEye,
) -> EyeChange:
    """Compare with the last of the usable photographs in `earlier` that shows the same eye."""
    # Falling back to older ones keeps a misfiled photograph from affecting the next visit.
    for previous in earlier[: -MAX_COMPARISONS - 1 : -1]:
        if (is_same := is_same_eye(measurement, previous)) is not False:
            return _compare_pair(policy, measurement, previous, is_registered=bool(is_same))
    if not earlier:
        return EyeChange()
    reason = f"the photograph does not match that of {format_visit_date(earlier[-1])}"
    return EyeChange(OTHER_EYE, f"{reason}, so one may be misfiled", earlier[-1], needs_review=True)


def find_changes(
    policy: Policy,
    measurement: EyeMeasurement,
    earlier: Sequence[EyeMeasurement],
    is_same_eye: IsSameEye,
) -> Iterator[EyeChange]:
    """Yield the largest change of each kind and certainty since any photograph in `earlier`.

    Comparing with all of them finds growth in small steps, and lets no further visit hide it.
    """
    groups: dict[tuple[object, ...], list[tuple[float, int]]] = defaultdict(list)
    for index, other in enumerate(earlier):
        difference = _get_comparable_difference(measurement, other)
        if abs(difference) > policy.flags.change_limit:
            change = _compare_pair(policy, measurement, other, is_registered=True)
            key = change.kind, change.needs_review, other.status, difference > 0
            groups[key].append((-abs(difference), index))
    for group in groups.values():
        for _, index in sorted(group)[:MAX_COMPARISONS]:
            if (is_same := is_same_eye(measurement, earlier[index])) is not False:
                yield _compare_pair(
                    policy, measurement, earlier[index], is_registered=bool(is_same)
                )
                break


def fit_trend(measurement: EyeMeasurement, earlier: Sequence[EyeMeasurement]) -> Trend:
    """Fit a least-squares line. `earlier` has one photograph of this eye for each visit."""
    visits = [
        x
        for x in (*earlier, measurement)
        if x.status == MEASURED and not _describe_incompatibility(measurement, x)
    ]
    if len(visits) < 2 or measurement.status != MEASURED:
        return Trend()
    days = [x.acquisition_date.toordinal() for x in visits if x.acquisition_date]
    slope = None
    if days and max(days) - min(days) >= _MIN_SLOPE_SPAN_DAYS:
        cdrs = [x.cdr or 0 for x in visits if x.acquisition_date]
        slope = round(statistics.linear_regression(days, cdrs).slope * _DAYS_PER_YEAR, CDR_DECIMALS)
    return Trend(visits[0], _get_comparable_difference(measurement, visits[0]), slope)


def _get_comparable_difference(measurement: EyeMeasurement, other: EyeMeasurement) -> float:
    """Return the difference in CDR; under the policy's calibration if the scales differ."""
    if measurement.calibration != other.calibration and _describe_incompatibility(
        measurement, other
    ):
        return (measurement.calibrated_cdr or 0) - (other.calibrated_cdr or 0)
    return round((measurement.cdr or 0) - (other.cdr or 0), CDR_DECIMALS)


def _compare_pair(
    policy: Policy, measurement: EyeMeasurement, previous: EyeMeasurement, *, is_registered: bool
) -> EyeChange:
    difference = _get_comparable_difference(measurement, previous)
    is_large = abs(difference) > policy.flags.change_limit
    if incompatibility := _describe_incompatibility(measurement, previous):
        reason = f"the CDR of {format_visit_date(previous)} was measured {incompatibility}"
        return EyeChange(NOT_COMPARABLE, reason, previous, needs_review=is_large)
    are_both_measured = measurement.status == previous.status == MEASURED
    caveats = _list_caveats(measurement, previous)
    caveats += ["the pictures could not be aligned"] * (not is_registered)
    caveats += ["one of the two awaits review"] * (not are_both_measured)
    if not is_large:
        return EyeChange(STABLE, ", and ".join(caveats), previous, difference)
    kind, verb = (LARGER, "grew") if difference > 0 else (SMALLER, "shrank")
    reason = f"the CDR {verb} from {previous.cdr:.2f} to {measurement.cdr:.2f}"
    reason += f" since {format_visit_date(previous)}"
    reason += f" ({', and '.join(caveats)})" if caveats else ""
    has_mixed_sources = {measurement.cup_source, previous.cup_source} == {CUP_METHOD, PERSON}
    # Glaucoma does not shrink a cup, so a smaller one is more likely a bad measurement.
    needs_review = (
        kind == SMALLER
        or not are_both_measured
        or (has_mixed_sources and difference <= GRADER_HALF_WIDTH)
    )
    return EyeChange(kind, reason, previous, difference, needs_review)


def _describe_incompatibility(measurement: EyeMeasurement, previous: EyeMeasurement) -> str:
    """Return why two automatic cups are on different scales, or "" if they are comparable."""
    if not measurement.cup_source == previous.cup_source == CUP_METHOD:
        return ""
    if measurement.cup_model_version != previous.cup_model_version:
        return "by another model version, so it is not compared"
    return (
        "under another habit, so it is not compared"
        if measurement.calibration != previous.calibration
        else ""
    )


def _list_caveats(measurement: EyeMeasurement, previous: EyeMeasurement) -> list[str]:
    """List the other differences. None affects a CDR enough to justify suppressing a change."""
    caveats = []
    if measurement.cup_source != previous.cup_source:
        previous_source, source = (_CUP_SOURCES[x.cup_source] for x in (previous, measurement))
        caveats.append(f"the cup came from {previous_source} then and from {source} now")
    if measurement.model_version and previous.model_version:
        if measurement.model_version != previous.model_version:
            caveats.append("the discs come from different models")
        elif measurement.locator_version != previous.locator_version:
            caveats.append("different models placed the crops, which moves a CDR by about 0.01")
    if measurement.calibration != previous.calibration:
        caveats.append("the habits differ")
    return caveats
