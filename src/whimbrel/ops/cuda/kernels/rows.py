"""Kernels that move rows, or work on each element alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.interface import Activation

_TILE_ELEMENTS = 2048


def tile_shape(width: int, max_columns: int = 512) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(width), max_columns)
    return max(_TILE_ELEMENTS // columns, 1), columns


@triton.jit(do_not_specialize=["num_indices", "num_indexed"])
def _move_rows(
    source: tl.tensor, source_stride: tl.tensor, target: tl.tensor, indices: tl.tensor,
    num_indices: tl.tensor, num_indexed: tl.tensor,
    width: tl.constexpr, scatters: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    index = tl.load(indices + row, row < num_indices, -1).to(tl.int64)
    is_real = (index >= 0) & (index < num_indexed) & (column < width)
    if scatters:
        tl.store(target + index * width + column, tl.load(source + row * source_stride + column, is_real), is_real)
    else:
        values = tl.load(source + index * source_stride + column, is_real, 0)
        tl.store(target + row * width + column, values, (row < num_indices) & (column < width))


def _move(source: Tensor, target: Tensor, indices: Tensor, scatters: bool) -> Tensor:
    width, num_indexed = source.shape[1], len(target if scatters else source)
    rows, columns = tile_shape(width)
    _move_rows[triton.cdiv(indices.numel(), rows), triton.cdiv(width, columns)](
        source, source.stride(0), target, indices.contiguous(), indices.numel(), num_indexed,
        width, scatters, rows, columns,
    )  # fmt: skip
    return target


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    return _move(x, x.new_empty(len(indices), indices.shape[1] * x.shape[1]), indices, scatters=False)


def put_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    if not len(indices):
        return x
    return _move(rows, x.clone(memory_format=torch.contiguous_format), indices, scatters=True)


@triton.jit
def activated(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "silu":
        x = x / (1 + tl.exp(-x))
    elif activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif activation == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    elif activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif activation == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif activation == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif activation == "tanh":  # near zero the quotient would cancel, so the series takes over
        x = tl.where(tl.abs(x) < 0.04, x - x * x * x / 3, 2 / (1 + tl.exp(-2 * x)) - 1)
    else:
        tl.static_assert(activation == "none")
    return x


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor, bias_stride: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    width: tl.constexpr, activation: tl.constexpr, is_gated: tl.constexpr, limit: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (row < num_rows) & (column < width)
    y = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + row * bias_stride + column, inside, 0).to(tl.float32)
    if limit is not None:
        y = tl.minimum(y, limit)
    y = activated(y, activation)
    if is_gated:
        up = tl.load(x + row * x_stride + width + column, inside, 0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + row * bias_stride + width + column, inside, 0).to(tl.float32)
        if limit is not None:
            up = tl.minimum(tl.maximum(up, -limit), limit) + 1
        y *= up
    tl.store(out + row * width + column, y, inside)


def finish(
    x: Tensor, bias: Tensor | None, activation: Activation | None, is_gated: bool = False, limit: float | None = None
) -> Tensor:
    """What follows a product. If it is gated, the left half of x + bias is activated and multiplies the right.

    With a `limit`, the gate is the one of `ClampedGate`.
    """
    if bias is None and activation is None and not is_gated:
        return x
    width = x.shape[1] // (1 + is_gated)
    out = x.new_empty(len(x), width)
    rows, columns = tile_shape(width)
    _finish[triton.cdiv(len(x), rows), triton.cdiv(width, columns)](
        x, x.stride(0), bias, 0 if bias is None else bias.expand_as(x).stride(0), out, len(x),
        width, activation or "none", is_gated, limit, rows, columns,
    )  # fmt: skip
    return out
