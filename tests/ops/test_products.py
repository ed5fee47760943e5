from functools import partial
from typing import get_args

import numpy as np
import pytest
from scipy.linalg import hadamard

from tests.ops.arrays import matrix, normal
from tests.ops.factories import compute, every_instruction_set, relative_error
from tests.ops.unpacking import rounded_product
from whimbrel.ops.cpu.backend import CpuOps, LinearWeights
from whimbrel.ops.cpu.packing import as_bytes
from whimbrel.ops.interface import Precision

pytestmark = every_instruction_set
every_precision = pytest.mark.parametrize("precision", get_args(Precision))
# On normal values, a step of 3.4 sigma / 127 on both sides gives 0.011, and 16 ideal levels give 0.0975.
ERRORS = {"float32": 1e-6, "float16": 1e-6, "bfloat16": 1e-6, "int8": 0.013, "int4": 0.11}


def product(ops, x, bias=None, *, weights, precision="float32", activation=None, gate=None):
    handle = ops.load_linear(matrix(weights), precision, None if gate is None else matrix(gate, "gate"))
    ops.finish_loading(None)
    return ops.linear(x, handle, bias, activation)


def error_of(isa, precision, *arrays, **layer):
    rounded = partial(product, precision=precision, **layer)
    return relative_error(isa, rounded, *arrays, expected=partial(product, **layer))


@every_precision
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 700, 576), (5, 130, 33), (13, 65, 1000), (150, 64, 480)])
def test_products_match_the_reference(isa, precision, rows, outputs, inputs):
    arrays = normal(rows, inputs), normal(1, outputs)
    assert error_of(isa, precision, *arrays, weights=normal(outputs, inputs)) < ERRORS[precision]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 700, 576), (5, 130, 33), (13, 65, 1000), (150, 64, 480)])
def test_a_rounded_product_is_that_of_its_pack_within_the_rounding_of_its_inputs(isa, precision, rows, outputs, inputs):
    ops, x, weights = CpuOps(2, instruction_set=isa), normal(rows, inputs), normal(outputs, inputs)
    pack = np.concatenate([as_bytes(piece) for piece in ops.packer.weight(matrix(weights), precision).pieces()])
    got = compute(ops, partial(product, weights=weights, precision=precision), x)
    expected = rounded_product(x, pack, precision)[:, :outputs]
    # Steps of a 127th of 3.4 sigma give 0.0077.
    assert np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.009


@every_precision
def test_a_gate_multiplies_its_own_output_and_each_row_may_have_a_bias(isa, precision):
    layer = dict(weights=normal(75, 200), gate=normal(75, 200, seed=1), activation="silu")
    assert error_of(isa, precision, normal(9, 200), 8 * normal(9, 150), **layer) < 2 * ERRORS[precision]


def test_an_outlier_channel_does_not_drown_the_others(isa):
    x, weights = normal(8, 512), normal(64, 512)
    x[:, 7], weights[:, 7] = 256, weights[:, 7] / 256
    assert error_of(isa, "int8", x, weights=weights) < 0.03  # with no rotation, it would be over 0.5


@every_precision
def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(isa, precision):
    x = np.random.default_rng(0).standard_normal((140, 200), np.float32)
    layer = partial(product, weights=normal(130, 200), precision=precision, activation="gelu")
    whole = compute(CpuOps(3, instruction_set=isa), layer, x)
    for count in (1, 2, 3, 4, 5, 6, 7, 9, 20, 30):
        assert np.array_equal(
            compute(CpuOps(1, instruction_set=isa), layer, x[50 : 50 + count]), whole[50 : 50 + count]
        )


@pytest.mark.parametrize(
    ("precision", "code", "level"), [("int8", 202, 74), ("int8", 54, -74), ("int4", 0xFF, 63), ("int4", 0x00, -63)]
)
@pytest.mark.parametrize("rows", [1, 7, 30])
def test_the_largest_weights_and_inputs_overflow_no_sum(isa, precision, code, level, rows):
    """An int8 pack has no 8 weights of a narrow sum longer than 212, so 74 is the most that all can be."""
    ops, size = CpuOps(1, instruction_set=isa), 2**17
    weight = ops.core.Weight(ops.core.Precision[precision], 64, size, False)
    packed = np.full(weight.num_bytes, code, np.uint8)
    packed[: 4 * (size + 64)].view(np.float32)[:] = 1  # the inputs' factors and the outputs' scales
    weight.attach(packed)
    x = np.zeros((rows, size), np.float32)
    x[:, ::256] = 16  # which the rotation turns into ones all along
    assert np.allclose(ops.download(ops.linear(ops.upload(x), LinearWeights(weight))), level * size, rtol=1e-6)


