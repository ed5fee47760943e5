"""The three recurrent ops behind one face, for any backend."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from whimbrel.ops.interface import scan_state_floats


class Recurrence(NamedTuple):
    width: int  # of all its inputs, side by side
    state_floats: int
    function: Callable  # (ops, x, states, links)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolution(width, num_taps, has_bias, activation):
    def function(ops, x, states, links):
        bias = ops.upload(noise(1, width)) if has_bias else None
        return ops.convolve(x, ops.upload(noise(num_taps, width)), bias, activation, states, links)

    return Recurrence(width, (num_taps - 1) * width, function)


def scan(is_delta, num_key_heads, num_heads, key_dim, value_dim):
    widths = [num_key_heads * key_dim] * 2 + [num_heads * value_dim] + [num_heads] * (1 + is_delta)
    constants = noise(3 - is_delta, num_heads)
    constants[0] = -np.geomspace(0.01, 30, num_heads)  # from a long memory to none

    def function(ops, x, states, links):
        op = ops.delta_rule if is_delta else ops.selective_scan
        return op(*ops.split(x, widths), ops.upload(constants), key_dim, states, links)

    return Recurrence(sum(widths), scan_state_floats(num_heads, key_dim, value_dim), function)


RECURRENCES = {
    "convolution": convolution(1100, 4, False, "silu"),
    "short convolution": convolution(37, 3, True, None),
    "delta rule": scan(True, 2, 4, 18, 21),
    "selective scan": scan(False, 1, 3, 10, 35),
}


def sequence(num_rows, source, stores):
    """Its links. `stores` has the slot for each row that is stored."""
    return [[-1 if row else source, stores.get(row, -1)] for row in range(num_rows)]


def run_steps(ops, recurrence, x, steps):
    """Each step takes as many of the rows of x as it has links."""
    states, results = ops.allocate_state(6, recurrence.state_floats), []
    for links in steps:
        rows, x = x[: len(links)], x[len(links) :]
        y = recurrence.function(ops, ops.upload(rows), states, ops.upload(np.array(links, np.int32)))
        results.append(np.array(ops.download(y)))
    return np.concatenate(results)


# Two sequences read one slot. Others store to their own source at the first row, in the middle, and not at all.
MIXED_STEPS = [
    sequence(19, -2, {3: 0, 18: 1}) + sequence(1, -2, {0: 2}),
    sequence(2, 0, {1: 3}) + sequence(1, 0, {}) + sequence(3, 1, {0: 1, 2: 4}) + sequence(4, 2, {1: 2}),
    [[slot, slot] for slot in range(5)] + sequence(1, -2, {}),
]
