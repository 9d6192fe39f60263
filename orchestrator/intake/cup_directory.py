"""A directory of cup masks, and which photograph each belongs to."""

import hashlib
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.incoming import SUBMIT, IncomingFile
from opticdisc.orchestrator.intake.walker import FileEntry
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.images.cup_masks import CupError, read_cup
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.paths import is_directory
from opticdisc.shared.store.segmentations import NewCup

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg")


class CupDirectory:
    """A mask has its photograph's relative path, with or without the photograph's extension."""

    def __init__(self, directory: Path, input_entries: Iterable[FileEntry]) -> None:
        if not is_directory(directory):
            raise OpticDiscError(f"There is no folder {directory}. Give --cups a folder of masks.")
        self._masks: dict[str, list[FileEntry]] = defaultdict(list)
        self._unreadable_directories: list[FileEntry] = []
        for entry in walker.walk_files([directory.resolve()]):
            stem, suffix = posixpath.splitext(_normalise_path(entry.path))
            if entry.is_directory:
                self._unreadable_directories.append(entry)
            elif suffix in _MASK_SUFFIXES:
                self._masks[stem].append(entry)
        self._matched_entries: dict[str, list[FileEntry]] = defaultdict(list)
        for entry in input_entries:
            if key := self._find_key(entry):
                self._matched_entries[key].append(entry)
        if self._unreadable_directories and not self._matched_entries:
            entry = self._unreadable_directories[0]
            raise OpticDiscError(f"--cups {Path(entry.full_path)}: {entry.read_error}.")
        if not self._matched_entries:
            raise OpticDiscError(
                f"No mask in {directory} matches a photograph. The mask of a/1.jpg is a/1.png "
                "below the folder of cups; rename the masks, or leave out --cups."
            )

    def list_unmatched_masks(self) -> list[str]:
        return [
            masks[0].path for key, masks in self._masks.items() if key not in self._matched_entries
        ]

    def load_cup(self, entry: FileEntry, known_sha256: str | None = None) -> NewCup | None:
        """Return the cup to store, or None if there is no mask or its hash is `known_sha256`."""
        data, rejection_reason = b"", ""
        if key := self._find_key(entry):
            mask = IncomingFile.from_entry(self._masks[key][0], SUBMIT)
            data, read_error = mask.data, mask.read_error
            rejection_reason = self._describe_ambiguity(key)
        elif not (read_error := self._find_directory_error(entry)):
            return None
        if read_error and not rejection_reason:
            rejection_reason = f"the cup mask is unusable: {read_error}"
        sha256 = hashlib.sha256(rejection_reason.encode() or data).hexdigest()
        if sha256 == known_sha256:
            return None
        if rejection_reason:
            return NewCup(sha256=sha256, rejection_reason=rejection_reason)
        try:
            cup = read_cup(data)
        except CupError as error:
            return NewCup(sha256=sha256, rejection_reason=str(error))
        return NewCup(
            sha256=sha256, width_px=cup.width_px, height_px=cup.height_px, contour=cup.contour
        )

    def _find_key(self, entry: FileEntry) -> str | None:
        path = _normalise_path(entry.path)
        return next(
            (key for key in (path, posixpath.splitext(path)[0]) if key in self._masks), None
        )

    def _find_directory_error(self, entry: FileEntry) -> str:
        """Return the error of an unreadable directory in which the mask of `entry` would be."""
        for directory in self._unreadable_directories:
            if _normalise_path(entry.path).startswith(_normalise_path(directory.path)):
                return directory.read_error
        return ""

    def _describe_ambiguity(self, key: str) -> str:
        if len(self._masks[key]) > 1:
            return "two cup masks match this photograph; remove one"
        entries = self._matched_entries[key]
        if len(entries) > 1 and sum(map(_is_photograph, entries)) > 1:
            return (
                "the cup mask matches two photographs; "
                "name it after one of them in full, as in 1.jpg.png"
            )
        return ""


def _normalise_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _is_photograph(entry: FileEntry) -> bool:
    """Other files, such as 1.json, often share a photograph's stem and must not count."""
    try:
        read_header(IncomingFile.from_entry(entry, SUBMIT).data)
    except OpticDiscError:
        return False
    return True
