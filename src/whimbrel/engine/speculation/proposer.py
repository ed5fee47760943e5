"""Guesses from a model: a small one with the same vocabulary, or the checkpoint's own MTP block."""

import math
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from whimbrel.engine.plan import Plan
from whimbrel.engine.sampling.sampler import plain_draw
from whimbrel.engine.sequence import Sequence
from whimbrel.engine.speculation.draft_runner import MAX_GUESSES, MAX_SEQUENCES, DraftContext, Feed
from whimbrel.engine.speculation.pacer import Pacer
from whimbrel.engine.speculation.sources import TokenSource, Unread

_CATCH_UP_TOKENS = 128  # in one pass, of each sequence
_WARM_UP_TOKENS = 13
_USUAL_UNREAD = MAX_GUESSES + 1  # what one step can add


@dataclass
class _Draft:
    sequence: Sequence
    context: DraftContext
    limit: int
    num_tokens: int  # of the sequence, before the step
    guesses: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    num_sent: int = 0  # the first guesses, which are worth a row. The pacer learns from a further one for nothing.
    chance: float = 1.0  # that all those are right

    @property
    def is_greedy(self) -> bool:
        return self.sequence.request.sampling.temperature == 0


class Proposer:
    def __init__(self, source: TokenSource, vocab_size: int) -> None:
        self.source, self.runner, self.pacer = source, source.runner, Pacer()
        self.num_guesses = 0  # that were sent into a step
        self.num_accepted = 0
        self._vocab_size = vocab_size
        self._drafts: list[_Draft] = []  # of the step under way
        self._catch_up_seconds = 0.0
        self._guessing_seconds = 0.0

    def takes(self, num_sequences: int) -> bool:
        """Whether it is likely to guess in a step of this many decodes."""
        return num_sequences <= MAX_SEQUENCES and self.pacer.may_guess(num_sequences, 0)

    def propose(self, limits: dict[Sequence, int], running: list[Sequence], num_rows: int) -> dict[Sequence, list[int]]:
        """For a step that decodes `running`, and has `num_rows` so far. `limits` are of those that want guesses."""
        started = perf_counter()
        unread = self._affordable(limits, running)
        if not unread:
            return {}
        contexts = [each.context for each in unread.values()]
        feeds, self._drafts = [], []
        for sequence, own in unread.items():
            self.runner.rewind(own.context, own.start)
            if self.runner.reserve(own.context, own.start + len(own.token_ids) + MAX_GUESSES, contexts):
                feeds.append(self._catch_up(own))
                limit = min(limits[sequence], MAX_GUESSES)
                self._drafts.append(_Draft(sequence, own.context, limit, len(sequence.token_ids)))
        self._catch_up_seconds = perf_counter() - started
        self._guess(feeds, num_rows, len(running))
        self._guessing_seconds = perf_counter() - started - self._catch_up_seconds
        return {draft.sequence: draft.guesses[: draft.num_sent] for draft in self._drafts}

    def finish_step(self, plan: Plan, seconds: float | None) -> None:
        """The plan has been committed. `seconds` is what all of the step took, if that is known."""
        drafts, self._drafts = self._drafts, []
        guessing_seconds, catch_up_seconds = self._guessing_seconds, self._catch_up_seconds
        self._guessing_seconds = self._catch_up_seconds = 0.0
        num_sent = {chunk.sequence: len(chunk.draft) for chunk in plan.chunks}
        for draft in drafts:
            self._learn(draft, num_sent.get(draft.sequence, 0))
        if seconds is None or not plan.num_sequences:
            return
        if any(chunk.start < chunk.sequence.num_prompt_tokens or chunk.end > chunk.start + 1 for chunk in plan.chunks):
            self.pacer.note_other_step(seconds)
            return
        num_rows = len(plan.decodes) + sum(chunk.num_rows for chunk in plan.chunks)
        # A step is timed first, so that a size that is new does not seem to have cost nothing.
        self.pacer.note_step(seconds - guessing_seconds - catch_up_seconds, num_rows, plan.num_sequences)
        if drafts:
            num_tokens = len(plan.decodes) + sum(len(each.sequence.token_ids) - each.end for each in plan.chunks)
            self.pacer.note_gain(guessing_seconds, num_rows, num_tokens, plan.num_sequences)

    def warm_up(self) -> None:
        """Record a pass and touch the weights, and then time a short prompt."""
        context, size = self.runner.contexts[0], min(_WARM_UP_TOKENS, self.runner.max_tokens)
        for _ in range(2):
            self.pacer = Pacer()
            self.runner.reserve(context, size, ())
            self._catch_up(Unread(context, 0, [0] * size, self.source.blank_hidden(size)))
            self.runner.rewind(context, 0)

    def _affordable(self, limits: dict[Sequence, int], running: list[Sequence]) -> dict[Sequence, Unread]:
        affordable, num_behind = {}, 0
        for sequence in limits:
            if own := self.source.unread(sequence, running):
                own_behind = max(len(own.token_ids) - _USUAL_UNREAD, 0)
                if self.pacer.may_guess(len(running), num_behind + own_behind):
                    affordable[sequence] = own
                    num_behind += own_behind
        return affordable

    def _catch_up(self, unread: Unread) -> Feed:
        """Read all but the last few tokens, which it gives back for the first pass."""
        context, token_ids = unread.context, unread.token_ids
        hidden = None if unread.hidden is None else np.stack(unread.hidden)
        last = len(token_ids) - 1 if len(token_ids) > _USUAL_UNREAD else 0
        for start in range(0, last, _CATCH_UP_TOKENS):
            span, started = slice(start, min(start + _CATCH_UP_TOKENS, last)), perf_counter()
            logits = self.runner.run([Feed(context, token_ids[span], None if hidden is None else hidden[span])])
            self.runner.ops.score(logits, [0], [0], 0)  # which waits for a device
            context.keep_last_state()
            self.pacer.note_catch_up(perf_counter() - started, len(token_ids[span]))
        return Feed(context, token_ids[last:], None if hidden is None else hidden[last:])

    def _guess(self, feeds: list[Feed], num_rows: int, num_sequences: int) -> None:
        """Pass after pass, while that pays. A guess is drawn with the random number that will draw the token."""
        ops, pacer, drafts = self.runner.ops, self.pacer, self._drafts
        while drafts:
            started, rows = perf_counter(), range(len(drafts))
            logits = self.runner.run(feeds)
            guesses = ops.sample(logits, rows, [plain_draw(each.sequence, len(each.guesses)) for each in drafts])
            logprobs = ops.score(logits, rows, [max(guess, 0) for guess in guesses], 0).chosen.tolist()
            hidden = None if feeds[0].hidden is None else ops.download(self.runner.executor.hidden)
            pacer.note_pass(perf_counter() - started)
            going_on, feeds = [], []
            for row, draft, guess, logprob in zip(rows, drafts, guesses, logprobs, strict=True):
                if not draft.guesses:
                    self.source.confirm(draft.context)
                if not 0 <= guess < self._vocab_size:
                    continue
                draft.guesses.append(guess)
                draft.probabilities.append(math.exp(logprob))
                draft.chance *= pacer.chance(draft.probabilities[-1], draft.is_greedy)
                if not pacer.is_worth_a_row(draft.chance, num_rows, num_sequences):
                    continue
                draft.num_sent += 1
                num_rows += 1
                if draft.num_sent < draft.limit and guess not in draft.sequence.stop_token_ids:
                    going_on.append(draft)
                    feeds.append(Feed(draft.context, [guess], None if hidden is None else hidden[row : row + 1]))
            is_worth_it = pacer.is_worth_a_pass([each.chance for each in going_on], num_rows, num_sequences)
            drafts = going_on if is_worth_it else []

    def _learn(self, draft: _Draft, num_sent: int) -> None:
        self.num_guesses += num_sent
        tokens = draft.sequence.token_ids[draft.num_tokens :]
        for place, (guess, token_id) in enumerate(zip(draft.guesses, tokens, strict=False)):
            self.pacer.note_guess(draft.probabilities[place], draft.is_greedy, guess == token_id)
            self.num_accepted += guess == token_id and place < num_sent
