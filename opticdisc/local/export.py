"""Exporting a store into an output directory. Every command that writes one does it here."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from opticdisc.local.label_export import export_labels
from opticdisc.local.output_directory import (
    STORE_FILE,
    is_up_to_date,
    lock_directories,
    record_data_version,
)
from opticdisc.local.progress import show_progress
from opticdisc.local.runner import Runner
from opticdisc.orchestrator.export import writer
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.intake.own_output import (
    DICOM,
    LABELS,
    enable_export,
    sync_export_markers,
)
from opticdisc.orchestrator.screening.summaries import SummaryRefresher
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import Settings, load_settings
from opticdisc.shared.store import audit_log, result_reader
from opticdisc.shared.store.audit_log import AuditEvent
from opticdisc.shared.store.database import Store, get_run_store_url, open_store, to_absolute_url


@dataclass(frozen=True)
class ExportResult:
    summary: Summary
    # One message for each of dicom/ and labels/ that was written.
    messages: list[str]


def export_store(
    settings: Settings,
    output_directory: Path,
    run_directory: Path | None,
    *,
    anonymous: bool,
    dicom: bool,
    labels: bool,
    process_count: int | None,
) -> ExportResult:
    """Export the store of `run_directory`, or else of `settings` or of `output_directory`."""
    has_store = path_exists(output_directory / STORE_FILE)
    url = settings.database_url
    if run_directory:
        url = get_run_store_url(run_directory)
    elif has_store and url == settings.default_database_url:
        url = get_run_store_url(output_directory)
    if anonymous and dicom:
        raise OpticDiscError("DICOM results name their patient. Leave out --dicom or --anonymous.")
    if anonymous and (
        has_store
        or path_exists(output_directory / DICOM)
        or DICOM in sync_export_markers(output_directory)
    ):
        raise OpticDiscError(
            f"{output_directory} holds files that name patients. Give another --out."
        )
    source_url = (
        get_run_store_url(run_directory.resolve()) if run_directory else to_absolute_url(url)
    )
    own_urls = (get_run_store_url(output_directory), get_run_store_url(output_directory.resolve()))
    if has_store and source_url not in own_urls:
        raise OpticDiscError(
            f"{output_directory} shows a store of its own. "
            f"Give another --out, or --run {output_directory}."
        )
    with open_store(url, create=False, upgrade=url != settings.database_url) as store:
        output_directory.mkdir(parents=True, exist_ok=True)
        audit_log.record_command(store, AuditEvent.DOWNLOAD, "export" + " --anonymous" * anonymous)
        with lock_directories(output_directory, run_directory or output_directory):
            for name in [DICOM] * dicom + [LABELS] * labels:
                enable_export(output_directory, name)
            with Runner(url, settings, process_count) as runner:
                result = write_results(store, runner, output_directory, anonymous=anonymous)
            if run_directory and not is_up_to_date(store, run_directory):
                refresh_directory(store, run_directory)
    return result


def refresh_directory(store: Store, directory: Path, *, measure: bool = False) -> None:
    """Export into a locked `directory`. With `measure`, run the pending jobs first."""
    with Runner(store.url, load_settings()) as runner:
        if measure:
            runner.run_jobs(store)
        write_results(store, runner, directory)


def write_results(
    store: Store, runner: Runner, directory: Path, *, anonymous: bool = False
) -> ExportResult:
    """Write the tables, the report, and every stale image and DICOM file."""
    with record_data_version(store, directory):
        refresh_summaries(store, runner.process_count)
        with show_progress("Writing", result_reader.count_files(store)) as on_progress:
            render = partial(runner.render_images, store)
            summary = writer.export_results(
                store, directory, render, anonymous=anonymous, on_progress=on_progress
            )
        messages, optional_outputs = [], sync_export_markers(directory)
        if DICOM in optional_outputs:
            # Imported here for the start-up time of `run`, which rarely needs highdicom.
            from opticdisc.orchestrator.export.dicom import export_dicom

            messages.append(export_dicom(store, directory))
        if LABELS in optional_outputs:
            messages.append(export_labels(store, directory))
    return ExportResult(summary, messages)


def refresh_summaries(store: Store, thread_count: int = 1) -> None:
    """Register new pairs of photographs, and refresh the stale patient summaries."""
    refresher = SummaryRefresher(store, thread_count)
    if patient_count := refresher.count_stale():
        with show_progress("Comparing visits", patient_count) as on_progress:
            refresher.refresh_summaries(on_progress=on_progress)
