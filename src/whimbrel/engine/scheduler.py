"""Decide what each step computes. There are no phases: a sequence has tokens, and some are computed."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from whimbrel.core.request import FinishReason, MediaItem, NewTokens
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.plan import Chunk, Plan, Sampled
from whimbrel.engine.sequence import Sequence

# Of one request at a time, so that one with many pictures leaves the towers a turn for others.
_ITEMS_ENCODED_AHEAD = 2
# A prompt with more than this many full steps to go lets much shorter ones pass, from this far back in the queue.
_LONG_PROMPT_STEPS = 4
_LOOK_AHEAD = 16
_MAX_TOKEN_COST = 8  # a chunk of under 64 tokens, of the default 512, would mostly wait for the weights to be read


@dataclass(frozen=True)
class Budgets:
    max_num_seqs: int
    num_tokens: int
    encoder_rows: int
    speculative_rows: int  # guesses fill a step only up to this many rows; 0 turns them off
    doubling_position: int | None = None  # where attention doubles a token's cost; None if that never delays a step


def doubling_position(width: int) -> int:
    """A layer spends about 24 x width^2 operations on a token, and 4 x width more for each earlier one."""
    return 6 * width


class Scheduler:
    def __init__(self, budgets: Budgets, kv_cache: KVCacheManager, encoder_cache: EncoderCache) -> None:
        self.budgets, self.kv_cache, self.encoder_cache = budgets, kv_cache, encoder_cache
        self.sequences: dict[str, Sequence] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first: the oldest always advances, and the youngest gives way
        self.totals: Counter[str] = Counter()
        self._num_waiting_tokens = 0

    @property
    def num_pending_tokens(self) -> int:
        """Of prompts, running or waiting."""
        return self._num_waiting_tokens + sum(each.num_pending_tokens for each in self.running if not each.is_decoding)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.request_id] = sequence
        self._enqueue(sequence, is_first=sequence.num_output_tokens > 0)  # an answer that has begun has queued once
        self.totals["prompt_tokens"] += sequence.num_prompt_tokens

    def remove(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            (self._dequeue if sequence in self.waiting else self.running.remove)(sequence)
            self.kv_cache.free(sequence)

    def plan(self) -> Plan:
        plan = Plan(encoder_budget=self.budgets.encoder_rows)
        num_preemptions = self.totals["preemptions"]
        # Each decode has its token set aside, and so have short prompts behind a long one. The rest goes in order.
        set_aside = {sequence: 1 for sequence in self.running if sequence.is_decoding}
        if len(set_aside) < len(self.running):
            self._let_short_prompts_pass(set_aside)
        budget, is_awaited = self.budgets.num_tokens - sum(set_aside.values()), bool(set_aside)
        for sequence in self.running:  # a preemption shortens the list behind this sequence
            budget += (own := set_aside.get(sequence, 0))
            # A span may have overdrawn the budget. What was set aside still runs, unless it could overdraw it again.
            least = 0 if sequence.request.prompt.spans and not sequence.is_decoding else own
            budget -= self._advance(sequence, max(budget, least), is_awaited, plan)
        while self.waiting and budget > 0 and self.totals["preemptions"] == num_preemptions:
            if not self._admit(next(iter(self.waiting))):
                break
            budget -= self._advance(self.running[-1], budget, is_awaited, plan)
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

    def _let_short_prompts_pass(self, set_aside: dict[Sequence, int]) -> None:
        """Give up to half of the step to the prompts with at most half as far to go as the longest, if that is long."""
        longest = max(sequence.num_pending_tokens for sequence in self.running)
        if longest <= _LONG_PROMPT_STEPS * self.budgets.num_tokens:
            return
        spare = (self.budgets.num_tokens - len(set_aside)) // 2
        to_go = {each: each.num_pending_tokens for each in self.running if not each.is_decoding}
        to_go |= {each: self.kv_cache.num_uncached_tokens(each) for each in islice(self.waiting, _LOOK_AHEAD)}
        for sequence in sorted(to_go, key=to_go.__getitem__):
            if not spare or 2 * to_go[sequence] > longest:
                break
            if sequence not in self.waiting or self._admit(sequence):
                set_aside[sequence] = min(spare, sequence.num_pending_tokens * self._token_cost(sequence))
                spare -= set_aside[sequence]

    def _token_cost(self, sequence: Sequence) -> int:
        """Deep in a prompt, a full chunk would keep the others in its step waiting many times as long."""
        position = self.budgets.doubling_position
        return min(1 + sequence.num_computed_tokens // position, _MAX_TOKEN_COST) if position else 1

    def _admit(self, sequence: Sequence) -> bool:
        has_seat = len(self.running) < min(self.budgets.max_num_seqs, self.budgets.num_tokens)
        if not has_seat or sequence.refused_at == self.kv_cache.num_releases:
            return False
        num_skipped = self.kv_cache.skip_cached(sequence)
        prompts = [other for other in self.running if not other.is_decoding]
        if not self.kv_cache.has_room_for([sequence, *prompts]):
            self.kv_cache.free(sequence)
            # Asking costs as much as its cached prefix is long, and among decodes only a release changes the answer.
            sequence.refused_at = None if prompts else self.kv_cache.num_releases
            return False
        self._count_cached(sequence, num_skipped)
        for item in self._items_to_read(sequence):
            self.totals["encoder_hits" if item.digest in self.encoder_cache else "encoder_misses"] += 1
        self._dequeue(sequence)
        self.running.append(sequence)
        return True

    def _advance(self, sequence: Sequence, budget: int, is_awaited: bool, plan: Plan) -> int:
        """Plan as many of its tokens as the budget, its media and the pool allow. Returns what they cost."""
        cost = 1
        if not sequence.is_decoding:
            self._count_cached(sequence, self.kv_cache.skip_cached(sequence))
            cost = self._token_cost(sequence) if is_awaited else 1
        start = sequence.num_computed_tokens
        end = min(start + -(-budget // cost), len(sequence.token_ids))
        item = None
        if sequence.request.prompt.media or sequence.request.prompt.spans:
            end = self._whole_spans(sequence, start, end, self._ready_until(sequence, plan))
            item = self._attended_item(sequence)
        if end <= start:
            return 0
        while not self.kv_cache.grow(sequence, end) or (
            item and not self.kv_cache.hold_media(sequence, item, plan.media_writes)
        ):
            if self._preempt_youngest() is sequence:
                return 0
        self.kv_cache.publish(sequence, end)
        plan.chunks.append(Chunk(sequence, start, end, []))
        return (end - start) * cost

    def _ready_until(self, sequence: Sequence, plan: Plan) -> int:
        """Ask for the encodings that the sequence lacks, and say how far it can go without them."""
        unencoded = (item for item in self._items_to_read(sequence) if item.digest not in self.encoder_cache)
        limit = len(sequence.token_ids)
        for item in islice(unencoded, _ITEMS_ENCODED_AHEAD):
            plan.to_encode.setdefault(item.digest, item)
            limit = min(limit, item.start)
        if self.kv_cache.media_groups:  # a chunk attends to one item
            slot = sequence.num_computed_tokens
            return next(
                (item.start for item in sequence.request.prompt.media_in(slot, limit) if item.start > slot), limit
            )
        return limit

    def _items_to_read(self, sequence: Sequence) -> Iterable[MediaItem]:
        """The items whose encodings the sequence has yet to use."""
        attended = self._attended_item(sequence)
        start = attended.start if attended else sequence.num_computed_tokens
        items = sequence.request.prompt.media_in(start, len(sequence.token_ids))
        if self.kv_cache.media_groups:
            return (item for item in items if not self.kv_cache.holds_media(sequence, item))
        return items

    def _attended_item(self, sequence: Sequence) -> MediaItem | None:
        """The item that the next token sees by cross-attention, in a model that has it."""
        if not self.kv_cache.media_groups:
            return None
        begun = sequence.request.prompt.media_in(0, sequence.num_computed_tokens + 1)
        return begun[-1] if begun else None

    @staticmethod
    def _whole_spans(sequence: Sequence, start: int, end: int, limit: int) -> int:
        """End before a span rather than inside it. A span that comes first runs whole, past the budget if need be."""
        end = min(end, limit)
        for span_start, span_end in sequence.request.prompt.spans_in(end, end) if start < end else ():
            return span_end if span_start <= start and span_end <= limit else span_start
        return end

    def _enqueue(self, sequence: Sequence, is_first: bool) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not is_first)
        self._num_waiting_tokens += len(sequence.token_ids)

    def _dequeue(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self._num_waiting_tokens -= len(sequence.token_ids)

    def _preempt_youngest(self) -> Sequence:
        sequence = self.running.pop()
        self.kv_cache.free(sequence)
        sequence.was_preempted = True
        self._enqueue(sequence, is_first=True)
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
