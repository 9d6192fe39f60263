"""Repeating fusion from stored feature vectors, without reading images or running methods.

Each page of photographs is one short transaction, and a decision references its policy. So the
process can be killed at any moment, and the next run finds exactly the remaining photographs.
"""

from collections.abc import Callable

from opticdisc.orchestrator.rerun.batch_fusion import BatchFusion
from opticdisc.orchestrator.rerun.changes import DecisionChanges
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import bulk, policies
from opticdisc.shared.store.bulk import ALL_PHOTOGRAPHS, Selection
from opticdisc.shared.store.database import Store

# Pages are small, so that intake waits only hundredths of a second for a page's transaction.
_PAGE_SIZE = 5000


def apply_policy(
    store: Store,
    policy: Policy,
    selection: Selection = ALL_PHOTOGRAPHS,
    *,
    on_progress: Callable[[int], None] = lambda id_count: None,
) -> DecisionChanges:
    """Decide by `policy` wherever the cascade decided by another, and return what changed.

    Without a filter, `policy` also becomes the policy for new photographs. That is done first, so
    that no worker uses the old policy on a page that is already done.
    """
    becomes_current = selection == ALL_PHOTOGRAPHS
    policy_id = (policies.activate_policy if becomes_current else policies.register_policy)(
        store, policy
    )
    fusion = BatchFusion(store, policy)

    def fuse_page(ids: range) -> DecisionChanges:
        changes, has_conflict = DecisionChanges(), False
        for old, features in bulk.get_fusion_inputs(store, ids, selection, policy_id):
            new, is_changed = fusion.decide_batch(old, features)
            with store.write() as connection:
                if becomes_current and policies.lock_active_policy(store, connection) != policy_id:
                    raise OpticDiscError(
                        "Someone has just made another policy current, so this run stops. "
                        "See which with `opticdisc policy list`."
                    )
                is_replaced = bulk.replace_decisions(connection, old, new, policy_id, is_changed)
            changes += DecisionChanges.from_batches(old, new, is_replaced)
            has_conflict |= not is_replaced.all()
        # A worker or a grader changed some decisions meanwhile, so read the page again.
        return changes + fuse_page(ids) if has_conflict else changes

    total = DecisionChanges()
    for ids in bulk.list_id_ranges(store, _PAGE_SIZE):
        total += fuse_page(ids)
        on_progress(len(ids))
    return total
