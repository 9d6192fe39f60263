"""The web application: its routes, authentication middleware and exception handler."""

import mimetypes
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware

from opticdisc.orchestrator.review.grading import DecisionConflictError, UnknownPhotographError
from opticdisc.orchestrator.review.referrals import PatientChangedError
from opticdisc.orchestrator.screening.history import UnknownPatientError
from opticdisc.orchestrator.templates.rendering import NOTICE, STATIC_DIR
from opticdisc.orchestrator.web import (
    audit_page,
    json_api,
    list_pages,
    login,
    merge_api,
    page_api,
    pages,
    patient_api,
    patient_page,
    photograph_page,
    statistics_page,
    uploads,
)
from opticdisc.orchestrator.web.api_rules import REJECT_EMPTY_PATIENT_ID
from opticdisc.orchestrator.web.app_context import AppContext
from opticdisc.orchestrator.web.audit_middleware import AuditMiddleware
from opticdisc.orchestrator.web.auth import (
    GRADER_HEADER,
    AuthConfig,
    AuthMiddleware,
    handle_store_outage,
    make_error_response,
)
from opticdisc.orchestrator.web.session_manager import SessionManager
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, StoreChangedError
from opticdisc.shared.version import get_software_version

_STATIC_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATUS_CODES: dict[type, int] = {
    UnknownPhotographError: 404,
    UnknownPatientError: 404,
    DecisionConflictError: 409,
    PatientChangedError: 409,
    StoreChangedError: 503,
}


def create_app(context: AppContext, auth_config: AuthConfig) -> FastAPI:
    app = FastAPI(
        title="opticdisc",
        version=get_software_version(),
        description=f"{NOTICE} Every call needs the header `Authorization: Bearer TOKEN`. "
        f"The header `{GRADER_HEADER}` names the grader; without it, decisions are signed `API`. "
        "Once accounts exist, the token is your own, from `opticdisc user token NAME`, and "
        "signs with your name. Unknown parameters and fields are refused.",
        dependencies=[REJECT_EMPTY_PATIENT_ID],
        docs_url=None,
        redoc_url=None,
        # Spans and logs would carry the patients that were searched for.
        telemetry={"tracing": False, "logs": False, "metrics": False, "auto_configure": False},
    )
    app.state.context = context
    app.state.session_manager = SessionManager(
        context.store, auth_config.token if auth_config.is_persistent else ""
    )
    for module in (
        login,
        audit_page,
        uploads,
        json_api,
        patient_api,
        page_api,
        merge_api,
        pages,
        photograph_page,
        patient_page,
        list_pages,
        statistics_page,
    ):
        app.include_router(module.router)
    # Windows takes these from its registry, where other programs change them.
    for suffix, media_type in _STATIC_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app.mount("/static", StaticFiles(directory=STATIC_DIR))
    app.add_middleware(AuditMiddleware, store=context.store)
    app.add_middleware(
        AuthMiddleware,
        store=context.store,
        auth_config=auth_config,
        session_manager=app.state.session_manager,
    )
    # Authentication reads the store too, and runs outside the handlers below.
    app.add_middleware(ExceptionMiddleware, handlers={StoreChangedError: _handle_error})
    for error_type in (
        OpticDiscError,
        HTTPException,
        RequestValidationError,
        *TRANSIENT_DATABASE_ERRORS,
    ):
        app.add_exception_handler(error_type, _handle_error)

    # Authentication is middleware, not a route dependency, so FastAPI omits it from the schema.
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}]
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return make_error_response(request, error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return make_error_response(request, 422, _format_validation_error(error.errors()[0]))
    if isinstance(error, OpticDiscError):
        return make_error_response(request, _STATUS_CODES.get(type(error), 422), str(error))
    return handle_store_outage(request, error)


def _format_validation_error(details: dict[str, Any]) -> str:
    location = ".".join(map(str, details["loc"][1:] or details["loc"]))
    if details["type"] == "value_error":
        return f"{location}: {details['ctx']['error']}."
    return f"{location}: {details['msg']}. Correct it; /docs lists the fields."
