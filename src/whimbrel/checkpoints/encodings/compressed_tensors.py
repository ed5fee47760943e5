"""The integer formats of compressed-tensors: signed codes, as bytes or packed along a row."""

from collections.abc import Sequence

import numpy as np

from whimbrel.checkpoints.configs.quantization import CompressedTensorsConfig
from whimbrel.checkpoints.encodings.grouped import (
    RowReader,
    Scales,
    Weight,
    input_order,
    integer_matrix,
    scale_grid,
    unpack_codes,
)
from whimbrel.checkpoints.matrix import Matrix


def compressed_matrix(weight: Weight, config: CompressedTensorsConfig) -> Matrix:
    name, tiles = f"{weight.name}_packed", config.tiles
    is_packed = name in weight.tensors
    if is_packed:
        tensor = weight.tensors.claim(name, ("I32",))
        if tensor.shape[:-1] != weight.shape[:-1]:
            raise weight.misfit(name)
        bits = weight.bits_in(name, tensor.shape[-1], config.widths)
        weight.tensors.ignore(prefix=f"{weight.name}_shape")
    else:
        tensor, bits = weight.tensors.claim(weight.name, ("I8",), weight.shape), 8
    scales = scale_grid(weight, f"{weight.name}_scale", tiles)
    order = input_order(weight, f"{weight.name}_g_idx", scales.group_size)

    def codes(start: int, end: int) -> np.ndarray:
        rows = tensor.rows(start, end)
        unsigned = unpack_codes(rows, bits, weight.num_inputs) if is_packed else rows.view(np.uint8) ^ 128
        return unsigned if order is None else unsigned.take(order, axis=1)

    kind = f"W{bits}A16"
    matrix = integer_matrix(weight, kind, bits, codes, scales, _zeros(weight, bits, scales, tiles))
    return matrix if order is None else matrix.meeting_inputs(order)


def _zeros(weight: Weight, bits: int, scales: Scales, tiles: Sequence[Sequence[int]]) -> RowReader | None:
    """Signed bytes, or packed down the columns."""
    name = f"{weight.name}_zero_point"
    if name not in weight.tensors:
        return None
    if weight.tensors.peek(name).dtype == "I8":
        signed = scale_grid(weight, name, tiles, ("I8",))
        if signed.group_size != scales.group_size:
            raise weight.misfit(name)
        return lambda start, end: signed.read(start, end).astype(np.int16) + 2 ** (bits - 1)
    num_words, num_groups = -(-weight.num_rows * bits // 32), -(-weight.num_inputs // scales.group_size)
    tensor = weight.tensors.claim(name, ("I32",), (num_words, num_groups))

    def read(start: int, end: int) -> np.ndarray:
        first = start // 32  # 32 outputs take `bits` words
        words = tensor.rows(first * bits, min(-(-end // 32) * bits, num_words))
        return unpack_codes(words.T, bits, end - 32 * first)[:, start % 32 :].T

    return read
