"""Which photograph represents an eye at a visit, and each photograph's flag within its visit."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import date
from typing import NamedTuple, Self

from opticdisc.orchestrator.screening.change import EyeChange, Trend
from opticdisc.orchestrator.screening.flags import BELOW_LIMIT, BORDERLINE, FlagResult, flag_eye
from opticdisc.orchestrator.screening.identity import filter_same_person
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.statuses import MEASURED, REVIEW, UNGRADABLE
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import result_reader
from opticdisc.shared.store.database import Connection

OPPOSITE_EYE = {"L": "R", "R": "L"}
_STATUS_RANKS = {MEASURED: 0, REVIEW: 1, UNGRADABLE: 2}
# If equally reliable photographs differ by more than this CDR, the larger cup represents the eye.
_AGREEMENT_TOLERANCE = 0.05


class Visit(NamedTuple):
    acquisition_date: date | None
    # The best photograph of "R" and of "L", where there is one.
    eyes: dict[str, EyeMeasurement]


class EyeAssessment(NamedTuple):
    # The photograph that represents the eye, and the eye's other photographs at that visit.
    measurement: EyeMeasurement
    repeats: list[EyeMeasurement]
    other_eye: EyeMeasurement | None
    flag_result: FlagResult
    change: EyeChange
    trend: Trend


def get_reliability_rank(measurement: EyeMeasurement) -> tuple[float, ...]:
    """Sort the most reliable first: a grader's latest, then by error probability, never by CDR."""
    if measurement.is_draft:
        tiebreak = -math.inf
    else:
        tiebreak = -(measurement.decision_id or 0) if measurement.person else measurement.doubt or 0
    status_rank = _STATUS_RANKS.get(measurement.status, len(_STATUS_RANKS))
    return measurement.cdr is None, status_rank, tiebreak, measurement.photograph_id or 0


class EyeIndex:
    """Some photographs by visit and eye. The policy's calibration is applied here, once."""

    def __init__(self, policy: Policy, measurements: Iterable[EyeMeasurement]) -> None:
        self._policy = policy
        self.measurements = [x.apply_calibration(policy.habit) for x in measurements]
        self._by_eye: dict[tuple[int | None, str], list[EyeMeasurement]] = defaultdict(list)
        for measurement in self.measurements:
            # A photograph of an unknown patient or laterality represents no eye.
            if measurement.visit_id and measurement.eye:
                self._by_eye[measurement.visit_id, measurement.eye].append(measurement)
        self._demographics = {x.photograph_id: x.demographics for x in self.measurements}
        self._best = {key: _select_best(group) for key, group in self._by_eye.items()}

    @classmethod
    def from_store(
        cls, connection: Connection, policy: Policy, measurements: Iterable[EyeMeasurement]
    ) -> Self:
        """Index the visits of `measurements`, which is all that their flags depend on."""
        visit_ids = {x.visit_id for x in measurements if x.visit_id and x.eye}
        return cls(policy, result_reader.list_visit_flag_inputs(connection, visit_ids))

    def is_best(self, measurement: EyeMeasurement) -> bool:
        return self._best.get((measurement.visit_id, measurement.eye)) is measurement

    def get_other_eye(self, measurement: EyeMeasurement) -> EyeMeasurement | None:
        """Return the best photograph of the same person's other eye at this visit."""
        key = measurement.visit_id, OPPOSITE_EYE.get(measurement.eye, "")
        group = filter_same_person(self.add_demographics(measurement), self._by_eye.get(key, ()))
        return _select_best(group) if group else None

    def add_demographics(self, measurement: EyeMeasurement) -> EyeMeasurement:
        """Use the indexed demographics, which a draft or a `PhotographResult` lacks."""
        indexed = self._demographics.get(measurement.photograph_id, measurement.demographics)
        is_current = indexed is measurement.demographics
        return measurement if is_current else measurement._replace(demographics=indexed)

    def list_repeats(self, measurement: EyeMeasurement) -> list[EyeMeasurement]:
        """Return the other photographs of this eye at this visit."""
        key = measurement.photograph_id, measurement.file_id
        group = self._by_eye.get((measurement.visit_id, measurement.eye), ())
        return [x for x in group if (x.photograph_id, x.file_id) != key]

    def list_visits(self) -> list[Visit]:
        """Return the visits, latest first."""
        visits: dict[int | None, Visit] = {}
        for best in self._best.values():
            visits.setdefault(best.visit_id, Visit(best.acquisition_date, {})).eyes[best.eye] = best
        return sorted(
            visits.values(), key=lambda visit: visit.acquisition_date or date.min, reverse=True
        )

    def compute_flag(self, measurement: EyeMeasurement) -> FlagResult:
        """Flag a photograph by its own CDR, and by the others of the same visit."""
        limits, measurement = self._policy.flags, measurement.apply_calibration(self._policy.habit)
        flag, reason, asymmetry = flag_eye(limits, measurement, self.get_other_eye(measurement))
        repeats = filter_same_person(
            self.add_demographics(measurement), self.list_repeats(measurement)
        )
        if disagreement := describe_disagreement(self._policy, (measurement, *repeats)):
            flag = BORDERLINE if flag == BELOW_LIMIT else flag
            reason = "; ".join(filter(None, [reason, disagreement]))
        return FlagResult(flag, reason, asymmetry)


def describe_disagreement(policy: Policy, repeats: Iterable[EyeMeasurement]) -> str:
    """Return "" unless the `measured` ones differ by more than the limit for a change."""
    cdrs = [x.calibrated_cdr or 0 for x in repeats if _is_measured(x)]
    if not cdrs or max(cdrs) - min(cdrs) <= policy.flags.change_limit:
        return ""
    return f"photographs of this eye disagree, with CDRs from {min(cdrs):.2f} to {max(cdrs):.2f}"


def flag_photographs(
    connection: Connection, policy: Policy, photograph_ids: Collection[int]
) -> dict[int, FlagResult]:
    measurements = result_reader.list_flag_inputs(connection, photograph_ids)
    index = EyeIndex.from_store(connection, policy, (x for x in measurements if x.cdr is not None))
    return {x.photograph_id or 0: index.compute_flag(x) for x in measurements}


def preview_flags(
    connection: Connection, policy: Policy, draft: EyeMeasurement
) -> tuple[FlagResult, str]:
    """Return a draft decision's flag, and the other eye's new flag if the draft changes it."""
    before = EyeIndex.from_store(connection, policy, [draft])
    others = (x for x in before.measurements if x.photograph_id != draft.photograph_id)
    after = EyeIndex(policy, [before.add_demographics(draft), *others])
    if other_eye := after.get_other_eye(draft):
        old_flag, new_flag = (index.compute_flag(other_eye).flag for index in (before, after))
        if new_flag != old_flag:
            return after.compute_flag(draft), new_flag
    return after.compute_flag(draft), ""


def _is_measured(measurement: EyeMeasurement) -> bool:
    return measurement.status == MEASURED and measurement.cdr is not None


def _select_best(group: list[EyeMeasurement]) -> EyeMeasurement:
    """Return the most reliable photograph or, if its peers disagree, that of the largest cup."""
    if len(group) == 1:
        return group[0]
    best = min(group, key=get_reliability_rank)
    peers = [x for x in group if _is_measured(x) and x.is_graded == best.is_graded]
    cdrs = [x.cdr or 0 for x in peers]
    if cdrs and max(cdrs) - min(cdrs) > _AGREEMENT_TOLERANCE:
        return peers[cdrs.index(max(cdrs))]
    return best
