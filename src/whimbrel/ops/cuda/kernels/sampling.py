"""Choose a token, or take logprobs. The vocabulary is never sorted.

One pass notes the best logit and the total share of each run of tokens. A plain draw then reads only the run that it
falls in. For top-k, top-p and min-p the runs give a bound, a second pass lists the few tokens within it, and the
search for the exact cut reads only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.interface import LOGPROB_FLOOR

_TILE = 4096
_RUN = 128
DRAW_WIDTH = tl.constexpr(7)  # temperature, top_k, top_p, min_p, uniform, the row of logits, the place of the result


@triton.jit
def _summarize(
    logits: tl.tensor, logits_stride: tl.tensor, draws: tl.tensor, bests: tl.tensor, totals: tl.tensor,
    size: tl.constexpr, num_runs: tl.constexpr, run_size: tl.constexpr, tile_runs: tl.constexpr,
) -> None:  # fmt: skip
    """Each run's best logit, NaN counting as infinity, and the sum of its shares if the best has 1."""
    draw = draws + DRAW_WIDTH * tl.program_id(1)
    run = tl.program_id(0) * tile_runs + tl.arange(0, tile_runs)
    token = run[:, None] * run_size + tl.arange(0, run_size)[None, :]
    row = logits + tl.load(draw + 5).to(tl.int64) * logits_stride
    x = tl.load(row + token, token < size, -float("inf")).to(tl.float32)
    x = tl.where(x == x, x, float("inf"))
    best = tl.max(x, 1)
    gaps = tl.abs(tl.where(tl.abs(best) == float("inf"), 0.0, best)[:, None] - x)
    total = tl.sum(tl.exp(-gaps / tl.maximum(tl.load(draw), 1e-30)), 1)
    tl.store(bests + tl.program_id(1) * num_runs + run, best, run < num_runs)
    tl.store(totals + tl.program_id(1) * num_runs + run, total, run < num_runs)


