"""Each op against the reference, at sizes that no tile divides."""

from typing import get_args

import ml_dtypes
import numpy as np
import pytest

from tests.cuda.devices import NARROW, assert_as_reference, computed, ints, make_ops, matrix, noise
from tests.ops.variants import VARIANTS
from whimbrel.ops.cuda.kernels.experts import group_rows
from whimbrel.ops.interface import Activation
from whimbrel.ops.reference import ReferenceOps


def linear_of(weights, precision="float32", gate=None, activation=None):
    def linear(ops, x, bias=None):
        handle = ops.load_linear(matrix(weights), precision, None if gate is None else matrix(gate, "gate"))
        ops.finish_loading(None)
        return ops.linear(x, handle, bias, activation)

    return linear


def experts_of(gates, ups, downs, precision="float32"):
    def experts(ops, x, ids, shares):
        named = zip(("gate", "up", "down"), (gates, ups, downs), strict=True)
        handle = ops.load_experts(
            *([matrix(m, f"{name}{i}") for i, m in enumerate(ms)] for name, ms in named), precision
        )
        ops.finish_loading(None)
        return ops.experts(x, ids, shares, handle, "silu")

    return experts


def on_levels(bits, *shape, seed=0):
    """Weights that quantize without loss: every group has both ends of its range, and a scale of its own."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, 2**bits, shape)
    codes[..., 0::64], codes[..., 1::64] = 0, 2**bits - 1
    scales = 2.0 ** random.integers(-bits - 2, -bits + 1, (*shape[:-1], -(-shape[-1] // 64)))
    return ((codes - 2 ** (bits - 1)) * scales.repeat(64, -1)[..., : shape[-1]]).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", NARROW])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("num_bias_rows", [1, 35])
def test_gated_product_with_bias(dtype, deterministic, num_bias_rows):
    linear = linear_of(noise(37, 100), gate=noise(37, 100, seed=1), activation="silu")
    assert_as_reference(linear, noise(35, 100), noise(num_bias_rows, 74), dtype=dtype, deterministic=deterministic)


@pytest.mark.parametrize("num_rows", [0, 3, 70])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_product_is_exact_on_weights_that_lie_on_its_levels(bits, num_rows):
    weights, x = on_levels(bits, 70, 150), noise(num_rows, 150)
    np.testing.assert_allclose(computed(make_ops(), linear_of(weights, f"int{bits}"), x), x @ weights.T, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_costs_no_more_than_its_step_implies(bits):
    weights, x = noise(32, 200), noise(8, 200)
    weights[0] = 0
    error = computed(make_ops(dtype=NARROW), linear_of(weights, f"int{bits}"), x) - x @ weights.T
    # 64 normal values span under 5 sigma, and rounding errs by step / sqrt(12). bfloat16 adds up to 2**-8.
    assert error.std() / (x @ weights.T).std() < 5 / (2**bits - 1) / 12**0.5 + 2**-8
    assert not error[:, 0].any()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activation(activation):
    x = noise(5, 600) * np.array([[1e-3], [0.05], [1], [3], [3]], np.float32)
    x[4, :2] = -200, 200
    got, expected = (computed(o, lambda ops, x: ops.activate(x, activation), x) for o in (make_ops(), ReferenceOps()))
    np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(renormalize):
    assert_as_reference(lambda ops, x: ops.route(x, 3, renormalize)[0], noise(35, 11))
    assert_as_reference(lambda ops, x: ops.route(x, 3, renormalize)[1], noise(35, 11))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_of_nan_is_routed_to_experts_that_exist():
    ids = computed(make_ops(), lambda ops, x: ops.route(x, 3, True)[0], np.full((1, 5), np.nan, np.float32))
    assert ids.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(("precision", "num_rows"), [("float32", 1), ("float32", 70), ("int8", 20), ("int4", 20)])
def test_experts(precision, num_rows, monkeypatch):
    monkeypatch.setattr("whimbrel.ops.cuda.kernels.experts._CHOICES_AT_ONCE", 64)
    bits = 4 if precision == "int4" else 8
    weights = on_levels(bits, 4, 20, 70), on_levels(bits, 4, 20, 70, seed=1), on_levels(bits, 4, 70, 20)
    ids = ints([[2, 3 * (row % 3 == 0)] for row in range(num_rows)], 2)  # one expert has every row, and one has none
    inputs = noise(num_rows, 70), ids, noise(num_rows, 2)
    got = computed(make_ops(), experts_of(*weights, precision), *inputs)
    np.testing.assert_allclose(got, computed(ReferenceOps(), experts_of(*weights), *inputs), atol=2e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    assert_as_reference(*VARIANTS[name])


def test_a_row_of_zeros_goes_to_no_expert():
    ops, x = make_ops(), noise(3, 20)
    x[1] = 0
    ids, groups = group_rows(ops.upload(x).array, ops.upload(ints([2, 0, 0, 1, 2, 3], 2)).array, 4)
    assert ids.tolist() == [[2, 0], [-1, -1], [2, 3]]
    assert [groups.order[start:end].tolist() for start, end in groups.bounds.tolist()] == [[1], [], [0, 4], [5]]


def test_rows_are_taken_put_split_joined_and_reshaped():
    def rearrange(ops, x, pairs, targets):
        left, right = ops.split(x, [530, 70])
        taken = ops.take_rows(left, pairs)
        put = ops.put_rows(right, targets, ops.split(taken, [70, 990])[0])
        return ops.clamp(ops.reshape(ops.join([put * 2 + right, left]), 300), -1.5, np.inf)

    assert_as_reference(rearrange, noise(7, 600), ints([6, -1, 0, 0, -1, 3], 2), ints([5, 0, 2]))


def test_embedding_reads_the_checkpoints_bfloat16():
    def embed(ops, ids):
        table = ops.load_embedding(matrix(noise(9, 20).astype(ml_dtypes.bfloat16)), "bfloat16")
        ops.finish_loading(None)
        return ops.embed(ids, table)

    got, expected = (computed(ops, embed, ints([8, 0, 3])) for ops in (make_ops(dtype="auto"), ReferenceOps()))
    assert np.array_equal(got, expected)


@pytest.mark.parametrize("dtype", ["float32", NARROW])
@pytest.mark.parametrize(("width", "run"), [(200, 200), (72, 24), (2100, 2100)])
@pytest.mark.parametrize("addend_shape", ["same", "row", "column"])
def test_norms_alone_and_fused_with_the_residual_sum(dtype, width, run, addend_shape):
    def norms(ops, x, addend, weight, bias):
        def block(x, addend):
            first = x + addend
            second = ops.rms_norm(first, weight, 1e-5) + first
            return ops.join([ops.layer_norm(second, weight, bias, 1e-5), second, ops.rms_norm(x, weight, 1e-5)])

        return ops.record(block)(x, addend)

    addend = noise(*{"same": (3, width), "row": (1, width), "column": (3, 1)}[addend_shape], seed=1)
    assert_as_reference(norms, noise(3, width) + 1, addend, noise(1, run), noise(1, run, seed=1), dtype=dtype)


@pytest.mark.parametrize("pair_distance", [1, 6, 12])
@pytest.mark.parametrize("norm_width", [None, 24, 72])
def test_rotation_alone_and_fused_with_a_norm(pair_distance, norm_width):
    def rotate(ops, x, positions, frequencies, weight):
        def block(x, positions):
            turns = ops.rotation(positions, frequencies, 1.2)
            return ops.rotate(ops.rms_norm(x, weight, 1e-6) if norm_width else x, turns, pair_distance)

        return ops.record(block)(x, positions)

    assert_as_reference(rotate, noise(23, 72), ints(range(69), 3), noise(3, 24) / 8, noise(1, norm_width or 1))


@pytest.mark.parametrize("precision", ["float32", "int4"])
def test_a_deterministic_product_gives_a_row_the_same_bits_in_any_batch(precision):
    linear, x = linear_of(noise(40, 130), precision), noise(70, 130)
    alone, among = (computed(make_ops(dtype=NARROW, deterministic=True), linear, rows) for rows in (x[41:42], x))
    assert np.array_equal(alone[0], among[41])
