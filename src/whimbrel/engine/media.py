"""Which encodings the running sequences need, and how far each sequence can go with those that there are."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from whimbrel.core.errors import RequestError
from whimbrel.core.request import MediaItem, Prompt
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.cache.groups import CrossGroup, MediaWrite
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.plan import EncoderJob, Plan
from whimbrel.engine.sequence import Sequence

# Of one parent at a time, so that a call with many pictures leaves the towers a turn for others.
_ITEMS_ENCODED_AHEAD = 2


class MediaPlanner:
    """For a model whose placeholder tokens take an item's rows in place of their embeddings."""

    has_placeholders = True

    def __init__(self, encoder_cache: EncoderCache) -> None:
        self.encoder_cache = encoder_cache
        self._num_asked: Counter[str] = Counter()  # by parent, in the step that is being planned

    def check(self, prompt: Prompt) -> None:
        """Refuse media that can never be read."""
        for item in prompt.media:
            count = prompt.token_ids[item.start : item.end].count(item.placeholder_id)
            if count != item.num_rows:
                raise RequestError(
                    f"The {item.modality} needs {item.num_rows} placeholders, but the prompt has {count}."
                )

    def unread_keys(self, sequence: Sequence) -> list[str]:
        return [sequence.encoding_key(item) for item in self._unread_items(sequence)]

    def chunk_end(self, sequence: Sequence, end: int, plan: Plan) -> int:
        """Ask for the encodings that the sequence lacks, and say where a chunk that could go to `end` must end.

        It ends before a span rather than inside it. A span that comes first runs whole, past `end` if need be.
        """
        start, limit = sequence.num_computed_tokens, self._ready_until(sequence, plan)
        end = min(end, limit)
        if start < end and (split := sequence.request.prompt.spans_in(end, end)):
            span_start, span_end = split[0]
            return span_end if span_start <= start and span_end <= limit else span_start
        return end

    def finish_plan(self, running: list[Sequence]) -> None:
        """Evict the encodings that the cache has no space for."""
        self._num_asked.clear()
        if self.encoder_cache.num_bytes > self.encoder_cache.capacity_bytes:
            self.encoder_cache.trim(self._needed_keys(running))

    def take_writes(self) -> list[MediaWrite]:
        """What the planned step must put into the KV cache before it runs."""
        return []

    def _needed_keys(self, running: list[Sequence]) -> set[str]:
        return {key for sequence in running if not sequence.is_decoding for key in self.unread_keys(sequence)}

    def _unread_items(self, sequence: Sequence) -> Iterable[MediaItem]:
        return sequence.request.prompt.media_in(sequence.num_computed_tokens, len(sequence.token_ids))

    def _ready_until(self, sequence: Sequence, plan: Plan) -> int:
        keyed = ((sequence.encoding_key(item), item) for item in self._unread_items(sequence))
        unencoded = ((key, item) for key, item in keyed if key not in self.encoder_cache)
        limit = len(sequence.token_ids)
        for key, item in islice(unencoded, _ITEMS_ENCODED_AHEAD):
            limit = min(limit, item.start)
            if key not in plan.to_encode and self._num_asked[sequence.parent_id] < _ITEMS_ENCODED_AHEAD:
                plan.to_encode[key] = EncoderJob(item, sequence.tower_adapters)
                self._num_asked[sequence.parent_id] += 1
        return limit


class CrossAttentionPlanner(MediaPlanner):
    """For a model that keeps an item's rows in a cache group of their own. A chunk attends to one item."""

    has_placeholders = False

    def __init__(self, encoder_cache: EncoderCache, group: CrossGroup) -> None:
        super().__init__(encoder_cache)
        self.group = group

    def check(self, prompt: Prompt) -> None:
        capacity = self.group.pool.num_blocks * self.group.block_size
        for item in prompt.media:
            if item.num_rows > capacity:
                raise RequestError(
                    f"The {item.modality} needs {item.num_rows} KV entries, "
                    f"but the cache holds {capacity} (--kv-cache-memory)."
                )

    def take_writes(self) -> list[MediaWrite]:
        writes, self.group.writes = self.group.writes, []
        return writes

    def _needed_keys(self, running: list[Sequence]) -> set[str]:
        return super()._needed_keys(running) | {each.sequence.encoding_key(each.item) for each in self.group.writes}

    def _unread_items(self, sequence: Sequence) -> Iterable[MediaItem]:
        attended = self.group.attended_item(sequence)
        items = sequence.request.prompt.media_in(attended.start if attended else 0, len(sequence.token_ids))
        return (item for item in items if not self.group.holds(sequence, item))

    def _ready_until(self, sequence: Sequence, plan: Plan) -> int:
        slot, limit = sequence.num_computed_tokens, super()._ready_until(sequence, plan)
        return next((item.start for item in sequence.request.prompt.media_in(slot, limit) if item.start > slot), limit)


def media_planner(kv_cache: KVCacheManager, encoder_cache: EncoderCache) -> MediaPlanner:
    cross = [group for group in kv_cache.groups if isinstance(group, CrossGroup)]
    return CrossAttentionPlanner(encoder_cache, *cross) if cross else MediaPlanner(encoder_cache)
