"""What the scheduler asks of one step, and what the runner answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from whimbrel.core.request import MediaItem, TokenLogprobs
from whimbrel.engine.cache.manager import MediaWrite
from whimbrel.engine.sequence import Sequence


class Chunk(NamedTuple):
    """Tokens [start, end) of one sequence, and then its guesses at what follows."""

    sequence: Sequence
    start: int
    end: int
    draft: list[int]

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    media_writes: list[MediaWrite] = field(default_factory=list)
    to_encode: dict[str, MediaItem] = field(default_factory=dict)  # by digest, most urgent first
    encoder_budget: int = 0  # in rows through one layer


@dataclass
class Sampled:
    """For one chunk: a token after its last token and after each guess, and scores of its prompt tokens."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
