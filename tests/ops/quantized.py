"""Matrices of GGUF's types, made of random bytes."""

import gguf
import numpy as np

from whimbrel.checkpoints.encodings.ggml import GGML_TYPES, ggml_matrix

TYPES = {kind.name: kind for kind in GGML_TYPES.values()}
PACKED = [name for name, kind in TYPES.items() if kind.encoding]
WIDENED = [name for name, kind in TYPES.items() if kind.is_widened]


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
