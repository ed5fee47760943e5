"""Processed items by digest: the ones being made, and the most recently used."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from typing import TypeAlias

from whimbrel.prompts.processors.base import ProcessedItem

Check: TypeAlias = Callable[[], None]
"""Long work calls this now and then, and it raises if the work is to end."""


@dataclass
class _Job:
    future: Future[ProcessedItem]
    num_waiters: int = 0


class ItemCache:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._lock = threading.RLock()
        self._items: OrderedDict[str, ProcessedItem] = OrderedDict()
        self._jobs: dict[str, _Job] = {}
        self.num_bytes = 0

    def find(self, digest: str) -> ProcessedItem | None:
        with self._lock:
            if digest in self._items:
                self._items.move_to_end(digest)
            return self._items.get(digest)

    async def get(self, digest: str, make: Callable[[Check], ProcessedItem], threads: Executor) -> ProcessedItem:
        """Those who ask for one item at once share one call of `make`, which ends at its next check if all leave."""
        with self._lock:
            if item := self.find(digest):
                return item
            if digest not in self._jobs:
                self._jobs[digest] = _Job(threads.submit(self._make, digest, make))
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

    def _make(self, digest: str, make: Callable[[Check], ProcessedItem]) -> ProcessedItem:
        with self._lock:
            job = self._jobs[digest]

        def check() -> None:
            with self._lock:
                if job.num_waiters == 0:
                    del self._jobs[digest]  # at once, so that nobody joins what is about to fail
                    raise CancelledError

        item = None
        try:
            item = make(check)
            return item
        finally:
            with self._lock:
                if self._jobs.get(digest) is job:
                    del self._jobs[digest]
                if item is not None and item.num_bytes <= self._capacity_bytes:
                    self._items[digest] = item
                    self.num_bytes += item.num_bytes
                    while self.num_bytes > self._capacity_bytes:
                        self.num_bytes -= self._items.popitem(last=False)[1].num_bytes
