"""Resolving the values of `--policy` and `--threshold` to a policy."""

from pathlib import Path

from opticdisc.shared.decision.policy import (
    SHIPPED_POLICIES,
    Policy,
    PolicyError,
    load_policy,
)
from opticdisc.shared.paths import is_file
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import Store

CURRENT_POLICY_NAME = "current"


def format_versioned_name(policy: Policy) -> str:
    """Include the version: after an edit or retraining, several policies share a name."""
    return f"{policy.name}@{policy.version}"


def needs_store(name: str) -> bool:
    return name.lower() == CURRENT_POLICY_NAME or not (
        name.lower() in SHIPPED_POLICIES or is_file(Path(name))
    )


def find_policy(store: Store, name: str) -> Policy:
    """Return the current policy, a shipped one, a file's, or a stored one, in that order."""
    if not needs_store(name):
        return load_policy(name, load_settings().models_dir)
    if name.lower() == CURRENT_POLICY_NAME:
        return policies.get_active_policy(store)
    matches = {
        format_versioned_name(entry.policy): entry.policy
        for entry in policies.list_stored_policies(store)
        if name in (entry.policy.name, format_versioned_name(entry.policy))
    }
    if len(matches) > 1:
        raise PolicyError(
            f"Several stored policies have that name; give one of {', '.join(matches)}."
        )
    if not matches:
        raise PolicyError(
            f"There is no policy {name!r}. Give {', '.join(SHIPPED_POLICIES)}, the path of a "
            "TOML file, or a name from `opticdisc policy list`."
        )
    return matches.popitem()[1]


def apply_thresholds(store: Store, base_policy: Policy, assignments: list[str]) -> Policy:
    """Apply `assignments` such as "asm=0.9"; prefer a stored policy of the resulting version."""
    thresholds: dict[str, float | str] = {}
    for assignment in assignments:
        method, separator, value = (part.strip() for part in assignment.partition("="))
        if not (method and separator and value):
            raise PolicyError(f"--threshold {assignment!r}: write it as asm=0.9 or asm=high.")
        if method in thresholds:
            raise PolicyError(f"--threshold: {method!r} is given twice; remove one.")
        thresholds[method] = value
    new_policy = base_policy.replace_thresholds(thresholds)
    if new_policy.version == base_policy.version:
        return base_policy
    stored = (entry.policy for entry in policies.list_stored_policies(store))
    return next((policy for policy in stored if policy.version == new_policy.version), new_policy)
