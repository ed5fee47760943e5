"""Read an int8 or int4 pack in numpy, from the description in csrc/formats/weight.h."""

import numpy as np
from scipy.linalg import block_diag, hadamard

INT4_LEVELS = np.array([-63, -48, -37, -29, -22, -15, -9, -3, 3, 9, 15, 22, 29, 37, 48, 63])


def rounded_product(x, pack, precision):
    """x times the weights that the pack holds, in float64. It has whole tiles of outputs."""
    size = -(-x.shape[1] // 32) * 32
    factors = pack[: 4 * size].view(np.float32)
    tiles = pack[4 * size :].reshape(-1, 256 + size * (64 if precision == "int8" else 32))
    scales = tiles[:, :256].copy().view(np.float32).reshape(-1, 1)
    words = tiles[:, 256:].reshape(4 * len(tiles), -1, 16, 4).transpose(0, 2, 1, 3)  # [strips, lanes, steps, bytes]
    levels = words - 128.0 if precision == "int8" else INT4_LEVELS[np.concatenate([words & 15, words >> 4], axis=-1)]
    blocks = [256] * (size // 256) + [block for block in (128, 64, 32) if size & block]
    rotation = block_diag(*(hadamard(block) / np.sqrt(block) for block in blocks))
    rotated = (np.pad(x, ((0, 0), (0, size - x.shape[1]))) * factors) @ rotation
    return rotated @ (levels.reshape(-1, size) * scales).T
