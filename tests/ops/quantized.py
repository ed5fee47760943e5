"""Matrices of GGUF's types and of other encodings, made of random bytes."""

import gguf
import numpy as np

from whimbrel.checkpoints.encodings.blocks import BLOCK_SIZE, BYTES, FP4_LEVELS, NIBBLES, SCALE_DTYPES, Blocks, Encoding
from whimbrel.checkpoints.encodings.ggml import GGML_TYPES, ggml_matrix
from whimbrel.checkpoints.matrix import Matrix

TYPES = {kind.name: kind for kind in GGML_TYPES.values()}
PACKED = [name for name, kind in TYPES.items() if kind.encoding]
WIDENED = [name for name, kind in TYPES.items() if kind.is_widened]
ENCODINGS = [
    *(TYPES[name].encoding for name in PACKED),
    Encoding("plain Q6_K", (BYTES,), 16, "float32", zero=128),
    Encoding("4 bits with zero points", (NIBBLES,), 128, "float32", has_offsets=True),
    Encoding("8 bits with zero points", (BYTES,), 64, "float32", has_offsets=True, zero=128),
    Encoding("NVFP4", (NIBBLES,), 16, "float8", "float32", levels=FP4_LEVELS),
    Encoding("FP8", (BYTES,), 128, "float32", is_float8=True),
]


def encoded_matrix(encoding, num_rows, width, seed=0, code=None):
    """Of any width. `code` is a byte that all codes are made of."""
    rng, padded = np.random.default_rng([seed, num_rows, width]), encoding.padded(width)

    def scales(kind, size):
        shape = num_rows, -(-padded // size)
        values = rng.integers(0, 256, shape) if kind in ("int8", "nibbles") else rng.standard_normal(shape)
        return values.astype(SCALE_DTYPES[kind])

    low, end = (0, 256) if code is None else (code, code + 1)
    codes = [rng.integers(low, end, (num_rows, padded * plane.bits // 8), np.uint8) for plane in encoding.planes]
    if encoding.is_float8:
        codes[0][codes[0] & 127 == 127] -= 1  # NaN
    of_groups, of_blocks = (encoding.scale_type, encoding.group_size), (encoding.block_scale_type, BLOCK_SIZE)
    blocks = Blocks(
        tuple(codes),
        scales(*of_groups),
        scales(*of_groups) if encoding.has_offsets and encoding.scale_type != "nibbles" else None,
        scales(*of_blocks) if encoding.block_scale_type else None,
        scales(*of_blocks) if encoding.block_scale_type and encoding.has_offsets else None,
    )
    name = f"{encoding.name} {seed}"
    return Matrix.of_blocks(name, num_rows, width, encoding, lambda *rows: blocks.rows(np.arange(*rows)))


def random_matrix(type_name, num_rows, width, seed=0):
    """The matrix, and its values as the `gguf` package decodes them. Blocks with huge scales are drawn again."""
    kind, rng = TYPES[type_name], np.random.default_rng([seed, num_rows, width])
    ggml_type = gguf.GGMLQuantizationType[type_name]
    candidates = rng.integers(0, 256, (4096, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(candidates, ggml_type)).max(axis=1)
    usable = candidates[(largest > 0.05) & (largest < 8)]
    raw = usable[rng.integers(len(usable), size=(num_rows, width // kind.block_size))].reshape(num_rows, -1)
    matrix = ggml_matrix(f"{type_name} {seed}", kind, num_rows, width, lambda start, end: raw[start:end])
    return matrix, gguf.dequantize(raw, ggml_type)
