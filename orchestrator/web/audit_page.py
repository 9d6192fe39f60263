"""The audit log's page. `permissions` restricts it to admins."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from opticdisc.orchestrator.review.lookup import resolve_patient_id
from opticdisc.orchestrator.web.app_context import AppContextDep
from opticdisc.orchestrator.web.responses import encode_query, render_page
from opticdisc.shared.store import audit_log
from opticdisc.shared.store.audit_log import AuditFilter

router = APIRouter(include_in_schema=False)

_PAGE_ROWS = 100
_SearchText = Annotated[str, Query(max_length=256, pattern=r"^[^\x00]*$")]


@router.get("/audit")
def show_audit_log(
    request: Request,
    context: AppContextDep,
    patient: _SearchText = "",
    user: _SearchText = "",
    before: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
) -> Response:
    filters = AuditFilter(resolve_patient_id(context.store, patient), user.strip())
    entries = audit_log.list_latest_entries(context.store, filters, before, _PAGE_ROWS + 1)
    older_query = None
    if len(entries) > _PAGE_ROWS:
        entries.pop()
        older_query = encode_query({"patient": patient, "user": user, "before": entries[-1].id})
    return render_page(request, "audit", entries=entries, filters=filters, older_query=older_query)
