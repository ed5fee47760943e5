from typing import get_args

import numpy as np
import pytest

from tests.ops.arrays import integers, matrix, normal
from tests.ops.factories import every_instruction_set, relative_error
from whimbrel.ops.interface import Activation

pytestmark = every_instruction_set
X = normal(70, 120)


def embedding(precision):
    def look_up(ops, ids):
        table = ops.load_embedding(matrix(normal(9, 37)), precision)
        ops.finish_loading(None)
        return ops.embed(ids, table)

    return look_up, integers([8, 0, 3])


def rope(distance):
    def turn(ops, x, positions, frequencies):
        return ops.rotate(x, ops.rotation(positions, frequencies, 1.1), distance)

    return (
        turn,
        X,
        integers([(t, 100_000 - t) for t in range(70)]),
        np.eye(2, dtype=np.float32).repeat(20, 1) * normal(1, 40),
    )


CASES = {
    "sums and products": (lambda ops, x, row, column: (x + row) * column * 0.5 + x, X, normal(1, 120), normal(70, 1)),
    "clamp": (lambda ops, x: ops.clamp(x, -0.5, 1.0), X),
    "rms norm": (lambda ops, x, w: ops.rms_norm(x, w, 1e-2), X, normal(1, 120)),
    "rms norm of heads": (lambda ops, x, w: ops.rms_norm(x, w, 1e-6), X, normal(1, 24)),
    "layer norm": (lambda ops, x, w, b: ops.layer_norm(x + 3.0, w, b, 1e-5), X, normal(1, 120), normal(1, 120, seed=1)),
    "take": (lambda ops, x, i: ops.take_rows(x, i), X, integers([(3, -1), (69, 0)])),
    "put": (lambda ops, x, i, rows: ops.put_rows(x, i, rows), X, integers([5, 2]), normal(2, 120)),
    "split, join and reshape": (lambda ops, x: ops.reshape(ops.join(ops.split(x, [7, 100, 13])[::-1]), 40), X),
    "host call": (lambda ops, x: ops.call_host(lambda rows: rows * 2, ops.split(x, [20, 100])[1]) + 1.0, X),
    **{f"embedding of {precision}": embedding(precision) for precision in ("float32", "float16", "bfloat16")},
    **{f"rope with pairs {distance} apart": rope(distance) for distance in (1, 10, 20)},
}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_reference(isa, name):
    assert relative_error(isa, *CASES[name]) < 1e-6


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize("size", [1, 4, 1000])
def test_activation_matches_the_reference(isa, activation, size):
    assert relative_error(isa, lambda ops, x: ops.activate(x, activation), size * X) < 1e-6
