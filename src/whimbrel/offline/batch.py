"""Run a list of prompts of any length through a service, in bounded memory."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tqdm import tqdm

from whimbrel.core.errors import RequestError
from whimbrel.core.request import AdapterUse
from whimbrel.core.sampling import SamplingParams
from whimbrel.offline.outputs import RequestOutput, request_output
from whimbrel.serving.completion import Usage
from whimbrel.serving.service import Service

if TYPE_CHECKING:
    from whimbrel.prompts.builder import PreparedPrompt

MAX_MEDIA_BYTES = 512 * 2**20  # of processed media that waits for its answer; one prompt may go past it


@dataclass(frozen=True)
class Job:
    prepare: Callable[[], Awaitable["PreparedPrompt"]]
    sampling: SamplingParams
    cache_salt: str | None = None
    adapters: tuple[AdapterUse, ...] | None = None


async def run_jobs(service: Service, jobs: Sequence[Job], show_progress: bool) -> list[RequestOutput]:
    """Results in the order of `jobs`. The first failure aborts the rest and is raised."""
    with tqdm(total=len(jobs), desc="Generating", unit="prompt", dynamic_ncols=True, disable=not show_progress) as bar:
        try:
            return await _Batch(service, len(jobs), bar).run(jobs)
        except ExceptionGroup as failures:
            failure = failures.exceptions[0]
    raise failure


class _Batch:
    def __init__(self, service: Service, num_jobs: int, bar: tqdm) -> None:
        self._service = service
        self._num_jobs = num_jobs
        # Twice what the workers run, so that a free place is filled without a round trip.
        self._places = asyncio.Semaphore(2 * service.info.max_num_seqs * len(service.cluster.workers()))
        self._media_bytes = 0
        self._media_freed = asyncio.Event()
        self._bar = bar
        self._started = time.perf_counter()
        self._num_prompt_tokens = self._num_output_tokens = 0

    async def run(self, jobs: Sequence[Job]) -> list[RequestOutput]:
        """Preparing runs ahead of generating, so a bad prompt late in the list is found early."""
        answers = []
        async with asyncio.TaskGroup() as group:
            for place, job in enumerate(jobs):
                while self._media_bytes > MAX_MEDIA_BYTES:
                    self._media_freed.clear()
                    await self._media_freed.wait()
                with self._blaming(place):
                    prepared = await job.prepare()
                    self._service.info.check(prepared.prompt, job.sampling)
                    if job.sampling.structured_outputs:
                        job = replace(job, sampling=await self._service.with_grammar(job.sampling))
                self._media_bytes += media_bytes(prepared)
                answers.append(group.create_task(self._answer(place, job, prepared)))
        return [answer.result() for answer in answers]

    async def _answer(self, place: int, job: Job, prepared: "PreparedPrompt") -> RequestOutput:
        async with self._places:
            with self._blaming(place):
                reply = self._service.submit([prepared], job.sampling, cache_salt=job.cache_salt, adapters=job.adapters)
                try:
                    answers = await reply.whole()
                finally:
                    reply.abort()
        self._media_bytes -= media_bytes(prepared)
        self._media_freed.set()
        self._count(reply.usage)
        return request_output(reply, answers, self._service.vocabulary)

    def _count(self, usage: Usage) -> None:
        self._num_prompt_tokens += usage.num_prompt_tokens
        self._num_output_tokens += usage.num_output_tokens
        seconds = time.perf_counter() - self._started
        speeds = f"in {self._num_prompt_tokens / seconds:.0f} tok/s, out {self._num_output_tokens / seconds:.0f} tok/s"
        self._bar.set_postfix_str(speeds, refresh=False)
        self._bar.update()

    @contextmanager
    def _blaming(self, place: int) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if self._num_jobs == 1:
                raise
            raise RequestError(f"Prompt {place}: {error}", error.param, error.status) from None


def media_bytes(prepared: "PreparedPrompt") -> int:
    return sum(array.nbytes for tensors in prepared.tensors.values() for array in tensors.values())
