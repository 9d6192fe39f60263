"""Ingesting, measuring and exporting files in one output directory, with no broker."""

from collections.abc import Callable, Iterator
from pathlib import Path

from opticdisc.local.export import write_results
from opticdisc.local.output_directory import (
    STORE_FILE,
    lock_directories,
    mark_stale,
    open_directory_store,
)
from opticdisc.local.progress import show_progress
from opticdisc.local.run_state import RunState, load_run_state, save_run_state
from opticdisc.local.runner import Runner
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.intake.directory_intake import DirectoryIntake
from opticdisc.orchestrator.intake.incoming import RUN
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.manifest import MetadataResolver
from opticdisc.orchestrator.intake.own_output import sync_export_markers
from opticdisc.orchestrator.intake.shards import Shard, ShardFilter
from opticdisc.orchestrator.rerun.fuse import apply_policy
from opticdisc.orchestrator.rerun.policy_names import (
    find_policy,
    format_versioned_name,
    needs_store,
)
from opticdisc.orchestrator.service.retention import delete_expired_originals
from opticdisc.shared.broker.steps import LIVE, Step
from opticdisc.shared.decision.policy import load_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import job_queue, policies
from opticdisc.shared.store.database import get_run_store_url


def measure_files(
    settings: Settings,
    files: DirectoryIntake,
    metadata_resolver: MetadataResolver | None,
    output_directory: Path,
    *,
    policy_name: str | None,
    process_count: int | None,
    log_message: Callable[[str], None],
    shard: Shard | None = None,
) -> Summary:
    has_store = path_exists(output_directory / STORE_FILE)
    # Reject an invalid policy before anything is written.
    if policy_name and not (needs_store(policy_name) and has_store):
        load_policy(policy_name, settings.models_dir)
    with Runner(get_run_store_url(output_directory), settings, process_count) as runner:
        if not has_store:
            # Forking saves 0.9 s of CPU on imports; a run of one photograph takes 1.8 s with it.
            runner.start_worker(may_fork=True)
        with (
            open_directory_store(output_directory, create=True) as store,
            lock_directories(output_directory),
        ):
            if shard and (previous_shard := load_run_state(store).shard) not in (None, shard):
                raise OpticDiscError(
                    f"{output_directory} holds shard {previous_shard}. Give shard {shard} its "
                    "own --out."
                )
            save_run_state(store, RunState(shard=shard, is_finished=False))
            mark_stale(output_directory)
            # Marks the dicom/ and labels/ of an older release, so that they are not ingested.
            sync_export_markers(output_directory)
            if policy_name:
                apply_policy(store, find_policy(store, policy_name))
            elif (policy := policies.get_active_policy(store)).version != find_policy(
                store, "default"
            ).version:
                log_message(
                    f"The policy is {format_versioned_name(policy)}, as last time; "
                    "--policy default goes back."
                )
            store.disable_fsync()
            with store.write() as connection:
                # One attempt each, so that a file that hangs does not delay every run for long.
                job_queue.retry_failed_photographs(
                    connection, LIVE, attempts_used=settings.max_attempts - 1
                )
            intake = Intake(store, settings, metadata_resolver)
            shard_filter = ShardFilter(shard, intake.resolver, files.paths)
            batch_size = runner.get_batch_size(files.file_count // (shard.count if shard else 1))
            with show_progress("Measuring", files.file_count) as on_progress:
                # Photographs left unfinished by an earlier run are counted twice below, as known
                # files and when they finish. Subtract them once.
                on_progress(-job_queue.get_backlog(store).photograph_count)

                def ingest_batches() -> Iterator[list[Step]]:
                    for batch in files.ingest_batches(
                        intake, RUN, LIVE, batch_size, shard_filter.select_file
                    ):
                        on_progress(len(batch.file_ids) + batch.unselected_count - len(batch.steps))
                        yield batch.steps

                runner.run_jobs(store, ingest_batches(), on_progress)
            save_run_state(store, RunState(shard=shard, input_checksum=shard_filter.input_checksum))
            delete_expired_originals(store, settings.keep_bytes_days)
            summary = write_results(store, runner, output_directory).summary
            # Closing the last connection checkpoints SQLite's write-ahead log into the main file.
            runner.close()
            store.reclaim_free_space()
    return summary
