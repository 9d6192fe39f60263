"""The page of one photograph, and its images."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import Response
from pydantic import Field

from opticdisc.orchestrator.review import grading
from opticdisc.orchestrator.review.grading import GradingCase
from opticdisc.orchestrator.screening.eyes import EyeIndex
from opticdisc.orchestrator.web import worklist
from opticdisc.orchestrator.web.app_context import AppContext, AppContextDep, CurrentUserDep, Id
from opticdisc.orchestrator.web.filters import PageFilter
from opticdisc.orchestrator.web.json_api import build_preview, load_entry
from opticdisc.orchestrator.web.responses import build_query, get_crop_box, render_page
from opticdisc.orchestrator.web.schemas import to_points
from opticdisc.orchestrator.web.session_manager import Role
from opticdisc.shared.decision.cascade import reaches_threshold
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import format_patient_name
from opticdisc.shared.store import photographs, preparations, result_reader, sessions
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.sessions import Draft, DraftKey
from opticdisc.shared.store.worklist import OPEN, SAMPLE, Search, Worklist

router = APIRouter(prefix="/photographs/{photograph_id}", include_in_schema=False)

AsOf = Annotated[int | None, Field(ge=1, lt=2**63)]


class _PhotographQuery(PageFilter):
    # The id of an earlier decision to show instead of the current one.
    as_of: AsOf = None


@router.get("")
def show_photograph(
    request: Request,
    context: AppContextDep,
    user: CurrentUserDep,
    photograph_id: Id,
    filters: Annotated[_PhotographQuery, Query()],
) -> Response:
    is_blind = filters.status == SAMPLE
    with context.store.read() as connection:
        case = grading.load_case(connection, photograph_id, None if is_blind else filters.as_of)
        draft = sessions.get_draft(connection, DraftKey(photograph_id, user.owner, is_blind))
        start_id = worklist.get_start_decision_id(connection, filters)
        if is_blind:
            variables: dict[str, Any] = {"sample": worklist.get_sample_progress(connection)}
        else:
            variables = _load_panel_variables(context, connection, case)
    context.review_locks.acquire_lock(user, photograph_id)
    can_grade = case.is_open_to_grading and user.has_role(Role.GRADER)
    script_data = {
        "id": photograph_id,
        "decisionId": case.current.decision_id,
        "gradable": can_grade,
        "editable": can_grade and not case.is_earlier,
        "pending": case.current.decision_id is None,
        "ungradable": case.result.disc is None,
        "square": get_crop_box(case.transform),
        "sampled": is_blind,
        "restore": case.result.decision_id if case.is_earlier else None,
        "draft": None if case.is_earlier else _serialise_draft(draft),
    }
    if is_blind:
        contours = _serialise_blind_contours(case)
    else:
        contours = _serialise_contours(context, case)
        variables["path"] = load_entry(context, photograph_id).path
    return render_page(
        request,
        "blind_grading" if is_blind else "photograph",
        build_query=partial(build_query, filters),
        case=case,
        result=case.result,
        crop_box=get_crop_box(case.transform),
        position={"after": filters.after, "begun": start_id},
        script_data=script_data | contours,
        **variables,
    )


@router.get("/{view}.jpg")
def get_image(
    context: AppContextDep,
    photograph_id: Id,
    view: Literal["preview", "detail"],
    as_of: Annotated[AsOf, Query()] = None,
) -> Response:
    with context.store.read() as connection:
        previews = preparations.get_photograph_previews(connection, photograph_id)
        earlier_crop = as_of and preparations.get_earlier_crop(connection, photograph_id, as_of)
    jpeg = None
    if previews:
        jpeg = (
            previews.preview_jpeg if view == "preview" else (earlier_crop or previews).detail_jpeg
        )
    if jpeg is None:
        raise HTTPException(404, "There is no such picture. See the worklist.")
    return Response(jpeg, media_type="image/jpeg")


def _load_panel_variables(
    context: AppContext, connection: Connection, case: GradingCase
) -> dict[str, Any]:
    """Return the template variables of the side panels, which blind grading must not show."""
    measurement, policy_id = case.result.to_measurement(), case.result.policy_id
    current_policy = context.get_current_policy(connection)
    index = EyeIndex.from_store(connection, current_policy, [measurement])
    measurements = result_reader.list_recent_flag_inputs(connection, case.result.patient_id)
    metadata = photographs.get_metadata(connection, case.photograph_id)
    patient_name = metadata.patient_name if metadata else ""
    other_eye = index.get_other_eye(measurement)
    other_case = other_eye and grading.load_case(connection, other_eye.photograph_id or 0)
    shown_ids = (case.photograph_id, other_eye and other_eye.photograph_id)
    return {
        "flag_result": index.compute_flag(measurement),
        "patient_name": format_patient_name(patient_name),
        "policy": context.get_policy(policy_id) if policy_id else current_policy,
        "reaches_threshold": reaches_threshold,
        "limits": current_policy.flags,
        "methods": [method for method in METHODS if method in case.candidates],
        "other_result": other_case and other_case.result,
        "other_crop_box": other_case and get_crop_box(other_case.transform),
        "visits": EyeIndex(current_policy, measurements).list_visits(),
        "same_visit": [
            item
            for item in measurements
            if item.visit_id == measurement.visit_id and item.photograph_id not in shown_ids
        ],
        "history": [(entry, grading.describe_decision(entry)) for entry in reversed(case.history)],
        "can_be_restored": grading.can_be_restored,
        "open_count": Worklist(connection, Search()).count_entries([OPEN])[OPEN],
    }


def _serialise_contours(context: AppContext, case: GradingCase) -> dict[str, Any]:
    result, accept_preview = case.result, None
    if result.disc is not None:
        try:
            accept_preview = build_preview(
                context, grading.build_approval(case, Draft())
            ).model_dump()
        except OpticDiscError as error:
            accept_preview = {"refusal": str(error)}
    return {
        "method": result.method,
        "disc": to_points(result.disc),
        "cup": to_points(case.cup if result.disc is None else result.cup_in_disc),
        "candidates": {
            name: to_points(item.disc) for name, item in case.candidates.items() if item
        },
        "onAccepting": accept_preview,
    }


def _serialise_blind_contours(case: GradingCase) -> dict[str, Any]:
    """Return only the contours of an earlier blind grading, so that the grader can edit them."""
    if not case.result.is_sampled:
        return {"candidates": {}}
    return {
        "candidates": {},
        "disc": to_points(case.result.disc),
        "cup": to_points(case.result.cup),
    }


def _serialise_draft(draft: Draft | None) -> dict[str, Any] | None:
    if draft is None:
        return None
    fields = {"method": draft.method, "disc": to_points(draft.disc), "cup": to_points(draft.cup)}
    return {name: value for name, value in fields.items() if value}
