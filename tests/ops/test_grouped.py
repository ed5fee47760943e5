"""Products with a checkpoint's own quantized weights."""

import numpy as np
import pytest

from tests.ops.arrays import integers, matrix, normal
from tests.ops.factories import compute, every_instruction_set
from tests.ops.quantized import ENCODINGS, PACKED, TYPES, encoded_matrix, random_matrix
from whimbrel.ops.cpu.backend import CpuOps

pytestmark = every_instruction_set
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding.name)


def product(isa, x, weights, gate=None, bias=None, activation=None, threads=2):
    ops = CpuOps(threads, instruction_set=isa)
    handle = ops.load_linear(weights, "stored", gate)
    ops.finish_loading(None)
    return compute(ops, lambda ops, x, *bias: ops.linear(x, handle, *bias or [None], activation), x, *bias or [])


def goes_in_runs(isa, encoding):
    """Without a dot product of four bytes, weights of 8 bits meet the inputs of csrc/matmul/runs.h."""
    is_wide = encoding.planes[0].bits == 8 or max(map(abs, encoding.levels or [0])) >= 64
    return isa in ("avx2", "avx512bw") and is_wide and not encoding.is_float8


def whole_inputs(rows, width, in_runs):
    """Whole numbers that rounding leaves as they are: a 127 sets each step, and in a run the rest are small."""
    largest = 17 if in_runs else 127
    x = np.random.default_rng([rows, width]).integers(-largest, largest + 1, (rows, width)).astype(np.float32)
    x[:, ::16] = 127
    if in_runs:
        x[:, 2::16] = 127
        x[:, 1::16], x[:, 3::16] = -np.abs(x[:, 1::16]), -np.abs(x[:, 3::16])
    return x


def rounded_in_runs(x):
    pairs = x.reshape(len(x), -1, 16, 4, 2, 2).astype(np.float64)  # [rows, chunks, runs, words, narrow sums, pair]
    peaks = np.maximum(np.abs(pairs), np.abs(pairs.sum(-1, keepdims=True))).max((3, 5), keepdims=True)
    finest = np.maximum(np.abs(pairs).sum((3, 5), keepdims=True) / 248, peaks / 127)
    scales = finest.max((2, 4), keepdims=True) / 2048
    steps = scales * np.rint(finest / scales + 0.501).clip(max=2048)
    return (np.rint(pairs / steps) * steps).reshape(x.shape)


def values_of(weights):
    return weights.read(0, weights.num_outputs).astype(np.float64)


def rounded(isa, x, weights):
    """The inputs as these weights meet them: in 255 steps, with a scale for each group or each superblock."""
    if not (quantized := weights.quantized):
        return x
    if goes_in_runs(isa, quantized.encoding):
        return rounded_in_runs(x)
    order = slice(None) if quantized.input_order is None else quantized.input_order
    size = 256 if quantized.encoding.name.endswith("_K") else quantized.encoding.group_size
    groups = x[:, order].reshape(-1, size)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    out = np.empty(x.shape)
    out[:, order] = (np.rint(groups * (127 / largest)) * largest / 127).reshape(x.shape)
    return out


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", PACKED)
def test_ggml_types_multiply_and_embed_as_the_gguf_package_decodes_them(isa, name):
    weights, values = random_matrix(name, 70, 512)
    x = np.random.default_rng(0).standard_normal((9, 512), np.float32)
    assert error(product(isa, x, weights), rounded(isa, x, weights) @ values.T) < 1e-5
    ops = CpuOps(1, instruction_set=isa)
    table = ops.load_embedding(weights, "stored")
    assert ops.load_head(weights, "stored").matrix is table
    ops.finish_loading(None)
    assert np.array_equal(
        compute(ops, lambda ops, ids: ops.embed(ids, table), integers([69, 0, 17])), values[[69, 0, 17]]
    )


@pytest.mark.parametrize("name", PACKED)
def test_a_pack_is_at_most_a_tenth_larger_than_its_file(isa, name):
    weights, _ = random_matrix(name, 64, 512)
    num_bytes = CpuOps(1, instruction_set=isa).load_linear(weights, "stored").matrix.num_bytes
    assert 1 <= num_bytes / TYPES[name].num_bytes(64 * 512) <= 1.06


@every_encoding
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 130, 576), (5, 7, 33), (13, 65, 1000), (150, 64, 256)])
def test_inputs_that_need_no_rounding_give_the_exact_product(isa, encoding, rows, outputs, inputs):
    weights, x = encoded_matrix(encoding, outputs, inputs), whole_inputs(rows, inputs, goes_in_runs(isa, encoding))
    assert error(product(isa, x, weights), x @ values_of(weights).T) < 2e-6


