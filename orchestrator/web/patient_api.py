"""The JSON API for the lists of patients and visits, and for referrals."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query

from opticdisc.orchestrator.review import referrals
from opticdisc.orchestrator.screening.history import PatientHistory
from opticdisc.orchestrator.screening.referrals import is_settled_by
from opticdisc.orchestrator.screening.summaries import summarise_patient
from opticdisc.orchestrator.web.api_rules import REJECT_UNKNOWN_PARAMETERS, describe_errors
from opticdisc.orchestrator.web.app_context import AppContext, AppContextDep, NamedUserDep
from opticdisc.orchestrator.web.filters import (
    ListFilter,
    PatientListQuery,
    PatientText,
    VisitListQuery,
)
from opticdisc.orchestrator.web.patient_schemas import (
    Patient,
    PatientPage,
    ReferralEntry,
    ReferralRecord,
    ReferralRequest,
    Visit,
    VisitPage,
)
from opticdisc.orchestrator.web.summary_lists import ListName, build_summary_query
from opticdisc.shared.domain.referrals import ReferralEvent
from opticdisc.shared.store import unassigned

router = APIRouter(
    prefix="/api", dependencies=[REJECT_UNKNOWN_PARAMETERS], responses=describe_errors()
)

_PatientQuery = Annotated[PatientListQuery, Query()]


@router.get("/patients", summary="List patients, the most urgent first")
def list_patients(context: AppContextDep, query: _PatientQuery) -> PatientPage:
    return _build_patient_page(context, "patients", query)


@router.get("/overdue", summary="List the patients whose `next_due` has passed")
def list_overdue(context: AppContextDep, query: _PatientQuery) -> PatientPage:
    return _build_patient_page(context, "overdue", query)


@router.get("/retakes", summary="List the patients with an eye to photograph again")
def list_retakes(context: AppContextDep, query: _PatientQuery) -> PatientPage:
    return _build_patient_page(context, "retakes", query)


@router.get("/visits", summary="List visits as they stood on their day, the latest day first")
def list_visits(context: AppContextDep, query: Annotated[VisitListQuery, Query()]) -> VisitPage:
    rows, totals = _fetch_page(context, "visits", query)
    return VisitPage(results=[Visit(**row._asdict()) for row in rows], **totals)


@router.get(
    "/referral", summary="Get a patient's referral and its history", responses=describe_errors(404)
)
def get_referral(
    context: AppContextDep,
    patient_id: Annotated[PatientText, Query(description="As the lists give it.")],
) -> ReferralRecord:
    history = context.load_patient_history(patient_id)
    return ReferralRecord(
        patient=Patient.from_summary(summarise_patient(history)),
        revision=history.revision or 0,
        history=[ReferralEntry(**vars(event)) for event in reversed(history.events)],
    )


@router.post(
    "/referral",
    summary="Record a referral's progress, or refer or clear a patient",
    description="The same request may be sent again: it is stored once.",
    responses=describe_errors(404, 409, 413),
)
def record_referral(
    context: AppContextDep, user: NamedUserDep, body: ReferralRequest
) -> ReferralRecord:
    event = referrals.build_event(body.status, user.person, body.outcome, body.reason, body.note)
    try:
        referrals.record_event(context.store, body.patient_id, event, body.revision)
    except referrals.PatientChangedError:
        if not _is_already_recorded(context.load_patient_history(body.patient_id), event):
            raise
    context.dispatch([])
    return get_referral(context, body.patient_id)


def _is_already_recorded(history: PatientHistory, event: ReferralEvent) -> bool:
    """Whether the latest event equals `event`, and settles every photograph that there is now."""
    if not history.events or replace(latest := history.events[-1], photographs={}) != event:
        return False
    measurements = (x for eye in history.eyes for x in (eye.measurement, *eye.repeats))
    return all(is_settled_by(latest, x) for x in measurements if x.photograph_id)


def _build_patient_page(
    context: AppContext, name: ListName, query: PatientListQuery
) -> PatientPage:
    rows, totals = _fetch_page(context, name, query)
    return PatientPage(results=[Patient.from_summary(row) for row in rows], **totals)


def _fetch_page(
    context: AppContext, name: ListName, query: VisitListQuery
) -> tuple[list[Any], dict[str, int]]:
    """Return the page's summaries, and the fields of `ListTotals`."""
    stale_count = context.summaries.wait_for_refresh()
    summaries = build_summary_query(context.store, name, ListFilter(**query.model_dump()))
    counts = summaries.count_by_category()
    with context.store.read() as connection:
        unassigned_count = unassigned.count_photographs(connection)
    return summaries.get_page(query.start, query.limit), {
        "total": counts.get(query.action, 0) if query.action else sum(counts.values()),
        "stale_patients": stale_count,
        "without_patient": unassigned_count,
    }
