"""What the last `run` recorded in its store, so that `merge` can check that it is complete."""

import json
from dataclasses import asdict, dataclass

from opticdisc.orchestrator.intake.shards import Shard
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Store

RUN_STATE_PROPERTY = "run_state"


@dataclass(frozen=True, kw_only=True)
class RunState:
    shard: Shard | None = None
    is_finished: bool = True
    # See `ShardFilter`.
    input_checksum: int = 0


def load_run_state(store: Store) -> RunState:
    values = json.loads(database.get_property(store, RUN_STATE_PROPERTY) or "{}")
    shard = values.pop("shard", None)
    return RunState(shard=Shard(**shard) if shard else None, **values)


def save_run_state(store: Store, state: RunState) -> None:
    database.set_property(store, RUN_STATE_PROPERTY, json.dumps(asdict(state)))
