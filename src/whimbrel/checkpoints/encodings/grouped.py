"""What the readers of quantized safetensors share: from codes and a grid of scales to a matrix of `Blocks`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from whimbrel.checkpoints.encodings.blocks import BYTES, NIBBLES, SCALE_DTYPES, Blocks, Encoding, ScaleType
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.safetensors import FLOAT_TYPES, StoredTensor, StoredTensors
from whimbrel.core.errors import StartupError

RowReader: TypeAlias = Callable[[int, int], np.ndarray]  # rows [start, end)

_SCALE_TYPES: dict[str, ScaleType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8"}
_GROUP_SIZES = (256, 128, 64, 32, 16)
_POWERS_OF_TWO = np.ldexp(np.float32(1), np.arange(255) - 127)  # E8M0, whose last code is NaN


@dataclass(frozen=True)
class Weight:
    """The float tensor that a model asks for, and that its checkpoint holds as several quantized ones."""

    tensors: StoredTensors
    name: str
    shape: tuple[int, ...]  # (outputs, inputs), or (experts, outputs, inputs)

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def num_inputs(self) -> int:
        return self.shape[-1]

    def sibling(self, part: str) -> str:
        """The name of another tensor of the same module."""
        return f"{self.name.removesuffix('.weight')}.{part}"

    def bits_in(self, name: str, num_words: int, choices: Sequence[int]) -> int:
        """Of a code, if a row takes that many words of 32 bits. Any module may have its own."""
        for bits in choices:
            if -(-self.num_inputs * bits // 32) == num_words:
                return bits
        raise self.misfit(name)

    def misfit(self, name: str) -> StartupError:
        shape = self.tensors.peek(name).shape
        return StartupError(f"The weight {name} has shape {shape}, but config.json implies a matrix of {self.shape}.")


class Scales(NamedTuple):
    read: RowReader  # [rows, groups]
    group_size: int
    type: ScaleType


def scale_grid(
    weight: Weight, name: str, tiles: Sequence[Sequence[int]] = (), dtypes: tuple[str, ...] = FLOAT_TYPES
) -> Scales:
    """A tensor with one number for the whole matrix, for each row, for each group in a row or for each block.

    `tiles` are the (outputs, inputs) that the config names, which matter where they do not divide the matrix.
    """
    tensor = weight.tensors.claim(name, dtypes)
    *experts, num_outputs, num_inputs = weight.shape
    grid = (*tensor.shape[len(experts) :], 1, 1)[:2]
    if not all(grid) or math.prod(tensor.shape) != math.prod((*experts, *grid)):
        raise weight.misfit(name)
    height = _tile_side(num_outputs, grid[0], [tile[0] for tile in tiles])
    width = _tile_side(num_inputs, grid[1], [tile[1] for tile in tiles])
    if not height or not width:
        raise weight.misfit(name)

    def read(start: int, end: int) -> np.ndarray:
        expert, output = np.divmod(np.arange(start, end), num_outputs)
        rows = expert * grid[0] + output // height
        values = tensor.read(int(rows[0]) * grid[1], (int(rows[-1]) + 1) * grid[1])
        return values.reshape(-1, grid[1])[rows - rows[0]]

    return Scales(read, width, _SCALE_TYPES.get(tensor.dtype, "float32"))


def power_scales(weight: Weight, name: str, tiles: Sequence[Sequence[int]], factor: float = 1.0) -> Scales:
    """A grid of E8M0 exponents. bfloat16 has every one of them, and their halves."""
    exponents = scale_grid(weight, name, tiles, ("U8", "F8_E8M0"))
    values = np.append(_POWERS_OF_TWO * factor, np.nan).astype(SCALE_DTYPES["bfloat16"])
    return Scales(lambda start, end: values[exponents.read(start, end)], exponents.group_size, "bfloat16")


def _tile_side(length: int, count: int, named: list[int]) -> int | None:
    if count == 1:
        return length
    fitting = (side for side in named if side > 1 and -(-length // side) == count)
    return next(fitting, length // count if length % count == 0 else None)


def scale_type_of(tensor: StoredTensor) -> ScaleType:
    return _SCALE_TYPES[tensor.dtype]


def unpack_codes(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """uint8 [rows, count], from rows in which the codes follow each other from the lowest bit up."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed[:, :count]
    if bits == 4:
        pairs = packed.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    stream = np.unpackbits(packed, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(packed), count, bits), axis=2, bitorder="little")[..., 0]


