"""bfloat16 at the shapes of Qwen3-0.6B and Qwen3-30B-A3B, which take other machine code than tiny shapes do."""

import numpy as np
import pytest

from tests.cuda.devices import computed, ints, make_ops, needs_gpu, noise
from tests.cuda.test_kernels import experts_of, linear_of, on_levels
from whimbrel.ops.interface import SamplingRow
from whimbrel.ops.reference import ReferenceOps

pytestmark = needs_gpu

NUM_ROWS = (1, 8, 40, 128, 256, 512, 2048)  # the last has no graph
VOCAB_SIZE = 151936


def assert_rows_close(got, expected, tolerance=0.015):
    """Each row by itself, so that one wrong row among thousands shows. bfloat16 rounds by up to 0.004."""
    assert got.shape == expected.shape
    assert (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < tolerance


def assert_first_rows_agree(make_function, arrays, precision, deterministic):
    """The reference takes all rows at once, and the GPU each number of them."""
    expected = computed(ReferenceOps(), make_function("float32"), *arrays)
    ops, function = make_ops(dtype="bfloat16", deterministic=deterministic), make_function(precision)
    results = [computed(ops, function, *(array[:count] for array in arrays)) for count in NUM_ROWS]
    for got in results:
        assert_rows_close(got, expected[: len(got)])
        assert not deterministic or np.array_equal(got, results[-1][: len(got)])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("shape", [(4096, 1024), (1024, 3072), (5120, 2048), (128, 2048)], ids=str)
def test_products(shape, precision, deterministic):
    weights = on_levels(4 if precision == "int4" else 8, *shape)
    assert_first_rows_agree(lambda p: linear_of(weights, p), [noise(2048, shape[1])], precision, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_experts(precision, deterministic):
    def all_experts(num_outputs, num_inputs, seed):
        rows = on_levels(4 if precision == "int4" else 8, num_outputs + 128, num_inputs, seed=seed) / 8
        return [rows[first : first + num_outputs] for first in range(128)]

    weights = all_experts(768, 2048, 0), all_experts(768, 2048, 1), all_experts(2048, 768, 2)
    ids = (noise(2048, 128) + noise(1, 128)).argsort(axis=1)[:, :8]  # some experts have far more rows than others
    arrays = [noise(2048, 2048), ints(ids, 8), noise(2048, 8)]
    assert_first_rows_agree(lambda p: experts_of(*weights, p), arrays, precision, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(16, 8), (32, 4)])
def test_attention_in_decode_and_prefill(num_heads, num_kv_heads, deterministic):
    rng, num_blocks = np.random.default_rng(0), 64
    table = ints([rng.permutation(num_blocks) for _ in range(257)])
    decode = [(index * num_blocks, 0, end) for index, end in enumerate([2048, *rng.integers(1, 700, 255)])]
    prefill = [(256 * num_blocks, 0, end) for end in range(200, 200 + 2048 - len(decode))]

    def attend(ops, queries, key_ranges):
        pages = ops.allocate_kv(num_blocks, 32, num_kv_heads, 128)
        keys, values = (ops.upload(noise(32 * num_blocks, num_kv_heads * 128, seed=seed)) for seed in (1, 2))
        ops.write_kv(pages, keys, values, ops.upload(ints(range(32 * num_blocks))))
        return ops.paged_attention(queries, pages, ops.upload(table), key_ranges, 128**-0.5)

    arrays = [noise(2048, num_heads * 128), ints(decode + prefill, 3)]
    assert_first_rows_agree(lambda _: attend, arrays, "bfloat16", deterministic)


@pytest.mark.parametrize("spread", [0.5, 3], ids=["flat", "peaked"])
def test_sampling_from_bfloat16_logits(spread):
    ops, rng = make_ops(dtype="bfloat16"), np.random.default_rng(0)
    logits = ops.upload(spread * noise(16, VOCAB_SIZE))
    logits.array = logits.array.bfloat16()
    filters = [(0, 0, 1, 0), (0.6, 0, 1, 0), (0.6, 20, 0.95, 0), (1, 0, 0.9, 0), (1, 2000, 1, 0), (1, 0, 1, 0.1)]
    draws = [SamplingRow(*each, rng.uniform(0.01, 0.99)) for each in filters for _ in range(16)]
    rows, reference = list(range(16)) * len(filters), ReferenceOps()
    values = reference.upload(ops.download(logits))
    # A token of a flat row has a share of a millionth, which is near what float32 sums can tell apart.
    lowest, highest = (
        reference.sample(values, rows, [draw._replace(uniform=draw.uniform + shift) for draw in draws])
        for shift in (-2e-5, 2e-5)
    )
    got = np.array(ops.sample(logits, rows, draws))
    assert ((lowest <= got) & (got <= highest)).all()
