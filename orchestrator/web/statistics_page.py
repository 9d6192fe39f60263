"""The page of a programme's statistics."""

from fastapi import APIRouter, Request, Response

from opticdisc.orchestrator.statistics.graders import AGREEMENT_TOLERANCE
from opticdisc.orchestrator.web.app_context import AppContextDep
from opticdisc.orchestrator.web.responses import render_page

router = APIRouter(include_in_schema=False)


@router.get("/statistics")
def show_statistics(request: Request, context: AppContextDep) -> Response:
    stale_count = context.summaries.wait_for_refresh()
    return render_page(
        request,
        "statistics",
        statistics=context.statistics.get_value(),
        stale_count=stale_count,
        is_refreshing=context.statistics.is_refreshing,
        agreement_tolerance=AGREEMENT_TOLERANCE,
    )
