"""FP8: a tensor of E4M3, times a scale for all of it, for each row or for each block."""

from collections.abc import Sequence

import numpy as np

from whimbrel.checkpoints.encodings.blocks import BYTES, Encoding
from whimbrel.checkpoints.encodings.grouped import Weight, grouped_matrix, power_scales, scale_grid
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import FLOAT_TYPES


def fp8_matrix(weight: Weight, tiles: Sequence[Sequence[int]]) -> Matrix:
    codes = weight.tensors.claim(weight.name, ("F8_E4M3",), weight.shape)
    name = f"{weight.name}_scale_inv"  # it too multiplies, whatever its name
    if name not in weight.tensors:
        name = f"{weight.name}_scale"
    is_float = weight.tensors.peek(name).dtype in FLOAT_TYPES
    scales = scale_grid(weight, name, tiles) if is_float else power_scales(weight, name, tiles)
    encoding = Encoding("FP8", (BYTES,), 32, "float32", is_float8=True)
    return grouped_matrix(weight, encoding, lambda start, end: codes.rows(start, end).view(np.uint8), scales)
