"""Which signs still stand, after better photographs and after what people have recorded."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple

from opticdisc.orchestrator.screening.actions import REFER, RETAKE, REVIEW
from opticdisc.orchestrator.screening.identity import filter_same_person
from opticdisc.orchestrator.screening.signs import Cause, Grade, Sign, list_grades
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.domain.referrals import (
    CLEARED,
    CLOSED,
    GLAUCOMA,
    MERGE,
    NORMAL,
    NOT_ATTENDED,
    OPEN,
    SENT,
    SUSPECT,
    ReferralEvent,
)
from opticdisc.shared.results import EyeMeasurement

# The margin of a grader's referral, which no limit and no capacity takes back.
GRADER_MARGIN = 2.0
_KNOWN_EYE_CAUSES = (Cause.SIZE, Cause.ASYMMETRY, Cause.NEAR_LIMIT)
_UNDER_CARE_CAUSES = (Cause.GRADER, Cause.SIZE, Cause.ASYMMETRY, Cause.GROWTH, Cause.IDENTITY)
# These bound the time for a placeholder id, which a whole archive of people may share.
_MAX_SEPARATE_SIGNS, _MAX_PEOPLE = 256, 8
_GRADER_TEXTS = {"haemorrhage": " for a disc haemorrhage", "notch": " for a notch in the rim"}


class Referral(NamedTuple):
    # open, sent or closed; empty if there never was one.
    status: str = ""
    # When it reached that status.
    since: date | None = None
    outcome: str = ""


class PatientState(NamedTuple):
    signs: list[Sign]
    referral: Referral
    is_under_care: bool
    # R, L, RL or empty.
    retake: str
    # The day on which a grader last cleared the patient, unless a later visit has followed.
    cleared_on: date | None
    # The largest margin of a sign that refers, before the capacity is applied.
    referral_margin: float | None
    # The signs for which the patient has been sent, while there is no outcome.
    sent_signs: list[Sign]


class _StandingSign(NamedTuple):
    """The strongest of some signs that differ in nothing else."""

    sign: Sign
    # The day on which the first was found, and that of the last one's photograph.
    first_date: date
    last_date: date
    # The indexes of the events that were recorded with all their photographs at hand.
    settling_events: frozenset[int]


def is_settled_by(event: ReferralEvent, measurement: EyeMeasurement) -> bool:
    """Whether the event's author had this photograph, with this eye and no smaller cup."""
    eye, cdr = event.photographs.get(measurement.photograph_id or 0, (None, None))
    if eye != measurement.eye or measurement.cdr is None:
        return eye == measurement.eye
    return cdr is not None and not (measurement.is_graded and measurement.cdr > cdr)


