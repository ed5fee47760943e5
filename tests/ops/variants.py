"""Computations with the rarer options of ops, which every backend is held to the reference on."""

import numpy as np

from tests.ops.arrays import integers, matrix, normal
from whimbrel.ops.interface import ClampedGate, SigmoidRouting

ROUTINGS = {
    "plain": SigmoidRouting(3, False),
    "renormalized": SigmoidRouting(3, True, 2.5, eps=0.01),
    "in groups": SigmoidRouting(4, True, 1.8, num_groups=5, top_groups=2),
    "in groups of one": SigmoidRouting(2, True, num_groups=15, top_groups=3),
}


def matrices(name, count, *shape):
    return [matrix(normal(*shape, seed=10 * index + len(name)), f"{name}{index}") for index in range(count)]


def routed(routing, part):
    def route(ops, logits, bias):
        return ops.route_by_sigmoid(logits, bias, routing)[part]

    random = np.random.default_rng(0)  # not `normal`, whose values tie
    return route, random.standard_normal((35, 15), np.float32), random.standard_normal((1, 15), np.float32) / 4


def experts(is_gated, activation, clamped=None):
    def mix(ops, x, ids, shares):
        gates = matrices("gate", 4, 20, 70) if is_gated else []
        handle = ops.load_experts(gates, matrices("up", 4, 20, 70), matrices("downs", 4, 70, 20), "float32", clamped)
        ops.finish_loading(None)
        return ops.experts(x, ids, shares, handle, activation)

    x = normal(19, 70) / 4
    x[5] = 0  # which biases still make something of
    return mix, x, integers([[2, 3 * (row % 3 == 0)] for row in range(19)]), normal(19, 2)


def by_head(num_rows):
    def multiply(ops, x):
        handle = ops.load_linear_by_head(matrices("head", 5, 37, 22), "float32")
        ops.finish_loading(None)
        return ops.linear_by_head(ops.split(x, [110, 3])[0], handle)

    return multiply, normal(num_rows, 113)


def partly_rotated(is_normed):
    def rotate(ops, x, positions, frequencies, weight):
        def block(x, positions):
            turns = ops.rotation(positions, frequencies, 1.2)
            return ops.rotate(ops.rms_norm(x, weight, 1e-6) if is_normed else x, turns, 18, head_dim=50)

        return ops.record(block)(x, positions)

    return rotate, normal(7, 150), integers(range(7)), normal(1, 36), normal(1, 50)


VARIANTS = {
    **{f"sigmoid ids, {name}": routed(routing, 0) for name, routing in ROUTINGS.items()},
    **{f"sigmoid shares, {name}": routed(routing, 1) for name, routing in ROUTINGS.items()},
    "experts without gates": experts(False, "relu2"),
    "experts with a clamped gate": experts(True, "quick_gelu", ClampedGate(1.5, normal(4, 40), normal(4, 70))),
    "a matrix for each head of one row": by_head(1),
    "a matrix for each head": by_head(23),
    "partial RoPE": partly_rotated(False),
    "partial RoPE after a norm": partly_rotated(True),
}
