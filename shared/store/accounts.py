"""Accounts of the review page, and their recent login attempts."""

import hashlib
import unicodedata
from typing import Any, NamedTuple

import sqlalchemy as sa

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import audit_log, database
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.schema import accounts, login_attempts, now, sessions

_LOGIN_ATTEMPTS_LOCK_ID = 4


class Account(NamedTuple):
    """A row of `schema.accounts`, which explains the fields."""

    name: str
    role: str
    password_hash: str = ""
    token_hash: str = ""
    is_disabled: bool = False


_SELECT_ACCOUNTS = database.select_record(Account, accounts)
_SELECT_ANY_ACCOUNT = sa.exists().select_from(accounts).select()


def has_accounts(store: Store) -> bool:
    """Disabled accounts count, so that disabling the last one does not revive the shared link."""
    with store.read() as connection:
        return bool(connection.scalar(_SELECT_ANY_ACCOUNT))


def list_accounts(store: Store) -> list[Account]:
    with store.read() as connection:
        query = _SELECT_ACCOUNTS.order_by(accounts.c.name_key)
        return database.fetch_all(Account, connection.execute(query))


def find_enabled_account(store: Store, name: str) -> Account | None:
    """Match `name` in any letter case."""
    return _find_enabled(store, accounts.c.name_key == _to_name_key(name))


def find_token_owner(store: Store, token_hash: str) -> Account | None:
    return _find_enabled(store, accounts.c.token_hash == token_hash)


def add_account(store: Store, account: Account, author: str) -> None:
    insert = store.build_insert(accounts).on_conflict_do_nothing().returning(accounts.c.name)
    row = account._asdict() | {"name_key": _to_name_key(account.name)}
    with store.write() as connection:
        if connection.scalar(insert, row) is None:
            raise OpticDiscError(
                f"An account named {account.name!r} already exists. `opticdisc user --help` lists "
                "the commands that change one."
            )
        _clear_login_attempts(connection, account.name)
        detail = f"{account.name}: added as {account.role}"
        audit_log.add_entry(connection, author, AuditEvent.ACCOUNT, detail)


def update_account(store: Store, name: str, author: str, description: str, **values: Any) -> None:
    """Set the columns in `values`. A new password, or disabling, ends the account's sessions."""
    update = accounts.update().filter_by(name_key=_to_name_key(name)).values(values)
    with store.write() as connection:
        if (stored_name := connection.scalar(update.returning(accounts.c.name))) is None:
            raise OpticDiscError(f"There is no account {name!r}. See `opticdisc user list`.")
        if "password_hash" in values or values.get("is_disabled"):
            connection.execute(sessions.delete().filter_by(person=stored_name))
        if values.keys() & {"password_hash", "is_disabled"}:
            _clear_login_attempts(connection, name)
        audit_log.add_entry(connection, author, AuditEvent.ACCOUNT, f"{stored_name}: {description}")


def reserve_login_attempt(store: Store, name: str, max_count: int, window_s: float) -> bool:
    """Count an attempt for `name`; return False if `max_count` were made within `window_s`.

    It is counted before the password is checked, so that parallel requests share the limit.
    """
    name_hash = _hash_name(name)
    count = sa.select(sa.func.count()).where(login_attempts.c.name_hash == name_hash)
    with store.write() as connection:
        database.acquire_advisory_lock(connection, _LOGIN_ATTEMPTS_LOCK_ID)
        is_expired = login_attempts.c.created_at <= now() - window_s
        connection.execute(login_attempts.delete().where(is_expired))
        if connection.execute(count).scalar_one() >= max_count:
            return False
        connection.execute(login_attempts.insert().values(name_hash=name_hash))
    return True


def record_login(store: Store, name: str) -> None:
    with store.write() as connection:
        _clear_login_attempts(connection, name)
        audit_log.add_entry(connection, name, AuditEvent.LOGIN)


def _find_enabled(store: Store, condition: sa.ColumnElement[bool]) -> Account | None:
    query = _SELECT_ACCOUNTS.where(condition, ~accounts.c.is_disabled)
    with store.read() as connection:
        return database.fetch_first(Account, connection.execute(query))


def _clear_login_attempts(connection: Connection, name: str) -> None:
    connection.execute(login_attempts.delete().filter_by(name_hash=_hash_name(name)))


def _to_name_key(name: str) -> str:
    printable_name = "".join(filter(str.isprintable, name))
    return unicodedata.normalize("NFKC", printable_name).strip().casefold()


def _hash_name(name: str) -> str:
    return hashlib.sha256(_to_name_key(name).encode()).hexdigest()
