"""The worklist page, the redirect to the next photograph, and the API reference."""

from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse, Response

from opticdisc.orchestrator.web import worklist
from opticdisc.orchestrator.web.api_rules import ERROR_DESCRIPTIONS
from opticdisc.orchestrator.web.app_context import AppContextDep, CurrentUserDep
from opticdisc.orchestrator.web.page_api import compute_worklist_etag
from opticdisc.orchestrator.web.responses import (
    PageFilterQuery,
    build_query,
    get_crop_box,
    render_page,
)
from opticdisc.shared.store import preparations
from opticdisc.shared.store.worklist import SAMPLE, get_ids_graded_after

router = APIRouter(include_in_schema=False)

_PAGE_SIZE = 48
_NEXT_BATCH_SIZE = 16


@router.get("/")
def show_worklist(
    request: Request, context: AppContextDep, user: CurrentUserDep, filters: PageFilterQuery
) -> Response:
    with context.store.read() as connection:
        # Read first, so that a change during the other queries is noticed later.
        etag = compute_worklist_etag(context, connection, user)
        policy = context.get_current_policy(connection)
        listing = worklist.Listing(connection, filters, policy, user.owner)
        if filters.status == SAMPLE:
            positions, after = worklist.list_sample_batch(connection), None
        else:
            positions, after = listing.get_page(filters.after, _PAGE_SIZE)
        transforms = preparations.get_crop_transforms(
            connection, worklist.get_photograph_ids(positions)
        )
        return render_page(
            request,
            "worklist",
            filters=filters,
            build_query=partial(build_query, filters),
            entries=worklist.load_entries(connection, positions, policy),
            crop_boxes={id_: get_crop_box(transform) for id_, transform in transforms.items()},
            after=after,
            counts=listing.count_by_status(is_thorough="thorough" in request.query_params),
            sample=worklist.get_sample_progress(connection),
            lock_holders=context.review_locks.get_other_holders(user),
            etag=etag,
        )


@router.get("/next")
def redirect_to_next(
    context: AppContextDep, user: CurrentUserDep, filters: PageFilterQuery
) -> Response:
    """Lock the first unlocked photograph after `filters.after`, and redirect to it."""
    after: str | None = filters.after
    with context.store.read() as connection:
        start_id = worklist.get_start_decision_id(connection, filters)
        policy = context.get_current_policy(connection)
        listing = worklist.Listing(connection, filters, policy, user.owner)
        while after is not None:
            positions, after = listing.get_page(after, _NEXT_BATCH_SIZE)
            cursors = {item.photograph_id: item.cursor for item in positions if item.photograph_id}
            # A decision moves a photograph down some lists, where it would be offered again.
            graded_ids = get_ids_graded_after(connection, list(cursors), start_id)
            ungraded_ids = (id_ for id_ in cursors if id_ not in graded_ids)
            if id_ := context.review_locks.acquire_first_unlocked(user, ungraded_ids):
                query_string = build_query(filters, after=cursors[id_], begun=start_id)
                return RedirectResponse(f"/photographs/{id_}{query_string}", 303)
    return RedirectResponse(f"/{build_query(filters)}#end", 303)


@router.get("/docs")
def show_api_reference(request: Request) -> Response:
    """Replaces FastAPI's documentation page, which loads scripts from the internet."""
    reference = {"openapi": request.app.openapi(), "errors": ERROR_DESCRIPTIONS}
    return render_page(request, "api", host=request.base_url, **reference)
