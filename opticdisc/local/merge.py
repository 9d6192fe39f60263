"""Combining the output directories of several runs into one."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from opticdisc.local.export import write_results
from opticdisc.local.image_reuse import ImageReusingRunner
from opticdisc.local.output_directory import STORE_FILE, lock_directories, open_directory_store
from opticdisc.local.progress import show_progress
from opticdisc.local.run_state import RUN_STATE_PROPERTY, RunState, load_run_state
from opticdisc.orchestrator.export.summary import Summary
from opticdisc.orchestrator.rerun.policy_names import format_versioned_name
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import database, erasure, job_queue, patients, policies, store_copy
from opticdisc.shared.store.database import get_run_store_url, open_store

# A hash of the sources' revisions, by which a repeated command recognises its own output.
_SOURCES_PROPERTY = "merged_from"
_PARTIAL_FILE = f"{STORE_FILE}.partial"
_MAX_LISTED_NAMES = 20


@dataclass(frozen=True, kw_only=True)
class _Source:
    directory: Path
    state: RunState
    pending_count: int
    policy: Policy
    model_versions: set[str]
    revision: str


def merge_directories(
    settings: Settings,
    directories: Sequence[Path],
    output_directory: Path,
    *,
    allow_mixed: bool,
    allow_partial: bool,
    process_count: int | None,
    log_message: Callable[[str], None],
) -> Summary:
    """The store appears only when it is complete, and a repeat resumes its export."""
    directories = list({directory.resolve(): directory for directory in directories}.values())
    if any(directory.resolve() == output_directory.resolve() for directory in directories):
        raise OpticDiscError(f"{output_directory} is also an input. Give --out a new directory.")
    if invalid := [path for path in directories if not path_exists(path / STORE_FILE)]:
        raise OpticDiscError(
            f"There is no {STORE_FILE} in {_join_names(invalid)}. Give output directories of "
            "`opticdisc run`, and check that each shard's job has started."
        )
    # Before any lock, which a shard that is still running holds.
    _check_complete([_inspect_source(path) for path in directories], allow_partial)
    output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    url = get_run_store_url(output_directory)
    with (
        lock_directories(output_directory, *directories),
        ImageReusingRunner(url, settings, process_count) as runner,
    ):
        sources = [_inspect_source(path) for path in directories]
        _check_complete(sources, allow_partial)
        if not allow_mixed:
            _check_compatible(sources)
        revisions = " ".join(sorted(source.revision for source in sources))
        sources_hash = hashlib.sha256(revisions.encode()).hexdigest()
        if not path_exists(output_directory / STORE_FILE):
            _build_store(sources, output_directory, sources_hash, runner, log_message)
        with open_directory_store(output_directory) as store:
            if database.get_property(store, _SOURCES_PROPERTY) != sources_hash:
                raise OpticDiscError(
                    f"{output_directory} has a store that was not merged from these directories "
                    "as they are now. Give --out a new directory. To keep that store's decisions, "
                    "give it as one more input."
                )
            if uid_count := store_copy.count_unchecked_uids(store):
                log_message(
                    f"Warning: {uid_count:,} values of sop_instance_uid are on several "
                    "photographs. A single run would have compared them, so check their patients."
                )
            return write_results(store, runner, output_directory).summary


def _inspect_source(directory: Path) -> _Source:
    with open_directory_store(directory) as store:
        return _Source(
            directory=directory,
            state=load_run_state(store),
            pending_count=job_queue.get_backlog(store).photograph_count,
            policy=policies.get_active_policy(store),
            model_versions=store_copy.list_model_versions(store),
            revision=patients.get_store_revision(store),
        )


def _check_complete(sources: list[_Source], allow_partial: bool) -> None:
    if unfinished := [
        f"{x.directory} (shard {x.state.shard})" if x.state.shard else x.directory
        for x in sources
        if x.pending_count or not x.state.is_finished
    ]:
        raise OpticDiscError(
            f"Not finished: {_join_names(unfinished)}. Wait for each one's `opticdisc run`, or "
            "repeat it; it resumes where it stopped."
        )
    if allow_partial or not (shards := {x.directory: x.state for x in sources if x.state.shard}):
        return
    present = {str(state.shard) for state in shards.values()}
    counts = sorted({state.shard.count for state in shards.values() if state.shard})
    expected = (f"{index}/{count}" for count in counts for index in range(1, count + 1))
    if missing := [name for name in expected if name not in present]:
        raise OpticDiscError(
            f"Missing shard {_join_names(missing)}. Give every shard's directory, or add "
            "--allow-partial to merge without those patients."
        )
    first_by_count: dict[int, Path] = {}
    for directory, state in shards.items():
        first = first_by_count.setdefault(state.shard.count if state.shard else 0, directory)
        if state.input_checksum != shards[first].input_checksum:
            raise OpticDiscError(
                f"{first} and {directory} were given different files or patients, so some files "
                "may be in no shard. Repeat every shard's run with the same input, --manifest and "
                "--name-pattern, or add --allow-partial."
            )


def _check_compatible(sources: list[_Source]) -> None:
    first = sources[0]
    for source in sources:
        if source.policy.version != first.policy.version:
            raise OpticDiscError(
                f"{first.directory} has the policy {format_versioned_name(first.policy)}, and "
                f"{source.directory} has {format_versioned_name(source.policy)}. Apply one policy "
                "with `opticdisc fuse --run DIR`, or add --allow-mixed."
            )
    # A source has no version of a model that none of its photographs has reached.
    first_by_model: dict[str, tuple[Path, set[str]]] = {}
    for source in sources:
        for model in sorted({version.rpartition("-")[0] for version in source.model_versions}):
            versions = {x for x in source.model_versions if x.rpartition("-")[0] == model}
            directory, expected = first_by_model.setdefault(model, (source.directory, versions))
            if versions != expected:
                raise OpticDiscError(
                    f"{directory} was measured with the model {_join_names(sorted(expected))}, and "
                    f"{source.directory} with {_join_names(sorted(versions))}. Use one model with "
                    "`opticdisc reprocess --run DIR`, or add --allow-mixed."
                )


def _build_store(
    sources: list[_Source],
    output_directory: Path,
    sources_hash: str,
    runner: ImageReusingRunner,
    log_message: Callable[[str], None],
) -> None:
    # Left by an interrupted command, with its write-ahead log.
    for suffix in ("", "-wal", "-shm"):
        (output_directory / f"{_PARTIAL_FILE}{suffix}").unlink(missing_ok=True)
    erased_count = 0
    with (
        open_store(f"{get_run_store_url(output_directory)}.partial") as target,
        show_progress("Merging", len(sources)) as on_progress,
    ):
        for source in sources:
            with open_directory_store(source.directory) as store:
                store_copy.copy_tombstones(target, store)
        for source in sources:
            with open_directory_store(source.directory) as store:
                result = store_copy.copy_store(target, store, [RUN_STATE_PROPERTY])
            erased_count += result.erased_count
            runner.add_source(source.directory, result.photograph_id_offset)
            on_progress(1)
        store_copy.restore_order(target)
        if policies.get_active_policy(target).version != sources[0].policy.version:
            policies.activate_policy(target, sources[0].policy)
        database.set_property(target, _SOURCES_PROPERTY, sources_hash)
        if erased_count:
            erasure.vacuum_database(target)
            log_message(f"Files left out because `opticdisc forget` erased them: {erased_count:,}.")
    (output_directory / _PARTIAL_FILE).replace(output_directory / STORE_FILE)


def _join_names(items: Iterable[object]) -> str:
    names = list(map(str, items))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
