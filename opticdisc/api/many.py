"""Measuring many photographs, in order, on every core."""

import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from opticdisc.api.arguments import ImageSource
from opticdisc.api.cohort import CohortEntry, list_cohort_entries
from opticdisc.api.result import Result
from opticdisc.api.single import Analyser
from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.local.pool import ProcessPool, WorkerLost
from opticdisc.orchestrator.intake.walker import describe_open_error
from opticdisc.shared.domain.statuses import FAILED
from opticdisc.shared.errors import OUT_OF_MEMORY, OpticDiscError
from opticdisc.shared.results import PhotographResult
from opticdisc.workers.process_setup import tune_process

# The number of photographs that amortises the start-up of one more process.
_PHOTOGRAPHS_PER_PROCESS = 12
# The maximum number of buffered out-of-order results, per process.
_MAX_BUFFERED_PER_PROCESS = 4
_TIMEOUT_S = 120
_WORKER_LOST_REASON = "it crashed its process or overran its time"


def analyse_many(
    photographs: ImageSource | Iterable[ImageSource],
    *,
    jobs: int | None = None,
    eye: str | Iterable[str | None] | None = None,
    policy: str | Path = "default",
    cup: ImageSource | Iterable[ImageSource | None] | None = None,
    models_dir: str | Path | None = None,
    progress: bool | None = None,
) -> Iterator[Result]:
    """Yield a result for each path, array or file in a folder, in order, as they are asked for.

    Each has the columns of `analyse`, and also `file` and `folder`. A bad file gets a `failed`
    result, and the rest go on. `eye` and `cup` hold for all, or have one entry for each photograph.
    At most `jobs` processes work, by default one for each core. A progress bar is shown in a
    terminal or a notebook, unless `progress` says otherwise.
    """
    if jobs is not None and jobs < 1:
        raise ValueError("jobs must be at least 1, or None for every core.")
    analyser, entries = (
        Analyser.from_arguments(policy, models_dir),
        list_cohort_entries(photographs, eye, cup),
    )
    total, process_count = None, jobs or get_cpu_count()
    if isinstance(entries, Sized):
        total = len(entries)
        process_count = min(process_count, total // _PHOTOGRAPHS_PER_PROCESS)
    # A daemon, such as a worker of the caller's own pool, cannot start processes.
    if process_count <= 1 or multiprocessing.current_process().daemon:
        return _show_progress(map(partial(_analyse_entry, analyser), entries), total, progress)
    return _show_progress(_analyse_in_pool(analyser, entries, process_count), total, progress)


def _show_progress(
    results: Iterator[Result], total: int | None, is_enabled: bool | None
) -> Iterator[Result]:
    if is_enabled is None:
        is_enabled = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    # Unlike rich, tqdm draws in a notebook without ipywidgets.
    yield from tqdm(results, "Measuring", total, unit="photograph", disable=not is_enabled)


def _create_failed_result(entry: CohortEntry, reason: str) -> Result:
    return Result(
        PhotographResult(status=FAILED, reason=reason, eye=entry.eye, software_version=""),
        path_columns=entry.path_columns,
    )


def _analyse_entry(analyser: Analyser, entry: CohortEntry) -> Result:
    if entry.read_error:
        return _create_failed_result(entry, entry.read_error)
    try:
        return analyser.analyse_photograph(
            entry.photograph, entry.eye, entry.cup, entry.path_columns
        )
    except OpticDiscError:
        # A missing model affects every photograph.
        raise
    except OSError as error:
        is_cup = isinstance(entry.cup, Path) and error.filename == str(entry.cup)
        return _create_failed_result(
            entry, ("its cup mask: " if is_cup else "") + describe_open_error(error)
        )
    except MemoryError:
        return _create_failed_result(entry, OUT_OF_MEMORY)
    except Exception as error:  # As in `run`, one photograph never aborts the batch.
        return _create_failed_result(
            entry, f"it raised {type(error).__name__}; `analyse` shows where"
        )


class _PoolWithoutMain(ProcessPool):
    """Its processes do not import the caller's script, which then needs no `__main__` guard."""

    def start_process(self, *, may_fork: bool = False) -> Any:
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            return super().start_process(may_fork=may_fork)
        finally:
            sys.modules["__main__"] = main_module


def _initialise_worker(analyser: Analyser) -> Callable[[tuple[int, CohortEntry]], Result]:
    """Initialise a process of the pool, and return its job handler."""
    tune_process()
    return lambda job: _analyse_entry(analyser, job[1])


def _analyse_in_pool(
    analyser: Analyser, entries: Iterable[CohortEntry], process_count: int
) -> Iterator[Result]:
    jobs, results = enumerate(entries), dict[int, Result]()
    next_index = 0
    with _PoolWithoutMain(process_count, _initialise_worker, analyser) as pool:
        while True:
            # Submit before yielding, so that the processes stay busy while the caller is slow.
            while pool.has_capacity and len(results) < _MAX_BUFFERED_PER_PROCESS * process_count:
                if (job := next(jobs, None)) is None:
                    break
                pool.submit(job, _TIMEOUT_S)
            if is_next := next_index in results:
                yield results.pop(next_index)
                next_index += 1
            elif not pool.active_jobs:
                return
            for (index, entry), result in pool.wait_for_results(0 if is_next else None):
                is_lost = isinstance(result, WorkerLost)
                results[index] = (
                    _create_failed_result(entry, _WORKER_LOST_REASON) if is_lost else result
                )
