"""Compare an instruction set's kernels with numpy at each start, so that a miscompiled path never serves a user.

This finds kernels that are plainly wrong. tests/ops holds each to its rounding.
"""

from collections.abc import Iterator
from typing import TypeAlias, get_args

import numpy as np

from whimbrel.checkpoints.encodings.blocks import BYTES, FP4_LEVELS, NIBBLES, SCALE_DTYPES, Blocks, Encoding, Plane
from whimbrel.checkpoints.encodings.ggml import GGML_TYPES
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError
from whimbrel.ops.interface import Format, Ops, Precision, SamplingRow

Check: TypeAlias = tuple[str, np.ndarray, np.ndarray, float]  # its name, the result, the right one, the error allowed

# Errors are root mean squares, relative to the right result's. Rounding to int8 gives 0.011, and to int4 0.1.
_ROUNDING, _INT4_ROUNDING = 0.02, 0.13
_ROW_COUNTS = 1, 2, 3, 4, 5, 6, 7, 10, 30  # every size of a tile, and past each point where a product changes its path
_VALUES = np.random.default_rng(0).standard_normal((72, 288), np.float32)
_ENCODINGS = (
    Encoding("4-bit groups", (NIBBLES,), 32, "float16", has_offsets=True),
    Encoding("5-bit groups", (NIBBLES, Plane(1, 4)), 32, "float16", has_offsets=True),
    Encoding("6-bit groups", (NIBBLES, Plane(2, 16)), 16, "float16", zero=32),
    Encoding("8-bit groups", (BYTES,), 32, "float16", zero=128),
    Encoding("FP4 groups", (NIBBLES,), 32, "float16", levels=FP4_LEVELS),
    Encoding("FP8 groups", (BYTES,), 32, "float16", is_float8=True),
    *(kind.encoding for kind in GGML_TYPES.values() if kind.encoding and kind.name.endswith("_K")),
)


