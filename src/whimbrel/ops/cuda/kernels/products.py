"""Products with weights of floats or of codes, for one matrix or for rows grouped by expert.

A program owns a tile of outputs and adds along the inputs from first to last, so with a fixed tile a row has the
same bits in any batch. cuBLAS makes no such promise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.cuda.kernels import tiles
from whimbrel.ops.cuda.kernels.codes import FLOAT_CONSTANTS, Packed, decode


class Groups(NamedTuple):
    """Which output rows belong to which matrix."""

    order: Tensor  # the rows of matrix 0, then those of matrix 1, ...
    bounds: Tensor  # [matrices, 2]: each one's [start, end) in `order`


@triton.jit
def _find_tile(
    bounds: tl.tensor, index: tl.tensor,
    num_matrices: tl.constexpr, padded_matrices: tl.constexpr, tile_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Cut each matrix's rows into tiles. Gives the matrix of one, its start and that matrix's end, or zeros."""
    matrix = tl.arange(0, padded_matrices)
    starts = tl.load(bounds + 2 * matrix, matrix < num_matrices, 0)
    ends = tl.load(bounds + 2 * matrix + 1, matrix < num_matrices, 0)
    num_tiles = (ends - starts + tile_rows - 1) // tile_rows
    own_index = index - (tl.cumsum(num_tiles, 0) - num_tiles)
    is_found = (own_index >= 0) & (own_index < num_tiles)
    start = tl.sum(tl.where(is_found, starts + own_index * tile_rows, 0), 0)
    return tl.sum(tl.where(is_found, matrix, 0), 0), start, tl.sum(tl.where(is_found, ends, 0), 0)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, values: tl.tensor, scales: tl.tensor, offsets: tl.tensor, out: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, num_rows: tl.tensor,
    num_inputs: tl.constexpr, num_outputs: tl.constexpr, row_length: tl.constexpr, copies: tl.constexpr,
    num_matrices: tl.constexpr, padded_matrices: tl.constexpr,
    bits: tl.constexpr, group_size: tl.constexpr, zero: tl.constexpr,
    low_levels: tl.constexpr, high_levels: tl.constexpr, is_float8: tl.constexpr,
    tile_rows: tl.constexpr, tile_outputs: tl.constexpr, tile_inputs: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that read the same weights run at about the same time, so all but one find them in the L2 cache.
    if order is None:
        output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
        weight_row = tl.minimum(output, num_outputs - 1).to(tl.int64)
        row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[None, :]
        is_real = row < num_rows
    else:
        matrix, start, end = _find_tile(bounds, tl.program_id(1), num_matrices, padded_matrices, tile_rows)
        if end == 0:
            return
        output = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
        weight_row = matrix.to(tl.int64) * num_outputs + tl.minimum(output, num_outputs - 1)
        place = start + tl.arange(0, tile_rows)[None, :]
        is_real = place < end
        row = tl.load(order + place, is_real, 0)
    row = row.to(tl.int64)
    x_rows = x + row // copies * x_stride
    # Weights are the left operand: Hopper's matrix instruction takes 64 of its rows, but as few as 8 of the right's.
    sums = tl.full([tile_outputs, tile_rows], 0, tl.float32)
    for first in range(0, row_length, tile_inputs):
        element = first + tl.arange(0, tile_inputs)
        tile = tl.load(values + weight_row * row_length + element[None, :], element[None, :] < row_length, 0)
        for half in tl.static_range(2 if bits == 4 else 1):
            column = half * row_length + element[:, None]
            inputs = tl.load(x_rows + column, is_real & (element[:, None] < row_length) & (column < num_inputs), 0)
            if scales is None:
                sums = tl.dot(tile, inputs, sums, input_precision="ieee")
            else:
                weights = decode(
                    tile, scales, offsets, weight_row, first, half, row_length,
                    bits, group_size, zero, low_levels, high_levels, is_float8,
                )  # fmt: skip
                sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    tl.store(out + row * num_outputs + output, sums, is_real & (output < num_outputs))


def multiply(x: Tensor, weight: Packed, deterministic: bool, groups: Groups | None = None, copies: int = 1) -> Tensor:
    """Output row r is row r // copies of x times its group's matrix. A row in no group is left unwritten."""
    if not (weight.coding or groups or deterministic):
        return x @ weight.values.T
    if weight.input_order is not None:
        x = x.index_select(1, weight.input_order)
    out = x.new_empty(len(x) * copies, weight.num_outputs)
    num_matrices = len(groups.bounds) if groups else 1
    constants = weight.coding.constants if weight.coding else FLOAT_CONSTANTS
    if x.element_size() == 4:
        tile = tiles.FLOAT32_PRODUCT
    elif deterministic:
        tile = tiles.DETERMINISTIC_PRODUCT
    else:
        kernel = f"{'experts' if groups else 'product'}_{constants[0]}"
        tile = tiles.ProductTile(*tiles.look_up(kernel, len(out) // num_matrices))
    num_output_tiles = triton.cdiv(weight.num_outputs, tile.outputs)
    if groups:  # each matrix may have one tile that is not full
        grid = num_output_tiles, min(len(out) // tile.rows + num_matrices, len(out))
    else:
        grid = triton.cdiv(len(out), tile.rows), num_output_tiles
    _multiply[grid](
        x, x.stride(0), weight.values, weight.scales, weight.offsets, out, *(groups or (None, None)), len(out),
        weight.num_inputs, weight.num_outputs, weight.values.shape[1], copies,
        num_matrices, triton.next_power_of_2(num_matrices), *constants, tile.rows, tile.outputs, tile.inputs,
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return out


def multiply_parts(
    x: Tensor, parts: Sequence[Packed], deterministic: bool, groups: Groups | None = None, copies: int = 1
) -> Tensor:
    """The products side by side."""
    results = [multiply(x, part, deterministic, groups, copies) for part in parts]
    return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def multiply_by_head(x: Tensor, weights: Packed, num_heads: int, deterministic: bool) -> Tensor:
    """Each head of x times a matrix of its own."""
    heads = x.contiguous().view(len(x) * num_heads, weights.num_inputs)
    order = torch.arange(len(heads), dtype=torch.int32, device=x.device).view(len(x), num_heads).T.flatten()
    starts = torch.arange(num_heads, dtype=torch.int32, device=x.device) * len(x)
    groups = Groups(order, torch.stack([starts, starts + len(x)], dim=1))
    return multiply(heads, weights, deterministic, groups).view(len(x), num_heads * weights.num_outputs)
