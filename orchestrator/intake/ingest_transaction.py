"""Matches a file to its photograph, and handles the file that had its path before."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.intake.incoming import (
    DICOM,
    RUN,
    SUBMIT,
    UPLOAD,
    IncomingFile,
    IngestResult,
)
from opticdisc.orchestrator.intake.parsed_file import ParsedFile
from opticdisc.shared.broker.steps import FUSION, PREPARE, Step
from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.header import Header
from opticdisc.shared.paths import path_exists
from opticdisc.shared.store import (
    aliases,
    decisions,
    erasure,
    files,
    header_updates,
    job_queue,
    outbox,
    patients,
    photographs,
    segmentations,
)
from opticdisc.shared.store.database import Connection
from opticdisc.shared.store.files import FileOwner, NewFile, StoredFile
from opticdisc.shared.store.photographs import (
    HEADER,
    METADATA_FIELDS,
    PERSON,
    FileMetadata,
    MetadataAssertion,
)
from opticdisc.shared.store.segmentations import NewCup


class IngestTransaction:
    """The writes of one intake transaction."""

    def __init__(self, connection: Connection, priority: int) -> None:
        self.connection, self.priority = connection, priority
        # Ingestion is serialised, so that two copies of one photograph cannot both be the first.
        patients.lock_patient_assignment(connection)
        self._has_tombstones = erasure.has_tombstones(connection)

    def ingest_file(self, file: ParsedFile) -> IngestResult:
        result = self._match_and_store(file)
        if result.file_id and file.incoming.owner is not None:
            files.add_upload(self.connection, result.file_id, file.incoming.owner)
            if not result.status:
                for file_id in files.list_superseded_failures(self.connection, result.file_id):
                    files.delete_failed_file(self.connection, file_id)
        return result

    def _match_and_store(self, file: ParsedFile) -> IngestResult:
        previous = files.find_by_path_hash(self.connection, file.incoming.path_hash)
        if not _has_same_content(previous, file):
            if self._has_tombstones and erasure.find_tombstones(
                self.connection, file.tombstone_digests
            ):
                self._release_path(previous, file)
                return IngestResult(file_id=None)
            if displaced_row := None if file.status else self._find_displaced_row(file, previous):
                self._release_path(previous, file)
                previous = displaced_row
        if file.status:
            file_id = self._store_file(file, None, previous)
            return IngestResult(file_id=file_id, status=file.status, reason=file.reason)

        steps: list[Step] = []
        if previous and previous.photograph_id and _has_same_content(previous, file):
            if file.incoming.source == DICOM:
                self._restore_header(file, previous.photograph_id)
            if file.metadata_hash in ("", previous.metadata_hash):
                photograph_id, file = (
                    previous.photograph_id,
                    replace(file, metadata_hash=previous.metadata_hash),
                )
            else:
                photograph_id = self._update_metadata(file, previous.id, previous.photograph_id)
                previous = previous._replace(photograph_id=photograph_id)
        elif known_id := self._find_known_photograph(file):
            photograph_id = known_id
            previous = previous or self._find_moved_row(file.incoming, photograph_id)
        elif partial_id := self._find_partial_copy(file, previous):
            photograph_id = partial_id
            photographs.replace_file_metadata(
                self.connection, photograph_id, self._build_description(file)
            )
            steps += self._reprocess_photograph(file, photograph_id)
        else:
            photograph_id = self._add_photograph(file)
            steps.append(Step(photograph_id=photograph_id, name=PREPARE, priority=self.priority))
        if not steps and photographs.has_failed_without_original(self.connection, photograph_id):
            steps += self._reprocess_photograph(file, photograph_id)
        if file.incoming.cup and not self._has_cup_of_another_file(photograph_id, previous):
            fusion_step = add_cup(self.connection, photograph_id, file.incoming.cup, self.priority)
            steps = steps or [fusion_step]
        job_queue.enqueue_jobs(self.connection, steps)
        file_id = self._store_file(file, photograph_id, previous)
        return IngestResult(file_id=file_id, photograph_id=photograph_id, steps=tuple(steps))

    def _restore_header(self, file: ParsedFile, photograph_id: int) -> None:
        """A PACS that reverts its own correction sends the earlier bytes again."""
        rows = files.list_photograph_files(self.connection, photograph_id)
        others = [row for row in rows if row.sha256 != file.sha256]
        if others and max(others, key=lambda row: row.id).origin == file.incoming.origin:
            header_updates.apply_header(
                self.connection, photograph_id, self._build_description(file)
            )

    def _find_known_photograph(self, file: ParsedFile) -> int | None:
        """An upload lacks its directory, so it may have less metadata than its copy on disk."""
        known_id = photographs.find_by_identity(self.connection, file.identity)
        if known_id or file.incoming.source != UPLOAD:
            return known_id
        names = ("patient_id", "eye", "acquisition_date")
        metadata = {name: value for name in names if (value := getattr(file.header, name))}
        return files.find_unique_photograph(self.connection, file.sha256, metadata)

    def _build_description(self, file: ParsedFile) -> FileMetadata:
        header = file.header
        if self._has_tombstones:
            header = erasure.remove_erased_patient(self.connection, file.sha256, header)
        metadata = {name: value for name in METADATA_FIELDS if (value := getattr(header, name))}
        if header.patient_id:
            metadata["patient_id"] = patients.register_patient(
                self.connection, header.patient_id, file.issuer
            )
        values_by_source: dict[str, dict[str, Any]] = {}
        for name, value in metadata.items():
            values_by_source.setdefault(file.sources.get(name, HEADER), {})[name] = value
        assertions = [
            MetadataAssertion(source, file.incoming.origin if source == PERSON else "", **values)
            for source, values in values_by_source.items()
        ]
        assertions.sort(key=lambda assertion: assertion.source == PERSON)
        return FileMetadata(identity=file.identity, header=header, assertions=assertions)

    def _add_photograph(self, file: ParsedFile) -> int:
        photograph_id = photographs.add_photograph(
            self.connection,
            self._build_description(file),
            source=file.incoming.source,
            priority=self.priority,
            import_key=file.import_key,
        )
        photographs.add_original(self.connection, photograph_id, file.incoming.data)
        return photograph_id

    def _find_partial_copy(self, file: ParsedFile, previous: StoredFile | None) -> int | None:
        """If this file completes a partial copy, return the id of that copy's photograph."""
        if not (previous and previous.photograph_id and _completes_partial_copy(file, previous)):
            return None
        return (
            previous.photograph_id if len(self._list_files(previous.photograph_id)) == 1 else None
        )

    def _reprocess_photograph(self, file: ParsedFile, photograph_id: int) -> list[Step]:
        """Reprocess from this file's bytes, unless a person has decided."""
        decision = decisions.get_current_decision(self.connection, photograph_id)
        if decision and decision.by_person:
            return []
        photographs.overwrite_original(self.connection, photograph_id, file.incoming.data)
        outbox.requeue_deliveries(self.connection, [photograph_id])
        return job_queue.restart_photograph(self.connection, photograph_id, self.priority)

    def _update_metadata(self, file: ParsedFile, file_id: int, photograph_id: int) -> int:
        """Record another patient, eye or date for the same bytes, and return their photograph.

        The file is split from copies with other metadata, and merged with those with the same.
        """
        if not file.header.patient_id:
            file = self._inherit_patient(file, photograph_id)
        identical_id = photographs.find_by_identity(self.connection, file.identity)
        # DICOM files that name their own patient are one photograph by their UID.
        is_identified_by_uid = file.header.sop_instance_uid and "patient_id" not in file.sources
        if (
            identical_id != photograph_id
            and not is_identified_by_uid
            and len(self._list_files(photograph_id)) > 1
        ):
            photograph_id = photographs.split_photograph(self.connection, photograph_id, file_id)
        if identical_id and identical_id != photograph_id:
            kept_id = photographs.choose_merge_target(self.connection, photograph_id, identical_id)
            duplicate_id = identical_id if kept_id == photograph_id else photograph_id
            if photographs.merge_photographs(self.connection, duplicate_id, kept_id):
                fusion_step = Step(photograph_id=kept_id, name=FUSION, priority=self.priority)
                job_queue.enqueue_jobs(self.connection, [fusion_step])
            photograph_id = kept_id
        photographs.replace_file_metadata(
            self.connection, photograph_id, self._build_description(file)
        )
        return photograph_id

    def _inherit_patient(self, file: ParsedFile, photograph_id: int) -> ParsedFile:
        """A manifest or pattern that no longer names a patient does not remove the stored one."""
        for assertion in reversed(photographs.list_assertions(self.connection, photograph_id)):
            if assertion.source != PERSON and assertion.patient_id:
                header = replace(
                    file.header,
                    patient_id=assertion.patient_id,
                    patient_name=file.header.patient_name or assertion.patient_name or "",
                )
                sources = dict.fromkeys(("patient_id", "patient_name"), assertion.source)
                return replace(file, header=header, sources=sources | file.sources)
        return file

    def _find_displaced_row(
        self, file: ParsedFile, previous: StoredFile | None
    ) -> StoredFile | None:
        """Return the row that this file had until another one replaced it at its path."""
        rows = files.list_overwritten_files(
            self.connection, file.incoming.origin, file.incoming.path, file.sha256
        )
        for row in sorted(rows, key=lambda row: row.metadata_hash != file.metadata_hash):
            # Other metadata may describe the file that had this path meanwhile, so it is no
            # correction, and must not take the photograph from its patient.
            if row.photograph_id and (
                file.metadata_hash in ("", row.metadata_hash)
                or (previous and previous.sha256 == file.sha256)
                or not files.get_file_owner(self.connection, row.id).patient_id
                or photographs.has_manual_edits(self.connection, row.photograph_id)
            ):
                return row
        return None

    def _find_moved_row(self, incoming: IncomingFile, photograph_id: int) -> StoredFile | None:
        """Return the file's old row if its directory was moved, so that it is not a duplicate."""
        if incoming.source not in (RUN, SUBMIT):
            return None
        rows = files.list_photograph_files(self.connection, photograph_id, path=incoming.path)
        return next(
            (row for row in rows if row.source == incoming.source and _is_deleted(row)), None
        )

    def _has_cup_of_another_file(self, photograph_id: int, previous: StoredFile | None) -> bool:
        """A duplicate's mask does not replace the first file's."""
        if previous is not None and previous.photograph_id == photograph_id:
            return False
        return segmentations.has_cup(self.connection, photograph_id)

    def _store_file(
        self, file: ParsedFile, photograph_id: int | None, previous: StoredFile | None
    ) -> int:
        incoming, rejected_header = file.incoming, file.header if file.status else Header()
        named_id = patients.register_patient(
            self.connection, rejected_header.patient_id, file.issuer
        )
        patient_id = aliases.resolve_id(self.connection, named_id)
        row = NewFile(
            path_hash=incoming.path_hash,
            source=incoming.source,
            origin=incoming.origin,
            path=incoming.path,
            size_bytes=incoming.size_bytes,
            mtime_ns=incoming.mtime_ns,
            sha256=file.sha256,
            metadata_hash=file.metadata_hash,
            photograph_id=photograph_id,
            status=file.status,
            reason=file.reason,
            written_bytes=file.written_bytes,
            patient_id=patient_id,
            merged_from="" if named_id == patient_id else named_id,
            eye=rejected_header.eye,
            acquisition_date=rejected_header.acquisition_date,
            eye_id=patients.get_or_create_eye(
                self.connection,
                patient_id,
                laterality=rejected_header.eye,
                acquisition_date=rejected_header.acquisition_date,
                study_uid=rejected_header.study_uid,
                import_key=file.import_key,
            ),
        )
        is_same_photograph = photograph_id and previous and previous.photograph_id == photograph_id
        if previous and not is_same_photograph and self._must_keep_row(previous, file):
            files.release_path_hash(self.connection, previous.id)
            previous = None
        if previous is None:
            return files.add_file(self.connection, row)
        files.update_file(self.connection, previous.id, row)
        self._delete_orphans(previous)
        return previous.id

    def _release_path(self, previous: StoredFile | None, file: ParsedFile) -> None:
        """Release the path of a file that this one has overwritten."""
        if previous and self._must_keep_row(previous, file):
            files.release_path_hash(self.connection, previous.id)
        elif previous:
            files.delete_file(self.connection, previous.id)
            self._delete_orphans(previous)

    def _delete_orphans(self, deleted_row: StoredFile) -> None:
        if deleted_row.photograph_id and not self._list_files(deleted_row.photograph_id):
            photographs.delete_photographs(self.connection, deleted_row.photograph_id)
        patients.delete_unreferenced_eyes(self.connection, [deleted_row.eye_id])

    def _must_keep_row(self, previous: StoredFile, file: ParsedFile) -> bool:
        """Whether to keep the row of a file that was overwritten, or is now rejected.

        Cameras reuse file names, so a row with a patient stays. Without a patient, `run` describes
        a directory as it is now, and a service keeps whatever may give a result.
        """
        owner = files.get_file_owner(self.connection, previous.id)
        is_same_file = previous.sha256 == file.sha256
        if previous.photograph_id is None:
            return (
                previous.status == FAILED
                and not is_same_file
                and _is_retake_pending(owner, previous, file)
            )
        if file.incoming.read_error and file.incoming.mtime_ns is None:
            # The file is inaccessible, which does not show that it was deleted or changed.
            return True
        if photographs.has_manual_edits(self.connection, previous.photograph_id):
            return True
        if _completes_partial_copy(file, previous):
            return False
        if not owner.patient_id and (is_same_file or file.incoming.source == RUN):
            return False
        decision = decisions.get_current_decision(self.connection, previous.photograph_id)
        if decision is None or decision.status not in (FAILED, SKIPPED):
            return True
        # A conflict or a crash may still give a result. Any other failure is an unreadable file.
        return (
            decision.conflicts_with is not None
            or decision.is_retryable
            or (decision.status == FAILED and _is_retake_pending(owner, previous, file))
        )

    def _list_files(self, photograph_id: int) -> list[StoredFile]:
        return files.list_photograph_files(self.connection, photograph_id, limit=2)


