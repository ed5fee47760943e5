"""What one step is given, by name, and how a plan becomes that."""

import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.plan import Chunk, Plan
from whimbrel.engine.sequence import NOT_AWAITED
from whimbrel.models.caches import CacheSpec
from whimbrel.models.model import Model
from whimbrel.ops.interface import Tensor

T = TypeVar("T")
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
            media_rows=np.zeros((num_tokens, model.media_width), np.float32),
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


class Rows:
    """Which token of which sequence each row of a planned step is."""

    def __init__(self, plan: Plan) -> None:
        self.decodes, self.chunks = plan.decodes, plan.chunks
        self.sequences = self.decodes + [chunk.sequence for chunk in self.chunks]
        self.slots = [sequence.num_computed_tokens for sequence in self.decodes]  # by row
        self.first_rows = []  # by chunk
        for chunk in self.chunks:
            self.first_rows.append(len(self.slots))
            self.slots += range(chunk.start, chunk.start + chunk.num_rows)

    def per_row(self, values: list[T]) -> list[T]:
        """From a value for each of `sequences`."""
        if not self.chunks:
            return values
        repeated = values[: len(self.decodes)]
        for chunk, value in zip(self.chunks, values[len(self.decodes) :], strict=True):
            repeated += [value] * chunk.num_rows
        return repeated

    def placed_chunks(self) -> Iterable[tuple[int, Chunk]]:
        """Each with its first row."""
        return zip(self.first_rows, self.chunks, strict=True)


def column(values: Collection[int], width: int = 1) -> np.ndarray:
    # Inputs are built as lists, because most steps have a few tokens, and then each numpy call costs more than a loop.
    # This converts a list three times as fast as numpy does.
    result = np.empty((len(values) // width, width), np.int32)
    struct.pack_into(f"{len(values)}i", result.data, 0, *values)
    return result


def token_ids(rows: Rows) -> np.ndarray:
    ids = [sequence.token_ids[-1] for sequence in rows.decodes]
    for chunk in rows.chunks:
        ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        ids += chunk.draft
    return column(ids)


def awaited_tokens(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose tokens the step before is still choosing, and the place of each among those. All are decodes."""
    places = [sequence.awaited_place for sequence in rows.decodes]
    if NOT_AWAITED not in places:
        return column(range(len(places))), column(places)
    targets = [row for row, place in enumerate(places) if place != NOT_AWAITED]
    return column(targets), column([places[row] for row in targets])


def positions(rows: Rows, num_axes: int) -> np.ndarray:
    shifted = [sequence.num_computed_tokens + sequence.output_position_shift for sequence in rows.decodes]
    values = _on_each_axis(shifted, num_axes)
    for chunk in rows.chunks:
        slots, given = range(chunk.start, chunk.start + chunk.num_rows), chunk.sequence.request.prompt.positions
        if given is None:
            values += _on_each_axis(list(slots), num_axes)
        else:
            shift = chunk.sequence.output_position_shift
            values += [axis[slot] if slot < len(axis) else slot + shift for slot in slots for axis in given]
    return column(values, num_axes)


def _on_each_axis(values: list[int], num_axes: int) -> list[int]:
    return values if num_axes == 1 else [value for value in values for _ in range(num_axes)]


def scales(rows: Rows) -> dict[str, np.ndarray]:
    """A column for each adapter that some row uses. By digest, so that updates add up in one order in any batch."""
    by_sequence = [{use.digest: use.scale for use in sequence.request.adapters} for sequence in rows.sequences]
    return {
        digest: np.array(rows.per_row([own.get(digest, 0) for own in by_sequence]), np.float32)[:, None]
        for digest in sorted({digest for own in by_sequence for digest in own})
    }


def media(
    placed_chunks: Iterable[tuple[int, Chunk]], encoder_cache: EncoderCache, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The placeholders among the step's rows, and the embeddings that they take."""
    targets: list[int] = []
    embeddings = []
    for first_row, chunk in placed_chunks:
        prompt = chunk.sequence.request.prompt
        for item in prompt.media_in(chunk.start, chunk.end):
            start, end = max(item.start, chunk.start), min(item.end, chunk.end)
            slots = [slot for slot in range(start, end) if prompt.token_ids[slot] == item.placeholder_id]
            num_earlier = prompt.token_ids[item.start : start].count(item.placeholder_id)
            targets.extend([first_row + slot - chunk.start for slot in slots])
            encoding = encoder_cache.get(chunk.sequence.encoding_key(item))
            embeddings.append(encoding[num_earlier : num_earlier + len(slots)])
    return column(targets), np.concatenate(embeddings) if embeddings else np.empty((0, width), np.float32)
