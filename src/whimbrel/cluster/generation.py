"""One request's answer as it arrives, whichever workers make it."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from whimbrel.core.events import PrefillProgress
from whimbrel.core.request import MediaTensors, NewTokens, Request


class Generation:
    """An async iterator of NewTokens, in order and without gaps or repeats. Raises WorkerError or RequestError."""

    def __init__(
        self, request: Request, tensors: Mapping[str, MediaTensors], on_abort: Callable[["Generation"], None]
    ) -> None:
        self.request = request
        self.tensors = tensors  # kept to the end: a preemption or another worker may need them again
        self.worker_id: int | None = None
        self.instruction_set: str | None = None  # of that worker
        self.num_lost_workers = 0
        self.num_fruitless_tries = 0  # the latest workers in a row that were lost before they gave it a token
        self.num_lone_losses = 0  # workers lost while it was the only suspect
        self.has_advanced = False  # on its present worker
        self._on_abort = on_abort
        self._token_ids = list(request.output_token_ids)
        self._pieces: deque[NewTokens] = deque()
        self._progress: PrefillProgress | None = None  # the latest
        self._arrival = asyncio.Event()
        self._is_over = False
        self._error: Exception | None = None

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> NewTokens:
        while not self._pieces:
            if self._error:
                raise self._error
            if self._is_over:
                raise StopAsyncIteration
            self._arrival.clear()
            await self._arrival.wait()
        return self._pieces.popleft()

    async def next_progress(self) -> PrefillProgress | None:
        """Wait until more of the prompt is computed. None once the answer has started, or is over."""
        known = self._progress
        while not (self._token_ids or self._pieces or self._is_over):
            if self._progress != known:
                return self._progress
            self._arrival.clear()
            await self._arrival.wait()
        return None

    def abort(self) -> None:
        """Free the work and end the iteration. Does nothing once the answer is over."""
        if not self._is_over:
            self._pieces.clear()
            self.end()
            self._on_abort(self)

    # The rest is for the cluster.

    def remainder(self) -> Request:
        """The request that makes another worker go on where the last one stopped."""
        return replace(self.request, output_token_ids=tuple(self._token_ids), is_watched=True)

    def deliver(self, piece: NewTokens) -> None:
        assert piece.offset == len(self._token_ids)
        self.has_advanced = True
        self._token_ids += piece.token_ids
        self._pieces.append(piece)
        self._arrival.set()

    def note_progress(self, progress: PrefillProgress) -> None:
        self._progress = progress
        self._arrival.set()

    def end(self, error: Exception | None = None) -> None:
        self._is_over, self._error, self.tensors = True, error, {}
        self._arrival.set()
