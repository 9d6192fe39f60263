"""The role that each request needs. Any change that is not listed here needs an admin."""

from starlette.routing import compile_path

from opticdisc.orchestrator.web.session_manager import Role

SAFE_METHODS = ("GET", "HEAD")
LOGIN_PATH = "/login"
LOGOUT_PATH = "/api/page/logout"

_ADMIN_PATH_PREFIX = "/audit"
_GRADER_POST_PATHS = (
    "/api/files",
    "/api/files/clear",
    "/api/files/{id}/retry",
    "/api/files/{id}/dismiss",
    "/api/photographs/{id}/preview",
    "/api/photographs/{id}/decision",
    "/api/photographs/{id}/disc",
    "/api/page/photographs/{id}/draft",
    "/api/page/photographs/{id}/hold",
    "/api/page/photographs/{id}/release",
    "/api/referral",
)
_GRADER_POST_PATTERNS = [compile_path(path)[0] for path in _GRADER_POST_PATHS]


def get_required_role(method: str, path: str) -> Role:
    if path.startswith(_ADMIN_PATH_PREFIX):
        return Role.ADMIN
    if method in SAFE_METHODS or (method, path) == ("POST", LOGOUT_PATH):
        return Role.VIEWER
    if method == "POST" and any(pattern.fullmatch(path) for pattern in _GRADER_POST_PATTERNS):
        return Role.GRADER
    return Role.ADMIN
