"""The review page's sessions, of whose keys only a hash is stored, and graders' drafts."""

from typing import NamedTuple

import sqlalchemy as sa

from opticdisc.shared.domain.records import Contour
from opticdisc.shared.store import audit_log, database
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store, build_insert_if_absent, build_upsert
from opticdisc.shared.store.schema import drafts, now, properties, sessions, uploads

# The property of each start-up token is named by this prefix and the token's hash.
_START_TOKEN_PREFIX = "start token "
_REVOKED = "revoked"


class DraftKey(NamedTuple):
    photograph_id: int
    owner: str
    # A drawing for the random sample is separate from one that began with the program's contours.
    is_sampled: bool


class Draft(NamedTuple):
    """What the grader changed. The rest is None."""

    method: str | None = None
    disc: Contour | None = None
    cup: Contour | None = None


def get_draft(connection: Connection, key: DraftKey) -> Draft | None:
    query = database.select_record(Draft, drafts).filter_by(**key._asdict())
    return database.fetch_first(Draft, connection.execute(query))


def save_draft(connection: Connection, key: DraftKey, draft: Draft) -> None:
    """Saving a draft with no change discards it."""
    if all(value is None for value in draft):
        delete_draft(connection, key)
    else:
        statement = build_upsert(connection.dialect.name, drafts)
        connection.execute(statement, key._asdict() | draft._asdict())


def delete_draft(connection: Connection, key: DraftKey) -> None:
    connection.execute(drafts.delete().filter_by(**key._asdict()))


def create_session(store: Store, digest: str, ttl_s: float, person: str = "") -> None:
    with store.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.expires_at <= now()))
        connection.execute(
            sessions.insert().values(digest=digest, person=person, expires_at=now() + ttl_s)
        )


def get_session_user(store: Store, digest: str) -> str | None:
    """Return the user's name, "" until one is set; None for an unknown or expired session."""
    query = sa.select(sessions.c.person).where(
        sessions.c.digest == digest, sessions.c.expires_at > now()
    )
    with store.read() as connection:
        return connection.scalar(query)


def set_session_user(store: Store, digest: str, person: str) -> None:
    """Set a session's user name, and transfer its anonymous drafts and uploads to that user."""
    with store.write() as connection:
        connection.execute(sessions.update().filter_by(digest=digest).values(person=person))
        for table in (drafts, uploads):
            keys = [column for column in table.primary_key if column.name != "owner"]
            anonymous = table.alias()
            is_superseded = sa.exists().where(
                anonymous.c.owner == digest, *(anonymous.c[key.name] == key for key in keys)
            )
            connection.execute(table.delete().where(table.c.owner == person, is_superseded))
            connection.execute(table.update().filter_by(owner=digest).values(owner=person))


def delete_session(store: Store, digest: str) -> None:
    with store.write_once() as connection:
        connection.execute(sessions.delete().filter_by(digest=digest))


def delete_all_sessions(store: Store) -> None:
    """End every session and link, and revoke every start-up token that was registered."""
    with store.write() as connection:
        connection.execute(sessions.delete())
        is_start_token = properties.c.name.startswith(_START_TOKEN_PREFIX)
        connection.execute(properties.update().where(is_start_token).values(value=_REVOKED))
        user_name = audit_log.get_system_user()
        audit_log.add_entry(connection, user_name, AuditEvent.LOGOUT, "all sessions")


def register_start_token(store: Store, digest: str) -> None:
    """Make a token revocable. It stays revoked if its server restarts with the same token."""
    with store.write_once() as connection:
        insert = database.build_insert_if_absent(connection.dialect.name, properties)
        connection.execute(insert, {"name": _START_TOKEN_PREFIX + digest, "value": ""})


def is_start_token_revoked(store: Store, digest: str) -> bool:
    return database.get_property(store, _START_TOKEN_PREFIX + digest) == _REVOKED


def copy_drafts(store: Store, source_owner: str, target_owner: str) -> None:
    """Copy the drafts of `source_owner`, except those that `target_owner` already has."""
    with store.write() as connection:
        insert = build_insert_if_absent(connection.dialect.name, drafts)
        for row in connection.execute(drafts.select().filter_by(owner=source_owner)).all():
            values = dict(zip(drafts.c.keys(), row, strict=True))
            connection.execute(insert, values | {"owner": target_owner})
