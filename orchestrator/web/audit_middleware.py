"""Middleware that writes the audit entry of each request whose transaction does not.

A route is logged unless it is listed here, so a new one needs no code of its own.
"""

import logging

from pydantic import TypeAdapter
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opticdisc.orchestrator.review.lookup import resolve_patient_id
from opticdisc.orchestrator.web.auth import UPLOAD_PATH, handle_store_outage
from opticdisc.orchestrator.web.permissions import LOGOUT_PATH, SAFE_METHODS
from opticdisc.shared.store import audit_log
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store, StoreChangedError

log = logging.getLogger(__name__)

# An image is not logged again this soon after its user's last view of the photograph.
_IMAGE_WINDOW_S = 300
# How long a request without an account waits for SQLite's write lock.
_BEST_EFFORT_TIMEOUT_S = 1
_ID_ADAPTER = TypeAdapter(int)
_UNLOGGED_ROUTES = {
    # No patient data, or polled by every open page.
    *(
        "GET /docs",
        "GET /openapi.json",
        "GET /api/page/merges",
        "GET /api/page/name",
        "GET /api/page/stamp",
        "GET /api/files",
    ),
    # The user's own unsaved state.
    *("POST /api/page/name", "POST /api/files/clear"),
    *(f"POST /api/page/photographs/{{photograph_id}}/{x}" for x in ("draft", "hold", "release")),
    # Logged in the transaction of the change.
    *(f"POST /api/photographs/{{photograph_id}}/{x}" for x in ("decision", "disc", "patient")),
    *(
        f"POST {UPLOAD_PATH}",
        "POST /api/referral",
        "POST /api/page/merges",
        "POST /api/page/merges/undo",
    ),
}
_POST_EVENTS = {
    LOGOUT_PATH: AuditEvent.LOGOUT,
    "/api/photographs/{photograph_id}/preview": AuditEvent.VIEW,
    "/api/page/merges/question": AuditEvent.VIEW,
}


class AuditMiddleware:
    """Commits the entry before any of the response is sent."""

    def __init__(self, app: ASGIApp, store: Store) -> None:
        self._app, self._store = app, store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, is_withheld = Request(scope), False

        async def send_after_logging(message: Message) -> None:
            nonlocal is_withheld
            is_success = message["type"] == "http.response.start" and message["status"] < 300
            if is_success and hasattr(request.state, "user") and "route" in scope:
                try:
                    headers = Headers(raw=message["headers"])
                    await run_in_threadpool(self._log_request, request, headers)
                except (*TRANSIENT_DATABASE_ERRORS, StoreChangedError) as error:
                    log.warning("the audit entry of a request was not stored", exc_info=True)
                    # An account reads nothing unlogged. A change is already committed.
                    if request.state.user.has_account and request.method in SAFE_METHODS:
                        is_withheld = True
                        await handle_store_outage(request, error)(scope, receive, send)
            if not is_withheld:
                await send(message)

        await self._app(scope, receive, send_after_logging)

    def _log_request(self, request: Request, response_headers: Headers) -> None:
        route_path = request.scope["route"].path
        is_read = request.method in SAFE_METHODS
        if f"{'GET' if is_read else request.method} {route_path}" in _UNLOGGED_ROUTES:
            return
        if response_headers.get("content-disposition", "").startswith("attachment"):
            event = AuditEvent.DOWNLOAD
        else:
            event = AuditEvent.VIEW if is_read else _POST_EVENTS.get(route_path, AuditEvent.CHANGE)
        self._add_entry(request, event, route_path)

    def _add_entry(self, request: Request, event: AuditEvent, route_path: str) -> None:
        user, store = request.state.user, self._store
        photograph_id = _get_id_parameter(request, "photograph_id")
        # A page requests these many times: its images, and a preview after each edit.
        is_repeated = route_path.endswith((".jpg", "/preview"))
        if (
            photograph_id
            and is_repeated
            and audit_log.has_recent_view(store, user.person, photograph_id, _IMAGE_WINDOW_S)
        ):
            return
        query = request.query_params
        searched_id = (query.get("patient_id") or query.get("patient", "")).replace("\0", "")
        patient_id = resolve_patient_id(store, searched_id) if searched_id else ""
        file_id = _get_id_parameter(request, "file_id")
        options = {} if user.has_account else {"sqlite_timeout_s": _BEST_EFFORT_TIMEOUT_S}
        with store.write(**options) as connection:
            audit_log.add_entry(
                connection,
                user.person,
                event,
                # Only a list's validated name is filled in: other parameters may name a patient.
                request.scope["path"] if route_path == "/{name}.csv" else route_path,
                # On a photograph's page, the query holds the filters of the list.
                patient_id="" if photograph_id or file_id else patient_id,
                photograph_id=photograph_id,
                file_id=file_id,
            )


def _get_id_parameter(request: Request, name: str) -> int | None:
    """Parse the id as the route did, which also accepts forms such as `7.0`."""
    text = request.path_params.get(name)
    return None if text is None else _ID_ADAPTER.validate_python(text)
