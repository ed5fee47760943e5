"""GGUF's tensor types. Their codes are taken as they lie, and only the scales are rearranged."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from whimbrel.checkpoints.encodings.blocks import BYTES, FP4_LEVELS, NIBBLES, Blocks, Encoding, Plane
from whimbrel.checkpoints.matrix import Matrix

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FIFTH_BITS = Plane(1, 4)
# Byte k of a block's fifth bits has those of inputs 8k to 8k + 7. This is where they lie in `_FIFTH_BITS`, for k = 0.
_SPREAD_BITS = sum((np.arange(256, dtype=np.uint32) >> bit & 1) << (8 * (bit % 4) + bit // 4) for bit in range(8))


@dataclass(frozen=True)
class GgmlType:
    name: str
    block_size: int  # weights
    block_bytes: int
    float_type: np.dtype | None = None
    encoding: Encoding | None = None  # of a type that stays packed
    split: Callable[[np.ndarray], Blocks] | None = None  # from its bytes, as [rows, blocks, block_bytes]

    @property
    def is_widened(self) -> bool:
        return self.float_type is None and self.encoding is None

    def num_bytes(self, num_weights: int) -> int:
        return num_weights // self.block_size * self.block_bytes


def _field(blocks: np.ndarray, start: int, size: int) -> np.ndarray:
    """These bytes of every block, side by side. numpy copies them far faster as one item than as bytes."""
    items = blocks[..., start : start + size].view(f"V{size}")
    return np.ascontiguousarray(items).view(np.uint8).reshape(len(blocks), -1)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return _field(blocks, start, 2).view("<f2")


def _negated_half(blocks: np.ndarray, start: int) -> np.ndarray:
    return (_field(blocks, start, 2).view("<u2") ^ 0x8000).view("<f2")


def _fifth_bits(blocks: np.ndarray, start: int) -> np.ndarray:
    spread = _SPREAD_BITS[blocks[..., start : start + 4]]  # type: ignore[index]
    words = spread[..., 0] | spread[..., 1] << 2 | spread[..., 2] << 4 | spread[..., 3] << 6
    return words.view(np.uint8)


def _q4_0(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 2, 16),), _half(blocks, 0))


def _q4_1(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 4, 16),), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 6, 16), _fifth_bits(blocks, 2)), _half(blocks, 0))


def _q5_1(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 8, 16), _fifth_bits(blocks, 4)), _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 2, 32) ^ 128,), _half(blocks, 0))


def _q2_k(blocks: np.ndarray) -> Blocks:
    return Blocks((_field(blocks, 16, 64),), _field(blocks, 0, 16), None, _half(blocks, 80), _negated_half(blocks, 82))


def _q3_k(blocks: np.ndarray) -> Blocks:
    low, high = Plane(4, 8).unpack(_field(blocks, 96, 8)), Plane(2, 4).unpack(_field(blocks, 104, 4))
    scales = (low | high << 4).view(np.int8) - 32
    return Blocks((_field(blocks, 32, 64), _field(blocks, 0, 32)), scales, None, _half(blocks, 108))


def _with_six_bit_scales(blocks: np.ndarray, *codes: np.ndarray) -> Blocks:
    """Q4_K and Q5_K. Two words have four scales and four minima whole, and the top bits of the third word's eight."""
    words = _field(blocks, 4, 12).view("<u4").reshape(len(blocks), -1, 3)

    def eight(whole: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        others = nibbles & 0x0F0F0F0F | whole >> 2 & 0x30303030
        return np.stack([whole & 0x3F3F3F3F, others], axis=-1).view(np.int8).reshape(len(blocks), -1)

    scales, minima = eight(words[..., 0], words[..., 2]), eight(words[..., 1], words[..., 2] >> 4)
    return Blocks(codes, scales, minima, _half(blocks, 0), _negated_half(blocks, 2))


def _q4_k(blocks: np.ndarray) -> Blocks:
    return _with_six_bit_scales(blocks, _field(blocks, 16, 128))


def _q5_k(blocks: np.ndarray) -> Blocks:
    return _with_six_bit_scales(blocks, _field(blocks, 48, 128), _field(blocks, 16, 32))


def _q6_k(blocks: np.ndarray) -> Blocks:
    codes = _field(blocks, 0, 128), _field(blocks, 128, 64)
    return Blocks(codes, _field(blocks, 192, 16).view(np.int8), None, _half(blocks, 208))


def _iq4_xs(blocks: np.ndarray) -> Blocks:
    low, high = Plane(4, 1).unpack(_field(blocks, 4, 4)), Plane(2, 1).unpack(_field(blocks, 2, 2))
    return Blocks((_field(blocks, 8, 128),), (low | high << 4).view(np.int8) - 32, None, _half(blocks, 0))


def _mxfp4(blocks: np.ndarray) -> Blocks:
    scales = np.ldexp(np.float32(1), np.arange(256) - 128).astype(ml_dtypes.bfloat16)  # halved, as levels are doubled
    return Blocks((_field(blocks, 1, 16),), scales[blocks[..., 0]])


def _packed(block_bytes: int, split: Callable[[np.ndarray], Blocks], encoding: Encoding) -> GgmlType:
    block_size = 256 if encoding.block_scale_type else 32
    return GgmlType(encoding.name, block_size, block_bytes, None, encoding, split)


_Q8_0 = Encoding("Q8_0", (BYTES,), 32, "float16", zero=128)

# By the id that a file gives.
GGML_TYPES = {
    0: GgmlType("F32", 1, 4, np.dtype("<f4")),
    1: GgmlType("F16", 1, 2, np.dtype("<f2")),
    30: GgmlType("BF16", 1, 2, np.dtype(ml_dtypes.bfloat16)),
    2: _packed(18, _q4_0, Encoding("Q4_0", (NIBBLES,), 32, "float16", zero=8)),
    3: _packed(20, _q4_1, Encoding("Q4_1", (NIBBLES,), 32, "float16", has_offsets=True)),
    6: _packed(22, _q5_0, Encoding("Q5_0", (NIBBLES, _FIFTH_BITS), 32, "float16", zero=16)),
    7: _packed(24, _q5_1, Encoding("Q5_1", (NIBBLES, _FIFTH_BITS), 32, "float16", has_offsets=True)),
    8: _packed(34, _q8_0, _Q8_0),
    10: _packed(84, _q2_k, Encoding("Q2_K", (Plane(2, 32),), 16, "nibbles", "float16", has_offsets=True)),
    11: _packed(110, _q3_k, Encoding("Q3_K", (Plane(2, 32), Plane(1, 32)), 16, "int8", "float16", zero=4)),
    12: _packed(144, _q4_k, Encoding("Q4_K", (Plane(4, 32),), 32, "int8", "float16", has_offsets=True)),
    13: _packed(176, _q5_k, Encoding("Q5_K", (Plane(4, 32), Plane(1, 32)), 32, "int8", "float16", has_offsets=True)),
    14: _packed(210, _q6_k, Encoding("Q6_K", (Plane(4, 64), Plane(2, 32)), 16, "int8", "float16", zero=32)),
    20: _packed(18, _q4_0, Encoding("IQ4_NL", (NIBBLES,), 32, "float16", levels=_IQ4_LEVELS)),
    23: _packed(136, _iq4_xs, Encoding("IQ4_XS", (NIBBLES,), 32, "int8", "float16", levels=_IQ4_LEVELS)),
    39: _packed(17, _mxfp4, Encoding("MXFP4", (NIBBLES,), 32, "bfloat16", levels=FP4_LEVELS)),
    # The `gguf` package decodes these, and they are rounded to Q8_0.
    16: GgmlType("IQ2_XXS", 256, 66),
    17: GgmlType("IQ2_XS", 256, 74),
    18: GgmlType("IQ3_XXS", 256, 98),
    19: GgmlType("IQ1_S", 256, 50),
    21: GgmlType("IQ3_S", 256, 110),
    22: GgmlType("IQ2_S", 256, 82),
    29: GgmlType("IQ1_M", 256, 56),
    34: GgmlType("TQ1_0", 256, 54),
    35: GgmlType("TQ2_0", 256, 66),
    40: GgmlType("NVFP4", 64, 36),
}


def ggml_matrix(
    name: str, kind: GgmlType, num_rows: int, width: int, read_bytes: Callable[[int, int], np.ndarray]
) -> Matrix:
    """`read_bytes` gives the bytes of rows [start, end), as uint8. The type's blocks divide the width."""

    def raw(start: int, end: int) -> np.ndarray:
        return read_bytes(start, end).reshape(end - start, -1, kind.block_bytes)

    if (dtype := kind.float_type) is not None:
        return Matrix(name, num_rows, width, lambda *rows: raw(*rows).view(dtype)[..., 0], dtype.name)
    if kind.encoding and (split := kind.split):
        return Matrix.of_blocks(name, num_rows, width, kind.encoding, lambda *rows: split(raw(*rows)))

    def decoded(start: int, end: int) -> np.ndarray:
        import gguf

        return gguf.dequantize(raw(start, end).reshape(end - start, -1), gguf.GGMLQuantizationType[kind.name])

    def widened(start: int, end: int) -> Blocks:
        import gguf

        blocks = gguf.quantize(decoded(start, end), gguf.GGMLQuantizationType.Q8_0)
        return _q8_0(blocks.reshape(end - start, -1, 34))

    return replace(Matrix.of_blocks(name, num_rows, width, _Q8_0, widened), read=decoded)


def widening_notice(tensors: Iterable[tuple[GgmlType, int]]) -> str | None:
    """What the types without a kernel of their own cost. Takes each tensor's type and number of weights."""
    widened = [(kind, count) for kind, count in tensors if kind.is_widened]
    if not widened:
        return None
    stored_bytes = sum(kind.num_bytes(count) for kind, count in widened)
    loaded_bytes = sum(GGML_TYPES[8].num_bytes(count) for _, count in widened)
    return (
        f"{len(widened)} tensors of type {', '.join(sorted({kind.name for kind, _ in widened}))} are widened to 8 bits:"
        f" they take {loaded_bytes / 2**20:,.1f} MiB in place of {stored_bytes / 2**20:,.1f}."
        " Decoding slows to match. A file of Q, K or IQ4 types stays at its own size."
    )
