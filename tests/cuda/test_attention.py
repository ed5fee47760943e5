"""Paged and tower attention against the reference."""

import numpy as np
import pytest

from tests.cuda.devices import NARROW, assert_as_reference, computed, ints, make_ops, noise, split_attention

LENGTHS = (300, 21, 50)


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """So that a short context goes round all the splits more than once."""
    split_attention(monkeypatch, 2)


def paged(
    key_ranges,
    num_heads=3,
    num_kv_heads=1,
    head_dim=24,
    block_size=48,
    lengths=LENGTHS,
    latent_dim=0,
    sinks=None,
    soft_cap=0.0,
):
    """A function and its inputs. A view is (sequence, first, end), and the sequences lie in shuffled blocks."""
    offsets = np.cumsum([0, *(-(-length // block_size) for length in lengths)])
    table = np.random.default_rng(0).permutation(offsets[-1])
    slots = [
        table[offset + token // block_size] * block_size + token % block_size
        for offset, length in zip(offsets, lengths, strict=False)
        for token in range(length)
    ]

    def attend(ops, queries, keys, values, slots, table, key_ranges):
        pages = ops.allocate_kv(int(offsets[-1]), block_size, num_kv_heads, head_dim, latent_dim)
        ops.write_kv(pages, keys, None if latent_dim else values, slots)
        sink_row = None if sinks is None else ops.upload(np.array([sinks], np.float32))
        return ops.paged_attention(queries, pages, table, key_ranges, head_dim**-0.5, sink_row, soft_cap)

    queries = np.concatenate([2 * noise(1, num_heads * head_dim, seed=end) for _, _, end in key_ranges])
    keys, values = (noise(len(slots), num_kv_heads * head_dim, seed=seed) for seed in (1, 2))
    rows = ints([(offsets[sequence], first, end) for sequence, first, end in key_ranges], 3)
    return attend, queries, keys, values, ints(slots), ints(table), rows


VIEWS = {
    "decode": [(0, 0, 300), (1, 0, 21), (2, 0, 1)],
    "prefill beside decode": [(1, 0, 21), *((2, 0, end) for end in range(38, 51)), (0, 0, 257)],
    "window": [(0, end - 70, end) for end in range(190, 202)],
    "chunks": [(0, (end - 1) // 128 * 128, end) for end in range(251, 262)],
    "span": [(2, 0, 30), *[(2, 0, 36)] * 6, (2, 0, 37)],
    "cross": [(1, 0, 0), (1, 0, 0), (1, 0, 21), (1, 0, 21), (0, 0, 0)],
    "sequences that alternate": [(1, 0, 5), (2, 0, 9), (1, 0, 6), (2, 0, 10)],
}


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_each_row_sees_what_its_view_says(name, is_split, monkeypatch):
    split_attention(monkeypatch, 1 + is_split)
    assert_as_reference(*paged(VIEWS[name]))


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim"), [(2, 2, 64), (10, 2, 128), (2, 1, 256), (8, 1, 512), (40, 1, 8)]
)
def test_head_sizes_and_groups(num_heads, num_kv_heads, head_dim):
    key_ranges = [(0, 0, 69), (0, 0, 70)]
    assert_as_reference(*paged(key_ranges, num_heads, num_kv_heads, head_dim, 16, lengths=[70]), dtype=NARROW)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("option", [dict(sinks=[-90, 2, 5]), dict(soft_cap=1.5), dict(latent_dim=18)], ids=str)
def test_sinks_caps_and_latents(option, is_split, monkeypatch):
    split_attention(monkeypatch, 1 + is_split)
    assert_as_reference(*paged([(1, 0, 0), (1, 0, 21), (0, 50, 120), (0, 51, 121)], **option))


def test_a_long_context_goes_round_the_real_splits(monkeypatch):
    monkeypatch.undo()
    length = 2100
    assert_as_reference(*paged([(0, 0, length)], head_dim=16, lengths=[length]))


def test_a_deterministic_row_has_the_same_bits_alone_and_in_a_prefill(monkeypatch):
    monkeypatch.undo()
    ops, key_ranges = make_ops(dtype=NARROW, deterministic=True), VIEWS["window"]
    assert np.array_equal(computed(ops, *paged(key_ranges[2:3]))[0], computed(ops, *paged([(1, 0, 9), *key_ranges]))[3])


@pytest.mark.parametrize("dtype", ["float32", NARROW])
def test_tower_rows_see_their_ranges(dtype):
    def attend(ops, queries, both, ranges):
        return ops.attention(queries, *ops.split(both, [72, 72]), ranges, 72, 0.1)

    ranges = ints([(0, 9)] * 9 + [(9, 90)] * 27 + [(5, 5)], 2)
    assert_as_reference(attend, noise(37, 144), noise(90, 144), ranges, dtype=dtype)
