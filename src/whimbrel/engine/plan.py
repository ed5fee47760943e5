"""What the scheduler asks of one step, and what the runner answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from whimbrel.core.request import AdapterUse, MediaItem, TokenLogprobs
from whimbrel.engine.sequence import Sequence


class Chunk(NamedTuple):
    """Tokens [start, end) of one sequence, and then its guesses at what follows."""

    sequence: Sequence
    start: int
    end: int
    catches_up: bool  # it ends with the sequence's last token
    draft: list[int]

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)


class EncoderJob(NamedTuple):
    item: MediaItem
    adapters: tuple[AdapterUse, ...]


@dataclass(slots=True)
class Plan:
    """The step's rows are one for each decode, and then those of the chunks.

    A decode is a sequence that computes its last token and wants just the next: no guesses and no logprobs. A chunk
    could say that too, but a busy step has hundreds of them, and a plain list takes a third of the time.
    """

    decodes: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    to_encode: dict[str, EncoderJob] = field(default_factory=dict)  # by encoding key, most urgent first
    encoder_budget: int = 0  # in rows through one layer
    is_assumed_done: bool = False  # the next step was planned before this one was committed

    @property
    def num_sequences(self) -> int:
        return len(self.decodes) + len(self.chunks)


@dataclass(slots=True)
class ChunkResult:
    """A token after the chunk's last token and after each guess, and scores of its prompt tokens."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)


class Sampled(NamedTuple):
    token_ids: list[int]  # one for each decode
    results: list[ChunkResult]  # one for each chunk
