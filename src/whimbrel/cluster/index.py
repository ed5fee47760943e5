"""Which workers hold which blocks."""

from collections.abc import Hashable, Iterable

import numpy as np


class BlockIndex:
    """A key, such as a block's hash, stands for a whole prefix, so one flat table does the work of a radix tree.

    A key's holders are the bits of one integer. A look-up thus costs one AND a block of the prompt, whatever the
    number of blocks indexed, and next to nothing more for a thousand workers than for eight.
    """

    def __init__(self, num_workers: int) -> None:
        self._holders: dict[Hashable, int] = {}
        self._held: list[set[Hashable]] = [set() for _ in range(num_workers)]

    def __len__(self) -> int:
        return len(self._holders)

    def holds(self, worker_id: int, key: Hashable) -> bool:
        return key in self._held[worker_id]

    def add(self, worker_id: int, key: Hashable) -> None:
        self._held[worker_id].add(key)
        self._holders[key] = self._holders.get(key, 0) | 1 << worker_id

    def remove(self, worker_id: int, key: Hashable) -> None:
        if key in self._held[worker_id]:
            self._held[worker_id].remove(key)
            if others := self._holders.pop(key) ^ 1 << worker_id:
                self._holders[key] = others

    def clear(self, worker_id: int) -> None:
        for key in list(self._held[worker_id]):
            self.remove(worker_id, key)

    def prefix_lengths(self, keys: Iterable[Hashable]) -> np.ndarray:
        """[workers]: how many of the keys each holds, from the first and without a gap."""
        runs: dict[int, int] = {}  # blocks for which just these workers still match
        matching = -1
        for key in keys:
            if not (matching := matching & self._holders.get(key, 0)):
                break
            runs[matching] = runs.get(matching, 0) + 1
        num_workers = len(self._held)
        width = (num_workers + 7) // 8
        packed = np.frombuffer(b"".join(mask.to_bytes(width, "little") for mask in runs), np.uint8)
        bits = np.unpackbits(packed.reshape(-1, width), axis=1, count=num_workers, bitorder="little")
        return (bits * np.array([*runs.values()], np.int32)[:, None]).sum(axis=0, dtype=np.int32)
