"""What one step is given, by name, and how a plan's chunks become that."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from whimbrel.core.request import AdapterUse
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.plan import Chunk
from whimbrel.models.caches import CacheSpec
from whimbrel.models.model import Model
from whimbrel.ops.interface import Tensor

_NAMES = ("token_ids", "positions", "wanted_rows", "media_targets", "media_rows")


@dataclass(slots=True)
class StepInputs:
    """As `Batch` describes them: arrays on the way to a recording, and its tensors inside it."""

    token_ids: Tensor
    positions: Tensor
    wanted_rows: Tensor
    media_targets: Tensor
    media_rows: Tensor
    groups: list[dict[str, Tensor]]  # for each cache group, by the `input_names` of its spec

    @classmethod
    def dummy(cls, num_tokens: int, num_wanted: int, model: Model, specs: list[CacheSpec]) -> "StepInputs":
        """The costliest step of this many tokens, for pools of one block."""
        return cls(
            token_ids=np.zeros((num_tokens, 1), np.int32),
            positions=np.zeros((num_tokens, model.num_position_axes), np.int32),
            wanted_rows=column(range(num_wanted)),
            media_targets=column(range(num_tokens)),
            media_rows=np.zeros((num_tokens, model.hidden_size), np.float32),
            groups=[spec.dummy_inputs(num_tokens) for spec in specs],
        )

    def flatten(self, specs: list[CacheSpec]) -> list[Tensor]:
        """As a recording takes them, and as they travel to other ranks."""
        flat = [getattr(self, name) for name in _NAMES]
        for spec, inputs in zip(specs, self.groups, strict=True):
            flat += [inputs[name] for name in spec.input_names]
        return flat

    @classmethod
    def unflatten(cls, flat: Iterable[Tensor], specs: list[CacheSpec]) -> "StepInputs":
        rest = iter(flat)
        own = {name: next(rest) for name in _NAMES}
        return cls(**own, groups=[{name: next(rest) for name in spec.input_names} for spec in specs])


def column(values: Iterable[int], width: int = 1) -> np.ndarray:
    # Plain arrays, because most steps have a few tokens, and then each numpy call costs more than a loop.
    return np.frombuffer(values if isinstance(values, array) else array("i", values), np.int32).reshape(-1, width)


def token_ids(chunks: list[Chunk]) -> np.ndarray:
    ids: list[int] = []
    for chunk in chunks:
        if chunk.num_rows == 1:
            ids.append(chunk.sequence.token_ids[chunk.start])
        else:
            ids += chunk.sequence.token_ids[chunk.start : chunk.end]
            ids += chunk.draft
    return column(ids)


def awaited_tokens(chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose tokens the step before is still choosing, and the place of each among those."""
    targets, sources, first_row = [], [], 0
    for chunk in chunks:
        if (source := chunk.sequence.awaited_row) is not None:
            targets.append(first_row)
            sources.append(source)
        first_row += chunk.num_rows
    return column(targets), column(sources)


def positions(chunks: list[Chunk], num_axes: int) -> np.ndarray:
    values: list[int] = []
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.num_rows == 1 and sequence.is_decoding:
            values += (chunk.start + sequence.output_position_shift,) * num_axes
            continue
        slots, given = range(chunk.start, chunk.start + chunk.num_rows), sequence.request.prompt.positions
        if given is None:
            values += slots if num_axes == 1 else [slot for slot in slots for _ in range(num_axes)]
        else:
            shift = sequence.output_position_shift
            values += [axis[slot] if slot < len(axis) else slot + shift for slot in slots for axis in given]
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
        sequence = chunk.sequence
        if not sequence.is_decoding:
            prompt = sequence.request.prompt
            for item in prompt.media_in(chunk.start, chunk.end):
                start, end = max(item.start, chunk.start), min(item.end, chunk.end)
                slots = [slot for slot in range(start, end) if prompt.token_ids[slot] == item.placeholder_id]
                num_earlier = prompt.token_ids[item.start : start].count(item.placeholder_id)
                targets.extend([first_row + slot - chunk.start for slot in slots])
                rows.append(encoder_cache.get(sequence.encoding_key(item))[num_earlier : num_earlier + len(slots)])
        first_row += chunk.num_rows
    return column(targets), np.concatenate(rows) if rows else np.empty((0, width), np.float32)
