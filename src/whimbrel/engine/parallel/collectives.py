"""What the ranks of one machine exchange their partial results through."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Channels(Struct, frozen=True):
    """Descriptors that rank 0 opens and the others inherit. None has a name, so a kill leaves nothing behind."""

    file: int  # shared memory on a CPU; torch.distributed's store otherwise
    pipes: list[tuple[int, int]]  # by rank: the end that it reads, and the end that the others write

    @classmethod
    def open(cls, size: int) -> "Channels":
        return cls(_nameless_file(), [os.pipe() for _ in range(size)])

    def used_by(self, rank: int) -> list[int]:
        """A rank holds no other end, so that it finds a pipe closed once the ranks at its far end are gone."""
        return [self.file, *(read if owner == rank else write for owner, (read, write) in enumerate(self.pipes))]

    def close_all_but(self, rank: int) -> None:
        for owner, (read, write) in enumerate(self.pipes):
            os.close(write if owner == rank else read)


class Collectives(ABC):
    """A `ProcessGroup`. Sums are in rank order: an all-reduce that chose its order would tie bits to the batch."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.is_in_step = False  # whether the other ranks are running what this one runs

    @abstractmethod
    def connect(self) -> None:
        """Returns once every rank has connected."""

    @abstractmethod
    def all_reduce(self, x: Any) -> Any: ...

    @abstractmethod
    def join(self, widths: Sequence[int], x: Any) -> Any: ...

    def _check_in_step(self) -> None:
        if not self.is_in_step:
            raise RuntimeError("A sharded layer ran on one rank alone; a tower's layers must come from `for_tower()`.")


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("whimbrel-ranks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
