"""Ingestion of a watched directory's files once they are complete. The directory is only read."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.incoming import WATCH, IncomingFile, collect_steps
from opticdisc.orchestrator.intake.intake import LOOKUP_BATCH_SIZE, MAX_TRANSACTION_BYTES, Intake
from opticdisc.orchestrator.intake.scanner import Scanner, Signature
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.broker.steps import BACKLOG, LIVE, MAX_LIVE_FILES, Step
from opticdisc.shared.errors import NotAPhotographError, OpticDiscError, StallError, UnreadableError
from opticdisc.shared.images import formats
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.paths import is_directory
from opticdisc.shared.store import erasure, files

# A file is read once its size and mtime have not changed for this long.
_DEBOUNCE_S = 0.9
# A file that seems incomplete is ingested after this long. It is read again if it changes later.
INCOMPLETE_TIMEOUT_S = 60.0
_RECHECK_INTERVAL_S = 2.0
# Older files go to the backlog, so that today's photographs are measured first.
_MAX_LIVE_AGE_S = 24 * 3600
_TIME_SLICE_S = 1.0
_MAX_TRANSACTION_FILES = 16


@dataclass(slots=True)
class _PendingFile:
    signature: Signature
    unchanged_since_s: float
    next_check_at_s: float


# By relative path.
type _Queue = OrderedDict[str, _PendingFile]


class Watcher:
    """The store records which files are known, so a restart neither misses nor repeats one."""

    def __init__(
        self,
        directory: Path,
        intake: Intake,
        publish_steps: Callable[[Sequence[Step]], object],
        clock: Callable[[], float] = time.time,
    ) -> None:
        if not is_directory(directory):
            raise OpticDiscError(
                f"There is no folder {directory} to watch. Make or mount it first."
            )
        self._root, self._intake = str(directory.resolve()), intake
        self._publish_steps, self._clock = publish_steps, clock
        self._queues: dict[int, _Queue] = {LIVE: OrderedDict(), BACKLOG: OrderedDict()}
        self._changed_files: dict[str, Signature] = {}
        self._scanner = Scanner(self._root, self._changed_files.__setitem__)
        self._was_mounted = False
        # By `time.monotonic`.
        self.advanced_at_s = 0.0

    def poll_directory(self) -> None:
        """Ingest the complete files. If the store is down this raises, and they stay queued."""
        self._check_root()
        if self._intake.resolver.reload_manifest():
            # The manifest may now name the patient of any file, so scan them all again.
            self._scanner = Scanner(self._root, self._changed_files.__setitem__)
        while True:
            self._scanner.poll_tree(self._clock())
            self._enqueue_changed_files()
            # Each priority gets its time slice, whichever of them has more to do.
            timed_out = [self._ingest_queue(priority) for priority in (LIVE, BACKLOG)]
            self.advanced_at_s = time.monotonic()
            if not (any(timed_out) or self._scanner.has_pending_scans):
                return

    def _check_root(self) -> None:
        try:
            os.scandir(f"{self._root}{os.sep}.").close()
        except OSError as error:
            raise StallError(f"the watched folder cannot be read ({error.strerror})") from None
        # An unmounted share leaves an empty directory, which looks like one without new files.
        if os.path.ismount(self._root):
            self._was_mounted = True
        elif self._was_mounted:
            raise StallError("the watched folder's share is no longer mounted")

    def _enqueue_changed_files(self) -> None:
        live, backlog = self._queues[LIVE], self._queues[BACKLOG]
        for paths in batched(list(self._changed_files), LOOKUP_BATCH_SIZE, strict=False):
            now_s = self._clock()
            for path in self._filter_unknown_paths(paths):
                if path not in live and path not in backlog:
                    signature = self._changed_files[path]
                    is_live = (
                        now_s - signature[1] / 1e9 < _MAX_LIVE_AGE_S and len(live) < MAX_LIVE_FILES
                    )
                    queue = live if is_live else backlog
                    queue[path] = _PendingFile(signature, now_s, now_s + _DEBOUNCE_S)
            for path in paths:
                del self._changed_files[path]

    def _filter_unknown_paths(self, paths: Sequence[str]) -> list[str]:
        """Return the paths of the files that are neither stored as they are nor erased."""
        entries = {}
        for path in paths:
            size_bytes, mtime_ns = self._changed_files[path]
            entry = FileEntry(
                root_directory=self._root, path=path, size_bytes=size_bytes, mtime_ns=mtime_ns
            )
            entries[entry.path_hash] = entry
        with self._intake.store.read() as connection:
            known_files = files.get_known_files(connection, entries)
            unknown = {
                erasure.hash_file_identity(path_hash, entry.size_bytes, entry.mtime_ns): entry.path
                for path_hash, entry in entries.items()
                if not self._intake.is_unchanged(entry, known_files.get(path_hash))
            }
            for digest in erasure.find_tombstones(connection, unknown) if unknown else ():
                del unknown[digest]
        return list(unknown.values())

    def _ingest_queue(self, priority: int) -> bool:
        """Return True if the time slice ended before every queued file was checked."""
        queue, deadline_s = self._queues[priority], time.monotonic() + _TIME_SLICE_S
        unchecked_count = len(queue)
        while unchecked_count and self._intake.has_capacity(priority):
            if time.monotonic() > deadline_s:
                return True
            batch: dict[str, IncomingFile] = {}
            size_bytes = 0
            while (
                unchecked_count
                and len(batch) < _MAX_TRANSACTION_FILES
                and size_bytes < MAX_TRANSACTION_BYTES
            ):
                path, unchecked_count = next(iter(queue)), unchecked_count - 1
                queue.move_to_end(path)
                if file := self._read_if_complete(path, queue):
                    batch[path] = file
                    size_bytes += len(file.data)
            results = self._intake.ingest_files(list(batch.values()), priority)
            for path, file in batch.items():
                if file.mtime_ns is None:
                    # The file is locked or forbidden. Its size and mtime will not show when that
                    # ends, so keep retrying.
                    queue[path].next_check_at_s = self._clock() + INCOMPLETE_TIMEOUT_S
                else:
                    del queue[path]
            if steps := collect_steps(results):
                self._publish_steps(steps)
        return False

    def _read_if_complete(self, path: str, queue: _Queue) -> IncomingFile | None:
        pending, now_s = queue[path], self._clock()
        if now_s < pending.next_check_at_s:
            return None
        entry = walker.stat_file(self._root, path)
        if entry.mtime_ns is None:
            # The file or its share is gone, perhaps too briefly for the scanner to notice.
            self._scanner.invalidate_file(path)
            del queue[path]
            return None
        signature = (entry.size_bytes, entry.mtime_ns)
        if signature != pending.signature:
            queue[path] = _PendingFile(signature, now_s, now_s + _DEBOUNCE_S)
            return None
        file = IncomingFile.from_entry(entry, WATCH)
        if now_s - pending.unchanged_since_s < INCOMPLETE_TIMEOUT_S:
            if (complete_file := _parse_if_complete(file)) is None:
                pending.next_check_at_s = now_s + _RECHECK_INTERVAL_S
                return None
            file = complete_file
        return file if walker.stat_file(self._root, path) == entry else None


def _parse_if_complete(file: IncomingFile) -> IncomingFile | None:
    """Return `file`, with its header if it has one, or None if it seems only partly written."""
    data = file.data
    try:
        header = read_header(data)
    except UnreadableError:
        return None
    except NotAPhotographError:
        # Too short to tell, if only a DICOM preamble has been written so far.
        return file if len(data) > 132 or not data.startswith(b"\0") else None
    return replace(file, header=header) if _is_fully_written(data) else None


def _is_fully_written(data: bytes) -> bool:
    if formats.detect_format(data) in ("JPEG", "PNG") or not data.endswith(bytes(512)):
        return True
    # Trailing zeros are a black border, and not an incomplete copy, only if the image has a similar
    # run of zeros earlier on.
    written = data.rstrip(b"\0")
    tail_bytes = len(data) - len(written)
    return tail_bytes < len(data) / 100 or bytes(tail_bytes // 2) in written