@every_encoding
@pytest.mark.parametrize("code", [0x00, 0x77, 0x88, 0xFF])
def test_the_largest_weights_and_inputs_overflow_no_sum(isa, encoding, code):
    weights = encoded_matrix(encoding, 16, 256, code=code)
    x = np.full((8, 256), 127, np.float32) * np.array([[1], [-1]] * 4, np.float32)
    expected = x @ values_of(weights).T
    for rows in (2, 8):
        assert np.abs(product(isa, x[:rows], weights) - expected[:rows]).max() <= 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("code", [0x00, 0xFF])
@pytest.mark.parametrize("num_large", [1, 2, 4, 8])
def test_a_few_large_inputs_saturate_no_pair_of_products(isa, code, num_large):
    weights = encoded_matrix(TYPES["Q8_0"].encoding, 16, 256, code=code)
    x = np.resize(np.arange(16) < num_large, (2, 256)) * np.array([[1], [-1]], np.float32)
    assert error(product(isa, x, weights), x @ values_of(weights).T) < 0.01


@every_encoding
@pytest.mark.parametrize("width", [512, 520])
def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(isa, encoding, width):
    x = np.random.default_rng(0).standard_normal((140, width), np.float32)
    weights = encoded_matrix(encoding, 130, width)
    whole = product(isa, x, weights, threads=3)
    for count in (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 30):
        assert np.array_equal(product(isa, x[50 : 50 + count], weights, threads=1), whole[50 : 50 + count])


@every_encoding
@pytest.mark.parametrize("width", [512, 600])
def test_rows_of_zeros_stay_zero_and_nan_stays_in_its_row(isa, encoding, width):
    x = normal(3, width)
    x[0], x[1, 500] = 0, np.nan
    y = product(isa, x, encoded_matrix(encoding, 70, width))
    assert not y[0].any() and np.isnan(y[1]).all() and np.isfinite(y[2]).all()


def stored_as(name, rows, width, seed):
    if name == "float":
        return matrix(normal(rows, width, seed=seed), f"float {seed}")
    weights, _ = random_matrix(name.removesuffix(" reordered"), rows, width, seed)
    order = np.random.default_rng(seed).permutation(width)
    return weights.meeting_inputs(order) if name.endswith("reordered") else weights


MIXES = [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("float", "Q8_0"), ("Q4_0 reordered", "Q4_0 reordered")]


@pytest.mark.parametrize(("gate_type", "up_type"), MIXES)
def test_a_gate_and_its_matrix_may_be_stored_in_any_two_ways(isa, gate_type, up_type):
    gate, up = stored_as(gate_type, 75, 256, 1), stored_as(up_type, 75, 256, 2)
    x, bias = normal(9, 256), 8 * normal(9, 150)
    gates, ups = (rounded(isa, x, each) @ values_of(each).T for each in (gate, up))
    expected = np.maximum(gates + bias[:, :75], 0) * (ups + bias[:, 75:])
    assert error(product(isa, x, up, gate, [bias], "relu"), expected) < 1e-5


@pytest.mark.parametrize(("gate_type", "up_type"), MIXES)
@pytest.mark.parametrize("down_types", [("Q5_0",) * 3, ("Q5_0", "Q8_0", "float")])
def test_experts_may_be_stored_in_any_mix(isa, gate_type, up_type, down_types, caplog):
    gates = [stored_as(gate_type, 96, 256, seed) for seed in range(3)]
    ups = [stored_as(up_type, 96, 256, seed) for seed in range(3, 6)]
    downs = [stored_as(name, 40, 96, seed) for seed, name in enumerate(down_types, 6)]
    ops = CpuOps(2, instruction_set=isa)
    handle = ops.load_experts(gates, ups, downs, "stored")
    ops.finish_loading(None)
    assert ("held as float32" in caplog.text) == ("float" in down_types)
    x, ids = normal(20, 256), integers([row % 3 for row in range(20)])
    got = compute(ops, lambda ops, *inputs: ops.experts(*inputs, handle, "relu"), x, ids, np.ones((20, 1), np.float32))
    expected = [
        values_of(downs[expert]) @ (np.maximum(values_of(gates[expert]) @ row, 0) * (values_of(ups[expert]) @ row))
        for row, [expert] in zip(x, ids, strict=True)
    ]
    assert error(got, np.array(expected)) < 0.02
