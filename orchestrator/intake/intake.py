"""The one entry point into the store, for directories, the watcher, C-STORE and uploads."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta, timezone
from functools import cached_property
from pathlib import Path

from opticdisc.orchestrator.intake.incoming import (
    OUT_OF_MEMORY_REASON,
    RUN,
    SUBMIT,
    WATCH,
    IncomingFile,
    IngestResult,
)
from opticdisc.orchestrator.intake.ingest_transaction import IngestTransaction, add_cup
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.parsed_file import ParsedFile, hash_text
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.broker.steps import LIVE, Step
from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import database, job_queue
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.files import KnownFile
from opticdisc.shared.store.photographs import METADATA_FIELDS
from opticdisc.shared.store.segmentations import NewCup

# The number of files that one query looks up.
LOOKUP_BATCH_SIZE = 500
# One transaction stores about this much, or one larger file.
MAX_TRANSACTION_BYTES = 16 * 2**20

_UTC_OFFSET_PROPERTY = "utc offset of undated visits"
_ZERO_PADDING = bytes(64)
# Measuring the backlog reads all of it, so the result is cached while this much capacity remains.
_MIN_SPARE_PHOTOGRAPHS, _MIN_SPARE_BYTES, _CAPACITY_CACHE_S = 1000, 2**30, 1.0


class Intake:
    def __init__(
        self, store: Store, settings: Settings, resolver: MetadataResolver | None = None
    ) -> None:
        self.store, self.settings, self.resolver = store, settings, resolver or MetadataResolver()
        self._capacity_cached_until_s: dict[int, float] = {}
        if self.resolver.options:
            # The review page resolves the metadata of uploads with the same options.
            database.set_property(
                store, database.METADATA_SOURCES, json.dumps(self.resolver.options)
            )

    @cached_property
    def _time_zone(self) -> timezone:
        """The store's first UTC offset, so that a change of `TZ` splits no undated visit."""
        if not (offset_s := database.get_property(self.store, _UTC_OFFSET_PROPERTY)):
            offset_s = str(time.localtime().tm_gmtoff)
            database.set_property(self.store, _UTC_OFFSET_PROPERTY, offset_s)
        return timezone(timedelta(seconds=int(offset_s)))

    def get_remaining_capacity(self, priority: int) -> tuple[int, int]:
        """Return how many more photographs, and bytes, the backlog accepts at this priority."""
        backlog = job_queue.get_backlog(self.store)
        limit_bytes = self.settings.backlog_limit_bytes
        limit_count = self.settings.backlog_limit_photographs
        if priority == LIVE:
            return limit_count, limit_bytes - backlog.size_bytes
        return limit_count - backlog.photograph_count, limit_bytes // 2 - backlog.size_bytes

    def has_capacity(self, priority: int) -> bool:
        if time.monotonic() < self._capacity_cached_until_s.get(priority, 0):
            return True
        photograph_count, size_bytes = self.get_remaining_capacity(priority)
        if photograph_count >= _MIN_SPARE_PHOTOGRAPHS and size_bytes >= _MIN_SPARE_BYTES:
            self._capacity_cached_until_s[priority] = time.monotonic() + _CAPACITY_CACHE_S
        return min(photograph_count, size_bytes) > 0

    def ingest_files(
        self, incoming_files: Sequence[IncomingFile], priority: int = LIVE
    ) -> list[IngestResult]:
        """Store the files in one transaction, which is committed when this returns."""
        parsed_files = [self._parse_file(file) for file in incoming_files]
        if not parsed_files:
            return []
        with self.store.write() as connection:
            transaction = IngestTransaction(connection, priority)
            return [transaction.ingest_file(file) for file in parsed_files]

    def supply_cups(self, cups: Mapping[int, NewCup], priority: int) -> list[Step]:
        """Store cups by photograph id, and return the fusion steps that are now ready."""
        with self.store.write() as connection:
            steps = [
                add_cup(connection, photograph_id, cup, priority)
                for photograph_id, cup in cups.items()
            ]
            job_queue.enqueue_jobs(connection, steps)
        with self.store.read() as connection:
            return job_queue.list_ready_fusion_jobs(connection, cups)

    def is_unchanged(self, entry: FileEntry, row: KnownFile | None) -> bool:
        """Whether the store has this file as it is now, judged without reading the file."""
        if row is None or entry.read_error:
            return False
        if (row.size_bytes, row.mtime_ns) != (entry.size_bytes, entry.mtime_ns):
            return False
        # A file keeps its patient when the manifest is omitted. One that was rejected because of
        # the manifest is then ingested again.
        has_resolver = self.resolver.options is not None
        metadata_hash = self.hash_metadata(entry.path, entry.root_directory) if has_resolver else ""
        return metadata_hash == row.metadata_hash or not (metadata_hash or row.status)

    def hash_metadata(self, path: str, directory: str | None) -> str:
        """Return a hash of a file's metadata from the manifest and pattern; empty if none."""
        try:
            resolved = self._fill_header(Header(), path, directory)
        except UnreadableError as error:
            return hash_text(f"{error}{error.header or ''}")
        # The hash is stored, so renaming or adding a field of Header invalidates every file's row.
        # Stored hashes were computed with this field named `taken_on`.
        text = repr(resolved).replace(", acquisition_date=", ", taken_on=", 1)
        return "" if resolved == Header() else hash_text(text + resolved.format_acquisition())

    def _fill_header(self, header: Header, path: str, directory: str | None) -> Header:
        return self.resolver.fill_header(header, path, Path(directory) if directory else None)

    def _get_sources(self, path: str, original: Header, resolved: Header) -> dict[str, str]:
        """Return the source of each value that the file's own header lacks."""
        return {
            name: self.resolver.get_source(name, value, path)
            for name in METADATA_FIELDS
            if (value := getattr(resolved, name)) != getattr(original, name)
        }

    def _parse_file(self, file: IncomingFile) -> ParsedFile:
        directory = file.origin if file.source in (RUN, SUBMIT, WATCH) else None
        data = file.data
        parsed = ParsedFile(
            incoming=file,
            sha256="" if file.read_error else hashlib.sha256(data).hexdigest(),
            metadata_hash=self.hash_metadata(file.path, directory),
            header=Header(),
            time_zone=self._time_zone,
            written_bytes=len(data.rstrip(b"\0")) if data.endswith(_ZERO_PADDING) else None,
        )
        try:
            if file.read_error:
                raise UnreadableError(file.read_error)
            parsed = replace(parsed, header=file.header or read_header(data))
            resolved = self._fill_header(parsed.header, file.path, directory)
            sources = self._get_sources(file.path, parsed.header, resolved)
            return replace(parsed, header=resolved, sources=sources)
        except (UnreadableError, NotAPhotographError) as error:
            status = SKIPPED if isinstance(error, NotAPhotographError) else FAILED
            reason, header = str(error), error.header or parsed.header
        except MemoryError:
            if directory is None:
                # A sender that gets an error keeps its file and sends it again.
                raise
            status, reason, header = FAILED, OUT_OF_MEMORY_REASON, parsed.header
            # Without an mtime the file counts as changed, so it is retried.
            parsed = replace(parsed, incoming=replace(file, mtime_ns=None))
        except Exception as error:  # No file may stop the batch.
            status, header = FAILED, parsed.header
            reason = f"its header cannot be read ({get_error_name(error)}); export it again"
        # Resolve the patient of a rejected file too, for the retake list and for `forget`.
        try:
            header = self._fill_header(header, file.path, directory)
        except UnreadableError as error:
            header = error.header or header
        return replace(parsed, header=header, status=status, reason=reason)
