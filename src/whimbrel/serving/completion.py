"""The answers to one call, while they are being made."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from whimbrel.cluster.cluster import Generation
from whimbrel.core.request import FinishReason
from whimbrel.core.sampling import SamplingParams
from whimbrel.replies.choice import Choice, Delta, join
from whimbrel.serving.limits import Limits

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PreparedPrompt


@dataclass(frozen=True)
class Usage:
    num_prompt_tokens: int  # each prompt counts once, whatever n is
    num_cached_tokens: int
    num_output_tokens: int


class Completion:
    """Read it once, as `pieces` or `whole`, and `abort` it in a `finally`. Answers are in order of prompt."""

    def __init__(
        self, reply_id: str, prompts: Sequence["PreparedPrompt"], sampling: SamplingParams, limits: Limits
    ) -> None:
        self.id = reply_id
        self.prompts = prompts
        self.sampling = sampling
        self._limits = limits
        self._children: list[tuple[Generation, Choice]] = []
        # Seconds on the monotonic clock: of the call, and of each piece of each answer.
        self.started_at = time.monotonic()
        self.arrivals: list[list[float]] = []
        self.finish_reasons: list[FinishReason] = []  # of the answers that have ended

    def add(self, generation: Generation, answer: Choice) -> None:
        self._children.append((generation, answer))
        self.arrivals.append([])

    def prompt_of(self, index: int) -> "PreparedPrompt":
        return self.prompts[index // self.sampling.n]

    @property
    def worker_id(self) -> int | None:
        return self._children[0][0].worker_id

    @property
    def usage(self) -> Usage:
        answers = [answer for _, answer in self._children]
        return Usage(
            num_prompt_tokens=sum(len(prepared.prompt.token_ids) for prepared in self.prompts),
            num_cached_tokens=sum(answer.num_cached_tokens for answer in answers[:: self.sampling.n]),
            num_output_tokens=sum(answer.num_tokens for answer in answers),
        )

    @property
    def prompt_seconds(self) -> float:
        """Until the first token, the wait in the queue included."""
        return min((times[0] for times in self.arrivals if times), default=self.started_at) - self.started_at

    @property
    def output_seconds(self) -> float:
        """From the first token to the latest."""
        known = [times for times in self.arrivals if times]
        return max(times[-1] for times in known) - min(times[0] for times in known) if known else 0.0

    def pieces(self) -> AsyncGenerator[Delta, None]:
        """Each answer's pieces come in order; those of different answers interleave."""
        return self._read(*self._children[0]) if len(self._children) == 1 else self._interleave()

    async def whole(self) -> list[Delta]:
        by_answer: list[list[Delta]] = [[] for _ in self._children]
        num_logprobs = 0
        async with aclosing(self.pieces()) as pieces:
            async for piece in pieces:
                by_answer[piece.index].append(piece)
                if piece.logprobs:  # counted as they come, since most answers end long before max_tokens
                    num_logprobs += len(piece.logprobs) * (1 + (self.sampling.logprobs or 0))
                    self._limits.check_reply(num_logprobs, "logprobs")
        return [join(pieces) for pieces in by_answer]

    def abort(self) -> None:
        for generation, _ in self._children:
            generation.abort()

    async def _interleave(self) -> AsyncGenerator[Delta, None]:
        arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        async def forward(generation: Generation, answer: Choice) -> None:
            try:
                async for piece in self._read(generation, answer):
                    arrivals.put_nowait(piece)
            except Exception as error:
                arrivals.put_nowait(error)

        readers = [asyncio.create_task(forward(*child)) for child in self._children]
        num_unfinished = len(readers)
        try:
            while num_unfinished:
                arrival = await arrivals.get()
                if isinstance(arrival, Exception):
                    raise arrival
                num_unfinished -= arrival.finish_reason is not None
                yield arrival
        finally:
            for reader in readers:
                reader.cancel()

    async def _read(self, generation: Generation, answer: Choice) -> AsyncGenerator[Delta, None]:
        async for new in generation:
            piece = answer.read(new)
            self.arrivals[piece.index].append(time.monotonic())
            if piece.finish_reason:
                generation.abort()  # after a stop string, the worker would go on
                self.finish_reasons.append(piece.finish_reason)
                yield piece
                return
            yield piece
