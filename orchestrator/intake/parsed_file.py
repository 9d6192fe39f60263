"""A file with the metadata from its header, a manifest and its name, before any store lookup."""

import hashlib
import json
import math
import posixpath
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo

from opticdisc.orchestrator.intake.incoming import IncomingFile
from opticdisc.shared.header import Header
from opticdisc.shared.store import erasure


@dataclass(frozen=True, kw_only=True)
class ParsedFile:
    incoming: IncomingFile
    sha256: str
    metadata_hash: str
    header: Header
    # The source of each field of `header` that did not come from the file itself.
    sources: dict[str, str] = field(default_factory=dict)
    # The size without trailing zeros, if it may be a preallocated, partial copy.
    written_bytes: int | None = None
    status: str | None = None
    reason: str = ""
    # The time zone in which `import_key` has its date.
    time_zone: tzinfo = UTC

    @property
    def identity(self) -> str:
        """A hash of the bytes, patient, eye and date. Files that share it are one photograph."""
        header = self.header
        return hash_text(
            f"{self.sha256}\n{header.patient_id}\n{header.eye}\n{header.acquisition_date}"
        )

    @property
    def issuer(self) -> str:
        return json.loads(self.header.dicom_json or "{}").get("IssuerOfPatientID", "")

    @property
    def import_key(self) -> str:
        """The date of the file's mtime, and a hash of its directory or its sender."""
        file = self.incoming
        # A future mtime would make this visit later than all that follow it.
        mtime_s = min(time.time(), math.inf if file.mtime_ns is None else file.mtime_ns / 1e9)
        modified_on = datetime.fromtimestamp(max(mtime_s, 0), self.time_zone).date()
        return f"{modified_on} {hash_text(posixpath.dirname(f'{file.origin}/{file.path}'))}"

    @property
    def tombstone_digests(self) -> list[str]:
        """The hashes that `forget` would have stored, had it erased this file."""
        file, header = self.incoming, self.header
        digests = erasure.hash_image_identity(
            self.sha256, header.sop_instance_uid, header.patient_id
        )
        if self.status:
            # Only for a rejected file. A new photograph may have the path, size and mtime of an
            # erased one.
            digests.append(
                erasure.hash_file_identity(file.path_hash, file.size_bytes, file.mtime_ns)
            )
        return digests


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
