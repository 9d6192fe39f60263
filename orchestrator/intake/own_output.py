"""Distinguishes what `run` and `export` wrote into a directory from the input beside it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import is_directory, list_directory, path_exists

EXPORT_INDEX_NAME = ".opticdisc-export.db"
# Either of these identifies an output directory.
_OUTPUT_MARKERS = frozenset({"opticdisc.db", EXPORT_INDEX_NAME})
_IMAGE_DIRECTORIES = frozenset({"masks", "overlays"})
_PREFIXES = (
    "opticdisc.db",
    ".opticdisc",
    "results.csv",
    "eyes.csv",
    "visits.csv",
    "patients.csv",
    "data_dictionary.csv",
    "report.html",
)

# The subdirectories of the optional exports. A user's own directories may have these names.
DICOM, LABELS = "dicom", "labels"
_DICOM_RESULT_GLOB = "[0-9]*/2.25.*.dcm"
# The manufacturer's name occurs within this many bytes of the start of an exported DICOM file.
_DICOM_HEADER_BYTES = 4096


def exclude_output(directory: Path, names: list[str], *, is_root: bool) -> list[str]:
    """Return the `names` in `directory`, without those that `run` or `export` wrote."""
    if directory.name == DICOM and not is_root and path_exists(_get_marker(directory)):
        # Photographs may arrive in dicom/ too, beside the numbered directories of results.
        return [name for name in names if not name.isdecimal()]
    if _OUTPUT_MARKERS.isdisjoint(names):
        return names
    excluded = _IMAGE_DIRECTORIES
    # The walk reports an unreadable labels/ by its own path, and goes on with its siblings.
    with suppress(OSError):
        excluded |= {LABELS} if _is_export(directory / LABELS) else set()
    return [name for name in names if name not in excluded and not name.startswith(_PREFIXES)]


def sync_export_markers(output_directory: Path) -> set[str]:
    """Return which of dicom/ and labels/ are exports, and ensure that each has its marker."""
    names = {name for name in (DICOM, LABELS) if _is_export(output_directory / name)}
    for name in names:
        _get_marker(output_directory / name).touch()
    return names


def enable_export(output_directory: Path, name: str) -> None:
    """Mark dicom/ or labels/ as an export, which is kept up to date from now on."""
    directory = output_directory / name
    foreign_glob = _DICOM_RESULT_GLOB if name == DICOM else "*/[!.]*"
    if not _is_export(directory) and any(_iter_matches(directory, foreign_glob)):
        content = "DICOM files of another program" if name == DICOM else "another labelled set"
        raise OpticDiscError(f"{directory} holds {content}. Give another --out.")
    _get_marker(directory).touch()


def validate_output_directory(
    output_directory: Path, input_paths: Sequence[Path], cups_directory: Path | None = None
) -> None:
    """Reject an output directory in which input would be mistaken for output, or the reverse."""
    output_directory = output_directory.resolve()
    if cups_directory and cups_directory.resolve().is_relative_to(output_directory / "masks"):
        raise OpticDiscError(
            f"Results would be written into {cups_directory}, and then pass for supplied cups. "
            "Give --out another folder."
        )
    if not is_directory(output_directory):
        return
    names = {path.name for path in output_directory.iterdir()}
    if not _OUTPUT_MARKERS.isdisjoint(names):
        return
    for name in sorted(names & _IMAGE_DIRECTORIES):
        target = output_directory / name
        if any(target.is_relative_to(path) or path.is_relative_to(target) for path in input_paths):
            raise OpticDiscError(
                f"{target} is part of the input, and results would go there too. "
                "Give --out a new folder."
            )


def _iter_matches(directory: Path, pattern: str) -> Iterator[Path]:
    """Like `Path.glob`, but raise OSError if a directory cannot be listed."""
    name_pattern, _, remainder = pattern.partition("/")
    for path in list_directory(directory):
        if fnmatchcase(path.name, name_pattern):
            yield from _iter_matches(path, remainder) if remainder else [path]


def _get_marker(directory: Path) -> Path:
    return directory.with_name(f".opticdisc-{directory.name}")


def _is_export(directory: Path) -> bool:
    """An export is recognised by its content or, since it may be empty, by a marker beside it."""
    if path_exists(_get_marker(directory)):
        return True
    if directory.name == LABELS:
        return any(_iter_matches(directory, "images/graded-*"))
    if path := next(_iter_matches(directory, _DICOM_RESULT_GLOB), None):
        with path.open("rb") as file:
            return b"opticdisc" in file.read(_DICOM_HEADER_BYTES)
    return False
