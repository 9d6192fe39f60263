"""The lists that are read from the stored summaries, for their pages, CSV files and JSON API."""

from collections.abc import Sequence
from typing import Literal

from opticdisc.orchestrator.screening.actions import REFER, ROUTINE
from opticdisc.orchestrator.web.filters import ListFilter
from opticdisc.shared.dates import get_today
from opticdisc.shared.domain.referrals import SENT
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.summaries import (
    EyeSummary,
    PatientSummary,
    Summary,
    SummaryFilter,
    SummaryQuery,
    VisitSummary,
    list_latest_unmeasured_eyes,
)

ListName = Literal["patients", "overdue", "retakes", "visits", "eyes"]

_RECORD_TYPES: dict[str, type[Summary]] = {"visits": VisitSummary, "eyes": EyeSummary}


def build_summary_query(store: Store, name: ListName, filters: ListFilter) -> SummaryQuery:
    summary_filter = SummaryFilter(
        category=(filters.flag if name == "eyes" else filters.action) or "",
        change=filters.change or "",
        since=filters.since,
        until=filters.until,
        patient=filters.patient.strip(),
        sort_by_cdr=filters.order == "cdr",
        needs_retake=name == "retakes",
        referral=filters.referral or "",
        due_before=get_today() if name == "overdue" else None,
    )
    return SummaryQuery(store, _RECORD_TYPES.get(name, PatientSummary), summary_filter)


def list_retake_causes(
    store: Store, patients: Sequence[PatientSummary]
) -> dict[str, list[EyeSummary]]:
    """Return, by patient id, the latest unmeasured photograph of each eye that needs a retake."""
    retakes = {patient.patient_id: patient.retake for patient in patients}
    latest = {
        (row.patient_id, laterality): row
        for row in list_latest_unmeasured_eyes(store, list(retakes))
        # A photograph with no laterality may be of either eye.
        for laterality in row.eye or "RL"
    }
    return {
        id_: list(dict.fromkeys(latest[id_, eye] for eye in eyes if (id_, eye) in latest))
        for id_, eyes in retakes.items()
    }


def get_due_step(summary: PatientSummary) -> str:
    """Name the step that `summary.next_due` is the date of, or return "" if there is none."""
    if summary.next_due is None:
        return ""
    if summary.referral == SENT:
        return "outcome"
    return {REFER: "referral", ROUTINE: "recall"}.get(summary.action, summary.action)
