from functools import partial

import numpy as np
import pytest

from tests.ops.arrays import integers, normal
from tests.ops.factories import compute, every_instruction_set, relative_error
from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu.backend import CpuOps

pytestmark = every_instruction_set
BLOCKS = np.random.default_rng(0).permutation(24)
VIEWS = {
    "causal": lambda t: (0, t + 1),
    "window": lambda t: (max(0, t - 99), t + 1),
    "chunk": lambda t: (t - t % 200, t + 1),
    "span": lambda t: (0, 300 if 240 <= t < 300 else t + 1),
    "some see nothing": lambda t: (0, 0) if t % 5 == 0 else (3, 601),
}

OPTIONS = {
    "plain": {},
    "sinks": dict(sinks=np.array([[-90, -1, 0.5, 3, 6, 200]], np.float32)),
    "soft cap": dict(soft_cap=1.5),
    "latent": dict(latent_dim=40),
}


def paged(ops, queries, keys, values, key_ranges, *, head_dim, stale=None, latent_dim=0, sinks=None, soft_cap=0.0):
    """One sequence in scattered blocks, written in two steps that split a pair of tokens."""
    pages = ops.allocate_kv(len(BLOCKS), 32, ops.download(keys).shape[1] // head_dim, head_dim, latent_dim)

    def write(keys, values, slots):
        ops.write_kv(pages, ops.upload(keys), None if latent_dim else ops.upload(values), ops.upload(slots))

    slots = integers((BLOCKS[:, None] * 32 + np.arange(32)).ravel())
    if stale is not None:
        leftovers = np.full((len(slots), ops.download(keys).shape[1]), stale, np.float32)
        write(leftovers, leftovers, slots)
    for part in (slice(0, 37), slice(37, len(ops.download(keys)))):
        write(*(x[part] for x in (ops.download(keys), ops.download(values), slots)))
    table, sinks = ops.upload(integers([0, 0, *BLOCKS])), None if sinks is None else ops.upload(sinks)
    return ops.paged_attention(queries, pages, table, key_ranges, head_dim**-0.5, sinks, soft_cap)


def inputs(kind, heads, kv_heads, head_dim, tokens=601):
    keys, values = normal(tokens, kv_heads * head_dim, seed=1), normal(tokens, kv_heads * head_dim, seed=2)
    return normal(tokens, heads * head_dim), keys, values, integers([(2, *VIEWS[kind](t)) for t in range(tokens)])


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 2e-6), (False, 4e-3)])
@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads", "head_dim"),
    [
        ("causal", 6, 2, 64),
        ("window", 2, 2, 72),
        ("chunk", 7, 1, 24),
        ("span", 2, 1, 256),
        ("some see nothing", 2, 1, 32),
    ],
)
def test_paged_attention_matches_the_reference(isa, exact, tolerance, kind, heads, kv_heads, head_dim):
    arrays = inputs(kind, heads, kv_heads, head_dim)
    assert relative_error(isa, partial(paged, head_dim=head_dim), *arrays, exact=exact) < tolerance


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 2e-6), (False, 4e-3)])
@pytest.mark.parametrize("kind", ["window", "some see nothing"])
@pytest.mark.parametrize("option", ["sinks", "soft cap", "latent"])
def test_sinks_caps_and_latents_match_the_reference(isa, exact, tolerance, kind, option):
    attend = partial(paged, head_dim=56, **OPTIONS[option])
    assert relative_error(isa, attend, *inputs(kind, 6, 2, 56), exact=exact) < tolerance


def test_latent_pages_hold_a_token_once(isa):
    assert CpuOps(1, instruction_set=isa).kv_bytes_per_token(1, 576, 512) == 576 * 2


@pytest.mark.parametrize(
    ("kind", "option", "head_dim"),
    [("causal", "plain", 128), ("some see nothing", "sinks", 40), ("window", "soft cap", 72), ("span", "plain", 600)],
)
def test_int8_pages_cost_their_rounding_alone_even_if_keys_have_an_outlier(isa, kind, option, head_dim):
    queries, keys, values, key_ranges = inputs(kind, 6, 2, head_dim)
    keys[:, 5] = 10
    attend = partial(paged, head_dim=head_dim, **OPTIONS[option])
    got, expected = (
        compute(CpuOps(2, instruction_set=isa, kv_cache_dtype=dtype), attend, queries, keys, values, key_ranges)
        for dtype in ("int8", "float32")
    )
    # Rounding costs values 0.007 and keys about as much. Unrotated, these keys would lose 0.023.
    assert np.linalg.norm(got - expected) < 0.014 * np.linalg.norm(expected)