def unrotated(rows):
    """What the rotation of 256 columns turns into these rows."""
    return (rows @ hadamard(256) / 16).astype(np.float32)


@pytest.mark.parametrize("num_large", [1, 2, 4, 8, 32, 256])
def test_weights_and_inputs_that_peak_in_the_same_places_overflow_no_narrow_sum(isa, num_large):
    peaks = np.arange(256) < num_large
    ops = CpuOps(1, instruction_set=isa)
    signs = as_bytes(next(ops.packer.weight(matrix(np.ones((64, 256), np.float32)), "int8").pieces())).view(np.float32)
    # Shifted copies keep the columns alike, so that none is rescaled.
    weights = unrotated(np.array([np.roll(peaks, 4 * row) for row in range(64)]) + 0.01 * normal(64, 256)) * signs
    x = np.vstack([weights[:7], -weights[:7]])
    pack = np.concatenate([as_bytes(piece) for piece in ops.packer.weight(matrix(weights), "int8").pieces()])
    got, expected = (
        compute(ops, partial(product, weights=weights, precision="int8"), x),
        rounded_product(x, pack, "int8"),
    )
    assert np.abs(got - expected).max() < 0.02 * np.abs(expected).max()


def test_an_int8_pack_bounds_the_weights_of_each_narrow_sum(isa):
    weights = normal(64, 512)
    weights[np.arange(64), np.arange(64)] = 2.0 ** (np.arange(64) % 10)  # which the rotation spreads evenly
    _, tile = CpuOps(1, instruction_set=isa).packer.weight(matrix(weights), "int8").pieces()
    levels = as_bytes(tile)[256:].reshape(-1, 4, 16, 2, 2) - 128.0  # [runs, steps, lanes, sums, pair]
    assert 205 < np.sqrt(np.square(levels).sum(axis=(1, 4))).max() <= 212


@every_precision
def test_rows_of_zeros_stay_zero_and_nan_stays_in_its_row(isa, precision):
    x, weights = normal(3, 600), normal(70, 600)
    x[0], x[1, 500], weights[5] = 0, np.nan, 0
    y = compute(CpuOps(1, instruction_set=isa), partial(product, weights=weights, precision=precision), x)
    assert not y[0].any() and np.isnan(y[1]).all() and np.isfinite(y[2]).all() and y[2, 5] == 0


@every_precision
def test_every_instruction_set_makes_the_same_pack(isa, precision):
    values = np.random.default_rng(0).standard_normal((100, 1000), np.float32)
    entries = [CpuOps(2, instruction_set=name).packer.weight(matrix(values), precision) for name in (isa, "portable")]
    ours, portable = (b"".join(as_bytes(piece).tobytes() for piece in entry.pieces()) for entry in entries)
    assert ours == portable and len(ours) == entries[0].handle.num_bytes


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantized_head_has_its_largest_logits_exact(isa, precision):
    ops, x, weights = CpuOps(2, instruction_set=isa), normal(3, 100), normal(3000, 100)
    head = ops.load_head(matrix(weights), precision)
    ops.finish_loading(None)
    logits = ops.download(ops.linear(ops.upload(x), head))
    assert np.allclose(np.sort(logits)[:, -10:], np.sort(x @ weights.T)[:, -10:], atol=1e-4)


def mixture(ops, x, logits, *, precision="float32", renormalize=True):
    shapes = {"gate": (40, 70), "up": (40, 70), "down": (70, 40)}
    weights = [
        [matrix(normal(*shape, seed=3 * i + len(name)), f"{name}{i}") for i in range(6)]
        for name, shape in shapes.items()
    ]
    handle = ops.load_experts(*weights, precision)
    ops.finish_loading(None)
    return ops.experts(x, *ops.route(logits, 2, renormalize), handle, "silu")


@pytest.mark.parametrize("renormalize", [False, True])
def test_experts_match_the_reference(isa, renormalize):
    logits = np.random.default_rng(0).standard_normal((500, 6), np.float32)
    assert relative_error(isa, partial(mixture, renormalize=renormalize), normal(500, 70), logits) < 1e-6


@every_precision
def test_a_row_has_the_same_bits_whoever_shares_its_experts(isa, precision):
    x, logits, layer = normal(40, 70), normal(40, 6), partial(mixture, precision=precision)
    alone = compute(CpuOps(1, instruction_set=isa), layer, x[7:8], logits[7:8])
    assert np.array_equal(alone[0], compute(CpuOps(2, instruction_set=isa), layer, x, logits)[7])
