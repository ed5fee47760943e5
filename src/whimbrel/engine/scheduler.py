"""Decide what each step computes. There are no phases: a sequence has tokens, and some are computed."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

from whimbrel.core.request import FinishReason, NewTokens
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.media import MediaPlanner
from whimbrel.engine.plan import Chunk, ChunkResult, Plan, Sampled
from whimbrel.engine.sequence import NO_TOKEN, Sequence
from whimbrel.engine.speculation.drafts import accept_draft, add_drafts
from whimbrel.engine.speculation.proposer import Proposer
from whimbrel.engine.waiting import WaitingQueue

# With more than this many full steps of prompts to go, much shorter ones pass, from this many parents of the queue.
_BACKLOG_STEPS = 4
_LOOK_AHEAD = 256
_MAX_TOKEN_COST = 8  # a chunk of under 64 tokens, of the default 512, would mostly wait for the weights to be read


@dataclass(frozen=True)
class Budgets:
    max_num_seqs: int
    num_tokens: int
    encoder_rows: int
    speculative_rows: int  # guesses fill a step only up to this many rows; 0 turns them off
    doubling_position: int | None = None  # where attention doubles a token's cost; None if that never delays a step


class Scheduler:
    def __init__(self, budgets: Budgets, kv_cache: KVCacheManager, media: MediaPlanner) -> None:
        self.budgets, self.kv_cache, self.media = budgets, kv_cache, media
        self.proposer: Proposer | None = None
        self.sequences: dict[str, Sequence] = {}
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first: the oldest always advances, and the youngest gives way
        self.totals: Counter[str] = Counter()
        self.failed: list[Sequence] = []  # for the engine to take
        self._num_running: Counter[str] = Counter()  # by parent, of those that have any
        self._being_scored: set[bytes] = set()  # hashes of the blocks that the step being planned will score
        self._deferred: Sequence | None = None  # was last refused only until a snapshot is stored, or has been read

    @property
    def num_pending_tokens(self) -> int:
        """Of prompts, running or waiting."""
        return self.waiting.num_tokens + sum(each.num_pending_tokens for each in self._running_prompts())

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.request.request_id] = sequence
        self.waiting.add(sequence, is_first=sequence.num_output_tokens > 0)  # an answer that has begun has queued once
        self.totals["prompt_tokens"] += sequence.num_prompt_tokens

    def remove(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.is_over = True
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            elif sequence in self.running:  # else only its last token was awaited
                self._stop_running(sequence)

    # Before a step

    def plan(self) -> Plan:
        plan = Plan(encoder_budget=self.budgets.encoder_rows)
        self._being_scored.clear()
        if self.waiting:
            self._share_slots()
        num_preemptions = self.totals["preemptions"]
        # Each decode has its token set aside, and so have short prompts behind long ones. The rest goes in order.
        num_decodes = len(self.running) - len(self._running_prompts())
        budget = self.budgets.num_tokens - num_decodes
        set_aside = self._let_short_prompts_pass(budget // 2) if num_decodes < len(self.running) else {}
        budget -= sum(set_aside.values())
        is_awaited = bool(num_decodes or set_aside)
        for sequence in self.running:  # a preemption shortens the list behind this sequence
            if sequence.is_decoding:
                start = sequence.num_computed_tokens
                if start < sequence.num_reserved_tokens or self._reserve(sequence, start + 1):
                    if sequence.wants_logprobs:
                        plan.chunks.append(Chunk(sequence, start, start + 1, True, []))
                    else:
                        plan.decodes.append(sequence)
                continue
            own = set_aside.get(sequence, 0)
            budget += own
            # A span may have overdrawn the budget. What was set aside still runs, unless it could overdraw it again.
            least = 0 if sequence.request.prompt.spans else own
            budget -= self._advance(sequence, max(budget, least), is_awaited, plan)
        while budget > 0 and self.totals["preemptions"] == num_preemptions and self._admit_first():
            budget -= self._advance(self.running[-1], budget, is_awaited, plan)
        if not self.waiting:
            num_spent = self.budgets.num_tokens - budget
            add_drafts(plan, min(budget, self.budgets.speculative_rows - num_spent), self.kv_cache, self.proposer)
        self.kv_cache.finish_plan(plan)
        self.media.finish_plan(self.running)
        return plan

    def _running_prompts(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_decoding]

    def _share_slots(self) -> None:
        """Start whoever is next, if need be in the place of a sequence whose parent has at least two more running.

        This comes before any chunk is planned, since others may count on the blocks of a chunk once it is.
        """
        while first := self.waiting.first(self._num_running):
            prompts = self._running_prompts()
            if any(each.parent_id == first.parent_id for each in prompts):
                return  # another slot is of no use to it yet
            richest = max(self._num_running, key=self._num_running.__getitem__, default="")
            if self._num_running[richest] < self._num_running[first.parent_id] + 2:
                if not prompts:
                    self._admit(first)  # before any short prompt can pass it
                return
            if not self._admit(first):
                if first is self._deferred:
                    return
                self._preempt(next(each for each in reversed(self.running) if each.parent_id == richest))

    def _let_short_prompts_pass(self, num_tokens: int) -> dict[Sequence, int]:
        """Under a backlog, deal these tokens to the parents with at most half as far to go as one that is running."""
        if self.num_pending_tokens <= _BACKLOG_STEPS * self.budgets.num_tokens:
            return {}
        to_go: Counter[str] = Counter()
        prompts: dict[str, list[Sequence]] = {}
        for sequence in self._running_prompts():
            to_go[sequence.parent_id] += sequence.num_pending_tokens
            prompts.setdefault(sequence.parent_id, []).append(sequence)
        for parent_id in dict.fromkeys([*prompts, *islice(self.waiting.by_parent, _LOOK_AHEAD)]):
            if first := self.waiting.first_of(parent_id):  # its siblings are taken to be like it
                to_go[parent_id] += self.kv_cache.num_uncached_tokens(first) * len(self.waiting.by_parent[parent_id])
        longest = max(to_go[parent_id] for parent_id in prompts)
        set_aside = {}
        for parent_id in sorted(to_go, key=to_go.__getitem__):
            if not num_tokens or 2 * to_go[parent_id] > longest:
                break
            running = iter(prompts.get(parent_id, ()))
            while num_tokens and (short := next(running, None) or self._admit_one_of(parent_id)):
                set_aside[short] = min(num_tokens, short.num_pending_tokens * self._token_cost(short))
                num_tokens -= set_aside[short]
        return set_aside

    def _token_cost(self, sequence: Sequence) -> int:
        """Deep in a prompt, a full chunk would keep the others in its step waiting many times as long."""
        position = self.budgets.doubling_position
        return min(1 + sequence.num_computed_tokens // position, _MAX_TOKEN_COST) if position else 1

    def _admit_first(self) -> bool:
        first = self.waiting.first(self._num_running)
        return first is not None and self._admit(first)

    def _admit_one_of(self, parent_id: str) -> Sequence | None:
        first = self.waiting.first_of(parent_id)
        return first if first and self._admit(first) else None

    def _admit(self, sequence: Sequence) -> bool:
        self._deferred = None
        has_slot = len(self.running) < min(self.budgets.max_num_seqs, self.budgets.num_tokens)
        if not has_slot or sequence.is_awaiting_token or sequence.refused_at == self.kv_cache.num_releases:
            return False
        num_skipped = self.kv_cache.skip_cached(sequence)
        if self.kv_cache.should_wait(sequence):
            self.kv_cache.free(sequence)
            self._deferred = sequence
            return False
        prompts = self._running_prompts()
        if not self.kv_cache.can_hold([sequence, *prompts]):
            self.kv_cache.free(sequence)
            # Asking costs as much as its cached prefix is long, and among decodes only a release changes the answer.
            sequence.refused_at = None if prompts else self.kv_cache.num_releases
            return False
        self.kv_cache.admit(sequence)
        self._count_cached(sequence, num_skipped)
        for key in self.media.unread_keys(sequence):
            self.totals["encoder_hits" if key in self.media.encoder_cache else "encoder_misses"] += 1
        self.waiting.remove(sequence)
        self.waiting.end_turn(sequence.parent_id)
        self.running.append(sequence)
        self._num_running[sequence.parent_id] += 1
        return True

    def _advance(self, sequence: Sequence, budget: int, is_awaited: bool, plan: Plan) -> int:
        """Plan as many of a prompt's tokens as the budget, its media and the pool allow. Returns what they cost."""
        self._count_cached(sequence, self.kv_cache.skip_cached(sequence))
        if sequence.is_being_scored and self.kv_cache.scores.next_hash(sequence) in self._being_scored:
            return 0  # after this step, it can take both the blocks and their scores
        if self.kv_cache.should_wait(sequence):
            return 0
        cost = self._token_cost(sequence) if is_awaited else 1
        start = sequence.num_computed_tokens
        end = min(start + -(-budget // cost), len(sequence.token_ids))
        if sequence.request.prompt.media or sequence.request.prompt.spans:
            end = self.media.chunk_end(sequence, end, plan)
        if end <= start or not self._reserve(sequence, end):
            return 0
        self.kv_cache.publish_planned(sequence, end)
        if sequence.is_being_scored:
            size = self.kv_cache.block_size
            self._being_scored.update(sequence.block_hashes[sequence.first_wanted_slot // size : end // size])
        plan.chunks.append(Chunk(sequence, start, end, end == len(sequence.token_ids), []))
        return (end - start) * cost

    def _reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        """Get it the blocks, from the youngest sequences if need be. False if it has itself given way."""
        while not self.kv_cache.grow(sequence, num_tokens):
            youngest = self.running[-1]
            self._preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.was_preempted = True
        self.waiting.add(sequence, is_first=True)
        self.totals["preemptions"] += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.kv_cache.free(sequence)
        self._num_running[sequence.parent_id] -= 1
        if not self._num_running[sequence.parent_id]:
            del self._num_running[sequence.parent_id]

    def _count_cached(self, sequence: Sequence, num_skipped: int) -> None:
        if not sequence.was_preempted and not sequence.num_output_tokens:  # else it meets its own blocks again
            sequence.num_cached_tokens += num_skipped
            self.totals["cached_tokens"] += num_skipped

    # After a step

    def commit(self, plan: Plan, sampled: Sampled) -> list[NewTokens]:
        """Take in a step's results. A sequence for which there was no token to choose is added to `failed`."""
        news = []
        for sequence, token_id in zip(plan.decodes, sampled.token_ids, strict=True):
            if sequence.is_over:
                continue
            reason = sequence.append(token_id)
            if token_id == NO_TOKEN:
                self.failed.append(sequence)
            else:
                offset = len(sequence.token_ids) - sequence.num_prompt_tokens - 1
                news.append(NewTokens(sequence.request.request_id, offset, [token_id], None, reason))
        self.totals["output_tokens"] += len(news)
        if not plan.is_assumed_done:
            self._advance_decodes(plan.decodes)
        for chunk, result in zip(plan.chunks, sampled.results, strict=True):
            if not chunk.sequence.is_over and (new := self._commit_chunk(chunk, result, plan.is_assumed_done)):
                news.append(new)
        if not plan.is_assumed_done:
            self.kv_cache.finish_step()
        for request_id in [new.request_id for new in news if new.finish_reason]:
            self.remove(request_id)
        return news

    def assume_done(self, plan: Plan, sampled: list[Sequence]) -> None:
        """Go on as if a step that the device still runs had ended, so that the next can be planned meanwhile.

        The device is choosing a token for each of `sampled`, and NO_TOKEN stands for it until `commit`. If that token
        ends the answer, the next step has one row for nothing.
        """
        plan.is_assumed_done = True
        self._advance_decodes(plan.decodes)
        for chunk in plan.chunks:
            if not chunk.sequence.is_over:
                self._mark_computed(chunk, chunk.end)
        self.kv_cache.finish_step()
        for place, sequence in enumerate(sampled):
            sequence.awaited_place = place
            sequence.token_ids.append(NO_TOKEN)
        for sequence in [each for each in self.running if len(each.token_ids) >= each.max_num_tokens]:
            if sequence.is_decoding:  # else it is a prompt that wants no answer, and is not through yet
                self._stop_running(sequence)

    def _advance_decodes(self, decodes: list[Sequence]) -> None:
        size = self.kv_cache.block_size
        for sequence in decodes:
            sequence.num_computed_tokens += 1
            if not sequence.num_computed_tokens % size and not sequence.is_over:
                self.kv_cache.publish_computed(sequence)

    def _mark_computed(self, chunk: Chunk, end: int) -> None:
        sequence, size = chunk.sequence, self.kv_cache.block_size
        sequence.num_computed_tokens = end
        sequence.is_decoding = chunk.catches_up
        if end // size > chunk.start // size:
            self.kv_cache.publish_computed(sequence)

    def _commit_chunk(self, chunk: Chunk, result: ChunkResult, is_marked: bool) -> NewTokens | None:
        sequence = chunk.sequence
        if result.prompt_logprobs:
            self.kv_cache.add_scores(sequence, result.prompt_logprobs)
        count = 0
        reason: FinishReason | None = "length"  # of a prompt that wants no answer
        if chunk.draft:
            count, reason = accept_draft(chunk, result.token_ids)
            self.totals["drafts"] += 1
            self.totals["draft_tokens"] += len(chunk.draft)
            self.totals["accepted_draft_tokens"] += count - 1
        elif result.token_ids:
            count, reason = 1, sequence.append(result.token_ids[0])
        if not is_marked:
            self._mark_computed(chunk, chunk.end + max(count - 1, 0))
        if sequence.token_ids[-1] == NO_TOKEN:
            self.failed.append(sequence)
            return None
        if not chunk.catches_up:
            return None
        self.totals["output_tokens"] += count
        offset = chunk.end - sequence.num_prompt_tokens
        return NewTokens(
            sequence.request.request_id,
            offset,
            result.token_ids[:count],
            result.logprobs[:count] if sequence.wants_logprobs else None,
            reason,
            0 if offset else sequence.num_cached_tokens,
            None if offset else sequence.prompt_logprobs,
        )
