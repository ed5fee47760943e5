"""The causal convolution and the two scans. There is a program for every row, and those at which a sequence starts
walk through it with its state in registers. A graph's padding goes on from the last row, and stores nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from whimbrel.ops.interface import STRIP_WIDTH, Activation

_TILE_CHANNELS = 256


@triton.jit
def _end_of_sequence(links: tl.tensor, links_stride: tl.tensor, first: tl.tensor, num_rows: tl.tensor) -> tl.tensor:
    """Found beforehand, since Triton fails to compile a `while` that carries a scan's state."""
    end = first + 1
    while tl.load(links + end * links_stride, end < num_rows, 0) == -1:
        end += 1
    return end


@triton.jit(do_not_specialize=["num_rows"])
def _convolve(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, states: tl.tensor, links: tl.tensor,
    links_stride: tl.tensor, out: tl.tensor, num_rows: tl.tensor, width: tl.constexpr, num_taps: tl.constexpr,
    padded_taps: tl.constexpr, tile_channels: tl.constexpr, has_silu: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64)
    source = tl.load(links + first * links_stride).to(tl.int64)
    if (first == 0) | (source != -1):
        channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)
        tap = tl.arange(0, padded_taps)[:, None]
        inside = channel < width
        taps = tl.load(weight + tap * width + channel[None, :], (tap < num_taps) & inside[None, :], 0)
        # A slot holds the window but for its oldest input, which the next row drops.
        in_slot = (tap - 1) * width + channel[None, :]
        is_kept = (tap > 0) & (tap < num_taps) & inside[None, :]
        window = tl.load(states + source * ((num_taps - 1) * width) + in_slot, is_kept & (source >= 0), 0)
        tl.debug_barrier()  # a row may store to the source
        is_next = tl.arange(0, padded_taps)[None, :, None] == tl.arange(0, padded_taps)[:, None, None] + 1
        for row in tl.range(first, _end_of_sequence(links, links_stride, first, num_rows)):
            newest = tl.load(x + row * x_stride + channel, inside, 0).to(tl.float32)
            shifted = tl.sum(tl.where(is_next, window[None, :, :], 0.0), 1)
            window = tl.where(tap == num_taps - 1, newest[None, :], shifted)
            y = tl.sum(window * taps, 0)
            if bias is not None:
                y += tl.load(bias + channel, inside, 0)
            if has_silu:
                y *= tl.sigmoid(y)
            tl.store(out + row * width + channel, y, inside)
            target = tl.load(links + row * links_stride + 1).to(tl.int64)
            tl.store(states + target * ((num_taps - 1) * width) + in_slot, window, is_kept & (target >= 0))


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None, states: Tensor, links: Tensor
) -> Tensor:
    assert activation in (None, "silu")
    (num_rows, width), num_taps = x.shape, len(weight)
    out = x.new_empty(x.shape, dtype=torch.float32)
    _convolve[(num_rows, triton.cdiv(width, _TILE_CHANNELS))](
        x, x.stride(0), weight, bias, states, links, links.stride(0), out, num_rows, width, num_taps,
        triton.next_power_of_2(num_taps), _TILE_CHANNELS, activation == "silu",
    )  # fmt: skip
    return out


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))  # of the logarithm, where 1 + small would round most of it away
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["num_rows"])
def _scan(
    queries: tl.tensor, queries_stride: tl.tensor, keys: tl.tensor, keys_stride: tl.tensor, values: tl.tensor,
    values_stride: tl.tensor, steps: tl.tensor, steps_stride: tl.tensor, strengths: tl.tensor,
    strengths_stride: tl.tensor, constants: tl.tensor, states: tl.tensor, links: tl.tensor, links_stride: tl.tensor,
    out: tl.tensor, num_rows: tl.tensor, num_heads: tl.constexpr, heads_per_key: tl.constexpr, key_dim: tl.constexpr,
    padded_key_dim: tl.constexpr, value_dim: tl.constexpr, num_strips: tl.constexpr, strip_width: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64)
    source = tl.load(links + first * links_stride).to(tl.int64)
    if (first == 0) | (source != -1):
        head, strip = tl.program_id(1), tl.program_id(2)
        element, lane = tl.arange(0, padded_key_dim), tl.arange(0, strip_width)
        key_column = head // heads_per_key * key_dim + element
        value_column = head * value_dim + strip * strip_width + lane
        in_key, in_value = element < key_dim, strip * strip_width + lane < value_dim
        slot_floats: tl.constexpr = num_heads * num_strips * key_dim * strip_width
        in_slot = ((head * num_strips + strip) * key_dim + element[:, None]) * strip_width + lane[None, :]
        state = tl.load(states + source * slot_floats + in_slot, in_key[:, None] & (source >= 0), 0)
        tl.debug_barrier()  # a row may store to the source
        rate, step_bias = tl.load(constants + head), tl.load(constants + num_heads + head)
        for row in tl.range(first, _end_of_sequence(links, links_stride, first, num_rows)):
            query = tl.load(queries + row * queries_stride + key_column, in_key, 0).to(tl.float32)
            key = tl.load(keys + row * keys_stride + key_column, in_key, 0).to(tl.float32)
            value = tl.load(values + row * values_stride + value_column, in_value, 0).to(tl.float32)
            step = _softplus(tl.load(steps + row * steps_stride + head).to(tl.float32) + step_bias)
            state *= tl.exp(step * rate)
            if strengths is not None:
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * key_dim)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                strength = tl.sigmoid(tl.load(strengths + row * strengths_stride + head).to(tl.float32))
                update = strength * (value - tl.sum(state * key[:, None], 0))
            else:
                update = step * value
            state += key[:, None] * update[None, :]
            y = tl.sum(state * query[:, None], 0)
            if strengths is None:
                y += tl.load(constants + 2 * num_heads + head) * value
            tl.store(out + row * (num_heads * value_dim) + value_column, y, in_value)
            target = tl.load(links + row * links_stride + 1).to(tl.int64)
            tl.store(states + target * slot_floats + in_slot, state, in_key[:, None] & (target >= 0))


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    strengths: Tensor | None,
    constants: Tensor,
    key_dim: int,
    states: Tensor,
    links: Tensor,
) -> Tensor:
    """The delta rule if it has strengths, else Mamba2's."""
    num_rows, num_heads = steps.shape
    value_dim, heads_per_key = values.shape[1] // num_heads, num_heads * key_dim // keys.shape[1]
    num_strips = triton.cdiv(value_dim, STRIP_WIDTH)
    out = values.new_empty(values.shape, dtype=torch.float32)
    _scan[(num_rows, num_heads, num_strips)](
        queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0), steps, steps.stride(0), strengths,
        0 if strengths is None else strengths.stride(0), constants, states, links, links.stride(0), out, num_rows,
        num_heads, heads_per_key, key_dim, triton.next_power_of_2(key_dim), value_dim, num_strips, STRIP_WIDTH,
        num_warps=1,
    )  # fmt: skip
    return out
