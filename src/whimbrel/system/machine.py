"""The cores and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """The hardware threads within this process's affinity, by core, and the cores by socket. Linux only."""
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        core = _read(topology / "physical_package_id"), _read(topology / "thread_siblings_list") or str(cpu)
        cores.setdefault(core, []).append(cpu)
    return [cores[core] for core in sorted(cores, key=lambda core: core[0])]


def usable_threads(root: Path = Path("/")) -> int:
    """One thread a physical core, within affinity and the cgroup's quota. Spinning past a quota is ruinous."""
    count = len(physical_cores(root)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count(logical=False) or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota, period = quota or _read(folder / "cpu.cfs_quota_us"), period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            count = min(count, math.floor(int(quota) / int(period)))
    return max(count, 1)


def free_memory_bytes(root: Path = Path("/")) -> int:
    """Cached files count as free, since the kernel gives them up."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            free = min(free, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(free, 0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    for line in (_read(root / "proc/self/cgroup") or "0::/").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
