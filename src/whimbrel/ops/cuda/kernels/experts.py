"""Choose each row's experts, group the rows by expert, and sum what the experts give."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.cuda.kernels.codes import Packed
from whimbrel.ops.cuda.kernels.products import Groups, multiply, multiply_parts
from whimbrel.ops.cuda.kernels.rows import finish, take_rows, tile_shape
from whimbrel.ops.interface import Activation, SigmoidRouting

_CHOICES_AT_ONCE = 2048


class Clamp(NamedTuple):
    """A `ClampedGate` on the GPU."""

    limit: float
    inner_biases: Tensor
    down_biases: Tensor


@triton.jit
def _ranks(x: tl.tensor, column: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The place of each of a row's `count` largest, and `count` for the others. Of equals, the first goes first."""
    rank = tl.full(x.shape, count, tl.int32)
    for place in range(count):
        left = tl.where(rank == count, x, -float("inf"))
        is_best = (left == tl.max(left, 1)[:, None]) & (rank == count)
        rank = tl.where(column == tl.min(tl.where(is_best, column, x.shape[1]), 1)[:, None], place, rank)
    return rank


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    logits: tl.tensor, logits_stride: tl.tensor, ids: tl.tensor, shares: tl.tensor, num_rows: tl.tensor,
    num_experts: tl.constexpr, top_k: tl.constexpr, renormalizes: tl.constexpr,
    tile_rows: tl.constexpr, padded_experts: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    expert = tl.arange(0, padded_experts)[None, :]
    x = tl.load(logits + row * logits_stride + expert, (row < num_rows) & (expert < num_experts), 0).to(tl.float32)
    x = tl.where(expert < num_experts, x, -float("inf"))
    weights = tl.exp(x - tl.max(x, 1)[:, None])
    # Even a row of NaN must get top_k different experts. Its shares carry the NaN on.
    rank = _ranks(tl.where(x == x, x, -float("inf")), expert, top_k)
    if renormalizes:
        weights = tl.where(rank < top_k, weights, 0.0)
    is_chosen = (rank < top_k) & (row < num_rows)
    tl.store(ids + row * top_k + rank, expert, is_chosen)
    tl.store(shares + row * top_k + rank, weights / tl.sum(weights, 1)[:, None], is_chosen)


