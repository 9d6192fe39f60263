"""Every policy that was used, and which one is current."""

import hashlib
from dataclasses import dataclass

import sqlalchemy as sa

from opticdisc.shared.decision.policy import Policy, load_policy, parse_policy
from opticdisc.shared.settings import Settings, load_settings
from opticdisc.shared.store import audit_log
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Connection, Store, acquire_advisory_lock
from opticdisc.shared.store.schema import current_decisions, decisions, policies, policy_choices

_ACTIVE_POLICY_LOCK_ID = 3
_SELECT_ACTIVE_ID = (
    sa.select(policy_choices.c.policy_id).order_by(policy_choices.c.id.desc()).limit(1)
)


def register_policy(store: Store, policy: Policy) -> int:
    """Return the policy's id, storing it if it is new."""
    if policy_id := find_policy_id(store, policy):
        return policy_id
    key = hashlib.sha256(f"{policy.name}\n{policy.version}".encode()).hexdigest()
    # The text is read with every page of results, and these hashes can be most of it.
    toml = policy.model_copy(update={"learned_from": ""}).to_toml()
    insert = store.build_insert(policies).values(sha256=key, name=policy.name, toml=toml)
    with store.write() as connection:
        connection.execute(insert.on_conflict_do_nothing())
        return connection.execute(sa.select(policies.c.id).filter_by(sha256=key)).scalar_one()


def activate_policy(store: Store, policy: Policy) -> int:
    """Once this returns, no worker stores a decision by any earlier policy."""
    policy_id = register_policy(store, policy)
    with store.write() as connection:
        acquire_advisory_lock(connection, _ACTIVE_POLICY_LOCK_ID)
        if get_active_policy_id(connection) != policy_id:
            connection.execute(policy_choices.insert().values(policy_id=policy_id))
            user_name, detail = audit_log.get_system_user(), f"{policy.name}@{policy.version}"
            audit_log.add_entry(connection, user_name, AuditEvent.POLICY, detail)
    return policy_id


def get_active_policy_id(connection: Connection) -> int | None:
    """Return the current policy's id; None while nobody has chosen one."""
    return connection.scalar(_SELECT_ACTIVE_ID)


def lock_active_policy(store: Store, connection: Connection) -> int | None:
    """Return the active policy's id, which then cannot change until this transaction ends."""
    acquire_advisory_lock(connection, _ACTIVE_POLICY_LOCK_ID, shared=True)
    return get_active_policy_id(connection)


def get_policy(store: Store, policy_id: int | None, settings: Settings | None = None) -> Policy:
    """Return a stored policy, or for None the default that came with the models."""
    if policy_id is None:
        return load_policy("default", (settings or load_settings()).models_dir)
    with store.read() as connection:
        row = connection.execute(policies.select().where(policies.c.id == policy_id)).one()
    return parse_policy(row.toml, row.name)


def get_active_policy(store: Store) -> Policy:
    with store.read() as connection:
        policy_id = get_active_policy_id(connection)
    return get_policy(store, policy_id)


@dataclass(frozen=True, kw_only=True)
class StoredPolicy:
    id: int
    policy: Policy
    first_used_at: float
    is_current: bool


def list_stored_policies(store: Store) -> list[StoredPolicy]:
    """Return them oldest first."""
    with store.read() as connection:
        rows = connection.execute(policies.select().order_by(policies.c.id)).all()
        current_id = get_active_policy_id(connection)
    current_id = current_id or find_policy_id(store, get_active_policy(store))
    return [
        StoredPolicy(
            id=row.id,
            policy=parse_policy(row.toml, row.name),
            first_used_at=row.created_at,
            is_current=row.id == current_id,
        )
        for row in rows
    ]


def count_decisions(store: Store) -> dict[int, int]:
    """Return the number of current automatic decisions, by policy id."""
    decision, pointer = decisions.c, current_decisions.c
    query = sa.select(decision.policy_id, sa.func.count().label("photographs")).where(
        decision.id == pointer.decision_id, ~pointer.by_person
    )
    with store.read() as connection:
        return {
            row.policy_id: row.photographs
            for row in connection.execute(query.group_by(decision.policy_id))
        }


def find_policy_id(store: Store, policy: Policy) -> int | None:
    """Policies are compared by their values, so the wording of a stored text does not matter."""
    query = policies.select().where(policies.c.name == policy.name).order_by(policies.c.id)
    with store.read() as connection:
        rows = connection.execute(query).all()
    return next((x.id for x in rows if parse_policy(x.toml).version == policy.version), None)
