"""Detection of new and changed files in a large tree, cheaply and without file events.

A network share sends no events, so directories are polled: recently changed (active) ones at every
poll, and the whole tree by a slow sweep, which also finds a file that was rewritten in place.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from operator import attrgetter

from opticdisc.orchestrator.intake.walker import Directory, FileEntry, traverse

log = logging.getLogger(__name__)

# A file's size and mtime_ns.
type Signature = tuple[int, int]

SWEEP_INTERVAL_S = 240.0
_ACTIVE_DURATION_S = 24 * 3600.0
_MAX_ACTIVE_DIRECTORIES = 500
# Sweeps stat this many names a second, about 0.5% of a core, or more to meet their interval.
_NAMES_PER_S = 1000
_TIME_SLICE_S = 0.5
# A share may round a directory's mtime to 2 s, and so hide a second change behind the first.
_MTIME_RESOLUTION_S = 2.5
# Listing a name costs about 0.6 microseconds, so this keeps a huge, busy directory to 3% of a core.
_LISTING_INTERVAL_S_PER_NAME = 2e-5
# rsync, browsers and file servers write incomplete files under such names, or under hidden ones.
_TEMPORARY_SUFFIXES = (".part", ".partial", ".filepart", ".crdownload", ".tmp")


@dataclass(kw_only=True, slots=True, eq=False)
class _WatchedDirectory(Directory):
    # When it, or a descendant, last changed.
    active_at_s: float = 0.0
    mtime_ns: int | None = None
    changed_at_s: float = 0.0
    listed_at_s: float = 0.0
    # The state of each name at the last scan. None if the name is ignored.
    entries: dict[str, Signature | _WatchedDirectory | None] = field(default_factory=dict)

    def read_mtime_ns(self) -> int | None:
        try:
            return os.stat(self.full_path).st_mtime_ns  # noqa: PTH116 (a third of the cost)
        except OSError:
            return None


class Scanner:
    """Calls `on_change(path, signature)` for each file when it is first seen or has changed."""

    def __init__(self, root: str, on_change: Callable[[str, Signature], None]) -> None:
        """`root` is a resolved path."""
        self._on_change = on_change
        self._root = _WatchedDirectory(root=root, real_path=root)
        self._active = {"": self._root}
        self._full_sweep = self._scan(self._root, recursive=True)
        self._active_sweep = self._sweep_active_directories()
        self._swept_name_count = self._tree_name_count = 0
        # The unfinished scans of changed directories.
        self._pending_scans: list[Iterator[int]] = []
        self._unreadable_paths: set[str] = set()
        self._polled_at_s = time.time()
        self._is_initial_sweep = True

    @property
    def has_pending_scans(self) -> bool:
        return bool(self._pending_scans) or self._is_initial_sweep

    def poll_tree(self, now_s: float) -> None:
        elapsed_s, self._polled_at_s = max(now_s - self._polled_at_s, 0), now_s
        if self._root.listed_at_s:
            self._poll_active_directories(now_s)
        while self._pending_scans and _advance_scan(self._pending_scans[-1], math.inf)[1]:
            self._pending_scans.pop()
        budget = math.inf
        if not self._is_initial_sweep:
            budget = elapsed_s * max(_NAMES_PER_S / 4, self._tree_name_count / SWEEP_INTERVAL_S)
            if _advance_scan(self._active_sweep, elapsed_s * _NAMES_PER_S)[1]:
                self._active_sweep = self._sweep_active_directories()
        cost, is_done = _advance_scan(self._full_sweep, budget, _TIME_SLICE_S * max(1, elapsed_s))
        self._swept_name_count += cost
        if is_done:
            self._tree_name_count, self._swept_name_count = self._swept_name_count, 0
            self._full_sweep, self._is_initial_sweep = self._scan(self._root, recursive=True), False

    def invalidate_file(self, path: str) -> None:
        """Make the next sweep that finds this file report it, whether or not it has changed."""
        *parent_names, name = path.split("/")
        directory = self._root
        for parent_name in parent_names:
            if not isinstance(child := directory.entries.get(parent_name), _WatchedDirectory):
                return
            directory = child
        if isinstance(directory.entries.get(name), tuple):
            directory.entries[name] = None

    def _poll_active_directories(self, now_s: float) -> None:
        if len(self._active) > _MAX_ACTIVE_DIRECTORIES:
            by_activity = attrgetter("active_at_s")
            latest = nlargest(_MAX_ACTIVE_DIRECTORIES, self._active.values(), by_activity)
            self._active = {directory.path: directory for directory in (self._root, *latest)}
        for directory in list(self._active.values()):
            if directory.parent and now_s - directory.active_at_s > _ACTIVE_DURATION_S:
                del self._active[directory.path]
            elif self._may_have_changed(directory, now_s):
                only_new = len(directory.entries) > _NAMES_PER_S
                self._pending_scans.append(self._scan(directory, only_new=only_new))

    def _may_have_changed(self, directory: _WatchedDirectory, now_s: float) -> bool:
        if (mtime_ns := directory.read_mtime_ns()) is None:
            if directory.parent:
                del self._active[directory.path]
            return False
        if mtime_ns != directory.mtime_ns:
            directory.mtime_ns, directory.changed_at_s = mtime_ns, now_s
        return (
            now_s - directory.listed_at_s >= len(directory.entries) * _LISTING_INTERVAL_S_PER_NAME
            and directory.listed_at_s < directory.changed_at_s + _MTIME_RESOLUTION_S
        )

    def _sweep_active_directories(self) -> Iterator[int]:
        """A directory's mtime does not show a rewritten file, and on some shares never changes."""
        for directory in list(self._active.values()):
            yield from self._scan(directory)

    def _scan(
        self, directory: _WatchedDirectory, *, only_new: bool = False, recursive: bool = False
    ) -> Iterator[int]:
        """Yield the cost of each step, in names. New subdirectories are always entered."""
        children = self._scan_children(directory, only_new=only_new, recursive=recursive)
        return traverse(children, partial(self._scan_children, only_new=False, recursive=True))

    def _scan_children(
        self, directory: _WatchedDirectory, *, only_new: bool, recursive: bool
    ) -> Iterator[int | Directory]:
        directory.listed_at_s = self._polled_at_s
        try:
            names = directory.list_names()
            self._unreadable_paths.discard(directory.path)
        except OSError as error:
            names = []
            self._warn_unreadable(directory.path, error)
        yield 3
        entries = directory.entries
        new_names = [name for name in names if name not in entries]
        if len(entries) + len(new_names) > len(names):
            for deleted_name in entries.keys() - names:
                del entries[deleted_name]
        # Record the names now, so that another scan of this directory does not treat them as new.
        entries.update(dict.fromkeys(new_names))
        for name in sorted(new_names) if only_new or len(new_names) == len(names) else names:
            previous = entries.get(name)
            entries[name] = current = self._scan_child(directory, name)
            yield 1
            if isinstance(current, Directory) and (recursive or current is not previous):
                yield current

    def _scan_child(
        self, directory: _WatchedDirectory, name: str
    ) -> Signature | _WatchedDirectory | None:
        if name.startswith(".") or name.endswith(_TEMPORARY_SUFFIXES):
            return None
        try:
            child = directory.stat_child(name)
        except OSError as error:
            self._warn_unreadable(directory.path + name, error)
            return None
        previous = directory.entries.get(name)
        if isinstance(previous, Directory) and isinstance(child, Directory):
            if previous.path not in self._active and previous.read_mtime_ns() != previous.mtime_ns:
                self._activate(previous, self._polled_at_s)
            return previous
        if isinstance(child, Directory):
            child.mtime_ns = child.read_mtime_ns()
            mtime_s = (child.mtime_ns or 0) / 1e9
            if self._polled_at_s - mtime_s < _MTIME_RESOLUTION_S:
                child.changed_at_s = self._polled_at_s
            self._activate(child, mtime_s)
            return child
        if not isinstance(child, FileEntry) or child.mtime_ns is None:
            return None
        signature = (child.size_bytes, child.mtime_ns)
        if signature != previous:
            self._activate(directory, child.mtime_ns / 1e9)
            self._on_change(child.path, signature)
        return signature

    def _warn_unreadable(self, path: str, error: OSError) -> None:
        is_deleted = path and isinstance(error, FileNotFoundError)
        if not is_deleted and path not in self._unreadable_paths:
            kind = "a folder" if path.endswith("/") else "a file"
            subject = f"{kind} in the watched one" if path else "the watched folder"
            log.warning("%s cannot be read: %s", subject, error.strerror)
            self._unreadable_paths.add(path)

    def _activate(self, directory: _WatchedDirectory | None, mtime_s: float) -> None:
        """Ancestors are activated too: the next patient's directory appears beside the last."""
        now_s = self._polled_at_s
        # Only the initial sweep finds changes that did not just happen.
        active_at_s = min(mtime_s, now_s) if self._is_initial_sweep else now_s
        while directory and now_s - active_at_s < _ACTIVE_DURATION_S:
            directory.active_at_s = max(directory.active_at_s, active_at_s)
            self._active[directory.path] = directory
            directory = directory.parent


def _advance_scan(
    scan: Iterator[int], budget: float, timeout_s: float = _TIME_SLICE_S
) -> tuple[int, bool]:
    """Run `scan` until `budget` or `timeout_s` is used. Return the cost, and whether it ended."""
    total_cost, deadline_s = 0, time.monotonic() + timeout_s
    for cost in scan:
        total_cost += cost
        if total_cost >= budget or time.monotonic() > deadline_s:
            return total_cost, False
    return total_cost, True
