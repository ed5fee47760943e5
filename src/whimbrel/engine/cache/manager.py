"""All the cache groups of a model as one: a sequence grows in all or none, and a prefix hit must hold in each."""

from collections.abc import Container

from whimbrel.core.events import BlockRemoved, BlockStored, CacheEvent
from whimbrel.core.hashing import block_hashes
from whimbrel.core.request import TokenLogprobs
from whimbrel.engine.cache.disk import DiskCache
from whimbrel.engine.cache.groups import CrossGroup, FullGroup, Group, WindowGroup, common_hit
from whimbrel.engine.cache.scores import ScoreCache
from whimbrel.engine.cache.sizing import PoolSize
from whimbrel.engine.cache.state import StateGroup
from whimbrel.engine.plan import Plan
from whimbrel.engine.sequence import NO_TOKEN, Sequence
from whimbrel.models.caches import CacheSpec, ChunkSpec, CrossSpec, FullSpec, LatentSpec, StateSpec, WindowSpec

GROUP_CLASSES: dict[type[CacheSpec], type[Group]] = {
    FullSpec: FullGroup,
    LatentSpec: FullGroup,
    WindowSpec: WindowGroup,
    ChunkSpec: WindowGroup,
    CrossSpec: CrossGroup,
    StateSpec: StateGroup,
}


class KVCacheManager:
    def __init__(self, sizes: list[PoolSize], block_size: int, shares_prefixes: bool, events: list[CacheEvent]) -> None:
        self.block_size, self.shares_prefixes, self.events = block_size, shares_prefixes, events
        self.groups = [
            GROUP_CLASSES[type(size.spec)](index, size, block_size, shares_prefixes) for index, size in enumerate(sizes)
        ]
        self.state = next((group for group in self.groups if isinstance(group, StateGroup)), None)
        self.disk: DiskCache | None = None
        self._in_memory: list[tuple[Group, Container[bytes]]] = [(group, group.pool.block_of) for group in self.groups]
        self.scores = ScoreCache(block_size)
        # Routers hear of one group that has a block for each run of tokens: the one whose blocks last longest.
        by_token = [group for group in self.groups if isinstance(group, FullGroup)]
        self.announced_group = max(by_token, key=lambda group: group.spec.grows_with_context, default=None)
        if self.announced_group:
            self.announced_group.on_publish = self._announce
            self.announced_group.pool.on_evict = lambda block_hash: events.append(BlockRemoved(block_hash))

    @property
    def usage(self) -> float:
        return max(1 - group.pool.num_free / group.pool.num_blocks for group in self.groups)

    @property
    def num_releases(self) -> int:
        """While it stands still, no block comes free."""
        return sum(group.pool.num_releases for group in self.groups)

    def can_hold(self, sequences: list[Sequence]) -> bool:
        """Whether all their present tokens and media would fit. Starting without that only invites a preemption."""
        return all(group.can_hold(sequences) for group in self.groups)

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether a sequence that has skipped what is cached had better sit out the step that is being planned."""
        if self.disk and sequence in self.disk.restores:
            return True
        return self.state is not None and self.state.should_wait(sequence)

    def admit(self, sequence: Sequence) -> None:
        if self.state:
            self.state.admit(sequence)
        if self.disk:
            self.disk.admit(sequence)

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """Of a sequence that has not started."""
        return len(sequence.token_ids) - self._longest_hit(sequence) * self.block_size

    def skip_cached(self, sequence: Sequence) -> int:
        """Move past the tokens that are cached in every group. Returns their number."""
        first = sequence.num_computed_tokens // self.block_size
        end = self._longest_hit(sequence)
        if self.state and self.shares_prefixes:
            self.state.note_fork(sequence, common_hit(sequence, self._in_memory[: self.state.index]))
        if end == first:
            return 0
        for group in self.groups:
            group.adopt(sequence, first, end)
        num_skipped = end * self.block_size - sequence.num_computed_tokens
        sequence.num_computed_tokens = sequence.num_reserved_tokens = end * self.block_size
        return num_skipped

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Hold the blocks for the first `num_tokens` tokens in every group, or in none."""
        if not all(group.can_grow(sequence, num_tokens) for group in self.groups):
            return False
        for group in self.groups:
            group.grow(sequence, num_tokens)
        sequence.num_reserved_tokens = num_tokens + -num_tokens % self.block_size
        return True

    def publish_planned(self, sequence: Sequence, num_tokens: int) -> None:
        """The step that is being planned computes up to `num_tokens`."""
        self._hash(sequence)
        for group in self.groups:
            group.publish_planned(sequence, num_tokens)

    def finish_plan(self, plan: Plan) -> None:
        """Every row of the step is known. Guesses for whose state there is no slot are taken out."""
        if self.state:
            self.state.finish_plan(plan)

    def finish_step(self) -> None:
        """Every sequence of the step has its new `num_computed_tokens`."""
        if self.state:
            self.state.finish_step()
        if self.disk:
            self.disk.finish_step()

    def publish_computed(self, sequence: Sequence) -> None:
        """A step has completed a block."""
        self._hash(sequence)
        for group in self.groups:
            group.publish_computed(sequence)
        if self.disk:
            self.disk.note_growth(sequence)

    def add_scores(self, sequence: Sequence, logprobs: list[TokenLogprobs]) -> None:
        assert sequence.prompt_logprobs is not None
        sequence.prompt_logprobs += logprobs
        if self.shares_prefixes:
            self.scores.store(sequence)

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
        if self.disk:
            self.disk.free(sequence)
        sequence.num_computed_tokens = sequence.num_reserved_tokens = 0
        sequence.is_decoding = False

    def _longest_hit(self, sequence: Sequence) -> int:
        """In blocks."""
        if not self.shares_prefixes:
            return sequence.num_computed_tokens // self.block_size
        self._hash(sequence)
        if sequence.is_being_scored:
            self.scores.recall(sequence)
        return common_hit(sequence, self._in_memory)

    def _hash(self, sequence: Sequence) -> None:
        known = sequence.block_hashes
        if self.shares_prefixes and len(known) < len(sequence.token_ids) // self.block_size:
            token_ids = sequence.token_ids[:-1] if sequence.token_ids[-1] == NO_TOKEN else sequence.token_ids
            known += block_hashes(sequence.request, token_ids, self.block_size, known)

    def _announce(self, sequence: Sequence, index: int) -> None:
        start, end = index * self.block_size, (index + 1) * self.block_size
        parent = sequence.block_hashes[index - 1] if index else None
        token_ids = sequence.token_ids[start:end].tolist()
        media = sequence.request.prompt.media_in(start, end)
        self.events.append(BlockStored(sequence.block_hashes[index], parent, start, token_ids, media))
