"""The answers to one request, while they are being made."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from whimbrel.cluster.cluster import Generation
from whimbrel.core.events import PrefillProgress
from whimbrel.core.request import FinishReason, NewTokens
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.prepared import PreparedPrompt, Truncation
from whimbrel.replies.choice import Choice
from whimbrel.serving.events import Answer, EventWriter, Update
from whimbrel.serving.limits import Limits


@dataclass(frozen=True)
class Usage:
    num_prompt_tokens: int  # each prompt counts once, whatever n is
    num_cached_tokens: int
    num_output_tokens: int


class Completion:
    """Read it once, as `updates` or `whole`, and `abort` it in a `finally`. Answers are in order of prompt."""

    def __init__(
        self,
        request_id: str,
        prompts: Sequence[PreparedPrompt],
        sampling: SamplingParams,
        limits: Limits,
        has_parts: bool = False,
    ) -> None:
        self.id = request_id
        self.model_name: str | None = None  # under which the metrics count it
        self.prompts = prompts
        self.sampling = sampling
        self._limits = limits
        self._has_parts = has_parts
        self._children: list[tuple[Generation, Choice]] = []
        # Seconds on the monotonic clock: of the request, and of each arrival of each answer's tokens.
        self.started_at = time.monotonic()
        self.arrivals: list[list[float]] = []
        self.finish_reasons: list[FinishReason] = []  # of the answers that have ended

    def add(self, generation: Generation, choice: Choice) -> None:
        self._children.append((generation, choice))
        self.arrivals.append([])

    def prompt_of(self, index: int) -> PreparedPrompt:
        return self.prompts[index // self.sampling.n]

    @property
    def num_answers(self) -> int:
        return len(self.prompts) * self.sampling.n

    @property
    def worker_id(self) -> int | None:
        return self._children[0][0].worker_id

    @property
    def usage(self) -> Usage:
        """So far. The cached tokens are known from the first update on."""
        choices = [choice for _, choice in self._children]
        return Usage(
            num_prompt_tokens=sum(len(prepared.prompt.token_ids) for prepared in self.prompts),
            num_cached_tokens=sum(choice.num_cached_tokens for choice in choices[:: self.sampling.n]),
            num_output_tokens=sum(choice.num_tokens for choice in choices),
        )

    @property
    def truncation(self) -> Truncation | None:
        """Of all its prompts together."""
        cuts = [prepared.truncation for prepared in self.prompts if prepared.truncation]
        if not cuts:
            return None
        counts = [cut.tokens for cut in cuts if cut.tokens is not None]
        return Truncation(sum(cut.messages for cut in cuts), sum(counts) if len(counts) == len(cuts) else None)

    @property
    def prompt_seconds(self) -> float:
        """Until the first token, the wait in the queue included."""
        return min((times[0] for times in self.arrivals if times), default=self.started_at) - self.started_at

    @property
    def output_seconds(self) -> float:
        """From the first token to the latest."""
        known = [times for times in self.arrivals if times]
        return max(times[-1] for times in known) - min(times[0] for times in known) if known else 0.0

    async def prefill(self) -> AsyncGenerator[PrefillProgress, None]:
        """How far the first prompt has come, until its answer starts. Read it before `updates`, or not at all."""
        generation = self._children[0][0]
        while progress := await generation.next_progress():
            yield progress

    def updates(self) -> AsyncGenerator[Update, None]:
        """Each answer's updates come in order; those of different answers interleave."""
        return self._read(0) if len(self._children) == 1 else self._interleave()

    async def whole(self) -> list[Answer]:
        by_answer: list[list[Update]] = [[] for _ in self._children]
        num_logprobs = 0
        async with aclosing(self.updates()) as updates:
            async for update in updates:
                by_answer[update.index].append(update)
                if update.logprobs:  # counted as they come, since most answers end long before max_tokens
                    num_logprobs += len(update.logprobs) * (1 + (self.sampling.logprobs or 0))
                    self._limits.check_reply(num_logprobs, "logprobs")
        return [Answer.of(updates) for updates in by_answer]

    def abort(self) -> None:
        for generation, _ in self._children:
            generation.abort()

    async def _interleave(self) -> AsyncGenerator[Update, None]:
        arrivals: asyncio.Queue[Update | Exception] = asyncio.Queue()

        async def forward(index: int) -> None:
            try:
                async for update in self._read(index):
                    arrivals.put_nowait(update)
            except Exception as error:
                arrivals.put_nowait(error)

        readers = [asyncio.create_task(forward(index)) for index in range(len(self._children))]
        num_unfinished = len(readers)
        try:
            while num_unfinished:
                arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                num_unfinished -= arrival.finish is not None
                yield arrival
        finally:
            for reader in readers:
                reader.cancel()

    async def _read(self, index: int) -> AsyncGenerator[Update, None]:
        generation, choice = self._children[index]
        writer = EventWriter(f"call_{self.id[:20]}_{index}")
        async for arrived in generation:
            self.arrivals[index].append(time.monotonic())
            for new in _one_by_one(arrived) if self._has_parts else (arrived,):
                delta = choice.read(new)
                if delta.finish_reason:
                    generation.abort()  # after a stop string, the worker would go on
                    self.finish_reasons.append(delta.finish_reason)
                yield writer.write(delta)
                if delta.finish_reason:
                    return


def _one_by_one(new: NewTokens) -> Iterator[NewTokens]:
    """So that thinking, text and calls stay in the order in which they were written."""
    last = max(len(new.token_ids) - 1, 0)
    for place in range(last + 1):
        yield NewTokens(
            request_id=new.request_id,
            offset=new.offset + place,
            token_ids=new.token_ids[place : place + 1],
            logprobs=new.logprobs and new.logprobs[place : place + 1],
            finish_reason=new.finish_reason if place == last else None,
            num_cached_tokens=new.num_cached_tokens,
            prompt_logprobs=new.prompt_logprobs if place == 0 else None,
        )
