"""Choose a token, or take logprobs, with one program a row. The vocabulary is never sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.interface import LOGPROB_FLOOR

_TILE = 4096


@triton.jit
def _read(
    row: tl.tensor, start: tl.tensor, best: tl.tensor, temperature: tl.tensor, size: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's depth below the best logit, as an integer of the same order, and its unnormalized share."""
    token = start + tl.arange(0, tile)
    gap = tl.abs(best - tl.load(row + token, token < size, -float("inf")))
    return gap.to(tl.int32, bitcast=True), tl.exp(-gap / temperature)


@triton.jit
def _reach(
    row: tl.tensor, best: tl.tensor, temperature: tl.tensor, goal: tl.tensor,
    counts: tl.constexpr, size: tl.constexpr, tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The greatest depth above which the tokens (their count, or their shares) sum to less than `goal`, and that sum.

    Each pass tries all values of the next four bits.
    """
    depth, reached = tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    for digit in range(8):
        # A depth has 31 bits, so the first pass has only eight values to try.
        trials = depth + (tl.minimum(tl.arange(0, 16), tl.where(digit == 0, 7, 15)) << (28 - 4 * digit))
        sums = tl.full([16, tile], 0, tl.float32)
        for start in range(0, size, tile):
            depths, shares = _read(row, start, best, temperature, size, tile)
            if counts:
                shares = tl.full([tile], 1, tl.float32)
            sums += tl.where(depths[None, :] < trials[:, None], shares[None, :], 0.0)
        totals = tl.sum(sums, 1)
        depth = tl.max(tl.where(totals < goal, trials, depth), 0)
        reached = tl.max(tl.where(totals < goal, totals, reached), 0)
    return depth, reached


@triton.jit
def _walk(
    row: tl.tensor, best: tl.tensor, temperature: tl.tensor, depth: tl.tensor, num_ties: tl.tensor,
    min_p: tl.tensor, target: tl.tensor, size: tl.constexpr, tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Go by id through the tokens above `depth` and the first `num_ties` at it.

    Returns the sum of their shares, and the last one before which they sum to no more than `target`.
    """
    total, token = tl.full([], 0, tl.float32), tl.full([], -1, tl.int32)
    for start in range(0, size, tile):
        depths, shares = _read(row, start, best, temperature, size, tile)
        ties = (depths == depth).to(tl.int32)
        is_kept = (depths < depth) | ((depths == depth) & (tl.cumsum(ties, 0) <= num_ties))
        shares = tl.where(is_kept & ((shares >= min_p) | (depths == 0)), shares, 0.0)
        is_reached = (shares > 0) & (total + (tl.cumsum(shares, 0) - shares) <= target)
        token = tl.max(tl.where(is_reached, start + tl.arange(0, tile), token), 0)
        total += tl.sum(shares, 0)
        num_ties -= tl.sum(ties, 0)
    return total, token


@triton.jit
def _choose(logits: tl.tensor, draws: tl.tensor, out: tl.tensor, size: tl.constexpr, tile: tl.constexpr) -> None:
    row, draw = logits + tl.program_id(0).to(tl.int64) * size, draws + 5 * tl.program_id(0)
    temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2)
    min_p, uniform = tl.load(draw + 3), tl.load(draw + 4)
    bests, places = tl.full([tile], -float("inf"), tl.float32), tl.full([tile], 0, tl.int32)
    for start in range(0, size, tile):
        place = start + tl.arange(0, tile)
        x = tl.load(row + place, place < size, -float("inf"))
        x = tl.where(x == x, x, float("inf"))
        places = tl.where(x > bests, place, places)
        bests = tl.maximum(bests, x)
    best = tl.max(bests, 0)
    token = tl.min(tl.where(bests == best, places, size), 0)
    if tl.abs(best) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        depth, num_ties = tl.full([], 0x7F800000, tl.int32), tl.full([], 0, tl.int32)  # every finite logit
        if (top_k > 0) & (top_k < size):
            depth, reached = _reach(row, best, temperature, top_k, True, size, tile // 8)
            num_ties = (top_k - reached).to(tl.int32)
        if top_p < 1:
            total, _ = _walk(row, best, temperature, depth, num_ties, 0.0, 0.0, size, tile)
            p_depth, reached = _reach(row, best, temperature, top_p * total, False, size, tile // 8)
            if p_depth <= depth:
                share = tl.exp(-p_depth.to(tl.float32, bitcast=True) / temperature)
                p_ties = tl.minimum(tl.ceil((top_p * total - reached) / tl.maximum(share, 1e-30)), size).to(tl.int32)
                num_ties = tl.maximum(tl.where(p_depth == depth, tl.minimum(p_ties, num_ties), p_ties), 1)
                depth = p_depth
        total, _ = _walk(row, best, temperature, depth, num_ties, min_p, 0.0, size, tile)
        _, token = _walk(row, best, temperature, depth, num_ties, min_p, uniform * total, size, tile)
    tl.store(out + tl.program_id(0), token)


def choose(logits: Tensor, draws: Tensor) -> Tensor:
    """Both are contiguous float32. A draw is temperature, top_k, top_p, min_p and its uniform number."""
    out = logits.new_empty(len(logits), dtype=torch.int32)
    _choose[(len(logits),)](logits, draws, out, logits.shape[1], _TILE, num_warps=8)
    return out


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, floor: tl.tensor, size: tl.constexpr, tile: tl.constexpr) -> None:
    first, lane = tl.program_id(0).to(tl.int64) * size, tl.arange(0, tile)
    bests = tl.full([tile], -float("inf"), tl.float32)
    for start in range(0, size, tile):
        bests = tl.maximum(bests, tl.load(logits + first + start + lane, start + lane < size, -float("inf")))
    best, sums = tl.max(bests, 0), tl.full([tile], 0, tl.float32)
    for start in range(0, size, tile):
        sums += tl.exp(tl.load(logits + first + start + lane, start + lane < size, -float("inf")) - best)
    log_total = tl.log(tl.sum(sums, 0))
    for start in range(0, size, tile):
        logprobs = tl.load(logits + first + start + lane, start + lane < size, 0) - best - log_total
        tl.store(out + first + start + lane, tl.where(logprobs > floor, logprobs, floor), start + lane < size)


def log_softmax(logits: Tensor) -> Tensor:
    """Of contiguous float32. The order of torch's own sum follows a row's alignment, and so its place in the batch."""
    out = torch.empty_like(logits)
    _log_softmax[(len(logits),)](logits, out, LOGPROB_FLOOR, logits.shape[1], _TILE, num_warps=8)
    return out
