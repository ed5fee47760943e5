"""RoPE, with the head norm before it and the KV write after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.cuda.kernels.norms import norm
from whimbrel.ops.cuda.kernels.rows import tile_shape


class Pages(NamedTuple):
    keys: Tensor  # [slots, heads * head_dim]
    values: Tensor | None
    block_size: int
    head_dim: int
    latent_dim: int = 0  # without values: a key's first this many elements are its value


def rotation(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[:, :1] * frequencies[:1]
    for axis in range(1, len(frequencies)):
        angles = angles + positions[:, axis : axis + 1] * frequencies[axis : axis + 1]
    return scale * torch.cat([angles.cos(), angles.sin()], dim=1)


@triton.jit(do_not_specialize=["num_runs"])
def _rotate(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor,
    turns: tl.tensor, turns_stride: tl.tensor, norm_weight: tl.tensor, eps: tl.tensor,
    slots: tl.tensor, values: tl.tensor, values_stride: tl.tensor, values_out: tl.tensor, num_runs: tl.tensor,
    num_heads: tl.constexpr, head_dim: tl.constexpr, rotary_dim: tl.constexpr, pair_distance: tl.constexpr,
    tile_runs: tl.constexpr, padded_dim: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * tile_runs + tl.arange(0, tile_runs)[:, None]  # one head of one row
    element = tl.arange(0, padded_dim)[None, :]
    row, head_start = run // num_heads, run % num_heads * head_dim
    inside = (run < num_runs) & (element < head_dim)
    y = tl.load(x + row * x_stride + head_start + element, inside, 0).to(tl.float32)
    if turns is not None:
        turning = inside & (element < rotary_dim)
        leads = element % (2 * pair_distance) < pair_distance
        other = tl.where(leads, element + pair_distance, element - pair_distance)
        partner = tl.load(x + row * x_stride + head_start + other, turning, 0).to(tl.float32)
        if norm_weight is not None:
            factor = tl.rsqrt(tl.sum(y * y, 1)[:, None] / head_dim + eps)
            y *= factor * tl.load(norm_weight + element, element < head_dim, 0).to(tl.float32)
            partner *= factor * tl.load(norm_weight + other, element < rotary_dim, 0).to(tl.float32)
        cos = tl.load(turns + row * turns_stride + element, turning, 1)
        sin = tl.load(turns + row * turns_stride + rotary_dim + element, turning, 0)
        y = y * cos + tl.where(leads, -partner, partner) * sin
    if slots is None:
        tl.store(out + run * head_dim + element, y, inside)
    else:
        slot = tl.load(slots + row, run < num_runs, -1).to(tl.int64)
        place, is_real = slot * (num_heads * head_dim) + head_start + element, inside & (slot >= 0)
        tl.store(out + place, y, is_real)
        if values is not None:
            tl.store(values_out + place, tl.load(values + row * values_stride + head_start + element, inside), is_real)


def rotate(
    x: Tensor, turns: Tensor, pair_distance: int, head_dim: int = 0, norm_weight: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    """`turns` is what `rotation` made. With a weight, x goes through RMS norm first."""
    out = x.new_empty(x.shape)
    _launch(x, out, head_dim or turns.shape[1] // 2, turns, pair_distance, norm_weight, eps)
    return out


def write_kv(
    pages: Pages,
    values: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    turns: Tensor | None = None,
    pair_distance: int = 0,
    head_dim: int = 0,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """From `keys` on, the arguments are those of `rotate`."""
    head_dim = pages.head_dim if turns is None else head_dim or turns.shape[1] // 2
    _launch(
        keys, pages.keys, head_dim, turns, pair_distance, norm_weight, eps, slots.contiguous(), values, pages.values
    )


def _launch(
    x: Tensor,
    out: Tensor,
    head_dim: int,
    turns: Tensor | None,
    pair_distance: int,
    norm_weight: Tensor | None,
    eps: float,
    slots: Tensor | None = None,
    values: Tensor | None = None,
    values_out: Tensor | None = None,
) -> None:
    if norm_weight is not None and norm_weight.shape[1] != head_dim:
        x, norm_weight = norm(x, norm_weight, None, eps, out.dtype), None
    runs, padded_dim = tile_shape(head_dim, max_columns=2**20)
    num_runs = x.numel() // head_dim
    _rotate[(triton.cdiv(num_runs, runs),)](
        x, x.stride(0), out, turns, 0 if turns is None else turns.stride(0), norm_weight, float(eps),
        slots, values, 0 if values is None else values.stride(0), values_out, num_runs,
        x.shape[1] // head_dim, head_dim, 0 if turns is None else turns.shape[1] // 2, pair_distance, runs, padded_dim,
    )  # fmt: skip
