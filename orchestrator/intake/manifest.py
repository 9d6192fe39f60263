"""Patient, eye and date for files that have no header, from their names or from a manifest."""

import logging
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.incoming import to_storable_text
from opticdisc.orchestrator.intake.manifest_acquisition import (
    ACQUISITION_COLUMNS,
    AcquisitionReader,
    parse_acquisition_cells,
)
from opticdisc.orchestrator.intake.manifest_index import ManifestIndex, ManifestRow
from opticdisc.orchestrator.intake.name_matcher import search_name
from opticdisc.shared.csv_input import Row, iter_table
from opticdisc.shared.dates import DateFormatError, DateParser, strip_time
from opticdisc.shared.errors import OpticDiscError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.metadata import (
    FIELD_NAMES,
    HEADER_FIELDS,
    Metadata,
    ParsedFields,
    parse_fields,
    validate_dicom_text,
)
from opticdisc.shared.store.photographs import MANIFEST, PATTERN

log = logging.getLogger(__name__)

_ALIASES = {
    **dict.fromkeys(("filename", "path", "file path", "image", "image name", "photograph"), "file"),
    **dict.fromkeys(("patient", "patient number", "mrn"), "patient_id"),
    **dict.fromkeys(("laterality", "side"), "eye"),
    **dict.fromkeys(("taken_on", "study date", "visit date", "exam date"), "date"),
    "iop": "iop_mmhg",
}
_COLUMNS = (*FIELD_NAMES, *ACQUISITION_COLUMNS)
_EYE_KEY = {"patient_id", "eye"}
_MAX_PATH_LENGTH = 4096
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]")
_EXTENSION = re.compile(r"\.(jpe?g|png|tiff?|bmp|dcm|webp|jp2|j2k|ppm|gif)$")
# A manifest that changed more recently than this may be only partly written.
_DEBOUNCE_S = 1.0


class MetadataResolver:
    """Fills what a file's own header leaves empty. The manifest overrides the pattern."""

    def __init__(
        self,
        name_pattern: str | None = None,
        manifest: Path | None = None,
        input_paths: Sequence[Path] = (),
    ) -> None:
        """A row of `manifest` must match a file in only one of `input_paths`."""
        self._pattern = _compile_pattern(name_pattern) if name_pattern else None
        self._manifest_times_ns = _read_times_ns(manifest) if manifest else None
        self._manifest = _Manifest(manifest, input_paths) if manifest else None
        # The arguments that recreate it in another process. None if it resolves nothing.
        options = {"name_pattern": name_pattern, "manifest": manifest and str(manifest.absolute())}
        self.options = options if name_pattern or manifest else None

    def fill_header(self, header: Header, path: str, directory: Path | None = None) -> Header:
        """`path` is relative to `directory`, with forward slashes.

        Raises UnreadableError, with the valid values as its header, if a missing one is invalid.
        """
        metadata: Metadata = {}
        errors: dict[str, ValueError] = {}
        sources = [self._parse_name(path)]
        if self._manifest:
            sources.append(self._manifest.find_metadata(path, directory))
        for source in sources:
            metadata = _omit_keys(metadata, source.errors) | source.metadata
            errors = _omit_keys(errors, source.metadata) | source.errors
        if header.patient_id and metadata.get("patient_id") != header.patient_id:
            metadata.pop("patient_name", None)
        # A row about another patient or eye does not give this eye's pressure.
        if any(getattr(header, x) not in ("", metadata[x]) for x in metadata.keys() & _EYE_KEY):
            metadata.pop("iop_mmhg", None)
        missing = {name: value for name, value in metadata.items() if not getattr(header, name)}
        resolved = replace(header, **missing)
        try:
            for name, error in errors.items():
                if not getattr(header, name):
                    raise error
            # Only a file with a study has DICOM results, which repeat its id.
            if header.study_uid:
                validate_dicom_text(missing.get("patient_id", ""))
        except ValueError as error:
            raise UnreadableError(str(error), resolved) from None
        return resolved

    def reload_manifest(self) -> bool:
        """Read the manifest again if it has changed, and return whether it was replaced.

        If the changed one is invalid or unreadable, the last valid one stays in use.
        """
        if not self._manifest:
            return False
        times_ns = _read_times_ns(self._manifest.path)
        is_recent = times_ns and abs(time.time() - times_ns[0] / 1e9) <= _DEBOUNCE_S
        if times_ns == self._manifest_times_ns or is_recent:
            return False
        self._manifest_times_ns = times_ns
        try:
            self._manifest = _Manifest(self._manifest.path, self._manifest.input_paths)
        except OpticDiscError as error:
            log.warning("the changed manifest is not used: %s", str(error))
            return False
        return True

    def get_source(self, field_name: str, value: Any, path: str) -> str:
        """Return the source that supplied `value` for this field of a Header."""
        return PATTERN if self._parse_name(path).metadata.get(field_name) == value else MANIFEST

    def _parse_name(self, path: str) -> ParsedFields:
        if not self._pattern:
            return ParsedFields({}, {})
        pattern = self._pattern.pattern
        groups = search_name(pattern, path if "/" in pattern else _get_name(path))
        if groups is None:
            error = ValueError(
                "the name pattern timed out on the file's name; "
                r"remove nested repetition such as (\w+ ?)+ from the pattern"
            )
            names = (HEADER_FIELDS[_ALIASES.get(x, x)] for x in self._pattern.groupindex)
            return ParsedFields({}, dict.fromkeys(names, error))
        fields = {_ALIASES.get(name, name): text for name, text in groups.items()}
        return _prefix_errors(parse_fields(fields), "in the file's name")


