"""Ingestion of the files and directories that `run` and `submit` are given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.cup_directory import CupDirectory
from opticdisc.orchestrator.intake.incoming import (
    RUN,
    IncomingFile,
    collect_steps,
    to_storable_text,
)
from opticdisc.orchestrator.intake.intake import LOOKUP_BATCH_SIZE, MAX_TRANSACTION_BYTES, Intake
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import files, patients
from opticdisc.shared.store.files import KnownFile


@dataclass(frozen=True, kw_only=True)
class IngestBatch:
    """Files that are now in the store."""

    file_ids: list[int]
    # These count only what was newly stored.
    new_file_count: int = 0
    new_bytes: int = 0
    steps: list[Step] = field(default_factory=list)
    # The files that were left to other shards.
    unselected_count: int = 0


class DirectoryIntake:
    """Reads only what is new or has changed, and keeps a few files in memory at a time."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        listed_paths: Sequence[Path] = (),
        cups_directory: Path | None = None,
        excluded_paths: Collection[Path] = (),
    ) -> None:
        self.paths = walker.resolve_input_paths(paths, listed_paths)
        # The number of files that were skipped because `forget` had erased them.
        self.erased_file_count = 0
        self._excluded_paths = [*excluded_paths, *filter(None, [cups_directory])]
        self.file_count = sum(1 for _ in self._walk_files())
        if not self.file_count:
            names = ", ".join(map(str, [*paths, *listed_paths]))
            raise OpticDiscError(f"There are no files in {names}. Give a folder of photographs.")
        if cups_directory and cups_directory.resolve() in self.paths:
            raise OpticDiscError(
                "--cups names the folder of photographs itself. Put the masks in one of their own."
            )
        self.cups = CupDirectory(cups_directory, self._walk_files()) if cups_directory else None

    def ingest_batches(
        self,
        intake: Intake,
        source: str,
        priority: int,
        batch_size: int,
        select_file: Callable[[FileEntry], bool] = lambda entry: True,
    ) -> Iterator[IngestBatch]:
        """Commit up to `batch_size` files for each item that is yielded."""
        self._delete_directory_errors(intake)
        for entries in batched(self._walk_files(), LOOKUP_BATCH_SIZE, strict=False):
            entries_by_hash = {entry.path_hash: entry for entry in entries}
            with intake.store.read() as connection:
                rows = files.get_known_files(
                    connection, entries_by_hash, with_cups=self.cups is not None
                )
            unchanged, changed = [], []
            for path_hash, entry in entries_by_hash.items():
                row = rows.get(path_hash)
                # A stored file stays selected, so that a correction of its patient reaches it.
                if not (select_file(entry) or row):
                    continue
                if row and intake.is_unchanged(entry, row) and not _must_reread(source, entry, row):
                    unchanged.append((entry, row))
                else:
                    changed.append(entry)
            if unselected_count := len(entries_by_hash) - len(unchanged) - len(changed):
                yield IngestBatch(file_ids=[], unselected_count=unselected_count)
            if unchanged:
                steps = self._supply_late_cups(intake, unchanged, priority)
                yield IngestBatch(file_ids=[row.id for _, row in unchanged], steps=steps)
            for batch in _split_into_transactions(changed, batch_size):
                yield self._ingest_entries(intake, batch, source, priority)

    def _walk_files(self) -> Iterator[FileEntry]:
        return walker.walk_files(self.paths, self._excluded_paths)

    def _delete_directory_errors(self, intake: Intake) -> None:
        """Delete the rows of unreadable directories. The walk adds those that still are."""
        with intake.store.read() as connection:
            rows = files.list_unreadable_directories(connection)
        for row in rows:
            if any(Path(row.origin, row.path).is_relative_to(path) for path in self.paths):
                with intake.store.write() as connection:
                    files.delete_file(connection, row.id)
                    patients.delete_unreferenced_eyes(connection, [row.eye_id])

    def _ingest_entries(
        self, intake: Intake, entries: list[FileEntry], source: str, priority: int
    ) -> IngestBatch:
        incoming_files = [
            IncomingFile.from_entry(entry, source, self.cups.load_cup(entry) if self.cups else None)
            for entry in entries
        ]
        results = intake.ingest_files(incoming_files, priority)
        file_ids = [result.file_id for result in results if result.file_id]
        self.erased_file_count += len(results) - len(file_ids)
        return IngestBatch(
            file_ids=file_ids,
            new_file_count=len(file_ids),
            new_bytes=sum(len(file.data) for file in incoming_files),
            steps=collect_steps(results),
        )

    def _supply_late_cups(
        self, intake: Intake, unchanged: list[tuple[FileEntry, KnownFile]], priority: int
    ) -> list[Step]:
        if self.cups is None:
            return []
        cups = {
            row.photograph_id: cup
            for entry, row in reversed(unchanged)
            if row.photograph_id and not (row.is_duplicate and row.cup_sha256)
            if (cup := self.cups.load_cup(entry, known_sha256=row.cup_sha256))
        }
        return intake.supply_cups(cups, priority) if cups else []


def _must_reread(source: str, entry: FileEntry, row: KnownFile) -> bool:
    """Submitting a file again retries its failure. `run` also records another input directory."""
    return row.failed_without_bytes or (
        source == RUN and row.origin != to_storable_text(entry.root_directory)
    )


def _split_into_transactions(
    entries: list[FileEntry], batch_size: int
) -> Iterator[list[FileEntry]]:
    batch: list[FileEntry] = []
    for entry in entries:
        batch.append(entry)
        size_bytes = sum(member.size_bytes for member in batch)
        if len(batch) == batch_size or size_bytes >= MAX_TRANSACTION_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