def _is_deleted(row: StoredFile) -> bool:
    try:
        return not path_exists(Path(row.origin, row.path))
    except OSError:
        # An inaccessible file may still exist.
        return False


def _has_same_content(previous: StoredFile | None, file: ParsedFile) -> bool:
    """Whether the row is a photograph with identical bytes."""
    return bool(previous and previous.photograph_id and previous.sha256 == file.sha256)


def _is_retake_pending(owner: FileOwner, failed: StoredFile, file: ParsedFile) -> bool:
    """Whether a patient's failed file is overwritten by one that is no replacement for it."""
    if not owner.patient_id:
        return False
    prefix = memoryview(file.incoming.data)[: failed.size_bytes]
    if prefix and hashlib.sha256(prefix).hexdigest() == failed.sha256:
        return False
    header = file.header
    is_replacement = (
        owner.patient_id in (header.patient_id, f"{header.patient_id}@{file.issuer}")
        and owner.eye in ("", header.eye)
        and owner.acquisition_date in (None, header.acquisition_date)
    )
    return not (is_replacement or _completes_partial_copy(file, failed))


def _completes_partial_copy(file: ParsedFile, previous: StoredFile) -> bool:
    """Whether the previous file was a preallocated, partly written copy of this one."""
    if previous.written_bytes is None or previous.sha256 == file.sha256:
        return False
    partial_data = file.incoming.data[: previous.written_bytes].ljust(previous.size_bytes, b"\0")
    return hashlib.sha256(partial_data).hexdigest() == previous.sha256


def add_cup(connection: Connection, photograph_id: int, cup: NewCup, priority: int) -> Step:
    segmentations.add_cup(connection, photograph_id, cup)
    return Step(photograph_id=photograph_id, name=FUSION, priority=priority)
