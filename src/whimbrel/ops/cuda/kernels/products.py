"""Products with 16-bit, int8 and int4 weights, for one matrix or for rows grouped by expert.

A program owns a tile of outputs and adds along the inputs from first to last, so with a fixed tile a row has the
same bits in any batch. cuBLAS makes no such promise.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP_SIZE = 64  # inputs that share a scale and a minimum


class Packed(NamedTuple):
    """Matrices of one shape, one below the other."""

    values: Tensor  # floats [outputs, inputs], or uint8 codes of inputs padded to whole groups; int4 has two a byte
    ranges: Tensor | None  # for codes: bfloat16 [outputs, groups * 2], each group's scale and then its minimum
    bits: int  # of a code, or 0
    num_outputs: int  # of one matrix


class Groups(NamedTuple):
    """Which output rows belong to which matrix."""

    order: Tensor  # the rows of matrix 0, then those of matrix 1, ...
    bounds: Tensor  # [matrices, 2]: each one's [start, end) in `order`


def quantize(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes and the ranges of `Packed`: a weight is code * scale + minimum."""
    padding = rows[:, -1:].expand(-1, -rows.shape[1] % GROUP_SIZE)  # an existing value, which widens no range
    groups = torch.cat([rows, padding], dim=1).float().unflatten(1, (-1, GROUP_SIZE))
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    minimum = lowest.bfloat16()
    scale = ((highest - minimum).abs() / (2**bits - 1)).clamp(min=1e-30).bfloat16()
    codes = ((groups - minimum) / scale).round().clamp(0, 2**bits - 1).to(torch.uint8).flatten(1)
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes, torch.cat([scale, minimum], dim=2).flatten(1)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, weights: tl.tensor, ranges: tl.tensor, out: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, num_rows: tl.tensor,
    num_inputs: tl.constexpr, num_outputs: tl.constexpr, bits: tl.constexpr, copies: tl.constexpr,
    tile_rows: tl.constexpr, tile_outputs: tl.constexpr, tile_inputs: tl.constexpr,
) -> None:  # fmt: skip
    num_steps: tl.constexpr = (num_inputs + tile_inputs - 1) // tile_inputs
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    weight_row = tl.minimum(output, num_outputs - 1).to(tl.int64)[:, None]
    if order is None:
        start = tl.program_id(0) * tile_rows
        end = tl.minimum(start + tile_rows, num_rows)
    else:
        start, end = tl.load(bounds + 2 * tl.program_id(0)), tl.load(bounds + 2 * tl.program_id(0) + 1)
        weight_row += tl.program_id(0).to(tl.int64) * num_outputs
    for tile_start in range(start, end, tile_rows):
        row = tile_start + tl.arange(0, tile_rows)[:, None]
        is_real = row < end
        if order is not None:
            row = tl.load(order + row, is_real, 0)
        row = row.to(tl.int64)
        sums = tl.full([tile_rows, tile_outputs], 0, tl.float32)
        for step in range(num_steps):
            column = step * tile_inputs + tl.arange(0, tile_inputs)[None, :]
            inputs = tl.load(x + row // copies * x_stride + column, is_real & (column < num_inputs), 0)
            if bits == 0:
                tile = tl.load(weights + weight_row * num_inputs + column, column < num_inputs, 0)
            else:
                group = weight_row * num_steps + step
                group_bytes: tl.constexpr = tile_inputs * bits // 8
                codes = tl.load(weights + group * group_bytes + tl.arange(0, group_bytes)[None, :])
                if bits == 4:
                    codes = tl.reshape(tl.join(codes & 15, codes >> 4), [tile_outputs, tile_inputs])
                scale, minimum = tl.load(ranges + 2 * group), tl.load(ranges + 2 * group + 1)
                tile = (codes.to(tl.float32) * scale.to(tl.float32) + minimum.to(tl.float32)).to(inputs.dtype)
            sums = tl.dot(inputs, tl.trans(tile), sums, input_precision="ieee")
        tl.store(out + row * num_outputs + output[None, :], sums, is_real & (output[None, :] < num_outputs))


def multiply(x: Tensor, weight: Packed, deterministic: bool, groups: Groups | None = None, copies: int = 1) -> Tensor:
    """Output row r is row r // copies of x times its group's matrix. A row in no group is left unwritten."""
    if not (weight.bits or groups or deterministic):
        return x @ weight.values.T
    out = x.new_empty(len(x) * copies, weight.num_outputs)
    rows_per_matrix = len(out) // (len(groups.bounds) if groups else 1)
    # Few rows wait for memory, and want many programs; many rows wait for arithmetic, and want large tiles.
    tile_rows, tile_outputs = (32, 64) if deterministic else (16, 32) if rows_per_matrix <= 16 else (64, 64)
    num_programs = len(groups.bounds) if groups else triton.cdiv(len(out), tile_rows)
    _multiply[num_programs, triton.cdiv(weight.num_outputs, tile_outputs)](
        x, x.stride(0), weight.values, weight.ranges, out, *(groups or (None, None)), len(out),
        x.shape[1], weight.num_outputs, weight.bits, copies, tile_rows, tile_outputs, GROUP_SIZE,
        num_stages=4 if x.element_size() == 2 else 2,
    )  # fmt: skip
    return out
