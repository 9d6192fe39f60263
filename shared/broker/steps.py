"""The pipeline's steps, and their batching into messages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

from opticdisc.shared.domain.method_names import METHODS

PREPARE, FUSION = "prepare", "fusion"
# Each step has a queue of the same name.
STEPS = (PREPARE, *METHODS, FUSION)

# Priorities. Lower numbers are consumed first.
LIVE, BACKLOG = 0, 9
# A larger submission gets BACKLOG priority, so that today's photographs are measured first.
MAX_LIVE_FILES = 200

# A message and its transactions cost about as much as a method, so photographs are batched.
MAX_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step that is ready to run for one photograph."""

    photograph_id: int
    name: str
    priority: int = LIVE
    attempts: int = 0


@dataclass(frozen=True, kw_only=True)
class Batch:
    name: str
    photograph_ids: list[int]
    priority: int


def group_into_batches(steps: Iterable[Step], size: int = MAX_BATCH_SIZE) -> Iterator[Batch]:
    """Group steps by name and priority. A retry is sent alone, as it may have killed a worker."""
    groups: dict[tuple[str, int, bool], list[int]] = defaultdict(list)
    for step in steps:
        groups[step.name, step.priority, step.attempts > 0].append(step.photograph_id)
    for (name, priority, is_retry), photograph_ids in groups.items():
        for chunk in split_into_chunks(photograph_ids, 1 if is_retry else size):
            yield Batch(name=name, photograph_ids=chunk, priority=priority)


def choose_batch_size(photograph_count: int, min_batch_count: int = 8) -> int:
    """Return a size that still distributes a small submission over several workers."""
    return max(1, min(MAX_BATCH_SIZE, photograph_count // min_batch_count))


def split_into_chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    return map(list, batched(items, size, strict=False))
