"""What the scheduler asks of one step, and what the runner answers.

A step makes several of these for each request, so they are Structs, which cost a fraction of what a dataclass does.
"""

from msgspec import Struct

from whimbrel.core.request import AdapterUse, MediaItem, TokenLogprobs
from whimbrel.engine.sequence import Sequence


class Chunk(Struct, gc=False):
    """Tokens [start, end) of one sequence, and then its guesses at what follows."""

    sequence: Sequence
    start: int
    end: int
    num_rows: int  # guesses included
    catches_up: bool  # it ends with the sequence's last token
    draft: list[int] = []


class EncoderJob(Struct, frozen=True):
    item: MediaItem
    adapters: tuple[AdapterUse, ...]


class Plan(Struct):
    chunks: list[Chunk] = []
    to_encode: dict[str, EncoderJob] = {}  # by encoding key, most urgent first
    encoder_budget: int = 0  # in rows through one layer
    is_assumed_done: bool = False  # the next step was planned before this one was committed


class Sampled(Struct, gc=False):
    """For one chunk: a token after its last token and after each guess, and scores of its prompt tokens."""

    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []
    prompt_logprobs: list[TokenLogprobs] = []
