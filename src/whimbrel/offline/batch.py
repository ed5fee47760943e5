"""Run any number of requests through a model, in bounded memory. `LLM` and `whimbrel run-batch` share this."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from whimbrel.serving.completion import Completion
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import PreparedRequest, ServedModel

MAX_MEDIA_BYTES = 512 * 2**20  # of processed media that waits for its answer; one prompt may go past it


class Job(Protocol):
    def request(self) -> ChatRequest | TextRequest: ...

    async def read(self, completion: Completion) -> None: ...

    def succeed(self) -> None:
        """Once `read` has returned."""

    def fail(self, error: Exception) -> None:
        """Of `request`, the model or `read`. An error that this or `succeed` raises ends the whole batch."""


async def run_jobs(served: ServedModel, jobs: Iterable[Job], *, prepares_all: bool) -> None:
    """With `prepares_all`, preparing runs as far ahead as media allows, so a late bad job is found early."""
    try:
        return await _Batch(served, prepares_all).run(jobs)
    except ExceptionGroup as failures:
        failure = failures.exceptions[0]
    raise failure


class _Batch:
    def __init__(self, served: ServedModel, prepares_all: bool) -> None:
        self._served = served
        num_places = 2 * served.num_slots  # so that a free slot is filled without a round trip
        self._places = asyncio.Semaphore(num_places)
        self._max_prepared = float("inf") if prepares_all else num_places
        self._num_prepared = 0  # and not yet answered
        self._num_media_bytes = 0
        self._job_ended = asyncio.Event()

    async def run(self, jobs: Iterable[Job]) -> None:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                while self._num_prepared >= self._max_prepared or self._num_media_bytes > MAX_MEDIA_BYTES:
                    self._job_ended.clear()
                    await self._job_ended.wait()
                try:
                    prepared = await self._served.prepare(job.request())
                except Exception as error:
                    job.fail(error)
                    continue
                self._num_prepared += 1
                self._num_media_bytes += prepared.num_media_bytes
                group.create_task(self._run_job(job, prepared))

    async def _run_job(self, job: Job, prepared: PreparedRequest) -> None:
        try:
            async with self._places:
                await self._answer(job, prepared)
        except Exception as error:
            job.fail(error)
        else:
            job.succeed()
        self._num_prepared -= 1
        self._num_media_bytes -= prepared.num_media_bytes
        self._job_ended.set()

    async def _answer(self, job: Job, prepared: PreparedRequest) -> None:
        completion = self._served.submit(prepared)
        try:
            await job.read(completion)
        finally:
            completion.abort()