def check_kernels(ops: Ops) -> None:
    for checks in (_products, _experts, _attention, _rows):
        for name, got, expected, allowed in checks(ops):
            if not np.linalg.norm(got - expected) <= allowed * np.linalg.norm(expected):
                raise StartupError(
                    f"The {ops.instruction_set} kernels get {name} wrong on this machine. "
                    "Please report it, and set WHIMBREL_ISA to a lower instruction set meanwhile."
                )


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right.T, without BLAS, whose threads would go on spinning beside ours."""
    return np.einsum("ik,jk->ij", left, right)


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _quantized(encoding: Encoding) -> Matrix:
    num_rows, width = len(_VALUES), 256 if encoding.block_scale_type else _VALUES.shape[1]
    padded = encoding.padded(width)
    noise = np.resize(_VALUES.view(np.uint8)[:, ::4], (num_rows, padded))
    if encoding.is_float8:
        noise &= 0xBF  # no NaN
    codes = tuple(noise[:, : padded * plane.bits // 8].copy() for plane in encoding.planes)
    scales = _VALUES[:, : padded // encoding.group_size].astype(np.float16)
    blocks = Blocks(codes, scales, -7 * scales if encoding.has_offsets else None)
    if encoding.block_scale_type:
        small = (noise[:, : scales.shape[1]] >> 2).view(SCALE_DTYPES[encoding.scale_type])
        has_own_offsets = encoding.has_offsets and encoding.scale_type != "nibbles"
        block_offsets = -scales[:, 1:2] if encoding.has_offsets else None
        blocks = Blocks(codes, small, small[::-1] if has_own_offsets else None, scales[:, :1], block_offsets)
    return Matrix.of_blocks(encoding.name, num_rows, width, encoding, lambda *rows: blocks.rows(np.arange(*rows)))


def _products(ops: Ops) -> Iterator[Check]:
    formats: dict[str, tuple[Matrix, Format]] = {each.name: (_quantized(each), "stored") for each in _ENCODINGS}
    formats |= {precision: (Matrix.of_array("check", _VALUES), precision) for precision in get_args(Precision)}
    weights = {name: ops.load_linear(*each) for name, each in formats.items()}
    ops.finish_loading(None)
    for name, (matrix, _) in formats.items():
        x = np.ascontiguousarray(_VALUES[: max(_ROW_COUNTS), -1 : -1 - matrix.num_inputs : -1])
        *fewer, most = (ops.download(ops.linear(ops.upload(x[:count]), weights[name])) for count in _ROW_COUNTS)
        expected = _times(x, matrix.read(0, matrix.num_outputs))
        yield f"{name} products", most, expected, _INT4_ROUNDING if name == "int4" else _ROUNDING
        for got in fewer:
            yield f"{name} products of {len(got)} rows", got, most[: len(got)], 0


def _experts(ops: Ops) -> Iterator[Check]:
    x, squares = _VALUES[:5, -32:], _VALUES[:32, :192].reshape(32, 6, 32).swapaxes(0, 1) / 4
    matrices = [Matrix.of_array(str(index), square) for index, square in enumerate(squares)]
    weights = ops.load_experts(matrices[0:2], matrices[2:4], matrices[4:6], "float32")
    ops.finish_loading(None)
    got = ops.experts(ops.upload(x), *ops.route(ops.upload(x[:, :2]), 2, True), weights, "silu")
    expected = np.zeros_like(x)
    for expert, share in enumerate(_softmax(x[:, :2]).T):
        gate, up = _times(x, squares[expert]), _times(x, squares[2 + expert])
        expected += share[:, None] * _times(gate / (1 + np.exp(-gate)) * up, squares[4 + expert])
    yield "experts", ops.download(got), expected, _ROUNDING


def _attention(ops: Ops) -> Iterator[Check]:
    queries, keys, values = _VALUES[:21, :48], _VALUES[:21, 48:96], _VALUES[:21, 96:144]
    rows = np.arange(21, dtype=np.int32)
    ranges = np.stack([rows // 4, rows + 1], axis=1)
    got = ops.attention(ops.upload(queries), ops.upload(keys), ops.upload(values), ops.upload(ranges), 48, 0.1)
    is_seen = (ranges[:, :1] <= rows) & (rows < ranges[:, 1:])
    shares = _softmax(np.where(is_seen, 0.1 * _times(queries, keys), -np.inf))
    yield "attention", ops.download(got), _times(shares, values.T), _ROUNDING
    pages = ops.allocate_kv(1, 32, 1, 48)
    ops.write_kv(pages, ops.upload(keys), ops.upload(values), ops.upload(rows[:, None]))
    table, key_ranges = np.zeros((1, 1), np.int32), np.column_stack([0 * rows, ranges])
    got = ops.paged_attention(ops.upload(queries), pages, ops.upload(table), ops.upload(key_ranges), 0.1)
    yield "the KV cache", ops.download(got), _times(shares, values.T), _ROUNDING


def _rows(ops: Ops) -> Iterator[Check]:
    x, gains = _VALUES[:3, :48], _VALUES[3:4, :48]
    got = ops.rms_norm(ops.upload(x), ops.upload(gains), 0)
    yield "RMS norms", ops.download(got), x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * gains, _ROUNDING
    got = ops.layer_norm(ops.upload(x), ops.upload(gains), ops.upload(gains), 0)
    centred = x - x.mean(axis=1, keepdims=True)
    yield "layer norms", ops.download(got), centred / x.std(axis=1, keepdims=True) * gains + gains, _ROUNDING
    positions = np.array([[1], [2], [3]], np.int32)
    got = ops.rotate(ops.upload(x), ops.rotation(ops.upload(positions), ops.upload(gains)), 24)
    turned = np.hstack([-x[:, 24:], x[:, :24]])
    yield "RoPE", ops.download(got), x * np.cos(positions * gains) + turned * np.sin(positions * gains), _ROUNDING
    shares = _softmax(x[0])
    yield "logprobs", ops.score(ops.upload(x), [0], [0], 5).top[0], np.log(np.sort(shares)[:-6:-1]), _ROUNDING
    drawn = ops.sample(ops.upload(x), [0, 0], [SamplingRow(0, 0, 1, 0, 0.5), SamplingRow(1, 0, 1, 0, 0.5)])
    yield "sampling", np.array(drawn), np.array([shares.argmax(), np.searchsorted(shares.cumsum(), 0.5)]), 0
