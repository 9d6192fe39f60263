"""An incoming file from any source, and the result of its ingestion."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opticdisc.orchestrator.intake.walker import FileEntry, describe_open_error
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.errors import OUT_OF_MEMORY
from opticdisc.shared.header import Header
from opticdisc.shared.images.formats import MAX_FILE_BYTES, TOO_LARGE_MESSAGE
from opticdisc.shared.store.segmentations import NewCup

RUN, SUBMIT, WATCH, DICOM, UPLOAD = SOURCES = ("run", "submit", "watch", "dicom", "upload")

OUT_OF_MEMORY_REASON = f"{OUT_OF_MEMORY} while reading it; free some and give the file again"

# PostgreSQL cannot index a value over 2,704 bytes, and its error would be mistaken for an outage.
_MAX_NAME_BYTES = 2000


@dataclass(frozen=True, kw_only=True)
class IncomingFile:
    source: str
    # The input directory, the calling AE title, or the uploader.
    origin: str
    path: str
    # The key of its row: a file with the same key replaces the row, or changes nothing.
    path_hash: str
    data: bytes = b""
    size_bytes: int = 0
    mtime_ns: int | None = None
    # Why `data` is empty, if the file could not be read.
    read_error: str = ""
    cup: NewCup | None = None
    # The header of `data`, if it has been read already.
    header: Header | None = None
    # For an upload, the user in whose list of uploads it appears.
    owner: str | None = None

    @classmethod
    def from_bytes(cls, data: bytes, *, source: str, origin: str, path: str) -> IncomingFile:
        """For a file that is not on disk. Sending an identical one again adds no row."""
        origin, path = to_storable_text(origin), to_storable_text(path)
        path_hash = hashlib.sha256(f"{source}\n{origin}\n{path}\n".encode())
        path_hash.update(data)
        is_too_large = len(data) > MAX_FILE_BYTES
        return cls(
            source=source,
            origin=origin,
            path=path,
            path_hash=path_hash.hexdigest()[:32],
            data=b"" if is_too_large else data,
            size_bytes=len(data),
            read_error=TOO_LARGE_MESSAGE if is_too_large else "",
        )

    @classmethod
    def from_entry(cls, entry: FileEntry, source: str, cup: NewCup | None = None) -> IncomingFile:
        data, read_error, mtime_ns = b"", entry.read_error, entry.mtime_ns
        if entry.size_bytes > MAX_FILE_BYTES:
            read_error = TOO_LARGE_MESSAGE
        elif not read_error:
            try:
                data = Path(entry.full_path).read_bytes()
            except OSError as error:
                # Without an mtime the file counts as changed, so it is retried.
                read_error, mtime_ns = describe_open_error(error), None
            except MemoryError:
                read_error, mtime_ns = OUT_OF_MEMORY_REASON, None
        return cls(
            source=source,
            origin=to_storable_text(entry.root_directory),
            path=to_storable_text(entry.path),
            path_hash=entry.path_hash,
            data=data,
            size_bytes=entry.size_bytes,
            mtime_ns=mtime_ns,
            read_error=read_error,
            cup=cup,
        )


@dataclass(frozen=True, kw_only=True)
class IngestResult:
    # None for a file that `forget` has erased; nothing of it is stored.
    file_id: int | None
    # Track a file by `file_id`: a re-export's photograph is merged into the first one.
    photograph_id: int | None = None
    # `failed` or `skipped`, with the cause, if the file was rejected. Otherwise empty.
    status: str = ""
    reason: str = ""
    # The steps that are now ready. The caller publishes them after the commit.
    steps: tuple[Step, ...] = ()


def collect_steps(results: Iterable[IngestResult]) -> list[Step]:
    return [step for result in results for step in result.steps]


def to_storable_text(name: str) -> str:
    """Escape what SQL text cannot contain, and keep only the end of a name that is too long."""
    text = os.fsencode(name).decode(errors="backslashreplace").replace("\0", "\\x00")
    if len(encoded := text.encode()) <= _MAX_NAME_BYTES:
        return text
    return "..." + encoded[3 - _MAX_NAME_BYTES :].decode(errors="ignore")
