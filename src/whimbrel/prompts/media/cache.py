"""Processed items by digest: the ones being made, and the most recently used."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from typing import TypeAlias

from whimbrel.prompts.processors.base import ProcessedItem

Items: TypeAlias = tuple[ProcessedItem, ...]
"""What one part comes to: one item, or one for each page or piece."""

Check: TypeAlias = Callable[[], None]
"""Long work calls this now and then, and it raises if the work is to end."""


_JobKey: TypeAlias = tuple[str, Hashable]


@dataclass
class _Job:
    future: Future[Items]
    num_waiters: int = 0


def count_bytes(items: Items) -> int:
    return sum(item.num_bytes for item in items)


class ItemCache:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._lock = threading.RLock()
        self._items: OrderedDict[str, Items] = OrderedDict()
        self._jobs: dict[_JobKey, _Job] = {}
        self.num_bytes = 0

    def find(self, digest: str) -> Items | None:
        with self._lock:
            if digest in self._items:
                self._items.move_to_end(digest)
            return self._items.get(digest)

    async def get(self, digest: str, origin: Hashable, make: Callable[[Check], Items], threads: Executor) -> Items:
        """Those who ask for one digest at once share one call of `make`, which ends at its next check if all leave.

        They would share its failure too. So they must also have one `origin`, which is all else that it can fail by.
        """
        key = digest, origin
        with self._lock:
            if items := self.find(digest):
                return items
            if key not in self._jobs:
                self._jobs[key] = _Job(threads.submit(self._make, key, make))
            job = self._jobs[key]
            job.num_waiters += 1
        result = asyncio.wrap_future(job.future)
        result.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to read it
        try:
            return await asyncio.shield(result)
        finally:
            with self._lock:
                job.num_waiters -= 1
                if job.num_waiters == 0 and job.future.cancel():
                    self._forget(key, job)

    def _make(self, key: _JobKey, make: Callable[[Check], Items]) -> Items:
        with self._lock:
            job = self._jobs[key]

        def check() -> None:
            with self._lock:
                if job.num_waiters == 0:
                    self._forget(key, job)  # at once, so that nobody joins what is about to fail
                    raise CancelledError

        try:
            items = make(check)
            self._keep(key[0], items)
            return items
        finally:
            self._forget(key, job)

    def _forget(self, key: _JobKey, job: _Job) -> None:
        with self._lock:
            if self._jobs.get(key) is job:
                del self._jobs[key]

    def _keep(self, digest: str, items: Items) -> None:
        with self._lock:
            if digest in self._items or count_bytes(items) > self._capacity_bytes:
                return
            self._items[digest] = items
            self.num_bytes += count_bytes(items)
            while self.num_bytes > self._capacity_bytes:
                _, oldest = self._items.popitem(last=False)
                self.num_bytes -= count_bytes(oldest)
