"""The one form that every quantized matrix is translated into, with exactly its checkpoint's values.

    weight[o, i] = block_scale[o, b] * scale[o, g] * level(code[o, i]) + block_offset[o, b] * offset[o, g]

Input i lies in group g = i // group_size and in block b = i // 256. Only the codes and the scales are always there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

BLOCK_SIZE = 256
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the values of E2M1

# "nibbles" is a byte with the scale in its low half and the offset in its high half.
ScaleType: TypeAlias = Literal["float32", "float16", "bfloat16", "float8", "int8", "nibbles"]
SCALE_DTYPES: dict[ScaleType, np.dtype] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8": np.dtype(ml_dtypes.float8_e4m3fn),
    "int8": np.dtype(np.int8),
    "nibbles": np.dtype(np.uint8),
}


class Plane(NamedTuple):
    """Some bits of every code. `span` neighbouring bytes hold as many codes in their lowest bits, then the next."""

    bits: int
    span: int

    @property
    def unit(self) -> int:
        """How many codes share those bytes."""
        return self.span * 8 // self.bits

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        codes = packed.reshape(len(packed), -1, 1, self.span) >> shifts
        return (codes & (2**self.bits - 1)).reshape(len(packed), -1)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None]
        shifted = codes.reshape(len(codes), -1, 8 // self.bits, self.span) << shifts
        return np.bitwise_or.reduce(shifted, axis=2).reshape(len(codes), -1)


BYTES = Plane(8, 32)
NIBBLES = Plane(4, 16)


@dataclass(frozen=True)
class Encoding:
    """The level of a code is `code - zero`, or `levels[code]`, or with `is_float8` the code read as E4M3."""

    name: str = field(compare=False)  # as its users know it
    planes: tuple[Plane, ...]  # the low bits first
    group_size: int  # 16, 32, 64, 128 or 256; a larger group repeats its scale
    scale_type: ScaleType  # of scales and offsets
    block_scale_type: ScaleType | None = None
    has_offsets: bool = False
    zero: int = 0  # 0, or half the number of codes. Bytes always have 128.
    levels: tuple[int, ...] | None = None  # for codes of 4 bits; from -127 to 127
    is_float8: bool = False

    def __post_init__(self) -> None:
        assert self.group_size in (16, 32, 64, 128, 256)
        assert self.zero in (0, 2 ** (self.bits - 1)) and (self.bits < 8 or self.zero or self.is_float8)

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def unit(self) -> int:
        """Rows are padded to a multiple of this many inputs. What the padding holds must be finite."""
        return math.lcm(32, self.group_size, *(plane.unit for plane in self.planes))

    def padded(self, num_inputs: int) -> int:
        return -(-num_inputs // self.unit) * self.unit

    @property
    def plain(self) -> "Encoding":
        """The simplest encoding that holds the same values. Its rows can be cut at any multiple of 32."""
        planes = (NIBBLES,) if self.bits <= 4 else (BYTES,)
        zero = 0 if self.levels or self.is_float8 else 2 ** (planes[0].bits - 1)
        group_size = min(self.group_size, 32)
        if self.bits == 4:
            zero = self.zero
        return Encoding(
            self.name, planes, group_size, "float32", None, self.has_offsets, zero, self.levels, self.is_float8
        )


class Groups(NamedTuple):
    """Rows as `levels * scales + offsets`, with one scale and offset for each `group_size` inputs."""

    levels: np.ndarray  # int8, or float8 for such an encoding
    scales: np.ndarray  # float32
    offsets: np.ndarray | None


class Blocks(NamedTuple):
    """Some rows of a matrix. Every array has a row for each, and the type that the encoding names."""

    codes: tuple[np.ndarray, ...]  # uint8, one array a plane
    scales: np.ndarray
    offsets: np.ndarray | None = None
    block_scales: np.ndarray | None = None
    block_offsets: np.ndarray | None = None

    @staticmethod
    def concatenate(pieces: Sequence["Blocks"]) -> "Blocks":
        if len(pieces) == 1:
            return pieces[0]
        codes, *others = zip(*pieces, strict=True)
        planes = tuple(np.concatenate(plane) for plane in zip(*codes, strict=True))
        return Blocks(planes, *(None if each[0] is None else np.concatenate(each) for each in others))  # type: ignore[arg-type]

    def rows(self, indices: np.ndarray) -> "Blocks":
        planes = tuple(plane[indices] for plane in self.codes)
        return Blocks(planes, *(None if each is None else each[indices] for each in self[1:]))  # type: ignore[arg-type]

    def columns(self, encoding: Encoding, start: int, end: int) -> "Blocks":
        """`start` is a multiple of the encoding's unit, and of 256 if it has block scales."""
        end = encoding.padded(end)

        def cut(array: np.ndarray | None, inputs_per_item: int) -> np.ndarray | None:
            return None if array is None else array[:, start // inputs_per_item : -(-end // inputs_per_item)]

        planes = zip(self.codes, encoding.planes, strict=True)
        return Blocks(
            tuple(codes[:, start * plane.bits // 8 : end * plane.bits // 8] for codes, plane in planes),
            self.scales[:, start // encoding.group_size : end // encoding.group_size],
            cut(self.offsets, encoding.group_size),
            cut(self.block_scales, BLOCK_SIZE),
            cut(self.block_offsets, BLOCK_SIZE),
        )

    def groups(self, encoding: Encoding) -> Groups:
        codes = self._unpacked_codes(encoding)
        if encoding.is_float8:
            levels = codes.view(ml_dtypes.float8_e4m3fn)
        elif encoding.levels:
            levels = np.array(encoding.levels, np.int8)[codes]
        else:
            levels = (codes - np.uint8(encoding.zero)).view(np.int8)
        return Groups(levels, *self._float_scales(encoding))

    def floats(self, encoding: Encoding) -> np.ndarray:
        """float32, with the padding."""
        levels, scales, offsets = self.groups(encoding)
        values = levels.astype(np.float32).reshape(*scales.shape, -1)
        values *= scales[..., None]
        if offsets is not None:
            values += offsets[..., None]
        return values.reshape(len(values), -1)

    def plain(self, encoding: Encoding) -> "Blocks":
        """The same values in `encoding.plain`."""
        plain = encoding.plain
        codes = self._unpacked_codes(encoding) + np.uint8(plain.zero - encoding.zero)
        scales, offsets = self._float_scales(encoding)
        repeats = encoding.group_size // plain.group_size
        return Blocks(
            (plain.planes[0].pack(codes),),
            scales.repeat(repeats, axis=1),
            None if offsets is None else offsets.repeat(repeats, axis=1),
        )

    def _unpacked_codes(self, encoding: Encoding) -> np.ndarray:
        codes = encoding.planes[0].unpack(self.codes[0])
        if len(encoding.planes) == 2:
            codes |= encoding.planes[1].unpack(self.codes[1]) << encoding.planes[0].bits
        return codes

    def _float_scales(self, encoding: Encoding) -> tuple[np.ndarray, np.ndarray | None]:
        def times(of_groups: np.ndarray, of_blocks: np.ndarray | None) -> np.ndarray:
            values = of_groups.astype(np.float32)
            if of_blocks is not None:
                repeated = of_blocks.astype(np.float32).repeat(BLOCK_SIZE // encoding.group_size, axis=1)
                values *= repeated[:, : values.shape[1]]
            return values

        scales, offsets = self.scales, self.offsets
        if encoding.scale_type == "nibbles":
            scales, offsets = scales & 15, scales >> 4
        return times(scales, self.block_scales), None if offsets is None else times(offsets, self.block_offsets)
