"""The signs that call for an action, each found in one photograph or one pair of photographs.

Every photograph counts, and not only the best of its eye. A sign that is found in some
photographs is thus also found in any larger set, so a new file cannot take it away.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from enum import Enum, auto
from itertools import combinations, groupby, islice
from typing import NamedTuple

from opticdisc.orchestrator.screening.actions import REFER, RETAKE, REVIEW, ROUTINE
from opticdisc.orchestrator.screening.change import (
    MAX_COMPARISONS,
    NOT_COMPARABLE,
    OTHER_EYE,
    SMALLER,
    EyeChange,
    IsSameEye,
    compare_with_previous,
    find_changes,
    format_visit_date,
    has_low_quality,
    is_usable,
)
from opticdisc.orchestrator.screening.eyes import OPPOSITE_EYE, describe_disagreement
from opticdisc.orchestrator.screening.flags import (
    ABOVE_LIMIT,
    BORDERLINE,
    CDR_DECIMALS,
    flag_asymmetry,
    flag_eye,
    get_cdr_for_limit,
)
from opticdisc.orchestrator.screening.identity import (
    IDENTITY_CONFLICT,
    filter_same_person,
    is_other_person,
)
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.domain.statuses import FAILED, MEASURED, UNGRADABLE
from opticdisc.shared.results import EyeMeasurement

# Only an eye's latest photographs are compared with, since a placeholder id may be on an archive.
MAX_EARLIER_PHOTOGRAPHS = 64
REPEAT_MISMATCH = "two photographs of this visit do not match, so one may be misfiled"
_MISFILED_CAVEAT = ", but that rests on a photograph which may be misfiled"


class Cause(Enum):
    GRADER = auto()
    SIZE = auto()
    ASYMMETRY = auto()
    GROWTH = auto()
    SHRINKAGE = auto()
    MISMATCH = auto()
    IDENTITY = auto()
    NEAR_LIMIT = auto()
    DISAGREEMENT = auto()
    UNREVIEWED = auto()
    UNUSABLE = auto()


class Grade(Enum):
    """What a photograph must be to replace a doubtful one. Each implies those above it."""

    USABLE = auto()
    MEASURED = auto()
    GRADED = auto()


class Sign(NamedTuple):
    cause: Cause
    action: str
    text: str
    # The photograph that shows it, then any that it was compared with. A grader's sign has none.
    sources: tuple[EyeMeasurement, ...] = ()
    # How far the value lies beyond its limit, in CDR. It orders all causes by urgency.
    margin: float = -1.0
    # It ends at such a photograph of the eye, from its day or later. None: only a person ends it.
    replaced_by: Grade | None = None

    @property
    def eye(self) -> str:
        return self.sources[0].eye if self.sources else ""


def list_grades(policy: Policy, measurement: EyeMeasurement) -> list[Grade]:
    if not is_usable(policy, measurement):
        return []
    is_measured = measurement.status == MEASURED
    return list(Grade)[: 1 + is_measured + (is_measured and measurement.is_graded)]


class SignFinder:
    """Takes one patient's days in order, and keeps what later days are compared with."""

    def __init__(self, policy: Policy, is_same_eye: IsSameEye) -> None:
        self._policy, self._is_same_eye = policy, is_same_eye
        # Each eye's usable photographs on earlier days, and those of them that CDRs are taken from.
        self.earlier: dict[str, list[EyeMeasurement]] = defaultdict(list)
        self.references: dict[str, list[EyeMeasurement]] = defaultdict(list)
        # Each usable photograph against the eye's previous visit, by photograph id.
        self.changes: dict[int | None, EyeChange] = {}
        self.mismatched_visits: set[tuple[int | None, str]] = set()
        self.paired_ids: set[int | None] = set()
        self._first_by_demographics: dict[Demographics, EyeMeasurement] = {}

    def find_signs(
        self, day: Sequence[EyeMeasurement], baselines: Mapping[tuple[str, Cause], date]
    ) -> list[Sign]:
        """`day` is sorted by visit and eye, the best first. Call `finish_day` afterwards."""
        signs = list(self._compare_identities(day))
        for (_, eye), group in groupby(day, lambda x: (x.visit_id, x.eye)):
            usable = [x for x in group if eye and is_usable(self._policy, x)]
            signs += self._compare_repeats(usable)
            for measurement in usable[:MAX_COMPARISONS]:
                signs += self._compare_visits(measurement, baselines)
        for measurement in day:
            signs += self._check_photograph(measurement)
        measured = [x for x in day if x.eye and x.status == MEASURED and x.cdr is not None]
        for measurement in measured:
            eye = OPPOSITE_EYE[measurement.eye]
            same_day = [x for x in measured if x.eye == eye][:MAX_EARLIER_PHOTOGRAPHS]
            others = (*self.references[eye][-MAX_EARLIER_PHOTOGRAPHS:], *same_day)
            for other in filter_same_person(measurement, others):
                signs += self._compare_eyes(measurement, other)
        return signs

    def finish_day(self, day: Sequence[EyeMeasurement]) -> None:
        usable = [x for x in reversed(day) if x.eye and is_usable(self._policy, x)]
        measured = {
            eye: [x for x in usable if (x.eye, x.status) == (eye, MEASURED)] for eye in "RL"
        }
        for measurement in usable:
            self.earlier[measurement.eye].append(measurement)
            if measurement.status == MEASURED or not filter_same_person(
                measurement, measured[measurement.eye]
            ):
                self.references[measurement.eye].append(measurement)

    def list_references(self, measurement: EyeMeasurement) -> list[EyeMeasurement]:
        """Return the earlier photographs of this eye that a change is computed from."""
        latest = self.references[measurement.eye][-MAX_EARLIER_PHOTOGRAPHS:]
        return filter_same_person(measurement, latest)

    def is_other_eye(self, measurement: EyeMeasurement) -> bool:
        return self.changes.get(measurement.photograph_id, EyeChange()).kind == OTHER_EYE

    def _check_photograph(self, measurement: EyeMeasurement) -> Iterator[Sign]:
        policy, sources, cause = self._policy, (measurement,), measurement.reason
        flag, text, _ = flag_eye(policy.flags, measurement)
        is_measured, is_poor = measurement.status == MEASURED, has_low_quality(policy, measurement)
        margin = round((measurement.calibrated_cdr or 0) - policy.flags.cdr_limit, CDR_DECIMALS)
        if (cdr := get_cdr_for_limit(measurement)) is not None:
            sure_margin = round(cdr - policy.flags.cdr_limit, CDR_DECIMALS)
            if not self.is_other_eye(measurement):
                # Below the limit, the sign only tells which other limit would refer the patient.
                action = REFER if flag == ABOVE_LIMIT else ROUTINE
                yield Sign(Cause.SIZE, action, text, sources, sure_margin)
            elif flag == ABOVE_LIMIT:
                yield Sign(Cause.SIZE, REVIEW, text + _MISFILED_CAVEAT, sources, margin)
        if flag == BORDERLINE and not is_measured and margin >= 0:
            yield Sign(Cause.SIZE, REVIEW, text, sources, margin, Grade.MEASURED)
        elif flag == BORDERLINE and is_poor:
            cause = f"{text}; {cause}"
        elif flag == BORDERLINE and not measurement.is_graded:
            grade = Grade.GRADED if is_measured else Grade.MEASURED
            yield Sign(Cause.NEAR_LIMIT, REVIEW, text, sources, margin, grade)
        if is_poor or measurement.status in (UNGRADABLE, FAILED):
            text = cause or measurement.status
            yield Sign(Cause.UNUSABLE, RETAKE, text, sources, margin, Grade.USABLE)
        elif not is_measured:
            text = f"it awaits review, as {cause}" if flag == ABOVE_LIMIT else cause
            yield Sign(Cause.UNREVIEWED, REVIEW, text or REVIEW, sources, margin, Grade.MEASURED)
        elif cdr is None:
            text = "no cup could be outlined"
            yield Sign(Cause.UNUSABLE, RETAKE, text, sources, replaced_by=Grade.USABLE)

    def _compare_identities(self, day: Sequence[EyeMeasurement]) -> Iterator[Sign]:
        known = self._first_by_demographics
        for measurement in day:
            if len(known) < MAX_EARLIER_PHOTOGRAPHS:
                known.setdefault(measurement.demographics, measurement)
        for measurement in day:
            others = (
                x for key, x in known.items() if is_other_person(measurement.demographics, key)
            )
            for other in islice(others, MAX_COMPARISONS):
                yield Sign(Cause.IDENTITY, REVIEW, IDENTITY_CONFLICT, (measurement, other))

    def _compare_repeats(self, usable: Sequence[EyeMeasurement]) -> Iterator[Sign]:
        for pair in combinations(usable[:MAX_COMPARISONS], 2):
            if is_other_person(pair[0].demographics, pair[1].demographics):
                continue
            if self._is_same_eye(*pair) is False:
                self.mismatched_visits.add((pair[0].visit_id, pair[0].eye))
                yield Sign(Cause.MISMATCH, REVIEW, REPEAT_MISMATCH, pair)
        for person in islice({x.demographics: x for x in usable}.values(), MAX_COMPARISONS):
            repeats = filter_same_person(person, usable)
            graded = [x for x in repeats if x.is_graded]
            for group, grade in ((repeats, Grade.GRADED), (graded, None)):
                if len(group) > 1 and (text := describe_disagreement(self._policy, group)):
                    yield Sign(Cause.DISAGREEMENT, REVIEW, text, tuple(group), replaced_by=grade)

    def _compare_visits(
        self, measurement: EyeMeasurement, baselines: Mapping[tuple[str, Cause], date]
    ) -> Iterator[Sign]:
        policy, eye = self._policy, measurement.eye
        previous = filter_same_person(measurement, self.earlier[eye][-MAX_EARLIER_PHOTOGRAPHS:])
        change = compare_with_previous(policy, measurement, previous, self._is_same_eye)
        if self.earlier[eye] and not previous:
            change = EyeChange(NOT_COMPARABLE, "the earlier photographs may be of another person")
        self.changes[measurement.photograph_id] = change
        if change.kind == OTHER_EYE:
            yield Sign(Cause.MISMATCH, REVIEW, change.reason, (measurement,))
            return
        grade = None if measurement.status == MEASURED else Grade.MEASURED
        for cause in (Cause.GROWTH, Cause.SHRINKAGE):
            since = baselines.get((eye, cause), date.min)
            earlier = [
                x
                for x in self.list_references(measurement)
                if x.sort_date >= since
                and ((x.cdr or 0) > (measurement.cdr or 0)) == (cause == Cause.SHRINKAGE)
            ]
            for change in find_changes(policy, measurement, earlier, self._is_same_eye):
                sources = measurement, change.previous or measurement
                growth = 0 if change.kind == SMALLER else change.cdr_change or 0
                margin = round(growth - policy.flags.change_limit, CDR_DECIMALS)
                action = REVIEW if change.needs_review else REFER
                yield Sign(cause, action, change.reason, sources, margin, grade)

    def _compare_eyes(self, measurement: EyeMeasurement, other: EyeMeasurement) -> Iterator[Sign]:
        interval_days = (measurement.sort_date - other.sort_date).days
        # Undated visits of one day come from different directories, and may be years apart.
        is_paired = measurement.visit_id == other.visit_id or (
            0 < interval_days <= self._policy.follow_up.pairing_days
        )
        if other.status != MEASURED or not is_paired:
            return
        self.paired_ids.add(measurement.photograph_id)
        smaller, larger = sorted((measurement, other), key=lambda x: x.calibrated_cdr or 0)
        flag, text, excess = flag_asymmetry(self._policy.flags, larger, smaller)
        if interval_days:
            text += f" (the other eye was photographed on {format_visit_date(smaller)})"
        sources = larger, smaller
        margin = round((excess or 0) - self._policy.flags.asymmetry_limit, CDR_DECIMALS)
        if flag == ABOVE_LIMIT and any(map(self.is_other_eye, sources)):
            yield Sign(Cause.ASYMMETRY, REVIEW, text + _MISFILED_CAVEAT, sources, margin)
        elif flag == ABOVE_LIMIT:
            yield Sign(Cause.ASYMMETRY, REFER, text, sources, margin)
        elif flag == BORDERLINE and not larger.is_graded:
            yield Sign(Cause.NEAR_LIMIT, REVIEW, text, sources, margin, Grade.GRADED)
