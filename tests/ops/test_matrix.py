import gguf
import numpy as np
import pytest

from tests.ops.quantized import PACKED, TYPES, WIDENED, random_matrix
from whimbrel.checkpoints.encodings.ggml import GGML_TYPES, widening_notice
from whimbrel.checkpoints.matrix import Matrix


def from_blocks(matrix):
    """The values that a backend gets which keeps the matrix packed."""
    source = matrix.quantized
    stored = source.read(0, matrix.num_outputs).floats(source.encoding)[:, : matrix.num_inputs]
    return stored if source.input_order is None else stored[:, np.argsort(source.input_order)]


def test_every_type_that_the_gguf_package_decodes_is_listed_with_its_sizes():
    decodable = {0, 1, *map(int, gguf.quants._type_traits)}
    assert set(GGML_TYPES) == decodable
    for number, kind in GGML_TYPES.items():
        assert gguf.GGMLQuantizationType(number).name == kind.name
        assert gguf.GGML_QUANT_SIZES[number] == (kind.block_size, kind.block_bytes)


@pytest.mark.parametrize("name", PACKED)
def test_packed_types_hold_exactly_the_files_values_through_every_view(name):
    matrix, values = random_matrix(name, 12, 768)
    rows, inputs = np.array([3, 1, 2, 9]), np.random.default_rng(0).permutation(768)
    for view, expected in [
        (matrix, values),
        (matrix.rows(2, 7), values[2:7]),
        (matrix.split_rows(3)[1], values[4:8]),
        (matrix.take_rows(rows), values[rows]),
        (matrix.columns(256, 768), values[:, 256:]),
        (matrix.columns(0, 384), values[:, :384]),
        (matrix.columns(96, 384), values[:, 96:384]),
        (matrix.meeting_inputs(inputs), values[:, np.argsort(inputs)]),
        (Matrix.stack([matrix.rows(8, 12), matrix]).rows(2, 6), values[[10, 11, 0, 1]]),
    ]:
        assert np.array_equal(view.read(0, view.num_outputs), expected)
        assert np.array_equal(from_blocks(view), expected)


def test_a_cut_inside_a_group_gives_floats_and_says_so(caplog):
    matrix, values = random_matrix("Q4_0", 4, 96)
    shard = matrix.columns(48, 96)
    assert shard.quantized is None and np.array_equal(shard.read(0, 4), values[:, 48:])
    assert "held as floats" in caplog.text


@pytest.mark.parametrize("name", WIDENED)
def test_other_types_are_widened_to_eight_bits(name):
    matrix, values = random_matrix(name, 4, 512)
    assert np.array_equal(matrix.read(0, 4), values)
    assert (
        np.abs(from_blocks(matrix) - values).max() <= np.abs(values).max() / 127 * 0.57
    )  # half a step, and the scale's


def test_the_notice_of_widening_gives_the_cost():
    assert widening_notice([(TYPES["Q4_K"], 2**20)]) is None
    assert "IQ2_XS are widened to 8 bits: they take 272.0 MiB in place of 74.0" in widening_notice(
        [(TYPES["IQ2_XS"], 2**28)]
    )
