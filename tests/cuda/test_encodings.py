"""Quantized checkpoints keep their own values on the GPU, packed."""

import numpy as np
import pytest

from tests.cuda.devices import NARROW, computed, ints, make_ops, matrix, needs_gpu, noise, random_codes
from whimbrel.checkpoints.encodings.blocks import BYTES, FP4_LEVELS, NIBBLES, Encoding
from whimbrel.checkpoints.encodings.ggml import GGML_TYPES
from whimbrel.ops.reference import ReferenceOps

ENCODINGS = {kind.name: kind.encoding for kind in GGML_TYPES.values() if kind.encoding} | {
    "AWQ": Encoding("AWQ", (NIBBLES,), 128, "float32", has_offsets=True),
    "GPTQ": Encoding("GPTQ", (NIBBLES,), 64, "float16", zero=8),
    "int8 by row": Encoding("int8", (BYTES,), 256, "bfloat16", zero=128),
    "FP8": Encoding("FP8", (BYTES,), 128, "float32", is_float8=True),
    "NVFP4": Encoding("NVFP4", (NIBBLES,), 16, "float8", "float32", levels=FP4_LEVELS),
}


def assert_close(function, *arrays, dtype="float32"):
    got, expected = (computed(ops, function, *arrays) for ops in (make_ops(dtype=dtype), ReferenceOps()))
    tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}[dtype]
    assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)


def linear_of(up, gate=None):
    def linear(ops, x):
        handle = ops.load_linear(up, "stored", gate)
        ops.finish_loading(None)
        return ops.linear(x, handle, None, gate and "silu")

    return linear


def experts_of(gates, ups, downs):
    def experts(ops, x, ids, shares):
        handle = ops.load_experts(gates, ups, downs, "stored")
        ops.finish_loading(None)
        return ops.experts(x, ids, shares, handle, "silu")

    return experts


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_table_has_the_values_of_its_checkpoint(name):
    ops, table = make_ops(), random_codes(ENCODINGS[name], 5, 288)
    handle = ops.load_embedding(table, "stored")
    ops.finish_loading(None)
    got, values = ops.download(ops.embed(ops.upload(ints([4, 0, -1])), handle)), table.read(0, 5)
    assert handle.resident.values.element_size() == 1
    # A GPU multiplies and adds with one rounding, and numpy with two.
    np.testing.assert_allclose(got[:2], values[[4, 0]], rtol=0, atol=2**-23 * np.abs(values).max())
    assert not got[2].any()


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_product_is_that_of_the_decoded_weights(name):
    assert_close(linear_of(random_codes(ENCODINGS[name], 20, 288)), noise(3, 288), dtype=NARROW)


@needs_gpu
@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "AWQ", "FP8", "NVFP4"])
def test_a_product_of_a_real_shape_is_that_of_the_decoded_weights(name):
    linear = linear_of(random_codes(ENCODINGS[name], 4096, 1024))
    for num_rows in (1, 256, 512):
        assert_close(linear, noise(num_rows, 1024), dtype=NARROW)


def test_columns_that_were_stored_in_another_order_meet_their_own_inputs():
    order = np.random.default_rng(0).permutation(128)
    assert_close(linear_of(random_codes(ENCODINGS["GPTQ"], 20, 128).meeting_inputs(order)), noise(3, 128))


def test_a_gate_may_be_stored_unlike_its_matrix():
    up = random_codes(ENCODINGS["Q4_0"], 20, 64)
    for gate in (random_codes(ENCODINGS["Q8_0"], 20, 64), matrix(noise(20, 64))):
        assert_close(linear_of(up, gate), noise(3, 64))


@pytest.mark.parametrize(
    "names",
    [["Q4_0"] * 6, ["Q4_1"] * 2 + ["Q8_0"] * 2 + ["MXFP4"] * 2, ["Q4_0", "Q8_0"] * 3],
    ids="+".join,
)
def test_experts_may_be_stored_in_any_mix(names):
    matrices = [random_codes(ENCODINGS[name], 32, 32, seed) for seed, name in enumerate(names)]
    experts = experts_of(matrices[:2], matrices[2:4], matrices[4:])
    assert_close(experts, noise(3, 32), ints([1, 0, 1]), noise(3, 1))
