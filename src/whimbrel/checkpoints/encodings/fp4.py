"""MXFP4 and NVFP4: codes of E2M1, two to a byte with the first in its low half."""

import numpy as np

from whimbrel.checkpoints.encodings.blocks import FP4_LEVELS, NIBBLES, Encoding
from whimbrel.checkpoints.encodings.grouped import (
    RowReader,
    Weight,
    grouped_matrix,
    power_scales,
    scale_grid,
    unpack_codes,
)
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import FLOAT_TYPES
from whimbrel.core.errors import StartupError

# The levels are twice the values, so each format halves a scale.
_MXFP4 = Encoding("MXFP4", (NIBBLES,), 32, "bfloat16", levels=FP4_LEVELS)
_NVFP4 = Encoding("NVFP4", (NIBBLES,), 16, "float8", "float32", levels=FP4_LEVELS)


def mxfp4_matrix(weight: Weight, codes: str, scales: str) -> Matrix:
    """A power of two for each 32 inputs."""
    return grouped_matrix(weight, _MXFP4, _codes(weight, codes), power_scales(weight, scales, [(1, 32)], factor=0.5))


def nvfp4_matrix(weight: Weight, codes: str, global_scale: str, divides: bool) -> Matrix:
    """An E4M3 scale for each 16 inputs, under one for the tensor. compressed-tensors stores the inverse of that."""
    scales = scale_grid(weight, f"{weight.name}_scale", [(1, 16)], ("F8_E4M3",))
    values = weight.tensors.claim(global_scale, FLOAT_TYPES).read().astype("<f4")
    if len(values) != 1 or not 0 < values[0] < float("inf"):
        raise StartupError(f"The weight {global_scale} must be one finite number above 0.")
    factor = float(1 / values[0] if divides else values[0])
    return grouped_matrix(weight, _NVFP4, _codes(weight, codes), scales, block_scale=factor / 2)


def _codes(weight: Weight, name: str) -> RowReader:
    tensor, row_bytes = weight.tensors.claim(name, ("U8",)), weight.num_inputs // 2
    rows = weight.shape[:-1]
    if weight.num_inputs % 2 or tensor.shape not in ((*rows, row_bytes), (*rows, weight.num_inputs / 32, 16)):
        raise weight.misfit(name)

    def read(start: int, end: int) -> np.ndarray:
        packed = tensor.read(start * row_bytes, end * row_bytes).reshape(-1, row_bytes)
        return unpack_codes(packed, 4, weight.num_inputs)

    return read
