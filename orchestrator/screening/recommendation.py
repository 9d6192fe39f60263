"""The action that follows from a patient's state, its reason, and when the next step is due."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property

from opticdisc.orchestrator.screening.actions import (
    ACTIONS,
    EYE_NAMES,
    REFER,
    RETAKE,
    ROUTINE,
    UNDER_CARE,
)
from opticdisc.orchestrator.screening.change import NOT_COMPARABLE, format_visit_date
from opticdisc.orchestrator.screening.eyes import OPPOSITE_EYE, EyeAssessment
from opticdisc.orchestrator.screening.flags import ABOVE_LIMIT, BORDERLINE, CDR_DECIMALS
from opticdisc.orchestrator.screening.identity import is_other_person
from opticdisc.orchestrator.screening.referrals import PatientState
from opticdisc.orchestrator.screening.signs import Cause, Sign
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.referrals import CLEARED, CLOSED, NOT_ATTENDED, OPEN, SENT
from opticdisc.shared.domain.statuses import MEASURED
from opticdisc.shared.results import EyeMeasurement

# Values of `max_referring_limit` for a patient whom every CDR limit refers, and whom none does.
ALWAYS, NEVER = 2.0, -1.0


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """As of one day. The properties are computed on demand, since a dry run needs few of them."""

    policy: Policy
    state: PatientState
    sort_date: date
    # The latest photograph of "R", "L" and "". Of several without laterality, the largest cup.
    latest: Mapping[str, EyeAssessment]
    # Whether a photograph of this day has been compared with the other eye.
    is_paired: bool

    @cached_property
    def action(self) -> str:
        action = self._signs[0].action if self._signs else ROUTINE
        return UNDER_CARE if self.state.is_under_care and action in (RETAKE, ROUTINE) else action

    @property
    def urgency(self) -> float:
        """Orders the patients of one action, by the margin of their strongest sign or cup."""
        margins = [sign.margin for sign in self._signs if sign.action == self.action]
        if self.action == REFER:
            return max(margins)
        largest_cdr = max(eye.measurement.cdr or 0 for eye in self.latest.values())
        return max([*margins, largest_cdr - self.policy.flags.cdr_limit])

    @property
    def max_referring_limit(self) -> float:
        """The highest CDR limit at which the patient would be referred."""
        limits, values = self.policy.flags, [NEVER]
        for sign in self.state.signs:
            if sign.cause == Cause.SIZE and sign.action in (REFER, ROUTINE):
                values.append(limits.cdr_limit + sign.margin - limits.min_margin)
            elif sign.action == REFER:
                values.append(ALWAYS)
        return round(min(max(values), ALWAYS), CDR_DECIMALS)

    @property
    def referral_margin(self) -> float:
        """The highest `min_margin` at which the patient would be referred."""
        return NEVER if self.state.referral_margin is None else self.state.referral_margin

    @property
    def next_due(self) -> date | None:
        """The day after which the patient is overdue. A hospital follows up its own patients."""
        intervals, (status, since, outcome) = self.policy.follow_up, self.state.referral
        if status == SENT and since:
            return _add_days(since, intervals.outcome_days)
        if (status == OPEN or (outcome == NOT_ATTENDED and self.action == REFER)) and since:
            return _add_days(since, intervals.action_days)
        if self.action == UNDER_CARE:
            return None
        is_routine = self.action == ROUTINE
        return _add_days(
            self.sort_date, intervals.recall_days if is_routine else intervals.action_days
        )

    @property
    def reason(self) -> str:
        """All that was found, the strongest sign first. It quotes no note and no person."""
        signs, referral = list(self._describe_signs()), list(self._describe_referral())
        if self.action in (ROUTINE, UNDER_CARE):
            sentences = [*referral, *signs] if signs else [*referral, self._describe_eyes()]
        else:
            sentences = [*signs, *referral]
        sentences += self._describe_pairing()
        return " ".join(f"{x[0].upper()}{x[1:].removesuffix('.')}." for x in sentences if x)

    @cached_property
    def _signs(self) -> list[Sign]:
        signs = (sign for sign in self.state.signs if sign.action != ROUTINE)
        return sorted(signs, key=lambda sign: (ACTIONS.index(sign.action), -sign.margin))

    def _describe_signs(self) -> Iterator[str]:
        texts_by_subject: dict[str, list[str]] = defaultdict(list)
        described: set[tuple[str, Cause]] = set()
        for sign in self._signs:
            is_of_eye = sign.cause not in (Cause.GRADER, Cause.IDENTITY)
            if (key := (sign.eye if is_of_eye else "", sign.cause)) not in described:
                described.add(key)
                subject = self._name_eye(sign.sources[0]) if is_of_eye else ""
                texts_by_subject[subject].append(sign.text)
        for subject, texts in texts_by_subject.items():
            yield f"{subject}: {'; '.join(texts)}".removeprefix(": ")

    def _name_eye(self, measurement: EyeMeasurement) -> str:
        name = EYE_NAMES[measurement.eye]
        if measurement.sort_date == self.sort_date:
            return name
        is_latest = measurement.sort_date == self.latest[measurement.eye].measurement.sort_date
        return f"{name}{', last photographed' * is_latest} on {format_visit_date(measurement)}"

    def _describe_referral(self) -> Iterator[str]:
        status, since, outcome = self.state.referral
        if status == OPEN and since and since < self.sort_date:
            yield f"the referral has been open since {since}"
        elif status == SENT:
            yield f"the referral was sent on {since}"
            # No photograph shows a grader's sign, so nothing else would name it.
            yield from dict.fromkeys(
                sign.text for sign in self.state.sent_signs if sign.cause == Cause.GRADER
            )
        elif status == CLOSED and outcome == CLEARED:
            yield f"a grader overruled the referral on {since}"
        elif status == CLOSED:
            yield f"the referral was closed on {since}: {outcome.replace('_', ' ')}".rstrip(": ")
        if self.state.cleared_on and (outcome, since) != (CLEARED, self.state.cleared_on):
            yield f"a grader cleared the patient on {self.state.cleared_on}"

    def _describe_eyes(self) -> str:
        """Describe the latest photographs of a patient who has no sign."""
        eyes = [eye for eye in self.latest.values() if eye.measurement.cdr is not None]
        parts = []
        if eyes and all(eye.flag_result.flag != ABOVE_LIMIT for eye in eyes):
            parts.append(_describe_normal_eyes(eyes, has_other_eye=len(self.latest) > len(eyes)))
        for eye in eyes:
            name, (flag, flag_reason, _) = self._name_eye(eye.measurement), eye.flag_result
            if flag == BORDERLINE and eye.measurement.is_graded:
                parts.append(f"{name}: borderline, and a grader has looked at it")
            elif flag in (ABOVE_LIMIT, BORDERLINE):
                parts.append(f"{name}: {flag_reason}")
            if eye.change.kind == NOT_COMPARABLE:
                parts.append(f"{name}: {eye.change.reason}")
        return "; ".join(parts)

    def _describe_pairing(self) -> Iterator[str]:
        latest = {eye: assessment.measurement for eye, assessment in self.latest.items()}
        mislabelled = [eye for eye, x in latest.items() if eye and x.eye_seen == OPPOSITE_EYE[eye]]
        if len(mislabelled) == 2:
            yield "each picture looks like the other eye; check the labels"
        elif mislabelled:
            label, seen = (EYE_NAMES[eye] for eye in (mislabelled[0], OPPOSITE_EYE[mislabelled[0]]))
            yield f"the picture labelled {label} looks like a {seen}; check the label"
        current = [x for x in latest.values() if x.sort_date == self.sort_date]
        if self.is_paired or not any(x.status == MEASURED for x in current):
            return
        if any(not x.eye for x in current):
            yield "the eyes could not be paired, as a photograph's eye is not stated"
        elif not {"R", "L"} <= latest.keys():
            return
        elif is_other_person(latest["R"].demographics, latest["L"].demographics):
            yield "the eyes were not paired, as they may be of two people"
        else:
            days = self.policy.follow_up.pairing_days
            yield f"the eyes could not be paired, as they were not both measured within {days} days"


def _describe_normal_eyes(eyes: Sequence[EyeAssessment], *, has_other_eye: bool) -> str:
    sides = {eye.measurement.eye for eye in eyes}
    if {"R", "L"} <= sides:
        return "both eyes are below the limits"
    if "" in sides:
        return "each photograph is below the limit, but its eye is not stated"
    verb = "measured" if has_other_eye else "photographed"
    return f"only the {EYE_NAMES[min(sides)]} was {verb}, and it is below the limit"


def _add_days(start: date, days: int) -> date:
    """A DICOM header can hold any date."""
    return min(start, date.max - timedelta(days)) + timedelta(days)
