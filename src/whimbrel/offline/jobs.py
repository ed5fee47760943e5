"""The requests of one call of `LLM`, as a batch with a progress bar."""

import time
from collections.abc import Sequence

from tqdm import tqdm

from whimbrel.core.errors import RequestError
from whimbrel.offline.batch import run_jobs
from whimbrel.offline.outputs import RequestOutput, request_output
from whimbrel.serving.completion import Completion
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel


async def answer_requests(
    served: ServedModel, requests: Sequence[ChatRequest | TextRequest], show_progress: bool
) -> list[RequestOutput]:
    """Results in the order of `requests`. The first failure aborts the rest and is raised."""
    with tqdm(
        total=len(requests), desc="Generating", unit="prompt", dynamic_ncols=True, disable=not show_progress
    ) as bar:
        progress = _Progress(bar)
        is_several = len(requests) > 1
        jobs = [_Job(served, each, place if is_several else None, progress) for place, each in enumerate(requests)]
        await run_jobs(served, jobs, prepares_all=True)
    return [job.output for job in jobs]


class _Progress:
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._started = time.perf_counter()
        self._num_prompt_tokens = 0
        self._num_output_tokens = 0

    def count(self, output: RequestOutput) -> None:
        self._num_prompt_tokens += len(output.prompt_token_ids)
        self._num_output_tokens += sum(len(answer.token_ids) for answer in output.outputs)
        seconds = time.perf_counter() - self._started
        speeds = f"in {self._num_prompt_tokens / seconds:.0f} tok/s, out {self._num_output_tokens / seconds:.0f} tok/s"
        self._bar.set_postfix_str(speeds, refresh=False)
        self._bar.update()


class _Job:
    output: RequestOutput

    def __init__(
        self, served: ServedModel, request: ChatRequest | TextRequest, place: int | None, progress: _Progress
    ) -> None:
        self._served = served
        self._request = request
        self._place = place
        self._progress = progress

    def request(self) -> ChatRequest | TextRequest:
        return self._request

    async def read(self, completion: Completion) -> None:
        self.output = request_output(completion, await completion.whole(), self._served.vocabulary)

    def succeed(self) -> None:
        self._progress.count(self.output)

    def fail(self, error: Exception) -> None:
        if isinstance(error, RequestError) and self._place is not None:
            raise RequestError(f"Prompt {self._place}: {error}", error.param, error.status) from None
        raise error
