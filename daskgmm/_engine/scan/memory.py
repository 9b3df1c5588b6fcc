"""How much memory this process may still take."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of control groups: the files with the limits, the file with the usage, and the
# entries of memory.stat that count cached and mapped files, which the kernel can drop at any time.
_CGROUP_V1 = (
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")


def free_memory() -> int:
    """The least that the machine, a container or job, and `ulimit` leave."""
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        free += free_in_cgroups(Path("/"))
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    return max(min(free), 0)


def free_in_cgroups(root: Path) -> Iterator[int]:
    """What each limit leaves, in this process's control group and in those above it.

    Dask reads only the topmost group, which misses the limits that SLURM and systemd set.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        limits, usage, files = _CGROUP_V1 if controllers else _CGROUP_V2
        for path in Path(group), *Path(group).parents:
            folder = root / "sys/fs/cgroup" / controllers / path.relative_to("/")
            if found := [int(text) for name in limits if (text := _read(folder / name)).isdigit()]:
                stats = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                droppable = sum(int(stats.get(name, 0)) for name in files)
                yield min(found) - max(int(_read(folder / usage) or 0) - droppable, 0)


def _read(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
