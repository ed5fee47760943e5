"""Which workers hold which blocks."""

from collections.abc import Hashable, Iterable

import numpy as np


class BlockIndex:
    """A name stands for a whole prefix, so one flat table does the work of a radix tree.

    A name's holders are the bits of one integer. A look-up thus costs one AND a block of the prompt, whatever the
    number of blocks indexed, and next to nothing more for a thousand workers than for eight.
    """

    def __init__(self, num_workers: int) -> None:
        self._holders: dict[Hashable, int] = {}
        self._held: list[set[Hashable]] = [set() for _ in range(num_workers)]

    def __len__(self) -> int:
        return len(self._holders)

    def holds(self, worker_id: int, name: Hashable) -> bool:
        return name in self._held[worker_id]

    def add(self, worker_id: int, name: Hashable) -> None:
        self._held[worker_id].add(name)
        self._holders[name] = self._holders.get(name, 0) | 1 << worker_id

    def remove(self, worker_id: int, name: Hashable) -> None:
        if name in self._held[worker_id]:
            self._held[worker_id].remove(name)
            if others := self._holders.pop(name) ^ 1 << worker_id:
                self._holders[name] = others

    def clear(self, worker_id: int) -> None:
        for name in list(self._held[worker_id]):
            self.remove(worker_id, name)

    def prefix_lengths(self, names: Iterable[Hashable]) -> np.ndarray:
        """[workers]: how many of the names each holds, from the first and without a gap."""
        runs: dict[int, int] = {}  # blocks for which just these workers still match
        matching = -1
        for name in names:
            if not (matching := matching & self._holders.get(name, 0)):
                break
            runs[matching] = runs.get(matching, 0) + 1
        num_workers = len(self._held)
        width = (num_workers + 7) // 8
        packed = np.frombuffer(b"".join(mask.to_bytes(width, "little") for mask in runs), np.uint8)
        bits = np.unpackbits(packed.reshape(-1, width), axis=1, count=num_workers, bitorder="little")
        return (bits * np.array([*runs.values()], np.int32)[:, None]).sum(axis=0, dtype=np.int32)
