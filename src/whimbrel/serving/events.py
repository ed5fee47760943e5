"""An answer as an ordered series of events, which every protocol renders in its own way.

An answer is a row of blocks that never overlap. Each has a BlockStart, any number of BlockDeltas and a BlockEnd. After
the last comes one Finish. The events do not depend on how a worker grouped the tokens, except in how text is cut.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from whimbrel.core.request import TokenLogprobs
from whimbrel.replies.choice import Delta

BlockKind: TypeAlias = Literal["text", "reasoning", "call"]


class BlockStart(Struct, frozen=True):
    block_index: int  # among the blocks of its answer
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool that is called


class BlockDelta(Struct, frozen=True):
    block_index: int
    kind: BlockKind
    text: str  # never empty; of a call, the JSON text of its arguments


class BlockEnd(Struct, frozen=True):
    block_index: int
    kind: BlockKind


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None  # the stop string or stop id; None for EOS


Event: TypeAlias = BlockStart | BlockDelta | BlockEnd | Finish


class Block(Struct, frozen=True):
    kind: BlockKind
    text: str
    call_id: str = ""
    name: str = ""


class Update(Struct, frozen=True):
    """The next tokens of one answer, and the events that they bring, which may be none."""

    index: int  # of the answer, among those of its request
    is_first: bool
    events: list[Event]
    token_ids: list[int]
    text_offsets: list[int]  # characters of the answer before each token
    logprobs: list[TokenLogprobs] | None
    prompt_logprobs: list[TokenLogprobs] | None  # with the first update

    @property
    def finish(self) -> Finish | None:
        last = self.events[-1] if self.events else None
        return last if isinstance(last, Finish) else None

    def text(self, kind: BlockKind = "text") -> str:
        """All that it adds to blocks of one kind."""
        return "".join([event.text for event in self.events if isinstance(event, BlockDelta) and event.kind == kind])


class Answer(Update, frozen=True):
    """A whole answer: all of its updates as one."""

    @classmethod
    def of(cls, updates: Sequence[Update]) -> "Answer":
        first = updates[0]
        logprobs = [entry for update in updates for entry in update.logprobs or ()]
        return cls(
            index=first.index,
            is_first=True,
            events=[event for update in updates for event in update.events],
            token_ids=[token_id for update in updates for token_id in update.token_ids],
            text_offsets=[offset for update in updates for offset in update.text_offsets],
            logprobs=None if first.logprobs is None else logprobs,
            prompt_logprobs=first.prompt_logprobs,
        )

    @property
    def finish(self) -> Finish:
        last = self.events[-1]
        assert isinstance(last, Finish)
        return last

    @property
    def blocks(self) -> list[Block]:
        starts = [event for event in self.events if isinstance(event, BlockStart)]
        texts: list[list[str]] = [[] for _ in starts]
        for event in self.events:
            if isinstance(event, BlockDelta):
                texts[event.block_index].append(event.text)
        return [Block(start.kind, "".join(texts[start.block_index]), start.call_id, start.name) for start in starts]


class EventWriter:
    """Turns the deltas of one answer into updates."""

    def __init__(self, call_id_prefix: str) -> None:
        self._call_id_prefix = call_id_prefix
        self._num_blocks = 0
        self._open_kind: BlockKind | None = None
        self._events: list[Event] = []

    def write(self, delta: Delta) -> Update:
        """If the answer has several parts, `delta` must be of one token, since it does not keep their order."""
        for call in delta.calls:
            if call.name is None:
                self._add("call", call.arguments)
        self._add("reasoning", delta.reasoning)
        self._add("text", delta.text)
        for call in delta.calls:
            if call.name is not None:
                self._start("call", f"{self._call_id_prefix}_{call.index}", call.name)
                self._add("call", call.arguments)
        if delta.finish_reason:
            self._end()
            self._events.append(Finish("tool_calls" if delta.ends_in_calls else delta.finish_reason, delta.stop_reason))
        events, self._events = self._events, []
        return Update(
            delta.index,
            delta.is_first,
            events,
            delta.token_ids,
            delta.text_offsets,
            delta.logprobs,
            delta.prompt_logprobs,
        )

    def _add(self, kind: BlockKind, text: str) -> None:
        if not text:
            return
        if self._open_kind != kind:
            self._start(kind)
        self._events.append(BlockDelta(self._num_blocks - 1, kind, text))

    def _start(self, kind: BlockKind, call_id: str = "", name: str = "") -> None:
        self._end()
        self._events.append(BlockStart(self._num_blocks, kind, call_id, name))
        self._num_blocks += 1
        self._open_kind = kind

    def _end(self) -> None:
        if self._open_kind:
            self._events.append(BlockEnd(self._num_blocks - 1, self._open_kind))
            self._open_kind = None
