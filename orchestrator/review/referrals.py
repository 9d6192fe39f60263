"""Recording a referral's progress, and a grader's verdict on a patient."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from itertools import batched

from opticdisc.orchestrator.screening.actions import REVIEW
from opticdisc.orchestrator.screening.history import find_patient_id
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.dates import get_today
from opticdisc.shared.domain.referrals import (
    CLEARED,
    CLOSED,
    EVENT_STATUSES,
    GRADER_REASONS,
    OPEN,
    OUTCOMES,
    ReferralEvent,
)
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import audit_log, patients, referrals, result_reader, summaries
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store

MAX_NOTE_LENGTH = 2000
_PAGE_PATIENTS = 200


class PatientChangedError(OpticDiscError):
    """The patient's record is no longer the one that the author saw."""


def build_event(
    status: str, author: str, outcome: str = "", reason: str = "", note: str = ""
) -> ReferralEvent:
    """Validate what a person typed, and date it today."""
    status = _parse_choice("status", status, EVENT_STATUSES)
    outcome = outcome and _parse_choice("outcome", outcome, OUTCOMES)
    reason = reason and _parse_choice("reason", reason, GRADER_REASONS)
    if outcome and status != CLOSED:
        raise OpticDiscError("An outcome closes a referral, so give the status closed with it.")
    if reason and status not in (OPEN, CLEARED):
        raise OpticDiscError("A grader's reason goes with the status open or cleared.")
    if len(note) > MAX_NOTE_LENGTH or re.search("[\0\ud800-\udfff]", note):
        raise OpticDiscError(f"A note is text of up to {MAX_NOTE_LENGTH:,} characters.")
    return ReferralEvent(
        status=status,
        recorded_on=get_today(),
        author=author,
        outcome=outcome,
        reason=reason,
        note=note.strip(),
    )


def record_event(
    store: Store, patient: str, event: ReferralEvent, expected_revision: int | None = None
) -> None:
    """With `expected_revision`, the event cannot settle a photograph that its author never saw."""
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        patient_id = find_patient_id(connection, patient)
        if expected_revision not in (None, patients.get_revision(connection, patient_id)):
            raise PatientChangedError(
                "This patient's record changed while you were looking, so nothing was saved. "
                "Look at it again."
            )
        _add_events(connection, [patient_id], event, date.max)


def list_backlog(store: Store, status: str, before: date) -> list[str]:
    """Return the patients whom `record_backlog` would settle. Nobody has recorded anything yet."""
    SummaryRefresher(store).refresh_summaries()
    with store.read() as connection:
        if status == CLEARED:
            return summaries.list_unrecorded_with_action(connection, REVIEW, before)
        return summaries.list_unrecorded_with_referral(connection, OPEN, before)


def record_backlog(
    store: Store, patient_ids: Sequence[str], event: ReferralEvent, before: date
) -> None:
    """Record `event` for the photographs before a day. Later ones still count."""
    for page in batched(patient_ids, _PAGE_PATIENTS, strict=False):
        with store.write() as connection:
            patients.lock_patient_assignment(connection)
            _add_events(connection, page, replace(event, is_bulk=True), before)


def _add_events(
    connection: Connection, patient_ids: Sequence[str], event: ReferralEvent, before: date
) -> None:
    for patient_id, history in result_reader.get_patient_histories(connection, patient_ids).items():
        photographs = {
            x.photograph_id: (x.eye, x.cdr)
            for x in history
            if x.photograph_id and (x.sort_date < before or before == date.max)
        }
        referrals.add_event(connection, patient_id, replace(event, photographs=photographs))
        audit_log.add_entry(
            connection, event.author, AuditEvent.REFERRAL, event.status, patient_id=patient_id
        )


def _parse_choice(name: str, text: str, choices: Sequence[str]) -> str:
    if (choice := re.sub(r"[ _-]+", "_", text.strip().lower())) not in choices:
        raise OpticDiscError(f"The {name} must be one of: {', '.join(choices).replace('_', ' ')}.")
    return choice
