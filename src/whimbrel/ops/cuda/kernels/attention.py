"""One attention kernel for prefill, decode and towers.

Each row says which tokens it sees, so windows, chunks, spans and cross-attention are all the same to it. Keys are
walked in tiles that start at fixed positions, and a tile that a row does not see leaves its sums exactly as they
were. So a row's bits do not depend on the rows that share its program.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.cuda.kernels import tiles
from whimbrel.ops.cuda.kernels.rotary import Pages
from whimbrel.ops.cuda.kernels.rows import activated
from whimbrel.ops.cuda.kernels.tiles import AttentionTile

MAX_DECODE_ROWS = 512  # a step of more rows is taken to be mostly prefill
_TUNED_HEAD_BYTES = 256


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def _attend(
    queries: tl.tensor, queries_stride: tl.tensor, keys: tl.tensor, keys_stride: tl.tensor,
    values: tl.tensor, values_stride: tl.tensor, table: tl.tensor, key_ranges: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, log_totals: tl.tensor, scale: tl.tensor, num_rows: tl.tensor, num_splits: tl.tensor,
    num_heads: tl.constexpr, group: tl.constexpr, head_dim: tl.constexpr, block_size: tl.constexpr,
    tile_lanes: tl.constexpr, tile_tokens: tl.constexpr, padded_dim: tl.constexpr,
    value_dim: tl.constexpr, padded_rest: tl.constexpr, soft_cap: tl.constexpr,
) -> None:  # fmt: skip
    """Without `values`, a key is its value and then a rest, which only the scores read. Scores are powers of two."""
    tile_rows: tl.constexpr = tile_lanes // group
    num_kv_heads: tl.constexpr = num_heads // group
    # A token's heads lie side by side, so their programs are neighbours too.
    index, kv_head, split = tl.program_id(0) // num_kv_heads, tl.program_id(0) % num_kv_heads, tl.program_id(1)
    lane = tl.arange(0, tile_lanes)  # one query head of one row
    if table is None:
        leader = index * tile_rows
    else:
        # Every row has a program, since the host does not know where sequences end. The first row of a sequence
        # and every multiple of tile_rows take the rows up to the next such row; the other programs leave.
        leader = index
        offset = tl.load(key_ranges + 3 * leader)
        if offset == tl.load(key_ranges + 3 * (leader - 1), leader % tile_rows != 0, -2):
            return
    row, head = leader + lane // group, kv_head * group + lane % group
    is_mine = (row < (leader // tile_rows + 1) * tile_rows) & (row < num_rows)
    if table is None:
        bounds = key_ranges + 2 * row
    else:
        is_mine &= tl.load(key_ranges + 3 * row, is_mine, -2) == offset
        is_mine &= row < tl.min(tl.where(is_mine, num_rows, row), 0)
        bounds = key_ranges + 3 * row + 1
    first, end = tl.load(bounds, is_mine, 0), tl.load(bounds + 1, is_mine, 0)
    highest = tl.max(tl.where(first < end, end, 0), 0)
    lowest = tl.min(tl.where(first < end, first, highest), 0)

    element = tl.arange(0, padded_dim)[None, :]
    row = row.to(tl.int64)
    q_starts = queries + (row * queries_stride + head * head_dim)[:, None]
    q = tl.load(q_starts + element, is_mine[:, None] & (element < value_dim), 0).to(keys.dtype.element_ty)
    if values is None:
        rest = value_dim + tl.arange(0, padded_rest)[None, :]
        q_rest = tl.load(q_starts + rest, is_mine[:, None] & (rest < head_dim), 0).to(keys.dtype.element_ty)
    best = tl.full([tile_lanes], -1e30, tl.float32)  # finite, so that a tile with nothing to see makes no NaN
    total = tl.full([tile_lanes], 0, tl.float32)
    mixed = tl.full([tile_lanes, padded_dim], 0, tl.float32)
    if sinks is not None:  # the first split starts as if it had seen a key with this score, and a value of zeros
        has_sink = is_mine & (split == 0)
        best = tl.where(has_sink, tl.load(sinks + head, is_mine, 0) * 1.4426950408889634, best)
        total = tl.where(has_sink, 1.0, total)

    # Tiles are numbered from token 0 on, and dealt to the splits in turn.
    first_step = (lowest // tile_tokens + num_splits - 1 - split) // num_splits
    end_step = ((highest + tile_tokens - 1) // tile_tokens + num_splits - 1 - split) // num_splits
    for step in range(first_step, end_step):
        token = (step * num_splits + split) * tile_tokens + tl.arange(0, tile_tokens)
        exists = (token >= lowest) & (token < highest)
        slot = token.to(tl.int64)
        if table is not None:
            slot = tl.load(table + offset + token // block_size, exists, 0).to(tl.int64) * block_size
            slot += token % block_size
        readable = exists[:, None] & (element < value_dim)
        k_starts = keys + slot[:, None] * keys_stride + kv_head * head_dim
        k = tl.load(k_starts + element, readable, 0)
        if values is None:
            v = k
            k_rest = tl.load(k_starts + rest, exists[:, None] & (rest < head_dim), 0)
            scores = tl.dot(q_rest, tl.trans(k_rest), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee") * scale
        else:
            v = tl.load(values + slot[:, None] * values_stride + kv_head * head_dim + element, readable, 0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if soft_cap != 0:
            scores = soft_cap * activated(scores / soft_cap, "tanh")
        scores = tl.where((token[None, :] >= first[:, None]) & (token[None, :] < end[:, None]), scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, shares = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
        total = total * decay + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        best = new_best

    saw_nothing = total == 0
    total = tl.where(saw_nothing, 1.0, total)
    place = (row * num_heads + head) * num_splits + split
    if log_totals is not None:
        tl.store(log_totals + place, tl.where(saw_nothing, -float("inf"), best + tl.log2(total)), is_mine)
        is_mine &= ~saw_nothing
    is_written = is_mine[:, None] & (element < value_dim)
    tl.store(out + place[:, None] * value_dim + element, mixed / total[:, None], is_written)


@triton.jit
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor,
    head_dim: tl.constexpr, num_splits: tl.constexpr, padded_dim: tl.constexpr,
) -> None:  # fmt: skip
    run = tl.program_id(0).to(tl.int64)  # one head of one row
    place, element = run * num_splits + tl.arange(0, num_splits), tl.arange(0, padded_dim)
    log_total = tl.load(log_totals + place)
    shares = tl.exp2(log_total - tl.maximum(tl.max(log_total, 0), -1e30))
    was_written = (log_total != -float("inf"))[:, None] & (element < head_dim)[None, :]
    part = tl.load(parts + place[:, None] * head_dim + element[None, :], was_written, 0)
    mixed = tl.sum(part * shares[:, None], 0) / tl.maximum(tl.sum(shares, 0), 1.0)
    tl.store(out + run * head_dim + element, mixed, element < head_dim)


def paged_attention(
    queries: Tensor,
    pages: Pages,
    table: Tensor,
    key_ranges: Tensor,
    scale: float,
    deterministic: bool,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
) -> Tensor:
    """Splits keep the GPU busy when rows are few. To keep its bits, a row must be split in every batch."""
    if deterministic:
        tile = tiles.DETERMINISTIC_ATTENTION
    elif len(queries) > MAX_DECODE_ROWS:
        tile = AttentionTile(*tiles.look_up("prefill_attention", len(queries)))
    else:
        num_programs = len(queries) * pages.keys.shape[1] // pages.head_dim
        tile = AttentionTile(*tiles.look_up("decode_attention", num_programs))
    return _launch(queries, pages, table.contiguous(), key_ranges, scale, tile, sinks, soft_cap)


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, ranges: Tensor, head_dim: int, scale: float, dtype: torch.dtype
) -> Tensor:
    """The tile is the same for any number of rows, so a tower always gives the same bits."""
    tile = AttentionTile(*tiles.look_up("prefill_attention", 0))
    return _launch(queries, Pages(keys.to(dtype), values.to(dtype), 1, head_dim), None, ranges, scale, tile)


def _fitted(tile: AttentionTile, padded_dim: int, element_bytes: int, group: int) -> AttentionTile:
    """Wider heads take fewer lanes and tokens, and so no more registers and shared memory."""
    if element_bytes == 4:  # without matrix instructions, large tiles only take long to compile
        tile = tile._replace(lanes=16, tokens=32, num_warps=4, num_stages=1)
    if (factor := padded_dim * element_bytes // _TUNED_HEAD_BYTES) > 1:
        tile = tile._replace(
            lanes=max(tile.lanes // factor, 16),
            tokens=max(tile.tokens // factor, 16),
            num_warps=4,
            num_stages=min(tile.num_stages, 2),
        )
    return tile._replace(lanes=max(tile.lanes, triton.next_power_of_2(group)))


def _launch(
    queries: Tensor,
    pages: Pages,
    table: Tensor | None,
    key_ranges: Tensor,
    scale: float,
    tile: AttentionTile,
    sinks: Tensor | None = None,
    soft_cap: float = 0.0,
) -> Tensor:
    keys, values, block_size, head_dim, latent_dim = pages
    value_dim = latent_dim or head_dim
    num_rows, num_heads, num_kv_heads = len(queries), queries.shape[1] // head_dim, keys.shape[1] // head_dim
    group = num_heads // num_kv_heads
    padded_dim, padded_rest = (max(triton.next_power_of_2(size), 16) for size in (value_dim, head_dim - value_dim))
    tile = _fitted(tile, padded_dim, keys.element_size(), group)
    out = parts = keys.new_empty(num_rows, num_heads * value_dim)
    log_totals = None
    if tile.num_splits > 1:
        parts = keys.new_empty(num_rows * num_heads * tile.num_splits, value_dim, dtype=torch.float32)
        log_totals = parts.new_empty(len(parts))
    num_leaders = triton.cdiv(num_rows, tile.lanes // group) if table is None else num_rows
    _attend[num_leaders * num_kv_heads, tile.num_splits](
        queries, queries.stride(0), keys, keys.stride(0), values, 0 if values is None else values.stride(0),
        table, key_ranges.contiguous(), sinks, parts, log_totals, scale * math.log2(math.e), num_rows, tile.num_splits,
        num_heads, group, head_dim, block_size, tile.lanes, tile.tokens, padded_dim,
        value_dim, padded_rest, soft_cap * math.log2(math.e),
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    if tile.num_splits > 1:
        num_warps = max(min(tile.num_splits // 4, 4), 1)
        _merge[(num_rows * num_heads,)](
            parts, log_totals, out, value_dim, tile.num_splits, padded_dim, num_warps=num_warps
        )
    return out