def attention_error(isa, dtype, head_dim, *arrays):
    got, expected = (
        compute(CpuOps(2, instruction_set=isa, kv_cache_dtype=each), partial(paged, head_dim=head_dim), *arrays)
        for each in (dtype, "float32")
    )
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("head_dim", [24, 128, 600])
@pytest.mark.parametrize("outlier", [1, 100])
def test_int16_pages_are_finer_than_bfloat16(isa, head_dim, outlier):
    rng, key_ranges = np.random.default_rng(0), inputs("causal", 1, 1, 1)[-1]
    queries, keys, values = rng.standard_normal((3, len(key_ranges), head_dim), np.float32)
    keys[:, 5] += outlier
    errors = [
        attention_error(isa, dtype, head_dim, queries, keys, values, key_ranges) for dtype in ("int16", "bfloat16")
    ]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("dtype", ["int16", "int8"])
@pytest.mark.parametrize("head_dim", [16, 1024])
def test_equal_queries_keys_and_values_overflow_no_integer_sum(isa, dtype, head_dim):
    same = np.full((601, head_dim), -3, np.float32)
    keys = same * np.where(np.arange(601) < 300, 1, -1).astype(np.float32)[:, None]
    assert attention_error(isa, dtype, head_dim, same, keys, keys, inputs("causal", 1, 1, 1)[-1]) < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "int16", "int8"])
@pytest.mark.parametrize("spoiled", [1, 2])
def test_a_nan_in_a_key_or_a_value_reaches_those_who_see_it_and_no_others(isa, dtype, spoiled):
    arrays = inputs("window", 1, 1, 16)
    arrays[spoiled][304, 9] = np.nan
    got = compute(CpuOps(2, instruction_set=isa, kv_cache_dtype=dtype), partial(paged, head_dim=16), *arrays)
    assert np.isnan(got[304:404, 9]).all() and np.isfinite(got[:296]).all() and np.isfinite(got[412:]).all()


def test_int16_pages_take_the_memory_of_bfloat16(isa):
    assert CpuOps(1, instruction_set=isa, kv_cache_dtype="int16").kv_bytes_per_token(8, 80) == 8 * 2 * 80 * 2


def test_int8_pages_take_half_the_memory_and_refuse_a_latent_cache(isa):
    ops = CpuOps(1, instruction_set=isa, kv_cache_dtype="int8")
    assert ops.kv_bytes_per_token(8, 128) == 8 * 2 * (128 + 4)
    with pytest.raises(StartupError, match="latent cache"):
        ops.kv_bytes_per_token(1, 576, 512)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16", "int8"])
@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("causal", "plain"),
        ("window", "plain"),
        ("chunk", "plain"),
        ("window", "sinks"),
        ("window", "soft cap"),
        ("causal", "latent"),
    ],
)
def test_decode_has_the_bits_of_prefill_whatever_the_pages_held_before(isa, dtype, kind, option):
    if dtype.startswith("int") and option == "latent":
        pytest.skip("is refused")
    queries, keys, values, key_ranges = inputs(kind, 6 if option == "sinks" else 3, 1, 64)
    attend = partial(paged, head_dim=64, **OPTIONS[option])
    whole = compute(CpuOps(1, kv_cache_dtype=dtype, instruction_set=isa), attend, queries, keys, values, key_ranges)
    ops, step = CpuOps(4, kv_cache_dtype=dtype, instruction_set=isa), partial(attend, stale=np.nan)
    for start, end in [(40, 41), (255, 256), (256, 257), (250, 263), (512, 515), (600, 601), (390, 480)]:
        part = compute(ops, step, queries[start:end], keys[:end], values[:end], key_ranges[start:end])
        assert np.array_equal(part, whole[start:end])


def test_slots_may_be_written_in_any_order(isa):
    def attend(ops, keys, values, slots):
        pages = ops.allocate_kv(4, 32, 2, 64)
        ops.write_kv(pages, keys, values, slots)
        return ops.paged_attention(
            ops.upload(normal(1, 128)), pages, ops.upload(integers(range(4))), ops.upload(integers([(0, 0, 128)])), 0.1
        )

    ops, arrays = CpuOps(2, instruction_set=isa), (normal(128, 128), normal(128, 128, seed=1), integers(range(128)))
    order = np.random.default_rng(0).permutation(128)
    assert np.array_equal(compute(ops, attend, *(each[order] for each in arrays)), compute(ops, attend, *arrays))


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 2e-6), (False, 4e-3)])
def test_a_towers_rows_see_only_their_range(isa, exact, tolerance):
    def attend(ops, queries, keys, values, ranges):
        return ops.attention(queries, keys, values, ranges, 40, 0.2)

    ranges = integers([(0, 7)] * 7 + [(7, 300)] * 20 + [(300, 301)] * 3)
    arrays = normal(30, 80), normal(301, 80), normal(301, 80, seed=1), ranges
    assert relative_error(isa, attend, *arrays, exact=exact) < tolerance
