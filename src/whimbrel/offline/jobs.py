"""The requests of one call of `LLM`, as a batch with a progress bar."""

import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tqdm import tqdm

from whimbrel.core.errors import RequestError
from whimbrel.offline.batch import run_jobs
from whimbrel.offline.outputs import RequestOutput, request_output
from whimbrel.serving.completion import Completion
from whimbrel.serving.requests import ChatRequest, TextRequest
from whimbrel.serving.served_model import ServedModel

Item: TypeAlias = ChatRequest | TextRequest | RequestError  # the error, if no request could be made of it
Result: TypeAlias = tuple[int, RequestOutput | Exception]  # with its place among the items


async def answer_items(
    served: ServedModel,
    items: Sequence[Item],
    deliver: Callable[[Result], None],
    *,
    show_progress: bool,
    return_exceptions: bool,
) -> None:
    """Deliver each result as it finishes. Unless failures are results too, the first aborts the rest and is raised."""
    with tqdm(total=len(items), desc="Generating", unit="prompt", dynamic_ncols=True, disable=not show_progress) as bar:
        progress = _Progress(bar)

        def finish(place: int, outcome: RequestOutput | Exception) -> None:
            if isinstance(outcome, RequestError) and len(items) > 1:
                outcome = RequestError(f"Prompt {place}: {outcome}", outcome.param, outcome.status)
            if isinstance(outcome, Exception) and not return_exceptions:
                raise outcome from None
            progress.count(outcome)
            deliver((place, outcome))

        jobs = (_Job(served, item, place, finish) for place, item in enumerate(items))
        await run_jobs(served, jobs, prepares_all=not return_exceptions)


class _Progress:
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._started = time.perf_counter()
        self._num_prompt_tokens = 0
        self._num_output_tokens = 0
        self._num_failed = 0

    def count(self, outcome: RequestOutput | Exception) -> None:
        if isinstance(outcome, Exception):
            self._num_failed += 1
        else:
            self._num_prompt_tokens += len(outcome.prompt_token_ids)
            self._num_output_tokens += sum(len(answer.token_ids) for answer in outcome.outputs)
        seconds = time.perf_counter() - self._started
        speeds = f"in {self._num_prompt_tokens / seconds:.0f} tok/s, out {self._num_output_tokens / seconds:.0f} tok/s"
        failures = f", {self._num_failed} failed" if self._num_failed else ""
        self._bar.set_postfix_str(speeds + failures, refresh=False)
        self._bar.update()


class _Job:
    _output: RequestOutput

    def __init__(
        self, served: ServedModel, item: Item, place: int, finish: Callable[[int, RequestOutput | Exception], None]
    ) -> None:
        self._served = served
        self._item = item
        self._place = place
        self._finish = finish

    def request(self) -> ChatRequest | TextRequest:
        if isinstance(self._item, RequestError):
            raise self._item
        return self._item

    async def read(self, completion: Completion) -> None:
        self._output = request_output(completion, await completion.whole(), self._served.vocabulary)

    def succeed(self) -> None:
        self._finish(self._place, self._output)

    def fail(self, error: Exception) -> None:
        self._finish(self._place, error)
