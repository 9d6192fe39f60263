"""Heartbeats, faults and progress of the service's processes, as expiring keys in Redis.

Celery's remote control would take a second, and miss a busy worker. Ages are derived from the
keys' TTLs, so the machines' clocks need not agree.
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from opticdisc.migrations import REVISIONS
from opticdisc.shared.broker.connection import TRANSIENT_BROKER_ERRORS, connect_to_redis

# `status` imports this module, and starts faster without Celery.
if TYPE_CHECKING:
    from celery import Celery

_HEARTBEAT_PREFIX = "opticdisc.present."
_FAULT_PREFIX = "opticdisc.fault."
_PROGRESS_PREFIX = "opticdisc.advanced."
# Nodes of different releases read each other's heartbeats, so the released keys stay.
_JSON_KEYS = {"active_jobs": "in_hand", "process_count": "processes"}
_HEARTBEAT_TTL_S = 15
_PROGRESS_TTL_S = 30 * 86_400


@dataclass(frozen=True, kw_only=True)
class NodeStatus:
    """The content of a worker's or an orchestrator's heartbeat."""

    name: str
    # Empty for an orchestrator.
    queues: Sequence[str] = ()
    process_count: int = 0
    # The ids of the photographs that a worker is processing, by step.
    active_jobs: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The cause, by name, of each failing or stalled periodic task of an orchestrator.
    faults: Mapping[str, str] = field(default_factory=dict)
    # The AE titles that an orchestrator delivers to.
    destinations: Sequence[str] = ()
    # The revision of the store that the node's release uses. Empty up to release 0.2.0.
    schema_revision: str = REVISIONS[-1]


def connect_to_broker(app: Celery) -> AbstractContextManager[Any]:
    return connect_to_redis(app.conf.broker_url)


def publish_heartbeat(app: Celery, node: NodeStatus) -> None:
    payload = {_JSON_KEYS.get(name, name): value for name, value in asdict(node).items()}
    _set_key(app, _HEARTBEAT_PREFIX + node.name, json.dumps(payload), _HEARTBEAT_TTL_S)


def deregister_node(app: Celery, node: NodeStatus) -> None:
    with suppress(*TRANSIENT_BROKER_ERRORS), connect_to_broker(app) as redis:
        redis.delete(_HEARTBEAT_PREFIX + node.name)


def list_nodes(redis: Any) -> list[NodeStatus]:
    return [_parse_heartbeat(text) for text in _get_values(redis, _HEARTBEAT_PREFIX)]


def _parse_heartbeat(text: str) -> NodeStatus:
    payload = {"schema_revision": ""} | json.loads(text)
    keys = {item.name: _JSON_KEYS.get(item.name, item.name) for item in fields(NodeStatus)}
    return NodeStatus(**{name: payload[key] for name, key in keys.items() if key in payload})


def report_fault(app: Celery, worker_name: str, cause: str) -> None:
    """Publish why a worker cannot work. The report expires unless it is repeated."""
    message = f"The worker {worker_name} cannot work: {cause}"
    _set_key(app, _FAULT_PREFIX + worker_name, message, _HEARTBEAT_TTL_S)


def list_worker_faults(redis: Any) -> list[str]:
    return _get_values(redis, _FAULT_PREFIX)


def report_progress(app: Celery, step: str) -> None:
    _set_key(app, _PROGRESS_PREFIX + step, "", _PROGRESS_TTL_S)


def get_progress_age_s(redis: Any, step: str) -> float:
    """Return the time since a worker last finished `step`, or infinity if there is no record."""
    ttl_ms = redis.pttl(_PROGRESS_PREFIX + step)
    return _PROGRESS_TTL_S - ttl_ms / 1000 if ttl_ms > 0 else math.inf


def _set_key(app: Celery, key: str, value: str, ttl_s: int) -> None:
    with suppress(*TRANSIENT_BROKER_ERRORS), connect_to_broker(app) as redis:
        redis.set(key, value, ex=ttl_s)


def _get_values(redis: Any, prefix: str) -> list[str]:
    keys = sorted(set(redis.scan_iter(f"{prefix}*", count=1000)))
    return [value.decode() for value in (redis.mget(keys) if keys else []) if value]