class ReferralTracker:
    """Takes one patient's days and events in order."""

    def __init__(self, policy: Policy, events: Sequence[ReferralEvent]) -> None:
        self._policy, self._events = policy, events
        self._standing: dict[tuple[object, ...], _StandingSign] = {}
        # Each person's last photograph of each eye and grade.
        self._latest: dict[tuple[str, Grade], dict[Demographics, EyeMeasurement]] = {}
        self._referral, self._is_diagnosed = Referral(), False
        self._cleared_on: date | None = None
        # The signs for which the patient was sent, did not attend, and has been examined.
        self._sent: list[Sign] = []
        self._unattended: list[Sign] = []
        self._examined: list[Sign] = []
        # A change that a person has settled is not found again: its later visit is the baseline.
        self.baselines: dict[tuple[str, Cause], date] = {}

    def add_day(self, day: Sequence[EyeMeasurement], signs: Iterable[Sign]) -> None:
        self._cleared_on = None
        for sign in signs:
            self._add_sign(sign, day[0].sort_date)
        for measurement in day:
            for grade in list_grades(self._policy, measurement):
                latest = self._latest.setdefault((measurement.eye, grade), {})
                latest.pop(measurement.demographics, None)
                latest[measurement.demographics] = measurement
                if len(latest) > _MAX_PEOPLE:
                    del latest[next(iter(latest))]
        self._standing = {k: x for k, x in self._standing.items() if self._list_open_eyes(x)}

    def apply_event(self, index: int) -> None:
        event = self._events[index]
        if event.status == OPEN:
            text = f"a grader referred the patient{_GRADER_TEXTS.get(event.reason, '')}"
            if event.reason == MERGE:
                text = "a referral was open when two records of this patient were merged"
            self._add_sign(Sign(Cause.GRADER, REFER, text, margin=GRADER_MARGIN), event.recorded_on)
            return
        was_sent = self._referral.status == SENT
        # An outcome answers what was sent, and not what has been found since.
        settled = [] if was_sent and event.status == CLOSED else self._settle_signs(index)
        if event.status == SENT:
            self._sent += settled
            self._referral = Referral(SENT, event.recorded_on)
        elif event.status == CLEARED:
            self._cleared_on = event.recorded_on
            if settled and not was_sent:
                self._referral = Referral(CLOSED, event.recorded_on, CLEARED)
        else:
            referred, self._sent = self._sent + settled, []
            self._referral = Referral(CLOSED, event.recorded_on, event.outcome)
            if event.outcome == NOT_ATTENDED:
                self._unattended = referred
            elif event.outcome in (GLAUCOMA, SUSPECT, NORMAL):
                self._examined += referred
                self._is_diagnosed = event.outcome != NORMAL

    def get_state(self) -> PatientState:
        is_under_care = self._is_diagnosed or self._referral.status == SENT
        standing = [
            x
            for x in self._standing.values()
            if not self._is_known(x.sign)
            and (not is_under_care or x.sign.cause in (*_UNDER_CARE_CAUSES, Cause.UNUSABLE))
        ]
        margins = [x.sign.margin for x in standing if x.sign.action == REFER]
        # A referral that waits for capacity stays open.
        open_dates = [x.first_date for x in standing if x.sign.action == REFER]
        standing = [x._replace(sign=self._apply_capacity(x.sign)) for x in standing]
        retakes = "".join(self._list_open_eyes(x) for x in standing if x.sign.action == RETAKE)
        unattended = [sign._replace(margin=GRADER_MARGIN) for sign in self._unattended]
        return PatientState(
            signs=[x.sign for x in standing] + unattended,
            referral=Referral(OPEN, min(open_dates)) if open_dates else self._referral,
            is_under_care=is_under_care,
            retake="".join(eye for eye in "RL" if eye in retakes),
            cleared_on=self._cleared_on,
            referral_margin=GRADER_MARGIN if unattended else max(margins, default=None),
            sent_signs=list(self._sent),
        )

    def _add_sign(self, sign: Sign, found_on: date) -> None:
        """Merge like signs, so that the time per day does not grow with the history."""
        settling_events = frozenset(
            index
            for index, event in enumerate(self._events)
            if all(is_settled_by(event, source) for source in sign.sources)
            # Sending one person to a hospital does not tell who the other is.
            and (sign.cause != Cause.IDENTITY or event.status == CLEARED)
        )
        is_separate = sign.sources and len(self._standing) < _MAX_SEPARATE_SIGNS
        person = sign.sources[0].demographics if is_separate else None
        key = sign.eye, sign.cause, sign.action, sign.replaced_by, settling_events, person
        last_date = sign.sources[0].sort_date if sign.sources else found_on
        if old := self._standing.get(key):
            sign = max(sign, old.sign, key=lambda x: x.margin)
            found_on, last_date = old.first_date, max(old.last_date, last_date)
        self._standing[key] = _StandingSign(sign, found_on, last_date, settling_events)

    def _list_open_eyes(self, standing: _StandingSign) -> str:
        """Return the eyes that the sign may be of, and that have no photograph to replace it."""
        sign, eyes = standing.sign, standing.sign.eye or "RL"
        if not (grade := sign.replaced_by):
            return eyes
        # With no laterality, a later photograph may be of the other eye, so it hides no large cup.
        is_repeated = self._get_grade_date(sign, "", grade) > standing.last_date
        if not sign.eye and is_repeated and sign.cause in (Cause.UNUSABLE, Cause.UNREVIEWED):
            return ""
        return "".join(x for x in eyes if self._get_grade_date(sign, x, grade) < standing.last_date)

    def _get_grade_date(self, sign: Sign, eye: str, grade: Grade) -> date:
        """Return the last day on which the sign's person had such a photograph."""
        latest = filter_same_person(sign.sources[0], self._latest.get((eye, grade), {}).values())
        return latest[-1].sort_date if latest else date.min

    def _settle_signs(self, event_index: int) -> list[Sign]:
        """Remove the signs that the event settles, and return those of them that referred."""
        referring, self._unattended = self._unattended, []
        for key, (sign, _, last_date, settling_events) in list(self._standing.items()):
            if sign.action != RETAKE and event_index in settling_events:
                del self._standing[key]
                if sign.action == REFER:
                    referring.append(sign)
                if sign.cause in (Cause.GROWTH, Cause.SHRINKAGE):
                    old_date = self.baselines.get((sign.eye, sign.cause), date.min)
                    self.baselines[sign.eye, sign.cause] = max(old_date, last_date)
        return referring

    def _is_known(self, sign: Sign) -> bool:
        """Whether the patient has been sent or examined for this eye's cup already."""
        # A cup on a photograph that may be misfiled can be anybody's.
        is_misfiled = sign.action == REVIEW and sign.replaced_by is None
        if sign.cause not in _KNOWN_EYE_CAUSES or is_misfiled:
            return False
        sources = [x.sources[0] for x in (*self._sent, *self._examined) if x.sources]
        known = filter_same_person(sign.sources[0], sources)
        known_eyes = {source.eye for source in known}
        if sign.eye:
            return sign.eye in known_eyes
        # With no laterality, the photograph may be of an eye that was never referred.
        if "" not in known_eyes and known_eyes != {"R", "L"}:
            return False
        growth = (sign.sources[0].cdr or 0) - max(source.cdr or 0 for source in known)
        return growth <= self._policy.flags.change_limit

    def _apply_capacity(self, sign: Sign) -> Sign:
        if sign.action != REFER or sign.margin >= self._policy.flags.min_margin:
            return sign
        return sign._replace(
            action=REVIEW, text=f"{sign.text}, but more urgent patients come first"
        )
