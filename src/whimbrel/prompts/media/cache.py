"""Processed items by digest: the ones being made, and the most recently used."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from whimbrel.prompts.processors.base import ProcessedItem


@dataclass
class _Job:
    future: Future[ProcessedItem]
    num_waiters: int = 0


class ItemCache:
    def __init__(self, capacity_bytes: int, threads: Executor) -> None:
        self._capacity_bytes = capacity_bytes
        self._threads = threads
        self._lock = threading.Lock()
        self._items: OrderedDict[str, ProcessedItem] = OrderedDict()
        self._jobs: dict[str, _Job] = {}
        self.num_bytes = 0

    async def get(self, digest: str, make: Callable[[], ProcessedItem]) -> ProcessedItem:
        """Those who ask for one item at once share one call of `make`; it never starts if all leave first."""
        with self._lock:
            if digest in self._items:
                self._items.move_to_end(digest)
                return self._items[digest]
            if digest not in self._jobs:
                self._jobs[digest] = _Job(self._threads.submit(self._make, digest, make))
            job = self._jobs[digest]
            job.num_waiters += 1
        result = asyncio.wrap_future(job.future)
        result.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to read it
        try:
            return await asyncio.shield(result)
        finally:
            with self._lock:
                job.num_waiters -= 1
                if job.num_waiters == 0 and job.future.cancel():
                    del self._jobs[digest]

    def _make(self, digest: str, make: Callable[[], ProcessedItem]) -> ProcessedItem:
        item = None
        try:
            item = make()
            return item
        finally:
            with self._lock:
                del self._jobs[digest]
                if item is not None and _size(item) <= self._capacity_bytes:
                    self._items[digest] = item
                    self.num_bytes += _size(item)
                    while self.num_bytes > self._capacity_bytes:
                        self.num_bytes -= _size(self._items.popitem(last=False)[1])


def _size(item: ProcessedItem) -> int:
    return sum(tensor.nbytes for tensor in item.tensors.values()) + 36 * len(item.token_ids)  # a list slot and an int
