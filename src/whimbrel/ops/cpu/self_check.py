"""Compare an instruction set's kernels with the portable ones, so that a miscompiled path never serves a user."""

from typing import get_args

import numpy as np

from whimbrel.core.errors import StartupError
from whimbrel.ops.interface import Matrix, Ops, Precision

# Of the largest value. bfloat16 instructions round their inputs, which stays under half of this; a fault is near 1.
_TOLERANCE = 0.02


def check_kernels(ops: Ops, portable: Ops) -> None:
    expected = _results(portable)
    for name, got in _results(ops).items():
        if not np.abs(got - expected[name]).max() <= _TOLERANCE * np.abs(expected[name]).max():
            raise StartupError(
                f"The {ops.instruction_set} kernels get {name} wrong on this machine. "
                "Please report it, and set WHIMBREL_ISA to a lower instruction set meanwhile."
            )


def _results(ops: Ops) -> dict[str, np.ndarray]:
    values = np.sin(np.arange(72 * 288, dtype=np.float32) ** 1.5).reshape(72, 288)
    matrix = Matrix("check", len(values), values.shape[1], lambda start, end: values[start:end])
    weights = {precision: ops.load_linear(matrix, precision) for precision in get_args(Precision)}
    ops.finish_loading(None)
    x, gains = ops.upload(values[:21]), ops.upload(values[30:31, :48])
    results = {
        f"{precision} products of {len(rows)} rows": ops.linear(ops.upload(rows), weight, None, "silu")
        for precision, weight in weights.items()
        for rows in (values[:1], values[:21])
    }
    ranges = ops.upload(np.array([[row // 4, row + 1] for row in range(21)], np.int32))
    _, keys, mixed = ops.split(x, [96, 96, 96])
    results["attention"] = ops.attention(x, keys, mixed, ranges, 48, 0.1)
    results["norms"] = ops.layer_norm(ops.rms_norm(x, gains, 1e-6), gains, gains, 1e-6)
    results["RoPE"] = ops.rotate(x, ops.rotation(ranges, ops.upload(values[:2, :32])), 16)
    return {name: ops.download(rows) for name, rows in results.items()} | {"logprobs": ops.score(x, [0], [0], 5).top}