@triton.jit
def _locate(shares: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last index with a share before which the shares sum to no more than `target`, or -1, and that sum."""
    index, before = tl.arange(0, shares.shape[0]), tl.cumsum(shares, 0) - shares
    first = tl.min(tl.where(shares > 0, index, shares.shape[0]), 0)
    # Rounding may leave a little before the first share, which must not put it out of reach.
    is_reached = (shares > 0) & (tl.where(index == first, 0.0, before) <= target)
    found = tl.max(tl.where(is_reached, index, -1), 0)
    return found, tl.sum(tl.where(index == found, before, 0.0), 0)


@triton.jit
def _draw(
    logits: tl.tensor, logits_stride: tl.tensor, draws: tl.tensor, bests: tl.tensor, totals: tl.tensor, out: tl.tensor,
    size: tl.constexpr, num_runs: tl.constexpr, run_size: tl.constexpr, padded_runs: tl.constexpr,
) -> None:  # fmt: skip
    draw, run = draws + DRAW_WIDTH * tl.program_id(0), tl.arange(0, padded_runs)
    row, temperature = logits + tl.load(draw + 5).to(tl.int64) * logits_stride, tl.load(draw)
    run_bests = tl.load(bests + tl.program_id(0) * num_runs + run, run < num_runs, -float("inf"))
    best, lane = tl.max(run_bests, 0), tl.arange(0, run_size)
    if tl.abs(best) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature == 0:
        start = tl.min(tl.where(run_bests == best, run, num_runs), 0) * run_size
        x = tl.load(row + start + lane, start + lane < size, -float("inf")).to(tl.float32)
        token = start + tl.min(tl.where(x == best, lane, run_size), 0)
    else:
        shares = tl.load(totals + tl.program_id(0) * num_runs + run, run < num_runs, 0)
        shares *= tl.exp((run_bests - best) / temperature)
        target = tl.load(draw + 4) * tl.sum(shares, 0)
        found, before = _locate(shares, target)
        start = found * run_size
        x = tl.load(row + start + lane, start + lane < size, -float("inf")).to(tl.float32)
        found, before = _locate(tl.exp((x - best) / temperature), tl.maximum(target - before, 0.0))
        token = start + found
    tl.store(out + tl.load(draw + 6).to(tl.int32), token)


@triton.jit
def _measure(x: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each logit's depth below the best, as an integer of the same order, and its share if the best has 1."""
    gap = tl.abs(best - x.to(tl.float32))
    return gap.to(tl.int32, bitcast=True), tl.exp(-gap / temperature)


@triton.jit
def _read(
    row: tl.tensor, ids: tl.tensor, start: tl.tensor, num_ids: tl.tensor, best: tl.tensor, temperature: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    place = start + tl.arange(0, tile)
    token = tl.load(ids + place, place < num_ids, 0)
    return _measure(tl.load(row + token, place < num_ids, -float("inf")), best, temperature)


@triton.jit
def _reach(
    row: tl.tensor, ids: tl.tensor, num_ids: tl.tensor, best: tl.tensor, temperature: tl.tensor, goal: tl.tensor,
    counts: tl.constexpr, tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The greatest depth above which the tokens (their count, or their shares) sum to less than `goal`, and that sum.

    Each pass tries all values of the next four bits.
    """
    depth, reached = tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    for digit in range(8):
        # A depth has 31 bits, so the first pass has only eight values to try.
        trials = depth + (tl.minimum(tl.arange(0, 16), tl.where(digit == 0, 7, 15)) << (28 - 4 * digit))
        sums = tl.full([16, tile], 0, tl.float32)
        for start in range(0, num_ids, tile):
            depths, shares = _read(row, ids, start, num_ids, best, temperature, tile)
            if counts:
                shares = tl.full([tile], 1, tl.float32)
            sums += tl.where(depths[None, :] < trials[:, None], shares[None, :], 0.0)
        totals = tl.sum(sums, 1)
        depth = tl.max(tl.where(totals < goal, trials, depth), 0)
        reached = tl.max(tl.where(totals < goal, totals, reached), 0)
    return depth, reached


@triton.jit
def _walk(
    row: tl.tensor, ids: tl.tensor, num_ids: tl.tensor, best: tl.tensor, temperature: tl.tensor,
    depth: tl.tensor, num_ties: tl.tensor, min_p: tl.tensor, target: tl.tensor, tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Go by id through the tokens above `depth` and the first `num_ties` at it.

    Returns the sum of their shares, and the place in `ids` of the last one before which they sum to at most `target`.
    """
    total, place = tl.full([], 0, tl.float32), tl.full([], 0, tl.int32)
    for start in range(0, num_ids, tile):
        depths, shares = _read(row, ids, start, num_ids, best, temperature, tile)
        ties = (depths == depth).to(tl.int32)
        is_kept = (depths < depth) | ((depths == depth) & (tl.cumsum(ties, 0) <= num_ties))
        shares = tl.where(is_kept & ((shares >= min_p) | (depths == 0)), shares, 0.0)
        found, _ = _locate(shares, target - total)
        place = tl.where(found >= 0, start + found, place)
        total += tl.sum(shares, 0)
        num_ties -= tl.sum(ties, 0)
    return total, place


@triton.jit
def _list_candidates(
    row: tl.tensor, ids: tl.tensor, best: tl.tensor, temperature: tl.tensor, max_depth: tl.tensor,
    min_share: tl.tensor, size: tl.constexpr, tile: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    num_ids = tl.full([], 0, tl.int32)
    for start in range(0, size, tile):
        token = start + tl.arange(0, tile)
        depths, shares = _measure(tl.load(row + token, token < size, -float("inf")), best, temperature)
        is_listed = (depths <= max_depth) & (shares >= min_share)
        tl.store(ids + num_ids + tl.cumsum(is_listed.to(tl.int32), 0) - 1, token, is_listed)
        num_ids += tl.sum(is_listed.to(tl.int32), 0)
    tl.debug_barrier()  # threads go on to read what others wrote
    return num_ids


@triton.jit
def _draw_filtered(
    logits: tl.tensor, logits_stride: tl.tensor, draws: tl.tensor, bests: tl.tensor, totals: tl.tensor, out: tl.tensor,
    candidates: tl.tensor, size: tl.constexpr, num_runs: tl.constexpr, padded_runs: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    draw, run = draws + DRAW_WIDTH * tl.program_id(0), tl.arange(0, padded_runs)
    temperature, top_k, top_p, min_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2), tl.load(draw + 3)
    row = logits + tl.load(draw + 5).to(tl.int64) * logits_stride
    ids = candidates + tl.program_id(0).to(tl.int64) * size
    run_bests = tl.load(bests + tl.program_id(0) * num_runs + run, run < num_runs, -float("inf"))
    best, token = tl.max(run_bests, 0), tl.full([], -1, tl.int32)
    if tl.abs(best) != float("inf"):
        run_depths, run_shares = _measure(run_bests, best, temperature)
        total = tl.sum(run_shares * tl.load(totals + tl.program_id(0) * num_runs + run, run < num_runs, 0), 0)
        has_top_k = (top_k > 0) & (top_k < size)
        max_depth, min_share = tl.full([], 0x7F7FFFFF, tl.int32), 0.5 * min_p  # every finite logit
        if has_top_k:  # the best logits of top_k runs are top_k tokens, so no deeper token is needed
            bound = tl.full([], 0, tl.int32)
            for bit in range(31):
                trial = bound + (tl.full([], 0x40000000, tl.int32) >> bit)
                bound = tl.where(tl.sum((run_depths < trial).to(tl.int32), 0) < top_k, trial, bound)
            max_depth, min_share = tl.minimum(max_depth, bound), tl.full([], 0, tl.float32)
        elif top_p < 1:  # all the tokens with less than this have under half of what top_p leaves out
            min_share = 0.5 * (1 - top_p) * total / size
        num_ids = _list_candidates(row, ids, best, temperature, max_depth, min_share, size, tile)

        depth, num_ties = tl.full([], 0x7F800000, tl.int32), tl.full([], 0, tl.int32)
        if has_top_k:
            depth, reached = _reach(row, ids, num_ids, best, temperature, top_k, True, tile // 8)
            num_ties = (top_k - reached).to(tl.int32)
            total = _walk(row, ids, num_ids, best, temperature, depth, num_ties, 0.0, 0.0, tile // 4)[0]
        if top_p < 1:
            p_depth, reached = _reach(row, ids, num_ids, best, temperature, top_p * total, False, tile // 8)
            if p_depth <= depth:
                share = tl.exp(-p_depth.to(tl.float32, bitcast=True) / temperature)
                p_ties = tl.minimum(tl.ceil((top_p * total - reached) / tl.maximum(share, 1e-30)), size).to(tl.int32)
                num_ties = tl.maximum(tl.where(p_depth == depth, tl.minimum(p_ties, num_ties), p_ties), 1)
                depth = p_depth
        total = _walk(row, ids, num_ids, best, temperature, depth, num_ties, min_p, 0.0, tile // 4)[0]
        target = tl.load(draw + 4) * total
        place = _walk(row, ids, num_ids, best, temperature, depth, num_ties, min_p, target, tile // 4)[1]
        token = tl.load(ids + place)
    tl.store(out + tl.load(draw + 6).to(tl.int32), token)


def choose(logits: Tensor, draws: Tensor, out: Tensor, are_filtered: bool) -> None:
    """Put each draw's token in its place in `out`. Filtered draws have a temperature above zero."""
    size, num_runs = logits.shape[1], triton.cdiv(logits.shape[1], _RUN)
    bests, totals = (draws.new_empty(len(draws), num_runs) for _ in range(2))
    arguments = logits, logits.stride(0), draws, bests, totals
    _summarize[triton.cdiv(size, _TILE), len(draws)](*arguments, size, num_runs, _RUN, _TILE // _RUN)
    padded_runs = triton.next_power_of_2(num_runs)
    if are_filtered:
        candidates = out.new_empty(len(draws), size)
        _draw_filtered[(len(draws),)](*arguments, out, candidates, size, num_runs, padded_runs, _TILE, num_warps=8)
    else:
        _draw[(len(draws),)](*arguments, out, size, num_runs, _RUN, padded_runs)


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