def integer_matrix(
    weight: Weight, kind: str, bits: int, codes: RowReader, scales: Scales, zeros: RowReader | None = None
) -> Matrix:
    """(code - zero) * scale. Codes and zeros are unsigned. Without zeros, they are the middle code."""
    plane, middle = NIBBLES if bits <= 4 else BYTES, 2 ** (bits - 1)
    encoding = Encoding(kind, (plane,), 32, scales.type, zero=2 ** (plane.bits - 1))

    def centred(start: int, end: int) -> np.ndarray:
        return codes(start, end) + np.uint8(encoding.zero - middle)

    if zeros is None:
        return grouped_matrix(weight, encoding, centred, scales)

    def offsets(start: int, end: int) -> np.ndarray:
        return (middle - zeros(start, end).astype(np.float32)) * scales.read(start, end).astype(np.float32)

    # A product of a 16-bit scale and a code needs float32 to be exact.
    return grouped_matrix(weight, replace(encoding, scale_type="float32", has_offsets=True), centred, scales, offsets)


def grouped_matrix(
    weight: Weight,
    encoding: Encoding,
    codes: RowReader,
    scales: Scales,
    offsets: RowReader | None = None,
    block_scale: float | None = None,
) -> Matrix:
    """`codes` gives a byte for each. The encoding's group size is chosen here, and a larger group repeats its scale."""
    num_inputs = weight.num_inputs
    shared = scales.group_size if scales.group_size < num_inputs else -(-num_inputs // 32) * 32
    if shared % 16:
        raise StartupError(f"{weight.name} is quantized in groups of {shared}; supported are multiples of 16.")
    encoding = replace(encoding, group_size=next(size for size in _GROUP_SIZES if shared % size == 0))
    width, dtype = encoding.padded(num_inputs), SCALE_DTYPES[encoding.scale_type]
    groups = np.arange(0, width, encoding.group_size).clip(max=num_inputs - 1) // scales.group_size

    def by_group(read: RowReader, start: int, end: int) -> np.ndarray:
        return read(start, end).astype(dtype, copy=False).take(groups, axis=1)

    def read(start: int, end: int) -> Blocks:
        padded = np.full((end - start, width), encoding.zero, np.uint8)
        padded[:, :num_inputs] = codes(start, end)
        return Blocks(
            (_pack_nibbles(padded) if encoding.bits == 4 else padded,),
            by_group(scales.read, start, end),
            by_group(offsets, start, end) if offsets else None,
            None if block_scale is None else np.full((end - start, -(-width // 256)), block_scale, np.float32),
        )

    name = f"{weight.name}({encoding.name}, groups of {scales.group_size})"
    return Matrix.of_blocks(name, weight.num_rows, num_inputs, encoding, read)


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """`NIBBLES.pack`, eight bytes at a time."""
    words = codes.view("<u8").reshape(-1, 4)
    packed = np.empty((len(words), 2), "<u8")
    for half in (0, 1):
        packed[:, half] = words[:, half] | words[:, half + 2] << 4
    return packed.view(np.uint8).reshape(len(codes), -1)


def input_order(weight: Weight, name: str, group_size: int) -> np.ndarray | None:
    """With act-order, the tensor `name` gives each input's group. In the order returned, groups are runs again."""
    if name not in weight.tensors:
        return None
    groups = weight.tensors.claim(name, ("I32", "I64"), (weight.num_inputs,)).read()
    runs = np.arange(weight.num_inputs) // group_size
    if np.array_equal(groups, runs) or (groups == -1).all():  # compressed-tensors marks an unused one so
        return None
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], runs):
        raise StartupError(f"{name} does not sort the inputs into groups of {group_size}.")
    return order
