"""The cores and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from whimbrel.system.kernel_files import read_setting
from whimbrel.system.topology import compute_cores

# Past memory.high a process is not killed, but slowed to a crawl.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# In memory.stat. Shared memory and tmpfs are listed among the cached files too, but cannot be given up.
_UNRECLAIMABLE = ("anon", "shmem", "kernel_stack", "pagetables", "percpu", "slab_unreclaimable", "sock")
_UNRECLAIMABLE_V1 = ("total_rss", "total_shmem")


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The hardware threads of each core that is worth computing on, with neighbouring cores together."""
    return [core.cpus for core in compute_cores(root)]


def usable_threads(root: Path = Path("/")) -> int:
    """One thread a performance core, within affinity and the cgroup's quota. Spinning past a quota is ruinous."""
    count = len(physical_cores(root)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(logical=False) or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = read_setting(folder / "cpu.max").partition(" ")
        quota, period = (
            quota or read_setting(folder / "cpu.cfs_quota_us"),
            period or read_setting(folder / "cpu.cfs_period_us"),
        )
        if quota.isdigit() and period.isdigit():
            count = min(count, math.floor(int(quota) / int(period)))
    return max(count, 1)


def free_memory_bytes(root: Path = Path("/")) -> int:
    """Cached files count as free, since the kernel gives them up."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        limits = [int(text) for name in _MEMORY_LIMITS if (text := read_setting(folder / name)).isdigit()]
        if limits:
            free = min(free, min(limits) - _unreclaimable_bytes(folder))
    return max(free, 0)


def _unreclaimable_bytes(cgroup: Path) -> int:
    usage = dict(line.split() for line in read_setting(cgroup / "memory.stat").splitlines())
    names = _UNRECLAIMABLE_V1 if "total_rss" in usage else _UNRECLAIMABLE
    return sum(int(usage.get(name, 0)) for name in names)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    for line in (read_setting(root / "proc/self/cgroup") or "0::/").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))
