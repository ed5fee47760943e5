"""How weights lie on the GPU, and how a tile of codes becomes floats: `level(code) * scale + offset`."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP_SIZE = 64  # of weights that are quantized at load


class Coding(NamedTuple):
    """A code's level is `code - zero`, or `levels[code]`, or with `is_float8` the code read as E4M3."""

    bits: int  # 4 or 8
    group_size: int = GROUP_SIZE  # inputs that share a scale and an offset
    scale_type: torch.dtype = torch.bfloat16
    has_offsets: bool = True
    zero: int = 0
    levels: tuple[int, ...] | None = None
    is_float8: bool = False

    def padded(self, num_inputs: int) -> int:
        """Each half of a row of 4-bit codes has whole groups, and every row starts at a multiple of 32 bytes."""
        unit = math.lcm(self.group_size, 32) * 8 // self.bits
        return -(-num_inputs // unit) * unit

    @property
    def constants(self) -> tuple[int, int, int, int | None, int | None, bool]:
        """As kernels take it. A table of levels is two words of eight signed bytes."""
        low, high = None, None
        if self.levels:
            table = bytes(level % 256 for level in self.levels)
            low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
        return self.bits, self.group_size, self.zero, low, high, self.is_float8


FLOAT_CONSTANTS = (16, 0, 0, None, None, False)


class Packed(NamedTuple):
    """Matrices of one shape, one below the other."""

    num_outputs: int  # of one matrix
    num_inputs: int
    # Floats [outputs, inputs], or uint8 codes. Low nibbles are the left half of a padded row, and high ones the right.
    values: Tensor
    scales: Tensor | None = None  # [outputs, groups]
    offsets: Tensor | None = None
    coding: Coding | None = None
    input_order: Tensor | None = None  # the input that each column meets, if not its own


def pack(coding: Coding, num_inputs: int, codes: Tensor, *of_groups: Tensor) -> list[Tensor]:
    """The tensors of `Packed`, from one code a byte, the scales and any offsets."""
    width = coding.padded(num_inputs)
    codes = _with_width(codes, width)
    if coding.bits == 4:
        codes = codes[:, : width // 2] | codes[:, width // 2 :] << 4
    return [codes, *(_with_width(each, width // coding.group_size) for each in of_groups)]


def _with_width(x: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, width - x.shape[1]))  # a negative padding cuts


def quantize(rows: Tensor, bits: int) -> list[Tensor]:
    """Round floats to `Coding(bits)`."""
    padding = rows[:, -1:].expand(-1, -rows.shape[1] % GROUP_SIZE)  # an existing value, which widens no range
    groups = torch.cat([rows, padding], dim=1).float().unflatten(1, (-1, GROUP_SIZE))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    offsets = lowest.bfloat16()
    scales = ((highest - offsets).abs() / (2**bits - 1)).clamp(min=1e-30).bfloat16()
    codes = ((groups - offsets) / scales).round().clamp(0, 2**bits - 1).to(torch.uint8)
    return pack(Coding(bits), rows.shape[1], codes.flatten(1), scales.flatten(1), offsets.flatten(1))


@triton.jit
def _spread(
    of_groups: tl.tensor, row: tl.tensor, first_input: tl.tensor,
    num_groups: tl.constexpr, group_size: tl.constexpr, tile_inputs: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each group's number, once for each of its inputs."""
    span: tl.constexpr = min(group_size, tile_inputs)
    group = (first_input // group_size + tl.arange(0, tile_inputs // span))[None, :]
    numbers = tl.load(of_groups + row * num_groups + group, group < num_groups, 0).to(tl.float32)
    repeated = tl.broadcast_to(numbers[:, :, None], [row.shape[0], tile_inputs // span, span])
    return tl.reshape(repeated, [row.shape[0], tile_inputs])


@triton.jit
def decode(
    packed: tl.tensor, scales: tl.tensor, offsets: tl.tensor, row: tl.tensor, first_byte: tl.tensor,
    half: tl.constexpr, row_bytes: tl.constexpr, bits: tl.constexpr, group_size: tl.constexpr, zero: tl.constexpr,
    low_levels: tl.constexpr, high_levels: tl.constexpr, is_float8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 weights from a tile of bytes. `row` is one column, and `half` chooses the nibble."""
    codes = packed.to(tl.int32)
    if bits == 4:
        codes = (codes >> (4 * half)) & 15
    if is_float8:  # float16 with the same bits is 256 times smaller; sm_80 has no conversion of its own
        as_half = ((codes & 127) << 7) | ((codes & 128) << 8)
        levels = as_half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif low_levels is not None:
        words = tl.where(codes < 8, tl.full([], low_levels, tl.int64), tl.full([], high_levels, tl.int64))
        levels = (words >> (8 * (codes & 7))).to(tl.int8).to(tl.float32)
    else:  # these are the bits of 2**23 + code, and cheaper than a conversion
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)
    num_groups: tl.constexpr = row_bytes * 8 // bits // group_size
    first_input = half * row_bytes + first_byte
    weights = levels * _spread(scales, row, first_input, num_groups, group_size, packed.shape[1])
    if offsets is not None:
        weights += _spread(offsets, row, first_input, num_groups, group_size, packed.shape[1])
    return weights


@triton.jit(do_not_specialize=["num_ids"])
def _look_up(
    ids: tl.tensor, values: tl.tensor, scales: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    num_ids: tl.tensor, num_rows: tl.tensor, width: tl.constexpr, row_bytes: tl.constexpr,
    bits: tl.constexpr, group_size: tl.constexpr, zero: tl.constexpr,
    low_levels: tl.constexpr, high_levels: tl.constexpr, is_float8: tl.constexpr,
    tile_rows: tl.constexpr, tile_bytes: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    row = tl.load(ids + place, place < num_ids, -1).to(tl.int64)
    is_real = (row >= 0) & (row < num_rows)
    row = tl.where(is_real, row, 0)
    first_byte = tl.program_id(1) * tile_bytes
    byte = first_byte + tl.arange(0, tile_bytes)[None, :]
    packed = tl.load(values + row * row_bytes + byte, byte < row_bytes, 0)
    for half in tl.static_range(8 // bits):
        weights = decode(
            packed, scales, offsets, row, first_byte, half, row_bytes,
            bits, group_size, zero, low_levels, high_levels, is_float8,
        )  # fmt: skip
        column = half * row_bytes + byte
        inside = (place < num_ids) & (byte < row_bytes) & (column < width)
        tl.store(out + place * width + column, tl.where(is_real, weights, 0.0), inside)


def look_up(table: Packed, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of a table of codes, as floats."""
    assert table.coding and table.input_order is None
    out = ids.new_empty(len(ids), table.num_inputs, dtype=dtype)
    row_bytes, tile_rows, tile_bytes = table.values.shape[1], 8, 128
    _look_up[triton.cdiv(len(ids), tile_rows), triton.cdiv(row_bytes, tile_bytes)](
        ids.contiguous(), table.values, table.scales, table.offsets, out, len(ids), table.num_outputs,
        table.num_inputs, row_bytes, *table.coding.constants, tile_rows, tile_bytes,
    )  # fmt: skip
    return out
