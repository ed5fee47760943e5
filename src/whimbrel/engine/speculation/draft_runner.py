"""Run the model that guesses. It has pages of its own, which the scheduler knows nothing of."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.step_inputs import StepInputs, column
from whimbrel.models.batch import FROM_ROW_BEFORE, FROM_ZEROS, NOT_STORED
from whimbrel.models.caches import CacheSpec, StateSpec, WindowSpec
from whimbrel.ops.interface import Tensor

MAX_SEQUENCES = 4
MAX_GUESSES = 7
MAX_POOL_TOKENS = 16384  # of all sequences together; a longer one gets no guesses from the model
_BLOCK_SIZE = 32
_SLOTS_A_CONTEXT = MAX_GUESSES + 2  # a state before the guesses and after each, and one to store to


@dataclass(eq=False)
class DraftContext:
    """The tokens of one sequence that the model has computed."""

    state_slots: range
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    blocks: list[int] = field(default_factory=list)
    slot_of_length: dict[int, int] = field(default_factory=dict)  # where a recurrent model can go on from

    def keep_last_state(self) -> None:
        length = len(self.token_ids)
        self.slot_of_length = {length: self.slot_of_length[length]} if length in self.slot_of_length else {}


class Feed(NamedTuple):
    context: DraftContext
    token_ids: list[int]
    hidden: np.ndarray | None = None  # a row for each token, for a model that reads another's


class DraftRunner:
    def __init__(self, executor: ModelExecutor, max_model_len: int) -> None:
        self.executor, self.ops, self.model = executor, executor.ops, executor.model
        self.max_tokens = min(max_model_len, self.model.max_positions, MAX_POOL_TOKENS)
        num_blocks = min(MAX_SEQUENCES * -(-self.max_tokens // _BLOCK_SIZE), MAX_POOL_TOKENS // _BLOCK_SIZE)
        num_slots = MAX_SEQUENCES * _SLOTS_A_CONTEXT
        counts = [num_slots if isinstance(spec, StateSpec) else num_blocks for spec in executor.specs]
        executor.allocate(counts, _BLOCK_SIZE)
        self.num_bytes = sum(
            count * group.num_layers * group.spec.bytes_per_block(self.ops, _BLOCK_SIZE)
            for count, group in zip(counts, executor.loaded.cache_groups, strict=True)
        )
        self.contexts = [DraftContext(range(at, at + _SLOTS_A_CONTEXT)) for at in range(0, num_slots, _SLOTS_A_CONTEXT)]
        self._free_blocks = list(reversed(range(num_blocks)))
        self._has_state = any(isinstance(spec, StateSpec) for spec in executor.specs)

    def reachable(self, context: DraftContext, length: int) -> int:
        """The most of its first `length` tokens that it can go on from."""
        if self._has_state:
            return max((each for each in context.slot_of_length if each <= length), default=0)
        return min(length, len(context.token_ids))

    def rewind(self, context: DraftContext, length: int) -> None:
        """To a length that is `reachable`."""
        del context.token_ids[length:]
        context.keep_last_state()
        while len(context.blocks) > -(-length // _BLOCK_SIZE):
            self._free_blocks.append(context.blocks.pop())

    def reserve(self, context: DraftContext, length: int, in_use: Collection[DraftContext]) -> bool:
        """Get it the blocks for this many tokens, if need be from contexts that are not in use."""
        num_lacking = -(-length // _BLOCK_SIZE) - len(context.blocks)
        for other in self.contexts:
            if num_lacking > len(self._free_blocks) and other is not context and other not in in_use:
                self.rewind(other, 0)
        if num_lacking > len(self._free_blocks):
            return False
        context.blocks += [self._free_blocks.pop() for _ in range(num_lacking)]
        return True

    def run(self, feeds: list[Feed]) -> Tensor:
        """Add the tokens to their contexts. Gives the logits after the last of each feed."""
        inputs = self._inputs(feeds)
        for feed in feeds:
            feed.context.token_ids.extend(feed.token_ids)
        if feeds[0].hidden is None:
            return self.executor.run("step", inputs.flatten(self.executor.specs), {})
        self.executor.run("forward", inputs.flatten(self.executor.specs), {})
        return self.executor.run("logits", [column(range(len(feeds)))], {})

    def _inputs(self, feeds: list[Feed]) -> StepInputs:
        model = self.model
        positions = [len(feed.context.token_ids) + at for feed in feeds for at in range(len(feed.token_ids))]
        ends = np.cumsum([len(feed.token_ids) for feed in feeds])
        hidden = [feed.hidden for feed in feeds if feed.hidden is not None]
        return StepInputs(
            # The two models may pad their vocabularies to different sizes.
            token_ids=column([min(each, model.vocab_size - 1) for feed in feeds for each in feed.token_ids]),
            positions=column(positions).repeat(model.num_position_axes, axis=1),
            wanted_rows=column((ends - 1).tolist()),
            media_targets=column([]),
            media_rows=np.concatenate(hidden) if hidden else np.empty((0, model.media_width), np.float32),
            groups=[
                _links(feeds) if isinstance(spec, StateSpec) else _pages(spec, feeds) for spec in self.executor.specs
            ],
        )


def _pages(spec: CacheSpec, feeds: list[Feed]) -> dict[str, np.ndarray]:
    """A layer with a window keeps all its blocks too."""
    slots, table, key_ranges = list[int](), list[int](), list[int]()
    for context, token_ids, _ in feeds:
        start = len(context.token_ids)
        for at in range(start, start + len(token_ids)):
            slots.append(context.blocks[at // _BLOCK_SIZE] * _BLOCK_SIZE + at % _BLOCK_SIZE)
            key_ranges += len(table), spec.first_seen(at) if isinstance(spec, WindowSpec) else 0, at + 1
        table += context.blocks
    return {"slots": column(slots), "table": column(table), "key_ranges": column(key_ranges, 3)}


def _links(feeds: list[Feed]) -> dict[str, np.ndarray]:
    """The state after each feed is stored, and those before it stay, since a guess may prove wrong."""
    links = list[int]()
    for context, token_ids, _ in feeds:
        start, stored = len(context.token_ids), context.slot_of_length
        own = [FROM_ROW_BEFORE, NOT_STORED] * len(token_ids)
        own[0] = stored.get(start, FROM_ZEROS)
        own[-1] = stored[start + len(token_ids)] = min(set(context.state_slots) - set(stored.values()))
        links += own
    return {"links": column(links, 2)}
