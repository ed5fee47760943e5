"""Decide what each step computes. There are no phases: a sequence has tokens, and some are computed."""

from collections import Counter, deque
from dataclasses import dataclass

from whimbrel.core.request import FinishReason, MediaItem, NewTokens
from whimbrel.engine.encoder_cache import EncoderCache
from whimbrel.engine.kv_cache import KVCacheManager
from whimbrel.engine.plan import Chunk, Plan, Sampled
from whimbrel.engine.sequence import Sequence

# Of one request at a time, so that one with many pictures leaves the towers a turn for others.
_ITEMS_ENCODED_AHEAD = 2


@dataclass(frozen=True)
class Budgets:
    max_num_seqs: int
    num_tokens: int
    encoder_rows: int
    speculative_rows: int  # guesses fill a step only up to this many rows; 0 turns them off


class Scheduler:
    def __init__(self, budgets: Budgets, kv_cache: KVCacheManager, encoder_cache: EncoderCache) -> None:
        self.budgets, self.kv_cache, self.encoder_cache = budgets, kv_cache, encoder_cache
        self.sequences: dict[str, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first: the oldest always advances, and the youngest gives way
        self.totals: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.request_id] = sequence
        self.waiting.append(sequence)
        self.totals["prompt_tokens"] += sequence.num_prompt_tokens

    def remove(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            (self.running if sequence in self.running else self.waiting).remove(sequence)
            self.kv_cache.free(sequence)

    def plan(self) -> Plan:
        plan = Plan(encoder_budget=self.budgets.encoder_rows)
        num_preemptions = self.totals["preemptions"]
        # Decodes come first: each has its token set aside, and what is left goes to the others in order.
        budget = self.budgets.num_tokens - sum(sequence.is_decoding for sequence in self.running)
        for sequence in self.running:  # a preemption shortens the list behind this sequence
            budget += sequence.is_decoding
            budget -= self._advance(sequence, max(budget, sequence.is_decoding), plan)
        max_running = min(self.budgets.max_num_seqs, self.budgets.num_tokens)
        while self.waiting and budget > 0 and len(self.running) < max_running:
            if self.totals["preemptions"] > num_preemptions or not self._admit(self.waiting[0]):
                break
            budget -= self._advance(self.running[-1], budget, plan)
        self._add_drafts(plan, min(budget, self.budgets.speculative_rows - (self.budgets.num_tokens - budget)))
        if self.encoder_cache.num_bytes > self.encoder_cache.capacity_bytes:
            needed = [item for sequence in self.running for item in self._items_to_read(sequence)]
            self.encoder_cache.trim({item.digest for item in needed + [write.item for write in plan.media_writes]})
        return plan

    def commit(self, plan: Plan, sampled: list[Sampled]) -> list[NewTokens]:
        news = []
        for chunk, result in zip(plan.chunks, sampled, strict=True):
            sequence = chunk.sequence
            if sequence.request.request_id not in self.sequences:
                continue
            sequence.num_computed_tokens = chunk.end
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs
            new = None if sequence.num_pending_tokens else self._accept(chunk, result)
            self.kv_cache.publish(sequence, sequence.num_computed_tokens)
            self.kv_cache.slide(sequence)
            if new:
                news.append(new)
                if new.finish_reason:
                    self.remove(new.request_id)
        return news

    def _admit(self, sequence: Sequence) -> bool:
        num_skipped = self.kv_cache.skip_cached(sequence)
        if not self.kv_cache.has_room_for([sequence, *(other for other in self.running if not other.is_decoding)]):
            self.kv_cache.free(sequence)
            return False
        self._count_cached(sequence, num_skipped)
        for item in self._items_to_read(sequence):
            self.totals["encoder_hits" if item.digest in self.encoder_cache else "encoder_misses"] += 1
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, sequence: Sequence, budget: int, plan: Plan) -> int:
        """Plan as many of its tokens as the budget, its media and the pool allow. Returns their number."""
        if not sequence.is_decoding:
            self._count_cached(sequence, self.kv_cache.skip_cached(sequence))
        start = sequence.num_computed_tokens
        end = min(start + budget, len(sequence.token_ids))
        item = None
        if sequence.request.prompt.media or sequence.request.prompt.spans:
            end = self._whole_spans(sequence, start, end, self._ready_until(sequence, plan))
            item = self._attended_item(sequence)
        if end <= start:
            return 0
        while not self.kv_cache.grow(sequence, end) or (
            item and not self.kv_cache.turn_to(sequence, item, plan.media_writes)
        ):
            if self._preempt_youngest() is sequence:
                return 0
        self.kv_cache.publish(sequence, end)
        plan.chunks.append(Chunk(sequence, start, end, []))
        return end - start

    def _ready_until(self, sequence: Sequence, plan: Plan) -> int:
        """Ask for the encodings that the sequence lacks, and say how far it can go without them."""
        missing = [item for item in self._items_to_read(sequence) if item.digest not in self.encoder_cache]
        for item in missing[:_ITEMS_ENCODED_AHEAD]:
            plan.to_encode.setdefault(item.digest, item)
        stops = [len(sequence.token_ids), *(item.start for item in missing)]
        if self.kv_cache.media_groups:  # a chunk attends to one item
            stops += [item.start for item in sequence.request.prompt.media if item.start > sequence.num_computed_tokens]
        return min(stops)

    def _items_to_read(self, sequence: Sequence) -> list[MediaItem]:
        """The items whose encodings the sequence has yet to use."""
        attended, slot = self._attended_item(sequence), sequence.num_computed_tokens
        items = [item for item in sequence.request.prompt.media if item.end > slot or item is attended]
        return [
            item for item in items if not (self.kv_cache.media_groups and self.kv_cache.holds_media(sequence, item))
        ]

    def _attended_item(self, sequence: Sequence) -> MediaItem | None:
        """The item that the next token sees by cross-attention, in a model that has it."""
        media = reversed(sequence.request.prompt.media) if self.kv_cache.media_groups else ()
        return next((item for item in media if item.start <= sequence.num_computed_tokens), None)

    @staticmethod
    def _whole_spans(sequence: Sequence, start: int, end: int, limit: int) -> int:
        """End before a span rather than inside it. A span that comes first runs whole, past the budget if need be."""
        end = min(end, limit)
        for span_start, span_end in sequence.request.prompt.spans:
            if span_start < end < span_end and start < end:
                return span_end if span_start <= start and span_end <= limit else span_start
        return end

    def _preempt_youngest(self) -> Sequence:
        sequence = self.running.pop()
        self.kv_cache.free(sequence)
        sequence.was_preempted = True
        self.waiting.appendleft(sequence)
        self.totals["preemptions"] += 1
        return sequence

    def _count_cached(self, sequence: Sequence, num_skipped: int) -> None:
        if not sequence.was_preempted and not sequence.num_output_tokens:  # else it meets its own blocks again
            sequence.num_cached_tokens += num_skipped
            self.totals["cached_tokens"] += num_skipped

    def _add_drafts(self, plan: Plan, num_spare_rows: int) -> None:
        if not plan.chunks or (share := num_spare_rows // len(plan.chunks)) <= 0 or self.waiting:
            return
        for chunk in plan.chunks:
            sequence = chunk.sequence
            if sequence.is_decoding:
                draft = sequence.drafter.propose(
                    sequence.token_ids, min(share, sequence.max_num_tokens - chunk.end - 1)
                )
                if draft and self.kv_cache.grow(sequence, chunk.end + len(draft)):
                    chunk.draft.extend(draft)

    def _accept(self, chunk: Chunk, result: Sampled) -> NewTokens:
        """Keep the sampled tokens up to the first that ends the answer or differs from the guess."""
        sequence, offset = chunk.sequence, chunk.sequence.num_output_tokens
        reason: FinishReason | None = None if result.token_ids else "length"
        count = 0
        for count, token_id in enumerate(result.token_ids, start=1):
            sequence.token_ids.append(token_id)
            if token_id in sequence.stop_token_ids:
                reason = "stop"
            elif len(sequence.token_ids) >= sequence.max_num_tokens:
                reason = "length"
            if reason or chunk.draft[count - 1 : count] != [token_id]:
                break
        if chunk.draft:
            sequence.drafter.learn(len(chunk.draft), count - 1)
            sequence.num_computed_tokens += count - 1
            self.totals["accepted_draft_tokens"] += count - 1
        self.totals["output_tokens"] += count
        return NewTokens(
            sequence.request.request_id,
            offset,
            result.token_ids[:count],
            None if sequence.request.sampling.logprobs is None else result.logprobs[:count],
            reason,
            0 if offset else sequence.num_cached_tokens,
            None if offset else sequence.prompt_logprobs,
        )
