"""Middleware that checks each request's host, origin, credentials, role and body size."""

import hmac
import ipaddress
import logging
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlencode, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opticdisc.orchestrator.templates.rendering import templates
from opticdisc.orchestrator.web.credentials import hash_api_token
from opticdisc.orchestrator.web.permissions import LOGIN_PATH, SAFE_METHODS, get_required_role
from opticdisc.orchestrator.web.session_manager import (
    SESSION_TTL_S,
    CurrentUser,
    SessionManager,
    is_start_token_revoked,
    sanitize_name,
)
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import accounts
from opticdisc.shared.store.database import TRANSIENT_DATABASE_ERRORS, Store

log = logging.getLogger(__name__)

UPLOAD_PATH = "/api/files"
MAX_UPLOAD_BYTES = 100 * 2**20
MAX_JSON_BYTES = 256 * 2**10
MIN_TOKEN_LENGTH = 16
# Names the grader in an API call. With a shared token, it is not authenticated.
GRADER_HEADER = "X-Grader"
# The author of the decisions of an API client that names no grader.
DEFAULT_API_USER = "API"

_LOGIN_HINT = (
    "Use the link that was printed at start-up, or the token. "
    "`opticdisc link` prints a new link on the server."
)
_FORM_OVERHEAD_BYTES = 8 * 2**10
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; object-src 'none'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # No patient data is cached on a shared computer's disk.
    "Cache-Control": "no-store",
}


@dataclass(frozen=True, kw_only=True)
class AuthConfig:
    token: str
    # Whether the token is configured, and not generated at start-up.
    is_persistent: bool = False
    # Allowed values of the Host header, besides localhost and IP addresses.
    hosts: tuple[str, ...] = ()
    # If set, only a proxy is accepted: it presents the token, and names the user in this header.
    user_header: str = ""

    def __post_init__(self) -> None:
        if len(self.token) < MIN_TOKEN_LENGTH:
            raise OpticDiscError(
                f"OPTICDISC_WEB_TOKEN is too easy to guess. Give it at least {MIN_TOKEN_LENGTH} "
                "characters, or unset it to get a random one."
            )


class _RequestRejectedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class _AccountRequiredError(Exception):
    """The store has accounts, and the request has the credentials of none."""


def make_error_response(
    request: Request, status: int, message: str, *, token_form: bool = False
) -> Response:
    """Return an error as JSON under /api/, and as a page elsewhere."""
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if request.scope["path"].startswith("/api/"):
        return JSONResponse({"detail": message}, status, headers)
    page = templates.get_template("message.html").render(
        message=message, token_form=token_form, query_pairs=_list_query_without_token(request)
    )
    return HTMLResponse(page, status, headers)


def handle_store_outage(request: Request, error: Exception) -> Response:
    log.warning("the store is down", exc_info=error)
    return make_error_response(request, 503, "The store cannot be reached. Try again in a moment.")


