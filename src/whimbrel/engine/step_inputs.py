"""Turn a plan's chunks into the arrays of one batch."""

from array import array
from collections.abc import Iterable

import numpy as np

from whimbrel.core.request import AdapterUse
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.plan import Chunk
from whimbrel.models.batch import CacheSpec


def column(values: Iterable[int], width: int = 1) -> np.ndarray:
    # Plain arrays, because most steps have a few tokens, and then each numpy call costs more than a loop.
    return np.frombuffer(values if isinstance(values, array) else array("i", values), np.int32).reshape(-1, width)


def token_ids(chunks: list[Chunk]) -> np.ndarray:
    ids = array("i")
    for chunk in chunks:
        ids.extend(chunk.sequence.token_ids[chunk.start : chunk.end])
        ids.extend(chunk.draft)
    return column(ids)


def positions(chunks: list[Chunk], num_axes: int) -> np.ndarray:
    values = array("i")
    for chunk in chunks:
        slots, given = range(chunk.start, chunk.start + chunk.num_rows), chunk.sequence.request.prompt.positions
        if given is None:
            values.extend(slots if num_axes == 1 else [slot for slot in slots for _ in range(num_axes)])
        else:
            shift = chunk.sequence.output_position_shift
            values.extend([axis[slot] if slot < len(axis) else slot + shift for slot in slots for axis in given])
    return column(values, num_axes)


def scales(uses_by_run: list[tuple[AdapterUse, ...]], lengths: list[int]) -> dict[str, np.ndarray]:
    """A column for each adapter that some run of rows uses. By digest, so updates add up in one order in any batch."""
    runs = [{use.digest: use.scale for use in uses} for uses in uses_by_run]
    return {
        digest: np.array([run.get(digest, 0) for run in runs], np.float32).repeat(lengths)[:, None]
        for digest in sorted({digest for run in runs for digest in run})
    }


def media(chunks: list[Chunk], encoder_cache: EncoderCache, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The placeholders among the step's rows, and the embeddings that they take."""
    targets, rows, first_row = array("i"), [], 0
    for chunk in chunks:
        prompt = chunk.sequence.request.prompt
        for item in prompt.media_in(chunk.start, chunk.end):
            start, end = max(item.start, chunk.start), min(item.end, chunk.end)
            slots = [slot for slot in range(start, end) if prompt.token_ids[slot] == item.placeholder_id]
            num_earlier = prompt.token_ids[item.start : start].count(item.placeholder_id)
            targets.extend([first_row + slot - chunk.start for slot in slots])
            rows.append(encoder_cache.get(item.digest)[num_earlier : num_earlier + len(slots)])
        first_row += chunk.num_rows
    return column(targets), np.concatenate(rows) if rows else np.empty((0, width), np.float32)


def cache_access(chunks: list[Chunk], group: int, kind: CacheSpec, block_size: int) -> list[np.ndarray]:
    """One group's slots, table and views, as `GroupBatch` has them."""
    slots, table, key_ranges = array("i"), array("i"), array("i")
    for chunk in chunks:
        blocks, offset = chunk.sequence.tables[group], len(table)
        table.extend(blocks.ids)
        if kind.keeps == "media":
            key_ranges.extend((offset, 0, blocks.item.num_rows if blocks.item else 0) * chunk.num_rows)
            continue
        spans = chunk.sequence.request.prompt.spans_in(chunk.start, chunk.end) if kind.sees_spans else ()
        span_end = {slot: end for start, end in spans for slot in range(start, end)}
        for slot in range(chunk.start, chunk.start + chunk.num_rows):
            slots.append(blocks.ids[slot // block_size] * block_size + slot % block_size)
            key_ranges.extend((offset, kind.first_seen(slot), span_end.get(slot, slot + 1)))
    return [column(slots), column(table), column(key_ranges, 3)]
