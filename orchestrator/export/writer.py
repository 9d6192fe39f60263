"""Writing a store's results into a directory, a page of files at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from opticdisc.orchestrator.export import results_csv
from opticdisc.orchestrator.export.csv_writer import write_table
from opticdisc.orchestrator.export.data_dictionary import write_data_dictionary
from opticdisc.orchestrator.export.export_index import ExportIndex
from opticdisc.orchestrator.export.patient_tables import PatientTables
from opticdisc.orchestrator.export.pseudonyms import Pseudonyms
from opticdisc.orchestrator.export.rendering import RenderRequest
from opticdisc.orchestrator.export.report import MAX_GALLERY_FILES, HtmlReport
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.domain.statuses import UNGRADABLE
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import result_reader
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.export_index import ExportEntry
from opticdisc.shared.store.result_reader import FileResult

_FILES_PER_PAGE = 1000


def export_results(
    store: Store,
    output_directory: Path,
    render: Callable[[list[RenderRequest]], None],
    *,
    anonymous: bool = False,
    on_progress: Callable[[int], None] = lambda file_count: None,
) -> Summary:
    """Rewrite the tables and report.html, and the images that are missing or stale.

    `render` must write the requested images, in any process, before it returns.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    pseudonyms, summary = Pseudonyms(store.get_secret()), Summary()
    tables = PatientTables(store, output_directory, pseudonyms if anonymous else None)
    report = HtmlReport(store, output_directory)

    def to_request(result: PhotographResult, entry: ExportEntry) -> RenderRequest:
        mask, overlay = output_directory / entry.mask, output_directory / entry.overlay
        return RenderRequest(result=result, mask=mask, overlay=overlay)

    def iter_rows(index: ExportIndex) -> Iterator[dict[str, Any]]:
        after_id = 0
        for page in batched(result_reader.iter_file_results(store), _FILES_PER_PAGE, strict=False):
            if anonymous:
                page = tuple(_anonymise_file(file, pseudonyms) for file in page)
            entries = _sync_entries(index, page, after_id, anonymous)
            if stale := _find_stale_results(index, page, entries):
                index.set_render_hashes(dict.fromkeys(stale))
                render([to_request(result, entries[id_]) for id_, result in stale.items()])
                index.set_render_hashes(
                    {id_: _get_source_revision(result) for id_, result in stale.items()}
                )
            for file in page:
                yield (row := _to_row(file, entries.get(file.file_id)))
                summary.add_result(file.result)
                tables.add_file(file, row)
                report.add_file(file, row)
            after_id = page[-1].file_id
            on_progress(len(page))
        index.remove_images_after(after_id)

    with closing(
        ExportIndex(output_directory, pseudonyms.derive_id("edition", str(anonymous)))
    ) as index:
        write_table(output_directory / "results.csv", results_csv.COLUMNS, iter_rows(index))
        # Last, so that the patients' tables cover every photograph in results.csv.
        SummaryRefresher(store).refresh_summaries()
        statistics = tables.write_tables(MAX_GALLERY_FILES)
        summary.actions = statistics.actions
        write_data_dictionary(output_directory)
        report.write_report(summary, statistics)
    return summary


def _get_source_revision(result: PhotographResult) -> str:
    return f"{result.photograph_id}.{result.revision}"


def _sync_entries(
    index: ExportIndex, page: Sequence[FileResult], after_id: int, anonymous: bool
) -> dict[int, ExportEntry]:
    """Return an entry for each file that has images, and remove the images of all other files."""
    # An ungradable photograph is shown whole, and a camera may have printed a name in its corner.
    expected_paths = {
        file.file_id: file.path
        for file in page
        if file.result.disc is not None or (file.result.status == UNGRADABLE and not anonymous)
    }
    entries = index.get_entries(after_id, page[-1].file_id)
    for file_id, entry in list(entries.items()):
        if expected_paths.get(file_id) != entry.path:
            index.remove_images(file_id, entries.pop(file_id))
    return {
        id_: entries.get(id_) or index.allocate_names(id_, path)
        for id_, path in expected_paths.items()
    }


def _find_stale_results(
    index: ExportIndex, page: Sequence[FileResult], entries: dict[int, ExportEntry]
) -> dict[int, PhotographResult]:
    stale = {}
    for file in page:
        if (entry := entries.get(file.file_id)) is None:
            continue
        has_mask = file.result.disc is not None
        if (
            entry.render_hash != _get_source_revision(file.result)
            or not index.has_image(entry.overlay)
            or (has_mask and not index.has_image(entry.mask))
        ):
            stale[file.file_id] = file.result
            if not has_mask:
                index.unlink_image(entry.mask)
    return stale


def _to_row(file: FileResult, entry: ExportEntry | None) -> dict[str, Any]:
    row = results_csv.to_result_row(file.result)
    overwritten = "another file has since been written to this path" if file.overwritten else ""
    return row | {
        "file": file.path,
        "folder": file.origin,
        "duplicate_of": file.duplicate_of,
        "note": "; ".join(filter(None, [row["note"], overwritten])),
        "mask": entry.mask if entry and file.result.disc is not None else "",
        "overlay": entry.overlay if entry else "",
    }


def _anonymise_file(file: FileResult, pseudonyms: Pseudonyms) -> FileResult:
    result = file.result
    original_id = file.duplicate_of_id
    return replace(
        file,
        path=pseudonyms.derive_id("file", str(file.file_id)),
        origin=pseudonyms.derive_id("folder", file.origin),
        duplicate_of=pseudonyms.derive_id("file", str(original_id)) if original_id else "",
        result=replace(
            result,
            patient_id=pseudonyms.derive_id("patient", result.patient_id),
            study_uid=pseudonyms.derive_id("study", result.study_uid),
            sop_instance_uid=pseudonyms.derive_id("instance", result.sop_instance_uid),
            person=pseudonyms.derive_id("person", result.person),
            photographer=pseudonyms.derive_id("person", result.photographer),
        ),
    )
