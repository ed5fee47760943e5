"""A request inside the engine. All of it can be rebuilt from the request and its output so far."""

from array import array
from dataclasses import dataclass, field

import msgspec

from whimbrel.core.hashing import hash_bytes
from whimbrel.core.request import AdapterUse, FinishReason, MediaItem, Request, TokenLogprobs
from whimbrel.engine.sampling.grammar import GrammarState
from whimbrel.engine.sampling.penalties import Penalties
from whimbrel.engine.speculation.lookup import Drafter

NOT_AWAITED = -1
NO_TOKEN = -1  # what the sampler gives for a row with no finite choice, and what stands for a token that is awaited


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one cache group."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))
    first_held: int = 0  # earlier entries have slid out of sight, and are never read
    num_published: int = 0
    item: MediaItem | None = None  # under cross-attention: whose rows the blocks hold


class Sequence:
    def __init__(
        self,
        request: Request,
        context_tokens: int,
        eos_token_ids: tuple[int, ...],
        num_groups: int,
        tower_adapters: tuple[AdapterUse, ...] = (),
    ) -> None:
        """`tower_adapters` are those of the request's adapters that reach a tower."""
        sampling = request.sampling
        self.request = request
        self.parent_id = request.parent_id or request.request_id
        self.tower_adapters = tower_adapters
        self.token_ids = array("i", request.prompt.token_ids) + array("i", request.output_token_ids)
        self.num_prompt_tokens = len(request.prompt.token_ids)
        wanted = context_tokens if sampling.max_tokens is None else self.num_prompt_tokens + sampling.max_tokens
        self.max_num_tokens = min(wanted, context_tokens)
        self.stop_token_ids = frozenset(sampling.stop_token_ids + (() if sampling.ignore_eos else eos_token_ids))
        self.turn_end_ids = frozenset(eos_token_ids)
        positions = request.prompt.positions
        self.output_position_shift = max(map(max, positions)) + 1 - self.num_prompt_tokens if positions else 0

        self.num_computed_tokens = 0
        self.num_cached_tokens = 0
        self.is_decoding = False  # its latest chunk caught up, so just the token that this gave is left to compute
        self.is_over = False  # finished or aborted; a step that was planned ahead may still name it
        self.was_preempted = False
        self.refused_at: int | None = None  # the KV cache's `num_releases` when that last could not hold it
        # While the device is still choosing its last token: that token's place among those that are being chosen.
        self.awaited_place = NOT_AWAITED

        self.tables = [BlockTable() for _ in range(num_groups)]
        self.num_reserved_tokens = 0  # every group has its blocks for this many
        self.block_hashes: list[bytes] = []

        self.filters = (sampling.temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p)
        self.wants_logprobs = sampling.logprobs is not None
        self.seed_bytes = ((sampling.seed or 0) % 2**64).to_bytes(8)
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
    def is_awaiting_token(self) -> bool:
        return self.awaited_place != NOT_AWAITED

    @property
    def is_being_scored(self) -> bool:
        return self.prompt_logprobs is not None and not self.num_output_tokens

    @property
    def first_wanted_slot(self) -> int:
        """The earliest token whose logits are still needed, which a cache hit may therefore not skip."""
        return len(self.prompt_logprobs or ()) if self.is_being_scored else len(self.token_ids) - 1

    def encoding_key(self, item: MediaItem) -> str:
        """What the item's encoding is cached under. For most requests that is its digest."""
        if not self.tower_adapters and self.request.cache_salt is None:
            return item.digest
        return hash_bytes(msgspec.msgpack.encode((item.digest, self.tower_adapters, self.request.cache_salt))).hex()

    def append(self, token_id: int) -> FinishReason | None:
        """Add an output token, or fill in the one that was awaited. Says whether the answer ends with it."""
        if self.awaited_place == NOT_AWAITED:
            self.token_ids.append(token_id)
        else:
            self.token_ids[-1] = token_id
            self.awaited_place = NOT_AWAITED
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_num_tokens else None
