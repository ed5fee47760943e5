"""Which cores this process computes on, and where they lie. Linux only."""

import os
from pathlib import Path
from typing import NamedTuple

from whimbrel.system.kernel_files import read_setting

_CPUS = "sys/devices/system/cpu"
# Arm's middle cores have 0.75 to 0.9 of the largest capacity, and its little ones under a half.
_LEAST_CAPACITY = 0.7


class Core(NamedTuple):
    node: int  # of NUMA
    cpus: list[int]  # its hardware threads


def compute_cores(root: Path = Path("/")) -> list[Core]:
    """The fastest kind of core within this process's affinity, by node and socket.

    A step ends when its slowest task does, so an efficiency core would cost more than it adds.
    """
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in root.glob("sys/devices/system/node/node[0-9]*")
        for cpu in _cpu_list(folder / "cpulist")
    }
    cores: dict[tuple[int, str, str], list[int]] = {}
    for cpu in _performance_cpus(root):
        topology = root / _CPUS / f"cpu{cpu}/topology"
        siblings = read_setting(topology / "thread_siblings_list") or str(cpu)
        cores.setdefault((nodes.get(cpu, 0), read_setting(topology / "physical_package_id"), siblings), []).append(cpu)
    return [Core(key[0], cores[key]) for key in sorted(cores, key=lambda key: key[:2])]


def thread_homes(num_threads: int, root: Path = Path("/")) -> list[frozenset[int]]:
    """For each compute thread the CPUs that it keeps to: the fast ones of one node. Empty if any CPU will do.

    Neighbouring threads share a node, and a node has threads in proportion to its cores.
    """
    if not hasattr(os, "sched_getaffinity"):
        return []
    cores = compute_cores(root)
    by_node = {
        core.node: frozenset(cpu for each in cores if each.node == core.node for cpu in each.cpus) for core in cores
    }
    num_cpus = sum(map(len, by_node.values()))
    is_uniform = not has_several_nodes(root) and num_cpus == len(os.sched_getaffinity(0))
    if is_uniform or num_threads > num_cpus:
        return []
    return [by_node[cores[thread * len(cores) // num_threads].node] for thread in range(num_threads)]


def has_several_nodes(root: Path = Path("/")) -> bool:
    return len(_cpu_list(root / "sys/devices/system/node/has_cpu")) > 1


def _performance_cpus(root: Path) -> list[int]:
    allowed = sorted(os.sched_getaffinity(0))
    if of_intel := [cpu for cpu in _cpu_list(root / "sys/devices/cpu_core/cpus") if cpu in allowed]:
        return of_intel
    capacities = {cpu: int(read_setting(root / _CPUS / f"cpu{cpu}/cpu_capacity") or 1) for cpu in allowed}
    least = _LEAST_CAPACITY * max(capacities.values())
    return [cpu for cpu in allowed if capacities[cpu] >= least]


def _cpu_list(path: Path) -> list[int]:
    """From the kernel's form, such as 0-3,8."""
    runs = [run.split("-") for run in read_setting(path).split(",") if run]
    return [cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)]
