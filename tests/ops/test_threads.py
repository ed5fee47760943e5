"""Many threads, shown by counting: two cores cannot time them."""

import os

import numpy as np
import pytest

from tests.ops.arrays import matrix, normal
from tests.ops.factories import compute
from whimbrel.ops.cpu import backend
from whimbrel.ops.cpu.backend import CpuOps


def product(ops, x, weights, precision, gate=None):
    handle = ops.load_linear(weights, precision, gate)
    ops.finish_loading(None)
    before = ops.pool.counts()
    y = compute(ops, lambda ops, x: ops.linear(x, handle, None, "silu"), x)
    return y, np.subtract(ops.pool.counts(), before)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 7, 40])
def test_a_small_layer_has_work_for_64_threads_and_the_bits_of_one(precision, is_gated, rows):
    x, weights = normal(rows, 64), matrix(normal(1020, 64, seed=1), "up")
    gate = matrix(normal(1020, 64, seed=2), "gate") if is_gated else None
    alone, _ = product(CpuOps(1), x, weights, precision, gate)
    shared, (num_jobs, num_tasks, _) = product(CpuOps(64), x, weights, precision, gate)
    assert num_jobs == 1 and num_tasks >= 64
    assert np.array_equal(shared, alone)


def test_the_looks_for_a_task_do_not_grow_with_the_square_of_the_threads():
    ops, x = CpuOps(64), normal(1, 64)
    for _ in range(20):
        product(ops, x, matrix(normal(1024, 64)), "int8")
    num_jobs, _, num_looks = ops.pool.counts()
    assert 64 <= num_looks / num_jobs <= 64 + 63 * 7  # all looking everywhere would be 4,096


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_with_two_nodes_threads_stay_on_theirs_and_copy_their_share_of_a_weight(monkeypatch):
    allowed = os.sched_getaffinity(0)
    homes = [frozenset([cpu]) for cpu in sorted(allowed)[:2]]
    x, weights = normal(5, 64), matrix(normal(256, 64))
    expected, _ = product(CpuOps(2), x, weights, "int8")
    monkeypatch.setattr(backend, "thread_homes", lambda _: homes)
    monkeypatch.setattr(backend, "has_several_nodes", lambda: True)
    set_affinity, copiers, others = os.sched_setaffinity, [], set(os.listdir("/proc/self/task"))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: copiers.append(cpus))
    try:
        ops = CpuOps(2)
        [helper] = set(os.listdir("/proc/self/task")) - others
        assert [os.sched_getaffinity(0), os.sched_getaffinity(int(helper))] == homes
        assert np.array_equal(product(ops, x, weights, "int8")[0], expected)
        assert set(copiers) == set(homes)
    finally:
        set_affinity(0, allowed)