def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    ids, shares = (logits.new_empty(len(logits), top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    padded_experts = triton.next_power_of_2(logits.shape[1])
    rows = max(512 // padded_experts, 1)
    _route[(triton.cdiv(len(logits), rows),)](
        logits, logits.stride(0), ids, shares, len(logits), logits.shape[1], top_k, renormalize, rows, padded_experts
    )
    return ids, shares


@triton.jit(do_not_specialize=["num_rows"])
def _route_by_sigmoid(
    logits: tl.tensor, logits_stride: tl.tensor, bias: tl.tensor, ids: tl.tensor, shares: tl.tensor,
    num_rows: tl.tensor, num_experts: tl.constexpr, top_k: tl.constexpr, renormalizes: tl.constexpr,
    scale: tl.constexpr, num_groups: tl.constexpr, top_groups: tl.constexpr, eps: tl.constexpr,
    tile_rows: tl.constexpr, padded_experts: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    expert = tl.arange(0, padded_experts)[None, :]
    x = tl.load(logits + row * logits_stride + expert, (row < num_rows) & (expert < num_experts), 0).to(tl.float32)
    weights = 1 / (1 + tl.exp(-x))
    scores = weights + tl.load(bias + expert, expert < num_experts, 0)
    scores = tl.where((expert < num_experts) & (scores == scores), scores, -float("inf"))
    if top_groups < num_groups:
        size: tl.constexpr = num_experts // num_groups
        sums = tl.full([tile_rows, padded_experts], -float("inf"), tl.float32)  # group g's is in column g
        for group in range(num_groups):
            own = tl.where(expert // size == group, scores, -float("inf"))
            best = tl.where(_ranks(own, expert, 2) < min(size, 2), own, 0.0)
            sums = tl.where(expert == group, tl.sum(best, 1)[:, None], sums)
        group_rank = _ranks(sums, expert, top_groups)
        for group in range(num_groups):
            is_dropped = tl.sum(tl.where(expert == group, group_rank, 0), 1)[:, None] == top_groups
            scores = tl.where(is_dropped & (expert // size == group), -float("inf"), scores)
    rank = _ranks(scores, expert, top_k)
    if renormalizes:
        weights /= tl.sum(tl.where(rank < top_k, weights, 0.0), 1)[:, None] + eps
    is_chosen = (rank < top_k) & (row < num_rows)
    tl.store(ids + row * top_k + rank, expert, is_chosen)
    tl.store(shares + row * top_k + rank, weights * scale, is_chosen)


def route_by_sigmoid(logits: Tensor, bias: Tensor, routing: SigmoidRouting) -> tuple[Tensor, Tensor]:
    ids, shares = (logits.new_empty(len(logits), routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    padded_experts = triton.next_power_of_2(logits.shape[1])
    rows = max(512 // padded_experts, 1)
    _route_by_sigmoid[(triton.cdiv(len(logits), rows),)](
        logits, logits.stride(0), bias, ids, shares, len(logits), logits.shape[1], *routing, rows, padded_experts
    )
    return ids, shares


@triton.jit
def _drop_empty_rows(
    x: tl.tensor, x_stride: tl.tensor, ids: tl.tensor, out: tl.tensor,
    width: tl.constexpr, top_k: tl.constexpr, padded_width: tl.constexpr, padded_k: tl.constexpr,
) -> None:  # fmt: skip
    """Experts make zeros of a row of zeros, as a graph's padding is, so no weights need be read for it."""
    row, column, rank = tl.program_id(0).to(tl.int64), tl.arange(0, padded_width), tl.arange(0, padded_k)
    num_nonzero = tl.sum((tl.load(x + row * x_stride + column, column < width, 0) != 0).to(tl.int32), 0)
    chosen = tl.load(ids + row * top_k + rank, rank < top_k, -1)
    tl.store(out + row * top_k + rank, tl.where(num_nonzero > 0, chosen, -1), rank < top_k)


@triton.jit(do_not_specialize=["num_choices"])
def _group(ids: tl.tensor, order: tl.tensor, bounds: tl.tensor, num_choices: tl.tensor, tile: tl.constexpr) -> None:
    expert = tl.program_id(0)
    end = tl.full([], 0, tl.int32)
    for first in range(0, num_choices, tile):
        choice = first + tl.arange(0, tile)
        end += tl.sum((tl.load(ids + choice, choice < num_choices, expert) < expert).to(tl.int32), 0)
    tl.store(bounds + 2 * expert, end)
    for first in range(0, num_choices, tile):
        choice = first + tl.arange(0, tile)
        is_mine = tl.load(ids + choice, choice < num_choices, -1) == expert
        tl.store(order + end + tl.cumsum(is_mine.to(tl.int32), 0) - 1, choice, is_mine)
        end += tl.sum(is_mine.to(tl.int32), 0)
    tl.store(bounds + 2 * expert + 1, end)


@triton.jit(do_not_specialize=["num_rows"])
def _sum_choices(
    results: tl.tensor, ids: tl.tensor, shares: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    num_experts: tl.constexpr, top_k: tl.constexpr, width: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    total = tl.full([tile_rows, tile_columns], 0, tl.float32)
    for rank in tl.static_range(top_k):
        choice = row * top_k + rank
        expert = tl.load(ids + choice, row < num_rows, -1)
        is_real = (expert >= 0) & (expert < num_experts)
        result = tl.load(results + choice * width + column, is_real & (column < width), 0).to(tl.float32)
        total += tl.load(shares + choice, is_real, 0).to(tl.float32) * result
    tl.store(out + row * width + column, total, (row < num_rows) & (column < width))


def group_rows(x: Tensor, chosen: Tensor, num_experts: int, has_biases: bool = False) -> tuple[Tensor, Groups]:
    """The ids, with -1 where a row needs no expert, and which of the choices each expert has."""
    ids = chosen = chosen.contiguous()
    if not has_biases:
        ids, width, top_k = chosen.new_empty(chosen.shape), x.shape[1], chosen.shape[1]
        _drop_empty_rows[(len(x),)](
            x, x.stride(0), chosen, ids, width, top_k, triton.next_power_of_2(width), triton.next_power_of_2(top_k)
        )
    groups = Groups(ids.new_empty(ids.numel()), ids.new_empty(num_experts, 2))
    _group[(num_experts,)](ids, *groups, ids.numel(), _CHOICES_AT_ONCE, num_warps=8)
    return ids, groups


def experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_up: Sequence[Packed],
    down: Packed,
    activation: Activation,
    deterministic: bool,
    clamp: Clamp | None = None,
) -> Tensor:
    num_experts, width = len(down.values) // down.num_outputs, down.num_outputs
    ids, groups = group_rows(x, chosen, num_experts, has_biases=clamp is not None)
    inner = multiply_parts(x, gate_up, deterministic, groups, copies=ids.shape[1])
    if clamp:
        inner = finish(inner, take_rows(clamp.inner_biases, ids.view(-1, 1)), activation, True, clamp.limit)
    else:
        inner = finish(inner, None, activation, is_gated=inner.shape[1] > down.num_inputs)
    results = multiply(inner, down, deterministic, groups)
    if clamp:
        results = finish(results, take_rows(clamp.down_biases, ids.view(-1, 1)), None)
    out = x.new_empty(len(x), width)
    rows, columns = tile_shape(width)
    _sum_choices[triton.cdiv(len(x), rows), triton.cdiv(width, columns)](
        results, ids, shares.contiguous(), out, len(x), num_experts, ids.shape[1], width, rows, columns
    )
    return out
