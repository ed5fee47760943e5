"""Workers for callers that are not asynchronous."""

import asyncio
import copy
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import WhimbrelError, WorkerError

if TYPE_CHECKING:
    from whimbrel.serving.served_model import ServedModel

T = TypeVar("T")


class Runtime:
    """A cluster, on an event loop and thread of its own.

    So the workers are looked after while the caller waits for its user, and the caller's thread may run a loop, as a
    notebook's does. Nothing here refers to the caller, which can therefore close this from its finalizer.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._served: ServedModel | None = None
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._live, name="whimbrel-loop", daemon=True)
        self._thread.start()

    @property
    def served(self) -> "ServedModel":
        if self._pid != os.getpid():
            raise WorkerError("This LLM belongs to the process that made it; make another after the fork.")
        if self._served is None:
            raise WorkerError("This LLM has been closed; make another.")
        return self._served

    def start(self, starting: Coroutine[Any, Any, "ServedModel"]) -> None:
        self._served = self.run(starting)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return _result_of(future)
        finally:
            self._give_up(future)

    def stream(self, work: Callable[[Callable[[T], None]], Coroutine[Any, Any, None]]) -> Iterator[T]:
        """What `work` hands to its argument, as it comes. The work runs ahead, and ends if the iterator is closed."""
        delivered: SimpleQueue[T | None] = SimpleQueue()
        future = asyncio.run_coroutine_threadsafe(work(delivered.put), self._loop)
        future.add_done_callback(lambda _: delivered.put(None))
        try:
            while (item := delivered.get()) is not None:
                yield item
            _result_of(future)
        finally:
            self._give_up(future)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        served, self._served = self._served, None
        self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the collector may run on any thread
            self._thread.join()
        if served:
            served.prompts.close()

    def _give_up(self, future: Future[Any]) -> None:
        """After Ctrl-C or a `break`. Once the loop has had a turn, the work does no more."""
        if not future.done() and future.cancel() and threading.current_thread() is not self._thread:
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()

    def _live(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            await self.cluster.close()
            calls = asyncio.all_tasks() - {asyncio.current_task()}
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

        # Not asyncio.run, whose clean-up starts a thread, which Python forbids while the program exits.
        with closing(self._loop):
            self._loop.run_until_complete(until_closed())


def _result_of(future: Future[T]) -> T:
    if future.cancelled():
        raise WorkerError("This LLM has been closed; make another.")
    if isinstance(error := future.exception(), WhimbrelError):
        # The original is part of reference cycles, which would keep the caller's LLM alive past its `del`.
        raise copy.copy(error)
    return future.result()