def _prefix_errors(parsed: ParsedFields, location: str) -> ParsedFields:
    errors = {name: ValueError(f"{location}, {error}") for name, error in parsed.errors.items()}
    return parsed._replace(errors=errors)


def _omit_keys[T](values: dict[str, T], keys: Container[str]) -> dict[str, T]:
    return {key: value for key, value in values.items() if key not in keys}


def _compile_pattern(name_pattern: str) -> re.Pattern[str]:
    example = r"as in '(?P<patient>\w+)_(?P<eye>L|R)_(?P<date>\d{8})'"
    try:
        pattern = re.compile(name_pattern)
    except re.error as error:
        raise OpticDiscError(
            f"--name-pattern is no regular expression ({error}). Write it {example}."
        ) from None
    groups = {_ALIASES.get(group, group) for group in pattern.groupindex}
    if not groups or not groups <= set(FIELD_NAMES):
        raise OpticDiscError(
            "--name-pattern needs named groups, and only patient, patient_name, eye and date, "
            f"{example}."
        )
    return pattern


def _read_times_ns(path: Path) -> tuple[int, int] | None:
    """Return the mtime and the ctime, which alone shows that permissions were corrected."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns


class _Manifest:
    def __init__(self, path: Path, input_paths: Sequence[Path]) -> None:
        self.path, self.input_paths = path, input_paths
        # Dates are validated last, since the field order depends on the whole column.
        self._first_row_by_date: dict[str, Row] = {}
        self._has_metadata = False
        self._index = ManifestIndex(self._read_rows())
        if not self._has_metadata:
            raise OpticDiscError(
                f"{path.name} says nothing of any file. Give it the columns file, patient_id, "
                "eye and date."
            )
        self._date_parser = DateParser(self._first_row_by_date)
        for row in self._first_row_by_date.values():
            error = parse_fields(row.cells, self._date_parser).errors.get("acquisition_date")
            if isinstance(error, DateFormatError):
                raise row.make_error(str(error))
        for first, duplicate in self._index.iter_duplicates():
            if self._parse_row(first).metadata != self._parse_row(duplicate).metadata:
                raise OpticDiscError(
                    f"{path.name}, line {duplicate.line_number}: line {first.line_number} says "
                    "otherwise of the same file; remove one of them"
                )
        self._directories_by_stem: dict[str, set[str]] = {}

    def _read_rows(self) -> Iterator[ManifestRow]:
        acquisition = AcquisitionReader()
        ignored_headings: list[str] = []
        rows = iter_table(self.path, ("file",), _COLUMNS, _ALIASES, "date", ignored_headings.append)
        for row in rows:
            cells = [row[name] for name in FIELD_NAMES] + acquisition.read_cells(row)
            if not (path := _normalise_path(row["file"])):
                raise row.make_error("it names no file; fill the cell or remove the row")
            if len(path) > _MAX_PATH_LENGTH or "\0" in "".join([path, *cells]):
                raise row.make_error("a cell is too long or contains a NUL character; correct it")
            self._first_row_by_date.setdefault(strip_time(row["date"]), row)
            self._has_metadata |= any(cells)
            yield ManifestRow(path, row.line_number, bool(_ABSOLUTE_PATH.match(row["file"])), cells)
        acquisition.log_invalid_cells()
        if ignored_headings:
            log.warning(
                "Ignored in the manifest: %s. The columns that are read are file, %s.",
                ", ".join(map(repr, ignored_headings)),
                ", ".join(_COLUMNS),
            )

    def _parse_row(self, row: ManifestRow) -> ParsedFields:
        parsed = parse_fields(dict(zip(FIELD_NAMES, row.cells, strict=False)), self._date_parser)
        parsed.metadata.update(parse_acquisition_cells(row.cells[len(FIELD_NAMES) :]))
        return _prefix_errors(parsed, f"in line {row.line_number} of the manifest")

    def find_metadata(self, path: str, directory: Path | None) -> ParsedFields:
        """A row may give the path relative to `directory`, a longer path, or only the name."""
        rows, key, may_be_shared = self._find_rows(_normalise_path(path), directory)
        if len(rows) > 1 or (may_be_shared and self._count_matches(key, path, directory) > 1):
            raise UnreadableError(
                f"line {rows[0].line_number} of the manifest fits files in several folders; "
                "give their paths there, from the name of the folder on"
            )
        return self._parse_row(rows[0]) if rows else ParsedFields({}, {})

    def _find_rows(self, path: str, directory: Path | None) -> tuple[list[ManifestRow], str, bool]:
        """Return the rows, the key that matched, and whether it may match other files too."""
        has_several_inputs = len(self.input_paths) > 1
        relative_keys = _list_keys(path)
        prefixed_keys = _list_keys(_normalise_path(f"{directory.name if directory else ''}/{path}"))
        for key in relative_keys + prefixed_keys:
            if row := self._index.find_by_path(key):
                return [row], key, has_several_inputs
        # An absolute path was written on a machine that may mount the directory under another name.
        for key in prefixed_keys + relative_keys:
            if rows := self._index.find_by_suffix(key):
                return rows, key, has_several_inputs or "/" not in key
        for key in _list_keys(_get_name(path)):
            if row := self._index.find_by_path(key):
                return [row], key, True
        return [], "", False

    def _count_matches(self, key: str, path: str, directory: Path | None) -> int:
        """Count, up to 2, the input's directories that contain a file which `key` may denote."""
        if directory is None:
            return 1
        parent, stem = _split_path(str(directory), path)
        # A watched directory gains files after it was listed.
        if parent not in self._directories_by_stem.get(stem, ()):
            self._directories_by_stem = defaultdict(set, {stem: {parent}})
            # Spell the paths as intake does. Otherwise every file would cause another walk.
            roots = [walker.normalise_input_path(x) for x in self.input_paths]
            for entry in walker.walk_files(roots or [directory]):
                if not entry.is_directory:
                    entry_parent, entry_stem = _split_path(entry.root_directory, entry.path)
                    self._directories_by_stem[entry_stem].add(entry_parent)
        suffix = f"/{key}".rpartition("/")[0]
        matches = (x for x in self._directories_by_stem[stem] if f"/{x}".endswith(suffix))
        return len(list(islice(matches, 2)))


def _normalise_path(path: str) -> str:
    """Return one spelling of a path, whichever operating system wrote it."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def _split_path(directory: str, path: str) -> tuple[str, str]:
    """Return the normalised parent directory and stem."""
    full_path = f"{to_storable_text(directory)}/{to_storable_text(path)}"
    parent, _, name = _normalise_path(full_path).rpartition("/")
    return parent, _EXTENSION.sub("", name)


def _list_keys(path: str) -> tuple[str, str]:
    """A row may omit the extension."""
    return path, _EXTENSION.sub("", path)


def _get_name(path: str) -> str:
    return path.rpartition("/")[2]
