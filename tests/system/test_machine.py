import os

import pytest

from whimbrel.system.machine import free_memory_bytes, physical_cores, usable_threads
from whimbrel.system.topology import thread_homes


def fake_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "100000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "3:cpu,cpuacct:/docker/x", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000",
          "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 2),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
    ],
)  # fmt: skip
def test_threads_fit_affinity_quota_and_physical_cores(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_threads(fake_root(tmp_path, files)) == threads


def test_cores_come_socket_by_socket_and_hold_only_usable_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)), raising=False)
    folder = "sys/devices/system/cpu/cpu{}/topology/"
    files = {folder.format(n) + "thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    files |= {folder.format(n) + "physical_package_id": str(n % 2) for n in range(8)}
    assert physical_cores(fake_root(tmp_path, files)) == [[0, 4], [2, 6], [1, 5], [3]]


INTEL_HYBRID = {"sys/devices/cpu_core/cpus": "0-3"}
ARM_HYBRID = {
    f"sys/devices/system/cpu/cpu{n}/cpu_capacity": str([1024, 800, 800, 800, 300][min(n, 4)]) for n in range(8)
}
TWO_NODES = {
    "sys/devices/system/node/has_cpu": "0-1",
    "sys/devices/system/node/node0/cpulist": "0-1,4-5",
    "sys/devices/system/node/node1/cpulist": "2-3,6-7",
}


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "homes"),
    [
        ({}, range(8), None, []),
        (INTEL_HYBRID, range(8), None, [{0, 1, 2, 3}] * 4),
        (ARM_HYBRID, range(8), None, [{0, 1, 2, 3}] * 4),
        (INTEL_HYBRID, range(8), 8, []),  # asked for by number
        (INTEL_HYBRID, range(4, 8), None, []),
        (TWO_NODES, range(8), None, [{0, 1, 4, 5}] * 4 + [{2, 3, 6, 7}] * 4),
        (TWO_NODES, range(8), 2, [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        (TWO_NODES, range(1, 4), None, [{1}, {2, 3}, {2, 3}]),
        (TWO_NODES, [2, 3], None, [{2, 3}] * 2),
    ],
)
def test_threads_keep_to_performance_cores_and_to_their_node(tmp_path, monkeypatch, files, allowed, threads, homes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    root = fake_root(tmp_path, files)
    assert thread_homes(threads or usable_threads(root), root) == homes


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"memory.max": "1000000", "memory.stat": "anon 300000\nfile 600000"}, 700000),
        ({"memory.max": "4000", "memory.stat": "anon 500\nfile 3200\nshmem 3000"}, 500),
        ({"memory.max": "4000", "memory.stat": "anon 500\npagetables 100\nslab_reclaimable 900"}, 3400),
        ({"memory.max": "max", "memory.high": "4000", "memory.stat": "anon 500"}, 3500),
        ({"memory.max": "3000", "memory.high": "4000", "memory.stat": "anon 3500"}, 0),
        ({"pod/memory.high": "4000", "pod/memory.stat": "anon 3000", "pod/app/memory.max": "2000"}, 1000),
        ({"memory/memory.limit_in_bytes": "4000", "memory/memory.stat": "shmem 9\ntotal_rss 9\ntotal_shmem 91"}, 3900),
    ],
)  # fmt: skip
def test_free_memory_is_what_the_cgroup_leaves_with_cached_files_counted_as_free(tmp_path, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    root = fake_root(tmp_path, files | {"proc/self/cgroup": "4:memory:/\n0::/pod/app"})
    assert free_memory_bytes(root) == free
