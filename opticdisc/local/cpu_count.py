"""The number of cores that this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The files that hold the quota and its period: cgroup v2, and the `cpu` controller of v1.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def get_cpu_count(root: Path = Path("/")) -> int:
    """Return the smallest of the CPU affinity and the cgroup quotas, rounded up."""
    return min([os.process_cpu_count() or 1, *_iter_quotas(root)])


def _iter_quotas(root: Path) -> Iterator[int]:
    """A scheduler sets its quota on an ancestor, and a container sees its own cgroup as `/`."""
    lines = []
    with suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        cgroup = PurePosixPath(path.lstrip("/"))
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            for ancestor in (cgroup, *cgroup.parents):
                directory = root / "sys/fs/cgroup" / controller / ancestor
                # An unlimited quota is "max" in v2, and -1 in v1.
                with suppress(OSError, ValueError):
                    texts = [(directory / name).read_text() for name in _QUOTA_FILES[controller]]
                    quota_us, period_us = map(int, " ".join(texts).split())
                    if quota_us > 0:
                        yield math.ceil(quota_us / period_us)
