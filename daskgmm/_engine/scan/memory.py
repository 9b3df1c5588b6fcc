"""How much memory this process may still take."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def free_memory() -> int:
    """The least that the machine, a container or job, and `ulimit` leave."""
    process = psutil.Process()
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        used = process.memory_info()
        free += [limit - used.rss for limit in cgroup_limits(Path("/"))]
        for resource, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    return max(min(free), 0)


def cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of this process's control group and those above it.

    Dask reads only the topmost, which misses the limits that SLURM and systemd set.
    """
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in Path(group), *Path(group).parents:
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            file = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()) != "max":
                yield int(limit)
