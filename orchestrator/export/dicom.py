"""Results as DICOM files in a directory, for `export --dicom`."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from opticdisc.orchestrator.pacs import objects
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.shared.logs import get_error_name
from opticdisc.shared.paths import list_directory, path_exists
from opticdisc.shared.store import photographs
from opticdisc.shared.store.database import Store, is_database_error

_OUTPUT_GLOB, _PARTIAL_NAME = "2.25.*.dcm", ".unfinished"


def export_dicom(store: Store, output_directory: Path) -> str:
    """Write the current result of every DICOM photograph, and return a summary for the user.

    Each photograph has a directory named by its id, so that no header value becomes a path.
    """
    dicom_directory = output_directory / "dicom"
    with store.read() as connection:
        photograph_ids = photographs.get_decided_ids_with_study(connection)
        without_study_count = photographs.count_without_study(connection)
    for directory in list_directory(dicom_directory):
        if directory.name.isdecimal() and int(directory.name) not in photograph_ids:
            _remove_stale_files(directory)
    outcomes, failures = [], []
    for id_ in sorted(photograph_ids):
        try:
            outcomes.append(_write_datasets(store, id_, dicom_directory / str(id_)))
        except Exception as error:  # One result that cannot be built must not stop the rest.
            if isinstance(error, OSError) or is_database_error(error):
                raise
            failures.append(f"id:{id_} ({get_error_name(error)})")
    summary = (
        f"DICOM results in {dicom_directory}: {outcomes.count(True):,} with numbers, "
        f"{outcomes.count(False):,} not assessed."
    )
    if without_study_count:
        summary += f" Left out, as they belong to no DICOM study: {without_study_count:,}."
    if failures:
        summary += f" Could not be made: {len(failures):,}, such as {', '.join(failures[:5])}."
    return summary


def _write_datasets(store: Store, photograph_id: int, directory: Path) -> bool | None:
    """Return whether the report has measurements, or None if there is no current result."""
    if (report_data := issue_report_data(store, photograph_id)) is None:
        return None
    version = report_data.version
    paths = {kind: directory / f"{version.derive_uid(kind)}.dcm" for kind in objects.SOP_CLASSES}
    if not version.has_measurements:
        del paths["segmentation"]
    _remove_stale_files(directory, paths.values())
    if not all(path_exists(path) for path in paths.values()):
        directory.mkdir(parents=True, exist_ok=True)
        for kind, dataset in objects.build_datasets(report_data).items():
            # Write atomically, since a PACS may be watching this directory.
            partial_path = directory / _PARTIAL_NAME
            dataset.save_as(partial_path, enforce_file_format=True)
            partial_path.replace(paths[kind])
    return version.has_measurements


def _remove_stale_files(directory: Path, current_paths: Collection[Path] = ()) -> None:
    (directory / _PARTIAL_NAME).unlink(missing_ok=True)
    for path in list_directory(directory):
        if path.match(_OUTPUT_GLOB) and path not in current_paths:
            path.unlink()
    with suppress(OSError):
        directory.rmdir()
