"""Collectives on a CPU: each rank writes its part to shared memory, and reads those of the others."""

import mmap
import os
import select
import time
from collections.abc import Sequence

import numpy as np

from whimbrel.engine.parallel.collectives import Channels, Collectives

_SLOT_FLOATS = 2**18  # a larger tensor takes several rounds
# Within a step the others are about to arrive, and waking from a blocked read takes longer than a small layer.
_SPIN_SECONDS = 200e-6


class SharedMemoryGroup(Collectives):
    """Rounds alternate between two slots a rank, so one barrier a round is enough.

    A rank that writes a slot again has passed the barrier in between, which the others reach only after reading it.
    """

    def __init__(self, rank: int, channels: Channels) -> None:
        super().__init__(rank, len(channels.pipes))
        num_bytes = 2 * self.size * _SLOT_FLOATS * 4
        os.ftruncate(channels.file, num_bytes)
        memory = mmap.mmap(channels.file, num_bytes)
        self._slots = np.frombuffer(memory, np.float32).reshape(2, self.size, _SLOT_FLOATS)
        self._num_rounds = 0
        self._inbox = channels.pipes[rank][0]
        self._outboxes = [write for owner, (_, write) in enumerate(channels.pipes) if owner != rank]
        self._poller = select.poll()
        self._poller.register(self._inbox, select.POLLIN)

    def connect(self) -> None:
        self._barrier()

    def all_reduce(self, x: np.ndarray) -> np.ndarray:
        self._check_in_step()
        own = x.ravel()
        total = np.empty_like(own)
        for start in range(0, len(own), _SLOT_FLOATS):
            span = slice(start, start + _SLOT_FLOATS)
            sums = total[span]
            first, second, *rest = self._exchange(own[span])[:, : len(sums)]
            np.add(first, second, out=sums)
            for part in rest:
                sums += part
        return total.reshape(x.shape)

    def join(self, widths: Sequence[int], x: np.ndarray) -> np.ndarray:
        self._check_in_step()
        own = x.ravel()
        parts = [np.empty((len(x), width), np.float32) for width in widths]
        for start in range(0, len(x) * max(widths), _SLOT_FLOATS):
            span = slice(start, start + _SLOT_FLOATS)
            for part, slot in zip(parts, self._exchange(own[span]), strict=True):
                target = part.reshape(-1)[span]
                target[:] = slot[: len(target)]
        return np.concatenate(parts, axis=1)

    def _exchange(self, own: np.ndarray) -> np.ndarray:
        """[ranks, _SLOT_FLOATS], valid until the next round."""
        assert own.dtype == np.float32
        slots = self._slots[self._num_rounds % 2]
        self._num_rounds += 1
        slots[self.rank, : len(own)] = own
        self._barrier()
        return slots

    def _barrier(self) -> None:
        """Send a byte to each other rank, and wait for as many. The system calls also order the shared memory.

        It does not matter whose bytes come: one of the next round shows that its sender saw every rank arrive.
        """
        for outbox in self._outboxes:
            os.write(outbox, b".")
        num_missing = len(self._outboxes)
        deadline = time.perf_counter() + _SPIN_SECONDS
        while num_missing:
            while not self._poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
            if not (arrived := os.read(self._inbox, num_missing)):
                raise BrokenPipeError("The other ranks have ended.")
            num_missing -= len(arrived)
