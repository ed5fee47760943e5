"""Recordings, their fusions, and the padding and buffers of graphs."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.cuda.devices import AvailableDevice, ints, make_ops, noise, split_attention
from whimbrel.ops.cuda import graphs
from whimbrel.ops.cuda.graphs import bucket_sizes
from whimbrel.ops.reference import ReferenceOps

WIDTH = 16


class WatchedDevice(AvailableDevice):
    def __init__(self):
        super().__init__(0, None)
        self.captured, self.replayed = [], []

    def capture(self, work):
        replay, result = super().capture(work)
        self.captured.append(len(result))
        return lambda: (self.replayed.append(len(result)), replay()), result


@pytest.fixture(autouse=True)
def no_splits(monkeypatch):
    split_attention(monkeypatch, 1)


def recorded_step(ops, after=lambda x: x, place=lambda slots: slots):
    """A function of a step's (start, end) in one sequence, and the pages that it fills."""
    pages = ops.allocate_kv(2, 16, 1, WIDTH)

    def forward(x, wanted, slots, table, key_ranges):
        ops.write_kv(pages, x, x, slots)
        return ops.take_rows(after(ops.paged_attention(x, pages, table, key_ranges, 0.25)), wanted)

    recorded = ops.record(forward)

    def step(start, end, num_wanted=1):
        tokens = range(start, end)
        key_ranges, wanted = (
            ints([(0, 0, token + 1) for token in tokens], 3),
            ints(range(len(tokens))[::-1][:num_wanted]),
        )
        return recorded(noise(16, WIDTH)[start:end], wanted, place(ints(tokens) + 16), ints([1]), key_ranges)

    return step, pages


def assert_steps_as_reference(ops, steps, after=lambda ops, x: x):
    results = []
    for each in (ops, ReferenceOps()):
        step, _ = recorded_step(each, lambda x, each=each: after(each, x))
        held = [step(*arguments) for arguments in steps]  # read only once all have run
        results.append([each.download(x) for x in held])
    for got, expected in zip(*results, strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_buckets_end_at_the_step_budget_and_at_most_double_a_step():
    assert bucket_sizes(20) == [1, 2, 4, 8, 16, 20]
    sizes = bucket_sizes(8192)
    assert sizes[-1] == 512 and all(larger <= 2 * size for size, larger in pairwise(sizes))


def test_steps_are_padded_to_their_bucket_and_keep_their_results():
    ops = make_ops(WatchedDevice(), max_num_batched_tokens=4)
    assert_steps_as_reference(ops, [(0, 4, 4), (4, 7, 2), (7, 8), (8, 10, 0), (10, 15), (15, 16)])
    assert ops.gpu.captured == [4, 2, 1]
    assert ops.gpu.replayed == [4, 4, 1, 2, 1]  # five rows are more than any graph has


def test_an_input_that_is_already_on_the_gpu_is_padded_too():
    ops = make_ops(WatchedDevice(), max_num_batched_tokens=4)
    step, pages = recorded_step(ops, place=ops.upload)
    step(0, 4)
    pages.keys.zero_()
    step(4, 7)
    assert ops.gpu.replayed == [4, 4]
    assert pages.keys.any(1).nonzero().flatten().tolist() == [20, 21, 22]


def test_neither_padding_nor_a_capture_writes_to_a_page():
    step, pages = recorded_step(make_ops(max_num_batched_tokens=4))
    step(0, 4)
    pages.keys.zero_()
    step(4, 7)
    assert pages.keys.any(1).nonzero().flatten().tolist() == [20, 21, 22]


def test_a_later_recording_captures_only_what_it_keeps_running_and_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(graphs, "MISSES_BEFORE_CAPTURE", 2)
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 3)
    ops = make_ops(WatchedDevice(), max_num_batched_tokens=2)
    recorded_step(ops)[0](0, 1)
    assert_steps_as_reference(ops, [(0, 2), (2, 3), (3, 4), (4, 6), (6, 7)])
    assert (ops.gpu.captured, ops.gpu.replayed) == ([2, 1, 1], [1, 1, 1])


def test_a_table_longer_than_its_buffer_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_TABLE_BLOCKS", 0)
    ops = make_ops(WatchedDevice(), max_num_batched_tokens=1)
    assert_steps_as_reference(ops, [(0, 1)])
    assert ops.gpu.replayed == []


def test_enforce_eager_captures_nothing():
    ops = make_ops(WatchedDevice(), enforce_eager=True)
    assert_steps_as_reference(ops, [(0, 3)])
    assert ops.gpu.captured == []


def test_a_host_call_is_made_in_every_step():
    ops, calls = make_ops(WatchedDevice()), []

    def double(x):
        calls.append(len(x))
        return 2 * x

    assert_steps_as_reference(ops, [(0, 3), (3, 4)], lambda ops, x: ops.call_host(double, x))
    assert calls == [3, 1, 3, 1] and ops.gpu.captured == []


def test_a_raw_torch_op_in_a_recording_raises():
    with pytest.raises(TypeError, match="only through `ops`"):
        make_ops().record(torch.relu)(noise(1, 4))


def test_norms_rotations_and_kv_writes_fuse_unless_another_op_reads_between():
    ops = make_ops()
    weight, pages = ops.upload(noise(1, WIDTH)), ops.allocate_kv(1, 16, 1, WIDTH)

    def forward(x, turns, slots):
        hidden = ops.rms_norm(x + x, weight, 1e-6)
        ops.write_kv(pages, ops.rotate(ops.rms_norm(hidden, weight, 1e-6), turns, 8), hidden, slots)
        shared = ops.rotate(hidden, turns, 8)
        ops.write_kv(pages, shared, hidden, slots)
        return shared

    names = [op.function.__name__ for op in ops._record(forward, 3).ops]
    assert names == ["add_and_norm", "write_kv", "rotate", "write_kv"]
