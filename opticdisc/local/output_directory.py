"""The lock and the data version of an output directory.

A command locks the directory while it works. The directory records the store's data version at its
last complete export, so the next command can detect that it is stale.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from opticdisc.shared.paths import path_exists
from opticdisc.shared.store import patients
from opticdisc.shared.store.database import Store, get_run_store_url, open_store

STORE_FILE = "opticdisc.db"
_LOCK_FILE, _VERSION_FILE = ".opticdisc-lock", ".opticdisc-written"
_POLL_INTERVAL_S = 0.25


def open_directory_store(directory: Path, *, create: bool = False) -> Store:
    """Open the store of an output directory, and upgrade it if necessary."""
    return open_store(get_run_store_url(directory), create=create, upgrade=True)


@contextmanager
def lock_directories(
    *directories: Path, is_cancelled: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Lock `directories`, waiting for other commands. A process that dies releases its locks."""
    with ExitStack() as stack:
        # A fixed order prevents a deadlock between two commands.
        for directory in sorted({directory.resolve() for directory in directories}):
            lock, has_notified = FileLock(directory / _LOCK_FILE), False
            while not lock.is_locked:
                try:
                    stack.enter_context(lock.acquire(timeout=_POLL_INTERVAL_S))
                except Timeout:
                    if is_cancelled():
                        raise InterruptedError from None
                    if not has_notified:
                        print("Waiting for another command that uses the folder.", file=sys.stderr)
                    has_notified = True
        yield


def is_up_to_date(store: Store, directory: Path) -> bool:
    with suppress(FileNotFoundError):
        is_same_version = (directory / _VERSION_FILE).read_bytes() == patients.get_store_revision(
            store
        ).encode()
        return is_same_version and path_exists(directory / "results.csv")
    return False


def mark_stale(directory: Path) -> None:
    (directory / _VERSION_FILE).unlink(missing_ok=True)


@contextmanager
def record_data_version(store: Store, directory: Path) -> Iterator[None]:
    """Mark `directory` stale during the block, and up to date if the block succeeds."""
    mark_stale(directory)
    # Read first, so that a decision made during the export leaves the directory stale.
    data_version = patients.get_store_revision(store)
    yield
    (directory / _VERSION_FILE).write_bytes(data_version.encode())
