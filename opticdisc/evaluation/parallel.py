"""An ordered parallel map with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import track

from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.local.pool import ProcessPool, WorkerLost
from opticdisc.shared.errors import OpticDiscError
from opticdisc.workers.process_setup import tune_process

# A new process amortises its start-up over about this many items.
_ITEMS_PER_PROCESS = 50
_ITEM_TIMEOUT_S = 600


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int | None, description: str
) -> list[Result]:
    """Return `function` of each item, in order, computed by at most `jobs` processes."""
    process_count = min(jobs or get_cpu_count(), 1 + len(items) // _ITEMS_PER_PROCESS)
    if process_count == 1:
        tune_process()
        completed: Iterator[tuple[int, Result]] = enumerate(map(function, items))
    else:
        completed = _map_unordered(function, items, process_count)
    console = Console(stderr=True)
    results = dict(track(completed, description, len(items), console=console, transient=True))
    return [results[index] for index in range(len(items))]


def _initialise_process(function: Callable[[Any], Any]) -> Callable[[tuple[int, Any]], Any]:
    tune_process()
    return lambda job: function(job[1])


def _map_unordered(
    function: Callable[[Any], Any], items: Sequence[Any], process_count: int
) -> Iterator[tuple[int, Any]]:
    """Yield (index, result) in order of completion."""
    pending = enumerate(items)
    with ProcessPool(process_count, _initialise_process, function) as pool:
        while True:
            while pool.has_capacity and (job := next(pending, None)):
                pool.submit(job, _ITEM_TIMEOUT_S)
            if not pool.active_jobs:
                return
            for (index, _), result in pool.wait_for_results():
                if isinstance(result, WorkerLost):
                    raise OpticDiscError(
                        f"A process crashed or timed out on photograph {index + 1} of "
                        f"{len(items)}. Free some memory, or lower --jobs."
                    )
                yield index, result
