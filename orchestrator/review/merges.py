"""Merging two patient ids that are one person, undoing that, and finding likely merges."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from opticdisc.orchestrator.screening.actions import REFER
from opticdisc.orchestrator.screening.assessment import assess_patient
from opticdisc.orchestrator.screening.history import UnknownPatientError
from opticdisc.orchestrator.screening.identity import is_other_person, split_name
from opticdisc.orchestrator.screening.recommendation import Recommendation
from opticdisc.orchestrator.screening.registration import ImageRegistrar
from opticdisc.shared.dates import get_today
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.demographics import UNKNOWN_DEMOGRAPHICS, Demographics
from opticdisc.shared.domain.referrals import MERGE, OPEN, SENT, ReferralEvent
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import format_patient_name
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import (
    aliases,
    duplicate_patients,
    merges,
    patients,
    policies,
    referrals,
    result_reader,
)
from opticdisc.shared.store.database import Connection, Store

SAME_IMAGE, SAME_DEMOGRAPHICS = "the same photograph", "the same name and birth date"
# A key that more ids share is a test image or a placeholder.
_MAX_IDS_PER_KEY = 5


class LikelyMerge(NamedTuple):
    first_id: str
    second_id: str
    reason: str


@dataclass(frozen=True)
class MergeCandidate:
    patient_id: str
    history: list[EyeMeasurement]

    @property
    def demographics(self) -> Demographics:
        """The most complete, and of those the latest."""
        best = max(self.history, key=lambda x: (_count_attributes(x), x.photograph_id or 0))
        return best.demographics._replace(merged=())

    @property
    def description(self) -> str:
        name, birth, sex, _ = self.demographics
        born = birth and f"born {birth[:4]}-{birth[4:6]}-{birth[6:]}"
        count = f"{len(self.history):,} photograph{'s' * (len(self.history) != 1)}"
        details = ", ".join(filter(None, (format_patient_name(name), born, sex, count)))
        return f"{self.patient_id} ({details})"


def describe_merge(store: Store, old: str, new: str) -> str:
    """Validate a merge, and return the question that confirms it."""
    with store.read() as connection:
        source, target = _load_candidates(connection, old, new)
    question = f"File {source.description} under {target.description}?"
    if is_other_person(source.demographics, target.demographics):
        return f"Their names, birth dates or sexes differ. {question}"
    return question


def merge_patients(store: Store, old: str, new: str, author: str) -> str:
    """Assign all that `old` has, or gets later, to `new`. Return the id of `new`."""
    policy = policies.get_active_policy(store)
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        source, target = _load_candidates(connection, old, new)
        before = [_recommend(store, connection, policy, x.patient_id) for x in (source, target)]
        name = target.demographics.name
        renamed = source.demographics._replace(name=name or source.demographics.name)
        merge_id = merges.add_merge(
            connection,
            source.patient_id,
            target.patient_id,
            author=author,
            demographics={renamed, target.demographics} - {UNKNOWN_DEMOGRAPHICS},
            new_names={x.demographics.name: name for x in source.history if name},
        )
        after = _recommend(store, connection, policy, target.patient_id)
        if event := _build_carried_event(before, after, author):
            referrals.add_event(connection, target.patient_id, event, merge_id=merge_id)
    return target.patient_id


def find_merge(store: Store, old: str, new: str | None = None) -> merges.PatientMerge:
    """Return the active merge of `old`, if it can be undone."""
    with store.read() as connection:
        return _find_merge(connection, old, new)


def undo_merge(store: Store, old: str, new: str | None, author: str) -> None:
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        merges.undo_merge(connection, _find_merge(connection, old, new), author)


def list_likely_merges(store: Store, patient_id: str = "") -> list[LikelyMerge]:
    """Return the pairs of ids that may be one person: all, or those that include `patient_id`."""
    ids_by_key: dict[tuple[str, Hashable], set[str]] = defaultdict(set)
    for owner_id, image_key in duplicate_patients.iter_image_keys(store, patient_id):
        ids_by_key[SAME_IMAGE, hash(image_key)].add(owner_id)
    for owner_id, demographics in duplicate_patients.iter_demographics(store, patient_id):
        if demographics.birth_date and (words := split_name(demographics.name)):
            ids_by_key[SAME_DEMOGRAPHICS, (words, demographics.birth_date)].add(owner_id)
    reasons: dict[tuple[str, str], set[str]] = defaultdict(set)
    for (reason, _), ids in ids_by_key.items():
        if len(ids) <= _MAX_IDS_PER_KEY:
            for pair in combinations(sorted(ids), 2):
                reasons[pair].add(reason)
    return [
        LikelyMerge(*pair, "; ".join(sorted(reasons[pair], reverse=True)))
        for pair in sorted(reasons)
        if patient_id in ("", *pair)
    ]


def _count_attributes(measurement: EyeMeasurement) -> int:
    return sum(map(bool, measurement.demographics[:3]))


def _find_unresolved_id(connection: Connection, text: str) -> str:
    if patient := patients.find_typed_patient(connection, text):
        return patient.id
    raise UnknownPatientError(
        f"The store has no patient {text!r}. Write the id as patients.csv does."
    )


def _load_candidates(connection: Connection, old: str, new: str) -> list[MergeCandidate]:
    ids = [_find_unresolved_id(connection, text) for text in (old, new)]
    if ids[0] == ids[1]:
        raise OpticDiscError("A patient cannot be merged with itself. Give two different ids.")
    histories = result_reader.get_patient_histories(connection, ids)
    for patient_id in ids:
        if (surviving_id := aliases.resolve_id(connection, patient_id)) != patient_id:
            raise OpticDiscError(f"{patient_id!r} is already merged into {surviving_id!r}.")
        if patient_id not in histories:
            raise UnknownPatientError(f"No photograph is filed under {patient_id!r}.")
        # The merge would otherwise declare these two to be one person as well.
        distinct = {x.demographics for x in histories[patient_id]}
        if any(is_other_person(*pair) for pair in combinations(distinct, 2)):
            raise OpticDiscError(
                f"The photographs under {patient_id!r} may be of two people. First say whose "
                "they are with `opticdisc correct FILE --patient ID`."
            )
    return [MergeCandidate(patient_id, histories[patient_id]) for patient_id in ids]


def _find_merge(connection: Connection, old: str, new: str | None) -> merges.PatientMerge:
    old_id = _find_unresolved_id(connection, old)
    active = (x for x in merges.list_merges(connection, old_id) if x.surviving_id)
    if not (merge := next((x for x in active if x.old_id == old_id), None)):
        raise OpticDiscError(f"{old_id!r} is not merged into another patient.")
    if merge.surviving_id != merge.new_id:
        raise OpticDiscError(
            f"{old_id!r} was merged into {merge.new_id!r}, which was then merged too. Undo the "
            f"merge of {merge.new_id!r} first."
        )
    if new and _find_unresolved_id(connection, new) != merge.new_id:
        raise OpticDiscError(f"{old_id!r} is merged into {merge.new_id!r}, not into {new!r}.")
    return merge


def _recommend(
    store: Store, connection: Connection, policy: Policy, patient_id: str
) -> Recommendation:
    history = result_reader.get_patient_histories(connection, [patient_id])[patient_id]
    events = referrals.get_events(connection, [patient_id])[patient_id]
    is_same_eye = ImageRegistrar(store, [history]).is_same_eye
    return assess_patient(policy, history, is_same_eye, events).recommendation


def _build_carried_event(
    before: Sequence[Recommendation], after: Recommendation, author: str
) -> ReferralEvent | None:
    """Return an event that restores a referral, if one patient's events would end the other's."""
    if after.action == REFER:
        return None
    for recommendation in sorted(before, key=lambda x: x.action != REFER):
        status, since, _ = recommendation.state.referral
        day = since or get_today()
        if recommendation.action == REFER:
            return ReferralEvent(status=OPEN, recorded_on=day, author=author, reason=MERGE)
        if status == SENT != after.state.referral.status:
            return ReferralEvent(status=SENT, recorded_on=day, author=author, reason=MERGE)
    return None
