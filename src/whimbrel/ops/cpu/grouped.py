"""Lay a checkpoint's quantized rows out as `Encoding` in csrc/formats/weight.h describes. No value changes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from whimbrel.checkpoints.encodings.blocks import BLOCK_SIZE, Blocks, Encoding
from whimbrel.checkpoints.matrix import Quantized

if TYPE_CHECKING:
    from whimbrel.ops.cpu._core import Core
    from whimbrel.ops.cpu._core import Encoding as CoreEncoding

_LANES, _TILE_ROWS = 16, 64
_PIECE_WEIGHTS = 2**20  # small enough for the copies of a piece to stay in the CPU's cache


def core_encoding(core: "Core", source: Quantized) -> "CoreEncoding":
    encoding = source.encoding
    return core.Encoding(
        encoding.planes,
        encoding.group_size,
        core.ScaleType[encoding.scale_type],
        core.ScaleType[encoding.block_scale_type or "none"],
        encoding.has_offsets,
        encoding.zero,
        encoding.levels or (),
        encoding.is_float8,
        source.input_order is not None,
    )


def grouped_pieces(sources: Sequence[Quantized], num_outputs: int, num_inputs: int) -> Iterator[np.ndarray]:
    """`sources` are one matrix, or a gate and its matrix, whose strips take turns."""
    encoding, order = sources[0].encoding, sources[0].input_order
    width = encoding.padded(num_inputs)
    if order is not None:
        yield np.concatenate([order, np.arange(num_inputs, width)], dtype=np.int32)
    step = max(_PIECE_WEIGHTS // width // _TILE_ROWS, 1) * _TILE_ROWS
    for start in range(0, num_outputs, step):
        yield _tiles([source.read(start, min(start + step, num_outputs)) for source in sources], encoding, width)


def _tiles(sources: Sequence[Blocks], encoding: Encoding, width: int) -> np.ndarray:
    """[tiles, bytes]"""
    num_whole = width // BLOCK_SIZE
    runs = []
    if num_whole:
        runs.append(_chunks([blocks.columns(encoding, 0, num_whole * BLOCK_SIZE) for blocks in sources], num_whole))
    if width % BLOCK_SIZE:
        runs.append(_chunks([blocks.columns(encoding, num_whole * BLOCK_SIZE, width) for blocks in sources], 1))
    return runs[0] if len(runs) == 1 else np.concatenate(runs, axis=1)


def _chunks(sources: Sequence[Blocks], num_chunks: int) -> np.ndarray:
    """[tiles, bytes] of equally long chunks. Rows past the last are zeros."""
    rows_per_tile = _TILE_ROWS // len(sources)
    num_tiles = -(-len(sources[0].scales) // rows_per_tile)
    row_bytes = sum(field[0].nbytes for field in _fields(sources[0]))
    out = np.empty((num_tiles, num_chunks, _TILE_ROWS * row_bytes // num_chunks), np.uint8)
    for turn, blocks in enumerate(sources):
        start = 0
        for field in _fields(blocks):
            end = start + _TILE_ROWS * field[0].nbytes // num_chunks
            if num_missing := num_tiles * rows_per_tile - len(field):
                field = np.pad(field, ((0, num_missing), (0, 0)))
            strips = field.reshape(num_tiles, rows_per_tile // _LANES, _LANES, num_chunks, -1)
            place = out[..., start:end].view(field.dtype)
            place = place.reshape(num_tiles, num_chunks, -1, rows_per_tile // _LANES, len(sources), _LANES)
            place[..., turn, :] = strips.transpose(0, 3, 4, 1, 2)
            start = end
    return out.reshape(num_tiles, -1)


def _fields(blocks: Blocks) -> list[np.ndarray]:
    """In a chunk's order, as unsigned integers of the size that a lane owns."""
    scales = blocks.block_scales, blocks.block_offsets, blocks.scales, blocks.offsets
    return [
        *(each.view(f"u{each.itemsize}") for each in scales if each is not None),
        *(plane.view(np.uint32) for plane in blocks.codes),
    ]
