"""Turn a checkpoint's matrices into the layouts of csrc/formats/weight.h, a few thousand rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import ml_dtypes
import numpy as np
import xxhash

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.ops.cpu.grouped import core_encoding, grouped_pieces
from whimbrel.ops.interface import Format, Precision

if TYPE_CHECKING:
    from whimbrel.ops.cpu._core import Core, Table, ThreadPool, Weight

# Raise this with any change to the bytes that this file, grouped.py or csrc/formats/quantize.cpp makes.
LAYOUT_VERSION = 2

FLOAT_TYPES = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
_LANES, _TILE_ROWS = 16, 64
_PIECE_ELEMENTS = 2**22
_BOOSTED_COLUMNS, _OUTSTANDING = 4, 2.5  # on SmolLM2, this takes a sixth off int4's divergence


@dataclass(frozen=True)
class Entry:
    """One item of a pack."""

    name: str  # says all that its bytes depend on, but for the checkpoint's content
    handle: "Weight | Table"
    pieces: Callable[[], Iterator[np.ndarray]]  # makes its bytes
    is_streamed: bool  # steps read all of it, not a row here and there


class Packer:
    def __init__(self, core: "Core", pool: "ThreadPool") -> None:
        self.core, self.pool = core, pool

    def table(self, matrix: Matrix, precision: Precision) -> Entry:
        handle = self.core.Table(self.core.Precision[precision], matrix.num_outputs, matrix.num_inputs)

        def pieces() -> Iterator[np.ndarray]:
            return (rows.astype(FLOAT_TYPES[precision], copy=False) for rows in _row_pieces(matrix))

        return Entry(f"table {precision} {_describe(matrix)}", handle, pieces, is_streamed=False)

    def weight(self, matrix: Matrix, precision: Format, gate: Matrix | None = None) -> Entry:
        """A gate that is "stored" must be stored as its matrix is."""
        if precision == "stored" and matrix.quantized:
            return self._grouped(matrix, gate)
        if precision == "stored":
            precision = cast(Precision, matrix.float_type)
        handle = self.core.Weight(
            self.core.Precision[precision], matrix.num_outputs, matrix.num_inputs, gate is not None
        )
        pack = self._float_tiles if precision in FLOAT_TYPES else self._quantized_tiles
        name = f"weight {precision} {_describe(matrix)} {gate and gate.name}"
        return Entry(name, handle, partial(pack, _in_tile_order(matrix, gate), precision, handle), is_streamed=True)

    def _grouped(self, matrix: Matrix, gate: Matrix | None) -> Entry:
        sources = [each.quantized for each in (gate, matrix) if each and each.quantized]
        shape = matrix.num_outputs, matrix.num_inputs
        handle = self.core.Weight(core_encoding(self.core, sources[0]), *shape, gate is not None)
        name = f"weight {sources[0].key} {_describe(matrix)} {gate and gate.name}"
        return Entry(name, handle, partial(grouped_pieces, sources, *shape), is_streamed=True)

    def _float_tiles(self, matrix: Matrix, precision: Precision, handle: "Weight") -> Iterator[np.ndarray]:
        for rows in _row_pieces(matrix):
            rows = _padded(rows.astype(FLOAT_TYPES[precision], copy=False), len(rows), handle.padded_inputs)
            yield _strips(rows.view(np.uint16 if precision == "float16" else np.uint32))

    def _quantized_tiles(self, matrix: Matrix, precision: Precision, handle: "Weight") -> Iterator[np.ndarray]:
        factors = self._column_factors(matrix, handle.padded_inputs)
        yield 1 / factors
        for rows in _row_pieces(matrix):
            codes = np.empty((len(rows), handle.padded_inputs // (1 if precision == "int8" else 2)), np.uint8)
            scales = np.empty(len(rows), np.float32)
            self.pool.quantize_rows(self._as_table(rows), handle, factors, codes.ravel(), scales)
            tiles = _strips(codes.view(np.uint32)).reshape(len(rows) // _TILE_ROWS, -1)
            yield np.concatenate([scales.view(np.uint32).reshape(-1, _TILE_ROWS), tiles], axis=1)

    def _column_factors(self, matrix: Matrix, padded_inputs: int) -> np.ndarray:
        """What each column is multiplied by, and each input divided by, before the rotation.

        A larger factor gives a column finer steps, so it should go where inputs are large. The weights give two
        hints. Training leaves small weights under large inputs, so the columns are evened out. And the few inputs
        that are a thousand times the others meet a column with one outstanding weight, so such columns are boosted.
        Random signs keep a smooth row from being rotated into one spike.
        """
        squares, peaks = np.zeros((2, matrix.num_inputs), np.float32)
        for rows in _row_pieces(matrix):
            self.pool.survey_columns(self._as_table(rows), squares, peaks)
        squares = _over_median(squares).clip(1 / 256, 256)
        factors = np.ones(padded_inputs, np.float32)
        factors[: len(squares)] = 1 / np.sqrt(np.sqrt(squares))
        peaks = _over_median(peaks / squares)
        boosted = np.argsort(-peaks, kind="stable")[:_BOOSTED_COLUMNS]
        # At the cap, a column takes 1/64 of a row's energy, and that much precision from the others.
        factors[boosted] *= (peaks[boosted] / _OUTSTANDING**2).clip(1, max(math.sqrt(padded_inputs / 64), 1))
        return factors * np.resize(_SIGNS, padded_inputs)

    def _as_table(self, rows: np.ndarray) -> "Table":
        table = self.core.Table(self.core.Precision[rows.dtype.name], *rows.shape)
        table.attach(as_bytes(rows))
        return table


_SIGNS = np.array([xxhash.xxh32_intdigest(index.to_bytes(2)) % 2 * 2 - 1 for index in range(256)], np.float32)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).ravel().view(np.uint8)


def _over_median(values: np.ndarray) -> np.ndarray:
    return values / max(float(np.median(values)), 1e-20)


def _describe(matrix: Matrix) -> str:
    return f"{matrix.name} {matrix.num_outputs}x{matrix.num_inputs}"


def _row_pieces(matrix: Matrix) -> Iterator[np.ndarray]:
    step = max(_PIECE_ELEMENTS // matrix.num_inputs // _TILE_ROWS, 1) * _TILE_ROWS
    return (matrix.read(start, min(start + step, matrix.num_outputs)) for start in range(0, matrix.num_outputs, step))


def _padded(rows: np.ndarray, num_rows: int, width: int) -> np.ndarray:
    if rows.shape == (num_rows, width):
        return np.ascontiguousarray(rows)
    padded = np.zeros((num_rows, width), rows.dtype)
    padded[: len(rows), : rows.shape[1]] = rows
    return padded


def _in_tile_order(matrix: Matrix, gate: Matrix | None) -> Matrix:
    """The rows, padded to whole tiles, and with 16 of the gate's before each 16 of the matrix's."""
    sources = [gate, matrix] if gate else [matrix]

    def read(start: int, end: int) -> np.ndarray:
        start, end = start // len(sources), end // len(sources)
        pieces = [_padded(s.read(start, min(end, s.num_outputs)), end - start, s.num_inputs) for s in sources]
        if gate is None:
            return pieces[0]
        dtype = pieces[0].dtype if pieces[0].dtype == pieces[1].dtype else np.float32
        return np.stack([p.reshape(-1, _LANES, matrix.num_inputs) for p in pieces], 1, dtype=dtype).reshape(
            -1, matrix.num_inputs
        )

    return Matrix(
        matrix.name, -(-len(sources) * matrix.num_outputs // _TILE_ROWS) * _TILE_ROWS, matrix.num_inputs, read
    )


def _strips(words: np.ndarray) -> np.ndarray:
    """[rows, words] to [strips, words, 16 rows]: a lane owns an output."""
    return np.ascontiguousarray(words.reshape(-1, _LANES, words.shape[1]).transpose(0, 2, 1))
