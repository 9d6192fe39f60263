"""Advisory locks on open photographs, so that graders are assigned different ones.

An open page renews its lock every few seconds, so locks need not be persisted.
"""

import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from opticdisc.orchestrator.web.session_manager import CurrentUser, Role

# Four of a page's renewals may be lost before another grader is assigned its photograph.
LOCK_TTL_S = 25


class _LockKey(NamedTuple):
    photograph_id: int
    # The session, so that two browsers with one name are still two graders.
    holder: str
    # Identifies a browser tab. Empty until the page of the assigned photograph has loaded.
    tab: str


class _ReviewLock(NamedTuple):
    person: str
    expires_at_s: float


class ReviewLocks:
    def __init__(self) -> None:
        self._locks: dict[_LockKey, _ReviewLock] = {}
        self._mutex = threading.RLock()

    def acquire_first_unlocked(
        self, user: CurrentUser, photograph_ids: Iterable[int]
    ) -> int | None:
        with self._mutex:
            locked_by_others = self.get_other_holders(user)
            photograph_id = next(
                (id_ for id_ in photograph_ids if id_ not in locked_by_others), None
            )
            if photograph_id is not None:
                self.acquire_lock(user, photograph_id)
            return photograph_id

    def acquire_lock(self, user: CurrentUser, photograph_id: int, tab: str = "") -> None:
        if not user.has_role(Role.GRADER):
            return
        holder = _get_holder(user)
        with self._mutex:
            # The page has now loaded, or its grader has moved on without waiting for it.
            self._locks = {
                key: lock
                for key, lock in self._locks.items()
                if key.tab or key.holder != holder or (tab and key.photograph_id != photograph_id)
            }
            lock = _ReviewLock(user.person or "Another grader", time.monotonic() + LOCK_TTL_S)
            self._locks[_LockKey(photograph_id, holder, tab)] = lock

    def release_lock(self, user: CurrentUser, photograph_id: int, tab: str) -> None:
        with self._mutex:
            self._locks.pop(_LockKey(photograph_id, _get_holder(user), tab), None)

    def get_other_holders(self, user: CurrentUser) -> dict[int, str]:
        """Return the names of other users who hold locks, by photograph id."""
        with self._mutex:
            now_s, own_holder = time.monotonic(), _get_holder(user)
            self._locks = {
                key: lock for key, lock in self._locks.items() if lock.expires_at_s > now_s
            }
            return {
                key.photograph_id: lock.person
                for key, lock in self._locks.items()
                if key.holder != own_holder
            }


def _get_holder(user: CurrentUser) -> str:
    return user.login or user.person
