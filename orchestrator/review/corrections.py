"""Manual corrections: of two files with the same UID, and of a wrong patient, eye or date."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opticdisc.shared.broker.steps import LIVE, Step
from opticdisc.shared.domain.statuses import SKIPPED
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import audit_log, decisions, job_queue, outbox, patients, photographs
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.photographs import (
    PERSON,
    Conflict,
    MetadataAssertion,
    MetadataCorrection,
    PhotographMetadata,
)


@dataclass(frozen=True)
class MetadataChange:
    before: PhotographMetadata
    after: PhotographMetadata


def resolve_conflict(
    store: Store, photograph_id: int, keep: str, person: str
) -> tuple[Conflict, list[Step]]:
    """Keep the "first", the "later" or "both". The other is discarded, but keeps its history."""
    with store.write() as connection:
        conflict = next(iter(photographs.list_conflicts(connection, photograph_id)), None)
        if conflict is None:
            raise OpticDiscError(
                f"Photograph {photograph_id} is in no conflict. `opticdisc settle` lists them."
            )
        photographs.set_conflict(connection, photograph_id, None)
        detail = f"conflict settled: kept {keep}"
        audit_log.add_entry(
            connection, person, AuditEvent.CORRECTION, detail, photograph_id=photograph_id
        )
        if keep == "first":
            _discard_instance(connection, photograph_id, conflict.first_id, person)
            return conflict, []
        if not (steps := job_queue.restart_photograph(connection, photograph_id, LIVE)):
            raise OpticDiscError(
                "The later file's bytes have expired, so it cannot be measured. Submit it again."
            )
        if keep == "later":
            _discard_instance(connection, conflict.first_id, photograph_id, person)
        return conflict, steps


def _discard_instance(
    connection: Connection, photograph_id: int, kept_id: int, person: str
) -> None:
    """Store a decision with no numbers, which also withdraws a result that a PACS holds."""
    decision = PhotographResult(
        photograph_id=photograph_id,
        status=SKIPPED,
        reason=f"set aside in favour of photograph {kept_id}, which has the same SOP Instance UID",
        person=person,
    )
    job_queue.cancel_jobs(connection, [photograph_id])
    decisions.clear_current_decision(connection, photograph_id)
    decisions.save_decisions(connection, [decision])


def correct_metadata(
    store: Store, photograph_ids: Sequence[int], correction: MetadataCorrection, person: str
) -> list[MetadataChange]:
    """Store a person's correction of these photographs, and queue their results for resending.

    It overrides every header, manifest and pattern until the next correction.
    """
    changes = []
    with store.write() as connection:
        patients.lock_patient_assignment(connection)
        if correction.patient_id:
            patient_id = patients.register_patient(connection, correction.patient_id)
            correction = replace(correction, patient_id=patient_id)
        for photograph_id in photograph_ids:
            if before := photographs.get_metadata(connection, photograph_id):
                photographs.add_assertions(
                    connection,
                    photograph_id,
                    [MetadataAssertion(PERSON, person, **vars(correction))],
                )
                photographs.resolve_metadata(connection, photograph_id)
                after = photographs.get_metadata(connection, photograph_id)
                changes.append(MetadataChange(before, after or before))
                # A reassigned photograph is logged for both patients.
                owner_ids = {before.patient_id, (after or before).patient_id} - {""}
                for owner_id in sorted(owner_ids) or [""]:
                    audit_log.add_entry(
                        connection,
                        person,
                        AuditEvent.CORRECTION,
                        patient_id=owner_id,
                        photograph_id=photograph_id,
                    )
        outbox.requeue_deliveries(connection, photograph_ids)
    return changes
