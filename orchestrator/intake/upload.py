"""Ingestion of a file that a person or a program sent to the review page."""

import json
import logging
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.intake.incoming import UPLOAD, IncomingFile, IngestResult
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.shared.errors import OpticDiscError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.metadata import Metadata
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import database
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.photographs import PERSON

log = logging.getLogger(__name__)


class _FormResolver(MetadataResolver):
    """Gives an upload's form fields precedence over the store's pattern and manifest."""

    def __init__(self, metadata: Metadata, fallback: MetadataResolver) -> None:
        super().__init__()
        self._metadata, self._fallback = metadata, fallback

    def fill_header(self, header: Header, path: str, directory: Path | None = None) -> Header:
        for name, value in self._metadata.items():
            if getattr(header, name) not in ("", None, value):
                raise UnreadableError(
                    "its header names another patient, eye or date than was given; "
                    "send it without them"
                )
        header = replace(header, **self._metadata)
        # The path begins with the uploaded directory, which a manifest or pattern may omit.
        for candidate in dict.fromkeys((path, path.partition("/")[2] or path)):
            try:
                resolved = self._fallback.fill_header(Header(), candidate)
                is_match = resolved != Header()
            except UnreadableError as error:
                if error.header is None:
                    raise UnreadableError(str(error), header) from None
                resolved, is_match = error.header, True
            # A row about another patient says nothing of this photograph's eye or date.
            is_same_patient = self._metadata.get("patient_id") in (None, resolved.patient_id)
            if is_match and is_same_patient:
                return self._fallback.fill_header(header, candidate)
        return header

    def get_source(self, field_name: str, value: Any, path: str) -> str:
        if field_name in self._metadata:
            return PERSON
        return self._fallback.get_source(field_name, value, path)


class UploadIntake:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self.has_capacity = Intake(store, settings).has_capacity
        self._options_json, self._resolver = "", MetadataResolver()
        self._lock = threading.Lock()

    def ingest_upload(
        self, data: bytes, name: str, metadata: Metadata, *, person: str, owner: str
    ) -> IngestResult:
        """The file fails if its own header contradicts `metadata`."""
        intake = Intake(self._store, self._settings, _FormResolver(metadata, self._load_resolver()))
        file = IncomingFile.from_bytes(data, source=UPLOAD, origin=person, path=name)
        # Add the patient, eye and date to the key. Otherwise the same file, sent for another
        # patient, would replace the first one's row.
        path_hash = file.path_hash + intake.hash_metadata(name, None)
        return intake.ingest_files([replace(file, path_hash=path_hash, owner=owner)])[0]

    def _load_resolver(self) -> MetadataResolver:
        """Return a resolver for the pattern and manifest that were last used on the store."""
        options_json = database.get_property(self._store, database.METADATA_SOURCES)
        with self._lock:
            if options_json != self._options_json:
                options = json.loads(options_json)
                pattern, manifest = options["name_pattern"], options["manifest"]
                try:
                    self._resolver = MetadataResolver(pattern, manifest and Path(manifest))
                    self._options_json = options_json
                except OpticDiscError:
                    log.warning("the store's manifest cannot be read, so uploads do not follow it")
                    self._resolver = MetadataResolver(pattern)
            self._resolver.reload_manifest()
            return self._resolver
