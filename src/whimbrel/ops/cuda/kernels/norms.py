"""RMS and layer norm, alone or with the residual sum before them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.cuda.kernels.rows import tile_shape


@triton.jit(do_not_specialize=["num_runs"])
def _norm(
    x: tl.tensor, x_stride: tl.tensor, addend: tl.tensor, addend_stride: tl.tensor, total: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor, num_runs: tl.tensor,
    runs_per_row: tl.constexpr, width: tl.constexpr, tile_runs: tl.constexpr, padded_width: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * tile_runs + tl.arange(0, tile_runs)[:, None]
    element = tl.arange(0, padded_width)[None, :]
    inside = (run < num_runs) & (element < width)
    row, column = run // runs_per_row, run % runs_per_row * width + element
    y = tl.load(x + row * x_stride + column, inside, 0).to(tl.float32)
    if addend is not None:
        y += tl.load(addend + row * addend_stride + column, inside, 0).to(tl.float32)
        rounded = y.to(total.dtype.element_ty)
        tl.store(total + run * width + element, rounded, inside)
        y = rounded.to(tl.float32)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / width, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / width + eps)
    y *= tl.load(weight + element, element < width, 0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + element, element < width, 0).to(tl.float32)
    tl.store(out + run * width + element, y, inside)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """With a bias, this is layer norm."""
    return _launch(x, None, None, weight, bias, eps, dtype)


def add_and_norm(
    x: Tensor, addend: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The sum, and its norm."""
    if addend.shape[1] != x.shape[1]:
        total = x + addend
        return total, norm(total, weight, bias, eps, dtype)
    x, addend = torch.broadcast_tensors(x, addend)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, addend.dtype))
    return total, _launch(x, addend, total, weight, bias, eps, dtype)


def _launch(
    x: Tensor,
    addend: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    width, out = weight.shape[1], x.new_empty(x.shape, dtype=dtype)
    runs, padded_width = tile_shape(width, max_columns=2**20)
    num_runs = x.numel() // width
    _norm[(triton.cdiv(num_runs, runs),)](
        x, x.stride(0), addend, 0 if addend is None else addend.stride(0), total, weight, bias, out, float(eps),
        num_runs, x.shape[1] // width, width, runs, padded_width, num_warps=4 if padded_width <= 2048 else 8,
    )  # fmt: skip
    return out
