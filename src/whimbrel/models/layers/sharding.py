"""Cut a model's matrices among the ranks of tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.errors import StartupError


class ProcessGroup(Protocol):
    """The ranks that share one model. Every rank must make the same calls, through `Ops.call_host`."""

    rank: int
    size: int

    def all_reduce(self, x: Any) -> Any:
        """The sum of every rank's x, with the same bits on each."""

    def join(self, widths: Sequence[int], x: Any) -> Any:
        """Every rank's x side by side."""


@dataclass(frozen=True)
class Shard:
    """One rank's run of a layer's inputs or outputs. Its length is the width that this rank computes with."""

    start: int
    end: int
    total: int
    process_group: ProcessGroup | None = None  # who holds the rest

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def span(self) -> slice | np.ndarray:
        return slice(self.start, self.end)

    def times(self, size: int) -> "Shard":
        """From a shard of heads to the shard of their elements."""
        return replace(self, start=self.start * size, end=self.end * size, total=self.total * size)


@dataclass(frozen=True, eq=False)
class Selection(Shard):
    """Any outputs of a layer, in any order: for a module that holds several projections."""

    indices: np.ndarray = field(kw_only=True)

    @staticmethod
    def of(total: int, *parts: np.ndarray) -> "Selection":
        indices = np.concatenate(parts, axis=None)
        return Selection(0, len(indices), total, indices=indices)

    @staticmethod
    def side_by_side(*shards: Shard) -> "Selection":
        """Of a module that has the outputs of one projection after those of the other."""
        firsts = np.cumsum([0, *(shard.total for shard in shards)])
        parts = (firsts[index] + np.arange(shard.total)[shard.span] for index, shard in enumerate(shards))
        return Selection.of(int(firsts[-1]), *parts)

    @property
    def span(self) -> np.ndarray:
        return self.indices


def as_shard(width: int | Shard) -> Shard:
    return width if isinstance(width, Shard) else Shard(0, width, width)


def side_by_side(widths: Sequence[int | Shard]) -> list[Shard]:
    """Of projections that one module holds one after the other: each one's shard of that module's outputs."""
    shards = [as_shard(width) for width in widths]
    *firsts, total = accumulate((shard.total for shard in shards), initial=0)
    return [
        Shard(first + shard.start, first + shard.end, total, shard.process_group)
        for first, shard in zip(firsts, shards, strict=True)
    ]


def even_shards(total: int, process_group: ProcessGroup) -> list[Shard]:
    """One for each rank."""
    if total < process_group.size:
        raise StartupError(
            f"--tensor-parallel-size is {process_group.size}, but the model has a layer only {total} wide."
        )
    bounds = [total * rank // process_group.size for rank in range(process_group.size + 1)]
    return [Shard(bounds[rank], bounds[rank + 1], total, process_group) for rank in range(process_group.size)]


def head_shards(num_heads: int, num_kv_heads: int, head_dim: int, process_group: ProcessGroup) -> tuple[Shard, Shard]:
    """This rank's queries, and the keys that they read. Past one KV head a rank, neighbours hold the same one."""
    sizes = [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]
    if process_group.size not in sizes:
        raise StartupError(
            f"--tensor-parallel-size {process_group.size} does not divide the model's {num_heads} attention heads "
            f"and {num_kv_heads} KV heads evenly; use one of {', '.join(map(str, sizes))}."
        )
    first = num_kv_heads * process_group.rank // process_group.size
    end = first + max(num_kv_heads // process_group.size, 1)
    keys = Shard(first * head_dim, end * head_dim, num_kv_heads * head_dim, process_group)
    return even_shards(num_heads * head_dim, process_group)[process_group.rank], keys


def shard_matrix(matrix: Matrix, inputs: int | Shard, outputs: int | Shard) -> Matrix:
    columns, rows = as_shard(inputs), as_shard(outputs)
    own = matrix.runs_of_rows(rows.indices) if isinstance(rows, Selection) else matrix.rows(rows.start, rows.end)
    return own.columns(columns.start, columns.end)
