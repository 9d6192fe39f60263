"""Dividing the input among independent runs, with all files of a patient in one shard."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.errors import OpticDiscError, RejectedFileError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images import formats

# The patient's id is near the start of a DICOM file, well before its pixels.
_HEADER_BYTES = 2**15


@dataclass(frozen=True)
class Shard:
    # From 1 to `count`.
    index: int
    count: int

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise OpticDiscError(
            f"--shard {text} is invalid. Write I/N with I from 1 to N, as in --shard 1/4."
        )
    return Shard(int(match[1]), int(match[2]))


class ShardFilter:
    """Assigns each file by a hash that no other file and no mount point affects."""

    def __init__(
        self, shard: Shard | None, resolver: MetadataResolver, input_paths: list[Path]
    ) -> None:
        """With no `shard`, every file is selected."""
        self.shard, self._resolver = shard, resolver
        self._input_paths = set(map(str, input_paths))
        # Of every file seen and its shard, in any order. Equal in shards that fit together.
        self.input_checksum = 0

    def select_file(self, entry: FileEntry) -> bool:
        """Return whether `entry` is in this shard, and add it to `input_checksum`."""
        if self.shard is None:
            return True
        path = entry.path
        if entry.root_directory not in self._input_paths:
            # Files that are listed singly may all have one name, each in its own directory.
            path = f"{Path(entry.root_directory).name}/{path}"
        header = _read_identifiers(entry)
        try:
            header = self._resolver.fill_header(header, entry.path, Path(entry.root_directory))
        except UnreadableError as error:
            header = error.header or header
        # Without the issuer of ID@ISSUER, since a file may name the same patient with none.
        key = header.patient_id.partition("@")[0] or header.sop_instance_uid or path
        index = _hash_to_integer(key) % self.shard.count + 1
        self.input_checksum += _hash_to_integer(f"{path}\0{index}")
        return index == self.shard.index


def _hash_to_integer(text: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:8])


def _read_identifiers(entry: FileEntry) -> Header:
    """Return an empty header for an invalid file, which intake reports in its shard."""
    if entry.read_error or entry.size_bytes > formats.MAX_FILE_BYTES:
        return Header()
    with suppress(OSError, RejectedFileError), Path(entry.full_path).open("rb") as file:
        if formats.detect_format(prefix := file.read(_HEADER_BYTES)) == "DICOM":
            # Imported here, since pydicom takes 136 ms.
            from opticdisc.shared.images.dicom_file import read_identifiers

            with suppress(RejectedFileError):
                if (header := read_identifiers(prefix)).patient_id or header.study_uid:
                    return header
            # The header is deflated, or longer than the prefix.
            return read_identifiers(prefix + file.read())
    return Header()
