"""One patient's assessment, computed on demand: for their page, their sheet and the PACS."""

from dataclasses import dataclass
from functools import cached_property

from opticdisc.orchestrator.screening.actions import REFER, REVIEW
from opticdisc.orchestrator.screening.assessment import (
    PatientAssessment,
    assess_patient,
    withhold_unreviewed_cdr,
)
from opticdisc.orchestrator.screening.eyes import EyeAssessment, Visit
from opticdisc.orchestrator.screening.registration import ImageRegistrar
from opticdisc.orchestrator.screening.summaries import assess_patients
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.domain.referrals import ReferralEvent
from opticdisc.shared.domain.statuses import FAILED, PENDING
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import format_patient_name
from opticdisc.shared.results import EyeMeasurement
from opticdisc.shared.store import (
    aliases,
    patients,
    photographs,
    policies,
    referrals,
    result_reader,
)
from opticdisc.shared.store.database import Connection, Store


class UnknownPatientError(OpticDiscError):
    """No photograph is filed under this id."""


@dataclass(frozen=True, kw_only=True)
class PatientHistory(PatientAssessment):
    patient_id: str
    name: str
    # Read before the history, so that an event based on it settles nothing unseen.
    revision: int | None
    events: list[ReferralEvent]
    registrar: ImageRegistrar

    @cached_property
    def trend(self) -> list[Visit]:
        """Latest first."""
        return [
            Visit(day.sort_date, {eye.measurement.eye: eye.measurement for eye in day.eyes})
            for day in reversed(self.days)
        ]

    def list_eyes(self, laterality: str) -> list[EyeAssessment]:
        return [eye for eye in self.eyes if eye.measurement.eye == laterality]

    def get_matrix(self, eye: EyeAssessment) -> list[float] | None:
        """Return the transform of the earlier visit's image onto this one, if they registered."""
        previous = eye.change.previous
        return self.registrar.register_pair(eye.measurement, previous).matrix if previous else None


def find_patient_id(connection: Connection, text: str) -> str:
    """`text` is an id as the tables show it, or ID@ISSUER. A merged id gives the survivor."""
    patient_id = _find_surviving_id(connection, text)
    _require_history(connection, patient_id)
    return patient_id


def _find_surviving_id(connection: Connection, text: str) -> str:
    patient = patients.find_typed_patient(connection, text)
    return aliases.resolve_id(connection, patient.id) if patient else ""


def _require_history(connection: Connection, patient_id: str) -> list[EyeMeasurement]:
    histories = result_reader.get_patient_histories(connection, [patient_id]) if patient_id else {}
    if not histories:
        raise UnknownPatientError(
            "No photograph is filed under that id. Write it as patients.csv does, with any "
            "leading zeros."
        )
    return histories[patient_id]


def load_patient_history(store: Store, policy: Policy, patient: str) -> PatientHistory:
    with store.read() as connection:
        patient_id = _find_surviving_id(connection, patient)
        revision = patients.get_revision(connection, patient_id)
        history = _require_history(connection, patient_id)
        events = referrals.get_events(connection, [patient_id])[patient_id]
        newest = photographs.get_metadata(connection, max(x.photograph_id or 0 for x in history))
    registrar = ImageRegistrar(store, [history])
    days = assess_patient(policy, history, registrar.is_same_eye, events).days
    registrar.save()
    name = format_patient_name(newest.patient_name) if newest else ""
    return PatientHistory(
        policy,
        days,
        patient_id=patient_id,
        name=name,
        revision=revision,
        events=events,
        registrar=registrar,
    )


def get_visit_action(store: Store, photograph_id: int) -> tuple[str, str]:
    """Return the action and its reason as of a photograph's visit, from what is measured so far.

    They are for the PACS, so the reason quotes no CDR that awaits review. A failure is the
    operator's to repair: it asks for no retake, and the unseen photograph is not called routine.
    """
    with store.read() as connection:
        owner_ids = patients.get_owner_ids(connection, [photograph_id]) - {""}
        histories = result_reader.get_patient_histories(connection, owner_ids)
    decided = [x for history in histories.values() for x in history if x.status != PENDING]
    if not (measurement := next((x for x in decided if x.photograph_id == photograph_id), None)):
        return "", ""
    processed = [x for x in decided if x.status != FAILED]
    if all(x.sort_date != measurement.sort_date for x in processed):
        return "", ""
    policy = policies.get_active_policy(store)
    histories_to_assess = [processed, [withhold_unreviewed_cdr(policy, x) for x in processed]]
    if len(processed) < len(decided):
        histories_to_assess.append(decided)
    full, redacted, *with_failures = (
        next(day.final for day in assessment.days if day.sort_date == measurement.sort_date)
        for assessment in assess_patients(store, policy, histories_to_assess)
    )
    if full.action not in (REFER, REVIEW) and any(x.action != full.action for x in with_failures):
        return "", ""
    is_explained = redacted.action == full.action
    return full.action, redacted.reason if is_explained else "A CDR awaits review."