class AuthMiddleware:
    """Authenticates and authorises a request, and stores its user in `request.state.user`."""

    def __init__(
        self, app: ASGIApp, store: Store, auth_config: AuthConfig, session_manager: SessionManager
    ) -> None:
        self._app, self._config, self._session_manager = app, auth_config, session_manager
        self._store = store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        request = Request(scope)
        try:
            handler = await self._authorize_request(request)
        except TRANSIENT_DATABASE_ERRORS as error:
            handler = handle_store_outage(request, error)
        except _AccountRequiredError:
            handler = _request_account_login(request)
        except _RequestRejectedError as rejection:
            show_token_form = rejection.status == 401 and not self._config.user_header
            handler = make_error_response(
                request, rejection.status, rejection.message, token_form=show_token_form
            )
        await handler(scope, receive, send_with_headers)

    async def _authorize_request(self, request: Request) -> ASGIApp:
        self._check_host(request.headers.get("host", ""))
        _check_origin(request)
        if request.method in SAFE_METHODS:
            if request.scope["path"].startswith("/static/"):
                return self._app
            if "token" in request.query_params and not self._config.user_header:
                return await run_in_threadpool(self._handle_link_login, request)
        is_login = (request.method, request.scope["path"]) == ("POST", LOGIN_PATH)
        if self._config.user_header or not is_login:
            request.state.user = await run_in_threadpool(self._authenticate_request, request)
            _check_role(request, request.state.user)
        _check_size(request)
        return self._app

    def _check_host(self, host: str) -> None:
        """Reject unknown host names, which prevents DNS rebinding."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name not in ("localhost", *map(str.lower, self._config.hosts)):
                ipaddress.ip_address(name)
        except ValueError:
            raise _RequestRejectedError(
                400, "This host name is not allowed. Start `opticdisc web` with --allow-host NAME."
            ) from None

    def _handle_link_login(self, request: Request) -> Response:
        # The redirect removes the token from the address bar.
        response = RedirectResponse(_get_url_without_token(request), 303)
        manager = self._session_manager
        if accounts.has_accounts(self._store) or manager.validate_session(
            request.cookies.get(manager.cookie_name, "")
        ):
            return response
        token = request.query_params["token"].strip()
        if pasted_link := re.search(r"[?&]token=([^&\s]+)", token):
            token = unquote(pasted_link[1])
        # In a link without URL encoding, each + of the token arrives as a space.
        is_token = any(map(self._is_shared_token, (token, token.replace(" ", "+"))))
        if not (is_token or manager.is_valid_link_key(token)):
            raise _RequestRejectedError(
                401, f"That link or token is wrong or too old. {_LOGIN_HINT}"
            )
        key = manager.create_session()
        set_session_cookie(request, response, manager.cookie_name, key, SESSION_TTL_S)
        return response

    def _is_shared_token(self, token: str) -> bool:
        return _matches_secret(token, self._config.token) and (
            self._config.is_persistent or not is_start_token_revoked(self._store, token)
        )

    def _authenticate_request(self, request: Request) -> CurrentUser:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        key = request.cookies.get(self._session_manager.cookie_name, "")
        if self._config.user_header:
            return self._authenticate_proxy_user(request, token)
        if accounts.has_accounts(self._store):
            return self._authenticate_account(token, key)
        if self._is_shared_token(token):
            return CurrentUser(person=_read_user_header(request, GRADER_HEADER) or DEFAULT_API_USER)
        if user := self._session_manager.validate_session(key):
            return user
        reason = "Your login has ended." if key else "You are not logged in, or your login expired."
        raise _RequestRejectedError(401, f"{reason} {_LOGIN_HINT}")

    def _authenticate_proxy_user(self, request: Request, token: str) -> CurrentUser:
        name = _read_user_header(request, self._config.user_header)
        if not (name and _matches_secret(token, self._config.token)):
            raise _RequestRejectedError(401, "Open this page through your hospital's login.")
        if not accounts.has_accounts(self._store):
            return CurrentUser(person=name)
        account = accounts.find_enabled_account(self._store, name)
        # To the proxy, names that differ in letter case may be different people.
        if not account or account.name != name:
            raise _RequestRejectedError(
                403, f"{name} has no enabled account here. An admin adds one: `opticdisc user add`."
            )
        return CurrentUser.from_account(account)

    def _authenticate_account(self, token: str, key: str) -> CurrentUser:
        if token and (account := accounts.find_token_owner(self._store, hash_api_token(token))):
            return CurrentUser.from_account(account)
        if user := self._session_manager.validate_account_session(key):
            return user
        raise _AccountRequiredError


def render_login_page(next_url: str, *, error: str = "", status: int = 401) -> Response:
    page = templates.get_template("login.html").render(next_url=next_url, error=error)
    return HTMLResponse(page, status, {"WWW-Authenticate": "Bearer"})


def set_session_cookie(
    request: Request, response: Response, cookie_name: str, key: str, ttl_s: int
) -> None:
    is_https = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
    response.set_cookie(cookie_name, key, ttl_s, httponly=True, secure=is_https)


def to_local_url(url: str) -> str:
    """A single leading slash keeps a redirect on this host."""
    return "/" + url.lstrip("/\\")


def _list_query_without_token(request: Request) -> list[tuple[str, str]]:
    return [pair for pair in request.query_params.multi_items() if pair[0] != "token"]


def _get_url_without_token(request: Request) -> str:
    path, query = to_local_url(request.scope["path"]), urlencode(_list_query_without_token(request))
    return f"{path}?{query}" if query else path


def _request_account_login(request: Request) -> Response:
    if not request.scope["path"].startswith("/api/"):
        return render_login_page(_get_url_without_token(request))
    message = "Log in, or send your own API token: `opticdisc user token NAME` prints one."
    response = make_error_response(request, 401, message)
    # Tells the page's script that the shared token's dialog cannot log in.
    response.headers["X-Login"] = "account"
    return response


def _check_role(request: Request, user: CurrentUser) -> None:
    required_role = get_required_role(request.method, request.scope["path"])
    if not user.has_role(required_role):
        raise _RequestRejectedError(
            403, f"This needs the role {required_role}, and {user.person} has the role {user.role}."
        )


def _check_origin(request: Request) -> None:
    """Another site, or another port of this host, may link to a page and do nothing else."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_cross_origin = site not in ("same-origin", "none")
    else:
        # Browsers send Sec-Fetch-Site only over HTTPS and to loopback. Scripts send neither.
        origin = headers.get("origin")
        is_cross_origin = origin is not None and origin.partition("://")[2] != headers["host"]
    is_link = request.method in SAFE_METHODS and headers.get("sec-fetch-dest") == "document"
    if is_cross_origin and not is_link:
        raise _RequestRejectedError(
            403, "Another site made this request. Use the review page itself."
        )


def _check_size(request: Request) -> None:
    """Reject by the headers, before any of the body is read."""
    if "transfer-encoding" in request.headers:
        raise _RequestRejectedError(411, "Send the request with a Content-Length.")
    size_bytes = int(request.headers.get("content-length", 0))
    if request.scope["path"] != UPLOAD_PATH:
        if size_bytes > MAX_JSON_BYTES:
            raise _RequestRejectedError(413, f"Send at most {MAX_JSON_BYTES // 2**10} KB of JSON.")
    elif size_bytes > MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES:
        raise _RequestRejectedError(
            413, f"An upload may be {MAX_UPLOAD_BYTES // 2**20} MB at most. Save the file smaller."
        )


def _matches_secret(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), secret.encode())


def _read_user_header(request: Request, header: str) -> str:
    names = request.headers.getlist(header)
    # Headers arrive as Latin-1, but proxies and curl write UTF-8.
    text = names[0].encode("latin-1").decode(errors="replace") if len(names) == 1 else ""
    return sanitize_name(text)
