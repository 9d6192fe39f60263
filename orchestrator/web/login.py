"""Logging in with an account's name and password."""

from typing import Annotated

from fastapi import APIRouter, Form, Request
from fastapi.responses import RedirectResponse, Response

from opticdisc.orchestrator.web.app_context import AppContextDep
from opticdisc.orchestrator.web.auth import render_login_page, set_session_cookie, to_local_url
from opticdisc.orchestrator.web.credentials import verify_password
from opticdisc.orchestrator.web.permissions import LOGIN_PATH
from opticdisc.orchestrator.web.session_manager import ACCOUNT_SESSION_TTL_S
from opticdisc.shared.store import accounts, audit_log
from opticdisc.shared.store.audit_log import AuditEvent

router = APIRouter(include_in_schema=False)

MAX_LOGIN_ATTEMPTS = 5
LOGIN_WINDOW_S = 15 * 60

_FormText = Annotated[str, Form()]


@router.get(LOGIN_PATH)
def redirect_to_worklist() -> Response:
    """The middleware shows the form, on any path, to a browser that is not logged in."""
    return RedirectResponse("/", 303)


@router.post(LOGIN_PATH)
def log_in(
    request: Request,
    context: AppContextDep,
    name: _FormText = "",
    password: _FormText = "",
    next_url: _FormText = "/",
) -> Response:
    store = context.store
    if not accounts.reserve_login_attempt(store, name, MAX_LOGIN_ATTEMPTS, LOGIN_WINDOW_S):
        error = (
            f"Too many failed logins for this name. Try again in {LOGIN_WINDOW_S // 60} minutes, "
            "or ask an admin for a new password."
        )
        return render_login_page(next_url, error=error, status=429)
    account = accounts.find_enabled_account(store, name)
    if not verify_password(password, account.password_hash if account else "") or not account:
        # An unknown name is not logged: it may be a password that was typed in the wrong field.
        with store.write() as connection:
            user_name = account.name if account else ""
            audit_log.add_entry(connection, user_name, AuditEvent.LOGIN_FAILED)
        return render_login_page(next_url, error="The name or the password is wrong.")
    accounts.record_login(store, account.name)
    manager = request.app.state.session_manager
    response = RedirectResponse(to_local_url(next_url), 303)
    key = manager.create_account_session(account.name)
    set_session_cookie(request, response, manager.cookie_name, key, ACCOUNT_SESSION_TTL_S)
    return response
