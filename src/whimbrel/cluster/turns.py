"""Workers of different models take turns on the cores that they share.

A thread pool spins between its jobs, so two pools on the same cores slow each other by far more than half.

A turn is a lock on a range of bytes in a file that all workers inherit. The range stands for the worker's share of
the cores, so the workers of one model do not wait for each other. The system drops the locks of a process that dies.
"""

import fcntl
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

_NUM_SHARES = 2**20
# A pool spins for a millisecond after its last job, and the next one finds the processor's caches cold.
_SHORTEST_TURN_SECONDS = 0.04
_LONGEST_TURN_SECONDS = 0.25


class TurnShare(NamedTuple):
    file_descriptor: int
    worker_id: int
    num_workers: int


class Turn:
    """Used from the thread that steps, which must go on answering its front end while it waits."""

    def __init__(self, share: TurnShare) -> None:
        self.wake_descriptor, self._wake = os.pipe()  # readable once a turn that was waited for has come
        self._file = share.file_descriptor
        self._start = _NUM_SHARES * share.worker_id // share.num_workers
        self._length = _NUM_SHARES * (share.worker_id + 1) // share.num_workers - self._start
        self._waiter = ThreadPoolExecutor(1, "whimbrel-turn")
        self._waiting: Future[None] | None = None
        self._asked_at = 0.0
        self._ends_at: float | None = None  # None unless this worker has the turn

    @property
    def is_awaited(self) -> bool:
        return self._waiting is not None

    def take(self) -> bool:
        """Whether the worker may step now. If not, it is in line, and should ask again when it is woken."""
        now = time.monotonic()
        if self._ends_at is not None and now < self._ends_at:
            return True
        if self._waiting is None:
            self.give_up()
            self._asked_at = now
            if not self._lock_at_once():
                self._waiting = self._waiter.submit(self._lock)
                self._waiting.add_done_callback(lambda _: os.write(self._wake, b"!"))
                return False
        elif not self._finish_waiting():
            return False
        # Behind a model whose steps are long, one whose steps are short gets a longer turn.
        seconds = min(max((now - self._asked_at) / 2, _SHORTEST_TURN_SECONDS), _LONGEST_TURN_SECONDS)
        self._ends_at = now + seconds
        return True

    def give_up(self) -> None:
        """The worker has nothing to do. If `is_awaited` still holds, it must call this again when it is woken."""
        if self._ends_at is not None or self._finish_waiting():
            self._ends_at = None
            self._set(fcntl.LOCK_UN)

    def _finish_waiting(self) -> bool:
        if self._waiting is None or not self._waiting.done():
            return False
        waiting, self._waiting = self._waiting, None
        os.read(self.wake_descriptor, 1)
        waiting.result()
        return True

    def _lock(self, flags: int = fcntl.LOCK_EX) -> None:
        """The next in line holds a second lock, or the worker whose turn has ended would win it again."""
        self._set(flags, offset=_NUM_SHARES)
        try:
            self._set(flags)
        finally:
            self._set(fcntl.LOCK_UN, offset=_NUM_SHARES)

    def _lock_at_once(self) -> bool:
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _set(self, flags: int, offset: int = 0) -> None:
        fcntl.lockf(self._file, flags, self._length, offset + self._start)
