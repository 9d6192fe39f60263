"""The authenticated user, and browser sessions."""

import hmac
import secrets
from dataclasses import dataclass
from enum import StrEnum

from opticdisc.shared.store import accounts, sessions
from opticdisc.shared.store.database import Store

SESSION_TTL_S = 14 * 86_400
# One shift, since a clinic's computers are shared.
ACCOUNT_SESSION_TTL_S = 12 * 3600
LINK_TTL_S = 3600
MAX_NAME_LENGTH = 80


class Role(StrEnum):
    """Each role includes those before it."""

    VIEWER = "viewer"
    GRADER = "grader"
    ADMIN = "admin"


@dataclass(frozen=True, kw_only=True)
class CurrentUser:
    # Empty while a browser's user has given no name.
    person: str
    # The hash of a browser's session key. Empty for an API client, and behind a proxy.
    login: str = ""
    # While the store has no account, every authenticated user may do everything.
    role: Role = Role.ADMIN
    has_account: bool = False

    @classmethod
    def from_account(cls, account: accounts.Account, login: str = "") -> CurrentUser:
        return cls(person=account.name, login=login, role=Role(account.role), has_account=True)

    def has_role(self, role: str) -> bool:
        roles: list[str] = list(Role)
        return roles.index(self.role) >= roles.index(role)

    @property
    def owner(self) -> str:
        """The owner key of this user's drafts and uploads."""
        return self.person or self.login


class SessionManager:
    def __init__(self, store: Store, persistent_token: str = "") -> None:
        """Changing `persistent_token` ends all sessions, since it salts their hashes."""
        self._store, self._salt = store, f"browser {persistent_token}"
        # A separate salt, so that a name typed into a shared session is never an account's.
        self._account_salt = f"account {persistent_token}"
        # Browsers send a cookie to every port of a host, so each store has its own cookie name.
        self.cookie_name = f"opticdisc_{_hash_key(store.get_secret(), 'cookie')[:8]}"

    def create_session(self) -> str:
        """Return the key of a new session."""
        return _create_key(self._store, self._salt, SESSION_TTL_S)

    def validate_session(self, key: str) -> CurrentUser | None:
        """Check a session key, and return its user; None if it is unknown or expired."""
        digest = _hash_key(self._salt, key)
        person = sessions.get_session_user(self._store, digest) if key else None
        return None if person is None else CurrentUser(person=person, login=digest)

    def create_account_session(self, name: str) -> str:
        return _create_key(self._store, self._account_salt, ACCOUNT_SESSION_TTL_S, name)

    def validate_account_session(self, key: str) -> CurrentUser | None:
        digest = _hash_key(self._account_salt, key)
        name = sessions.get_session_user(self._store, digest)
        account = accounts.find_enabled_account(self._store, name) if name else None
        return CurrentUser.from_account(account, digest) if account else None

    def is_valid_link_key(self, key: str) -> bool:
        return sessions.get_session_user(self._store, _hash_key("link", key)) is not None


def create_link_key(store: Store) -> str:
    """Return a key that logs browsers in, as the token does, for `LINK_TTL_S`."""
    return _create_key(store, "link", LINK_TTL_S)


def register_start_token(store: Store, token: str) -> None:
    sessions.register_start_token(store, _hash_key("start", token))


def is_start_token_revoked(store: Store, token: str) -> bool:
    return sessions.is_start_token_revoked(store, _hash_key("start", token))


def sanitize_name(name: str) -> str:
    return "".join(filter(str.isprintable, name)).strip()[:MAX_NAME_LENGTH]


def _create_key(store: Store, salt: str, ttl_s: float, person: str = "") -> str:
    key = secrets.token_urlsafe(24)
    sessions.create_session(store, _hash_key(salt, key), ttl_s, person)
    return key


def _hash_key(salt: str, key: str) -> str:
    return hmac.new(salt.encode(), key.encode(errors="replace"), "sha256").hexdigest()
