"""A request inside the engine. All of it can be rebuilt from the request and its output so far."""

from array import array
from dataclasses import dataclass, field

from whimbrel.core.request import MediaItem, Request, TokenLogprobs
from whimbrel.engine.sampling.grammar import GrammarState
from whimbrel.engine.sampling.penalties import Penalties
from whimbrel.engine.speculation.lookup import Drafter


@dataclass
class BlockTable:
    """A sequence's blocks in one cache group."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))
    first_held: int = 0  # earlier entries have slid out of sight, and are never read
    item: MediaItem | None = None  # in a group that keeps media: whose rows the blocks hold


class Sequence:
    def __init__(self, request: Request, context_tokens: int, eos_token_ids: tuple[int, ...], num_groups: int) -> None:
        sampling = request.sampling
        self.request = request
        self.token_ids = array("i", request.prompt.token_ids) + array("i", request.output_token_ids)
        self.num_prompt_tokens = len(request.prompt.token_ids)
        wanted = context_tokens if sampling.max_tokens is None else self.num_prompt_tokens + sampling.max_tokens
        self.max_num_tokens = min(wanted, context_tokens)
        self.stop_token_ids = frozenset(sampling.stop_token_ids + (() if sampling.ignore_eos else eos_token_ids))
        positions = request.prompt.positions
        self.output_position_shift = max(map(max, positions)) + 1 - self.num_prompt_tokens if positions else 0
        self.num_computed_tokens = 0
        self.num_cached_tokens = 0
        self.was_preempted = False
        self.refused_at: int | None = None  # the KV cache's `num_releases` when it last found no room
        self.tables = [BlockTable() for _ in range(num_groups)]
        self.block_hashes: list[bytes] = []
        self.num_published_blocks = 0
        is_penalized = Penalties.are_asked_for(sampling)
        self.penalties = Penalties(sampling, self.num_prompt_tokens, self.stop_token_ids) if is_penalized else None
        self.drafter = Drafter()
        self.grammar_state: GrammarState | None = None  # set before it is scheduled, if it has a grammar
        is_scored = sampling.prompt_logprobs is not None and not request.output_token_ids
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if is_scored else None

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 and self.num_output_tokens > 0

    @property
    def first_wanted_slot(self) -> int:
        """The earliest token whose logits are still needed, which a cache hit may therefore not skip."""
        if self.prompt_logprobs is not None and not self.num_output_tokens:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1
