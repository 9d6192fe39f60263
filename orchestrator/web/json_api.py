"""The JSON API for photographs and decisions. The review page also uses it."""

import hashlib
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field

from opticdisc.orchestrator.review import corrections, grading
from opticdisc.orchestrator.review.grading import DraftDecision, GradingCase, GradingRequest
from opticdisc.orchestrator.screening.eyes import preview_flags
from opticdisc.orchestrator.web import worklist
from opticdisc.orchestrator.web.api_rules import REJECT_UNKNOWN_PARAMETERS, describe_errors
from opticdisc.orchestrator.web.app_context import (
    NOT_FOUND_MESSAGE,
    AppContext,
    AppContextDep,
    CurrentUserDep,
    Id,
    NamedUserDep,
)
from opticdisc.orchestrator.web.filters import Filter, Status
from opticdisc.orchestrator.web.schemas import (
    Choice,
    HistoryEntry,
    Page,
    Point,
    Preview,
    Result,
    Whose,
    to_points,
)
from opticdisc.orchestrator.web.session_manager import CurrentUser
from opticdisc.shared.domain.statuses import UNGRADABLE
from opticdisc.shared.metadata import parse_form_fields
from opticdisc.shared.store.photographs import MetadataCorrection
from opticdisc.shared.store.worklist import WorklistPosition

# Each route's `name` determines its operation id in the OpenAPI schema.
router = APIRouter(
    prefix="/api/photographs", dependencies=[REJECT_UNKNOWN_PARAMETERS], responses=describe_errors()
)


class _ListQuery(Filter):
    status: Status = Field("all", description=Filter.model_fields["status"].description)
    limit: int = Field(100, ge=1, le=500)


@router.get("", name="listing", summary="List photographs, the most doubtful first")
def list_photographs(
    context: AppContextDep, user: CurrentUserDep, filters: Annotated[_ListQuery, Query()]
) -> Page:
    with context.store.read() as connection:
        policy = context.get_current_policy(connection)
        listing = worklist.Listing(connection, filters, policy, user.owner)
        positions, after = listing.get_page(filters.after, filters.limit)
        entries = worklist.load_entries(connection, positions, policy)
    return Page(
        results=[Result.from_entry(entry, include_contours=False) for entry in entries], next=after
    )


@router.get(
    "/{photograph_id}",
    name="result",
    summary="Get one photograph's result",
    responses=describe_errors(404),
)
def get_result(context: AppContextDep, photograph_id: Id) -> Result:
    return Result.from_entry(load_entry(context, photograph_id))


@router.get(
    "/{photograph_id}/history",
    name="decisions",
    summary="List its decisions, the latest first",
    responses=describe_errors(404),
)
def list_decisions(context: AppContextDep, photograph_id: Id) -> list[HistoryEntry]:
    with context.store.read() as connection:
        case = grading.load_case(connection, photograph_id)
    return [
        HistoryEntry.model_validate(
            vars(entry)
            | {
                "what": grading.describe_decision(entry),
                "can_be_restored": grading.can_be_restored(entry),
                "decided_by": entry.person,
            }
        )
        for entry in reversed(case.history)
    ]


@router.post(
    "/{photograph_id}/preview",
    name="preview",
    summary="Measure a choice, unsaved",
    responses=describe_errors(404, 409, 413),
)
def preview_decision(
    context: AppContextDep, user: CurrentUserDep, photograph_id: Id, choice: Choice
) -> Preview:
    case = _load_case(context, user, photograph_id, choice)
    return build_preview(context, _build_proposal(case, choice))


@router.post(
    "/{photograph_id}/decision",
    name="decide",
    summary="Decide as a grader",
    description="The same request may be sent again: it is stored once.",
    responses=describe_errors(404, 409, 413),
)
def submit_decision(
    context: AppContextDep, user: NamedUserDep, photograph_id: Id, choice: Choice
) -> Result:
    signature = _build_signature(user, choice)
    with grading.suppress_retry_conflict(context.store, photograph_id, signature):
        case = _load_case(context, user, photograph_id, choice)
        grading.save_decision(context.store, case, _build_proposal(case, choice), signature)
        context.dispatch([])
    return get_result(context, photograph_id)


@router.post(
    "/{photograph_id}/disc",
    name="point",
    status_code=202,
    summary="Point at a disc that was missed, and have it measured again",
    description="The same request may be sent again: it is done once.",
    responses=describe_errors(404, 409),
)
def set_disc_location(
    context: AppContextDep, user: NamedUserDep, photograph_id: Id, point: Point
) -> Result:
    signature = _build_signature(user, point)
    with grading.suppress_retry_conflict(context.store, photograph_id, signature):
        case = grading.load_unchanged_case(
            context.store, photograph_id, point.decision_id, user.person
        )
        context.dispatch(
            grading.set_manual_disc_location(
                context.store, case, (point.x_px, point.y_px), signature
            )
        )
    return get_result(context, photograph_id)


@router.post(
    "/{photograph_id}/patient",
    name="assign",
    summary="Say whose photograph it is",
    description="This outranks the header, the manifest and the name pattern.",
    responses=describe_errors(404),
)
def update_metadata(
    context: AppContextDep, user: NamedUserDep, photograph_id: Id, update: Whose
) -> Result:
    if not (metadata := parse_form_fields(update.patient_id, update.eye, update.date)):
        raise HTTPException(422, "Give a patient id, an eye or a date.")
    current = load_entry(context, photograph_id).result
    if changed := {
        name: value for name, value in metadata.items() if value != getattr(current, name)
    }:
        corrections.correct_metadata(
            context.store, [photograph_id], MetadataCorrection(**changed), user.person
        )
        context.dispatch([])
    return get_result(context, photograph_id)


def load_entry(context: AppContext, photograph_id: int) -> worklist.Entry:
    position = WorklistPosition(cursor="", photograph_id=photograph_id)
    with context.store.read() as connection:
        entries = worklist.load_entries(
            connection, [position], context.get_current_policy(connection)
        )
    if not entries:
        raise HTTPException(404, NOT_FOUND_MESSAGE)
    return entries[0]


def build_preview(context: AppContext, proposal: DraftDecision) -> Preview:
    """Return the CDR and both eyes' flags as they would be if `proposal` were stored."""
    draft = proposal.decision.to_measurement()._replace(is_draft=True)
    with context.store.read() as connection:
        flag_result, other_eye_flag = preview_flags(
            connection, context.get_current_policy(connection), draft
        )
    return Preview(
        cdr=draft.cdr,
        cdr_low=draft.cdr_low,
        cdr_high=draft.cdr_high,
        flag=flag_result.flag,
        flag_reason=flag_result.reason,
        other_eye_flag=other_eye_flag,
        warning=proposal.warning,
        cup=to_points(proposal.cup),
    )


def _load_case(
    context: AppContext, user: CurrentUser, photograph_id: int, choice: Choice
) -> GradingCase:
    return grading.load_unchanged_case(
        context.store, photograph_id, choice.decision_id, user.person, choice.restore
    )


def _build_proposal(case: GradingCase, choice: Choice) -> DraftDecision:
    restores_rejection = choice.restore and case.result.status == UNGRADABLE
    if choice.status == UNGRADABLE or restores_rejection:
        return grading.build_rejection(case)
    return grading.build_approval(case, choice.draft, is_sampled=choice.sampled)


def _build_signature(user: CurrentUser, body: BaseModel) -> GradingRequest:
    digest = hashlib.sha256(f"{user.person}\n{body.model_dump_json()}".encode())
    return GradingRequest(person=user.person, request_hash=digest.hexdigest()[:32])
