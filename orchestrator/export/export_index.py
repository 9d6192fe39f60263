"""The index of an output directory's images, so that an export renders only the stale ones.

It also prevents name collisions, and removes the images of deleted results.
"""

import csv
import hashlib
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from opticdisc.orchestrator.intake.own_output import EXPORT_INDEX_NAME
from opticdisc.shared.paths import path_exists
from opticdisc.shared.store.export_index import ExportEntry, ExportIndexFile

_UNSAFE_PATTERN = re.compile(r'[\x00-\x1f<>:"|?*\\]|^\.+$|[. ]$')
_DEVICE_PATTERN = re.compile(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)")
# Windows' limit on a directory's absolute path. A file's limit is 12 more, enough for `~2.jpg`.
_MAX_PATH_LENGTH = 247
_MAX_PART_BYTES, _SUFFIX_LENGTH = 230, 40
_MAX_ID = 2**63 - 1
# These distinguish our results.csv from another program's, whose images must stay.
_OWN_COLUMNS = frozenset({"file", "folder", "duplicate_of", "mask", "overlay"})
_IMAGE_PATH_PATTERN = re.compile(r"masks/.+\.png|overlays/.+\.jpg")


class ExportIndex(ExportIndexFile):
    """`export_key` identifies the store and the anonymous mode. A new one removes all images."""

    def __init__(self, output_directory: Path, export_key: str) -> None:
        super().__init__(output_directory / EXPORT_INDEX_NAME)
        self._directory = output_directory
        self._max_name_length = _MAX_PATH_LENGTH - _get_utf16_length(
            f"{output_directory.absolute()}/overlays/"
        )
        if (previous_key := self.get_export_key()) is None:
            # The index may have been lost, and with it the images of patients erased since.
            for relative_path in _iter_listed_images(output_directory / "results.csv"):
                self.unlink_image(relative_path)
        if previous_key != export_key:
            self.remove_images_after(0)
            self.set_export_key(export_key)

    def allocate_names(self, file_id: int, path: str) -> ExportEntry:
        """Give the file's images a name that is unique even on a case-insensitive file system."""
        base_name = _sanitise_path(path, self._max_name_length)
        for attempt in count(1):
            name = base_name + {1: "", 2: "~2"}.get(attempt, f"~{file_id}-{attempt}")
            folded_name = unicodedata.normalize("NFC", name).casefold()
            if self.insert_if_free(file_id, path, name, folded_name):
                break
        return ExportEntry(path=path, name=name)

    def remove_images(self, file_id: int, entry: ExportEntry) -> None:
        self.unlink_image(entry.mask)
        self.unlink_image(entry.overlay)
        self.delete(file_id)

    def remove_images_after(self, after_id: int) -> None:
        while entries := self.get_entries(after_id, _MAX_ID, limit=1000):
            for file_id, entry in entries.items():
                self.remove_images(file_id, entry)
        self.commit()

    def unlink_image(self, relative_path: str) -> None:
        (self._directory / relative_path).unlink(missing_ok=True)
        # Remove empty directories, since their names may identify patients.
        with suppress(OSError):
            for directory in Path(relative_path).parents[:-1]:
                (self._directory / directory).rmdir()

    def has_image(self, relative_path: str) -> bool:
        return path_exists(self._directory / relative_path)


def _iter_listed_images(results_path: Path) -> Iterator[str]:
    """Yield the relative paths of the images that an earlier export's results.csv lists."""
    with (
        suppress(FileNotFoundError, csv.Error),
        results_path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        reader = csv.DictReader(file, restval="")
        if not _OWN_COLUMNS.issubset(reader.fieldnames or ()):
            return
        for row in reader:
            for path in (row["mask"], row["overlay"]):
                if _IMAGE_PATH_PATTERN.fullmatch(path) and not any(
                    map(_UNSAFE_PATTERN.search, path.split("/"))
                ):
                    yield path


def _get_utf16_length(text: str) -> int:
    """Return the number of UTF-16 code units, which is how Windows measures a path."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def _sanitise_path(path: str, max_length: int) -> str:
    """Return a relative path that stays inside the output directory on any operating system.

    The extension is kept. A path longer than `max_length` becomes a hash and the name's suffix.
    """
    parts = [
        _DEVICE_PATTERN.sub(
            r"\1_",
            _UNSAFE_PATTERN.sub("_", part.encode()[:_MAX_PART_BYTES].decode(errors="ignore")),
        )
        for part in path.split("/")
        if part
    ]
    # A directory's name must not collide with an image's.
    directories = [
        f"{part}_" if part.lower().endswith((".png", ".jpg")) else part for part in parts[:-1]
    ]
    name = "/".join(directories + parts[-1:])
    if name and _get_utf16_length(name) <= max_length:
        return name
    digest = hashlib.sha256(path.encode()).hexdigest()[:16]
    suffix = parts[-1][-_SUFFIX_LENGTH:] if parts else ""
    return f"{digest}-{suffix}" if _get_utf16_length(f"{digest}-{suffix}") <= max_length else digest
