"""mlx's affine quantization: code * scale + bias, with unsigned codes packed along a row."""

import numpy as np

from whimbrel.checkpoints.encodings.blocks import BYTES, NIBBLES, Encoding
from whimbrel.checkpoints.encodings.grouped import Weight, grouped_matrix, scale_grid, unpack_codes
from whimbrel.checkpoints.matrix import Matrix


def mlx_matrix(weight: Weight) -> Matrix:
    tensor = weight.tensors.claim(weight.name, ("U32",))
    if tensor.shape[:-1] != weight.shape[:-1]:
        raise weight.misfit(weight.name)
    bits = weight.bits_in(weight.name, tensor.shape[-1], (4, 8, 6, 5, 3, 2))
    scales, biases = (scale_grid(weight, weight.sibling(part)) for part in ("scales", "biases"))
    if (biases.group_size, biases.type) != (scales.group_size, scales.type):
        raise weight.misfit(weight.sibling("biases"))

    def codes(start: int, end: int) -> np.ndarray:
        return unpack_codes(tensor.rows(start, end), bits, weight.num_inputs)

    kind = f"MLX-{bits}bit"
    if bits <= 4:
        encoding = Encoding(kind, (NIBBLES,), 32, scales.type, has_offsets=True)
        return grouped_matrix(weight, encoding, codes, scales, biases.read)

    # Bytes count from their middle, which the offset makes up for.
    middle = 2 ** (bits - 1)

    def offsets(start: int, end: int) -> np.ndarray:
        return biases.read(start, end).astype(np.float32) + middle * scales.read(start, end).astype(np.float32)

    encoding = Encoding(kind, (BYTES,), 32, "float32", has_offsets=True, zero=128)
    return grouped_matrix(weight, encoding, lambda *rows: codes(*rows) + np.uint8(128 - middle), scales, offsets)
