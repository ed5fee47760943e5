"""Pool sizing, weights in host memory, and running out."""

import errno

import numpy as np
import pytest
import torch

from tests.cuda.devices import AvailableDevice, InterpretedDevice, make_ops, matrix, noise
from whimbrel.core.errors import StartupError, WorkerError
from whimbrel.ops.cuda import weights
from whimbrel.ops.cuda.backend import GRAPH_OVERHEAD_BYTES
from whimbrel.ops.cuda.weights import Offloaded, Weight, choose_offloaded


def weight_of(num_bytes, **options):
    return Weight([matrix(np.empty((num_bytes // 4, 1)))], torch.float32, **options)


def run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(("is_eager", "kept"), [(True, 1000), (False, 2000 + GRAPH_OVERHEAD_BYTES)])
def test_the_pool_leaves_memory_for_the_rehearsed_step_and_for_graphs(is_eager, kept):
    gpu, graphs_in_rehearsal = InterpretedDevice(limit_bytes=2**30), []
    gpu.peak_bytes = lambda work: work() or 1000
    ops = make_ops(gpu, enforce_eager=is_eager)
    assert ops.free_memory_bytes(lambda: graphs_in_rehearsal.append(ops.uses_graphs)) == 2**30 - kept
    assert graphs_in_rehearsal == [False] and ops.uses_graphs != is_eager


def test_no_weight_is_offloaded_while_all_fit():
    assert choose_offloaded([weight_of(400), weight_of(600)], 1000, may_offload=True) == set()


def test_experts_are_offloaded_first_and_leave_memory_for_their_copies():
    dense, experts = [weight_of(40) for _ in range(5)], [weight_of(100, num_matrices=5) for _ in range(8)]
    assert choose_offloaded([*dense, *experts], 800, may_offload=True) == set(experts[:4])


@pytest.mark.parametrize(
    ("may_offload", "advice"), [(False, "host memory with --max-gpu-memory"), (True, "Raise --max")]
)
def test_weights_that_cannot_fit_are_refused_with_advice(may_offload, advice):
    with pytest.raises(StartupError, match=advice):
        choose_offloaded([weight_of(1000, is_table=True), weight_of(40)], 1000, may_offload)


def test_max_gpu_memory_keeps_the_rest_on_the_host_and_changes_no_result():
    ops = make_ops(InterpretedDevice(limit_bytes=8000), max_gpu_memory=8000)
    matrices = [noise(16, 16, seed=seed) for seed in range(10)]
    handles = [ops.load_linear(matrix(values, str(index)), "float32") for index, values in enumerate(matrices)]
    ops.finish_loading(None)
    assert sum(weight.resident is not None for (weight,), _ in handles) == 3  # and two landing, in 6,000 bytes
    assert not ops.uses_graphs
    for handle, values in zip(handles, matrices, strict=True):
        assert np.array_equal(ops.download(ops.linear(ops.upload(np.eye(16, dtype=np.float32)), handle)), values.T)


def test_the_chosen_experts_are_fetched_whole_and_the_others_not(monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 64)
    values = torch.from_numpy(noise(5, 3, 10))  # 120 bytes each, so that experts share pieces
    offloaded = Offloaded(AvailableDevice(0, None), values)
    offloaded.pieces[4] = None  # holds only a part of expert 2
    assert torch.equal(offloaded.fetch([4, 1], 5).cpu()[[1, 4]], values[[1, 4]])


def test_a_tied_head_takes_no_memory_of_its_own():
    ops, table = make_ops(), matrix(noise(9, 4))
    assert ops.load_embedding(table, "float32") is ops.load_head(table, "float32")[0][0]


def test_a_kernel_cache_that_cannot_be_written_is_named():
    def compile_kernel(_):
        raise OSError(errno.EROFS, "Read-only file system", ".triton")

    ops = make_ops()
    with pytest.raises(WorkerError, match=r"Read-only.*TRITON_CACHE_DIR"):
        ops.call_host(compile_kernel, ops.upload(noise(1, 4)))


def test_running_out_of_memory_names_the_flags_to_change(monkeypatch):
    ops = make_ops()
    x = ops.upload(noise(1, 4))
    with pytest.raises(WorkerError, match=r"ran out of memory in a step.*--max-num-batched-tokens"):
        ops.record(lambda x: ops.call_host(run_out, x))(x)
    monkeypatch.setattr(torch, "zeros", run_out)
    with pytest.raises(StartupError, match=r"KV cache.*--kv-cache-memory"):
        ops.allocate_kv(1, 16, 1, 16)
