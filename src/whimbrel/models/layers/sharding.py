"""Cut a model's matrices among the ranks of tensor parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from whimbrel.core.errors import StartupError
from whimbrel.ops.interface import Matrix


class Peers(Protocol):
    """The ranks that share one model. Every rank must make the same calls, through `Ops.call_host`."""

    rank: int
    size: int

    def add_up(self, x: Any) -> Any:
        """The sum of every rank's x, with the same bits on each."""

    def join(self, widths: Sequence[int], x: Any) -> Any:
        """Every rank's x side by side."""


@dataclass(frozen=True)
class Share:
    """One rank's run of a layer's inputs or outputs. Its length is the width that this rank computes with."""

    start: int
    end: int
    total: int
    peers: Peers | None = None  # who holds the rest

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.end)


def as_share(width: int | Share) -> Share:
    return width if isinstance(width, Share) else Share(0, width, width)


def even_shares(total: int, peers: Peers) -> list[Share]:
    """One for each rank."""
    if total < peers.size:
        raise StartupError(f"--tensor-parallel-size is {peers.size}, but the model has a layer only {total} wide.")
    bounds = [total * rank // peers.size for rank in range(peers.size + 1)]
    return [Share(bounds[rank], bounds[rank + 1], total, peers) for rank in range(peers.size)]


def head_shares(num_heads: int, num_kv_heads: int, head_dim: int, peers: Peers) -> tuple[Share, Share]:
    """This rank's queries, and the keys that they read. Past one KV head a rank, neighbours hold the same one."""
    sizes = [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]
    if peers.size not in sizes:
        raise StartupError(
            f"--tensor-parallel-size {peers.size} does not divide the model's {num_heads} attention heads "
            f"and {num_kv_heads} KV heads evenly; use one of {', '.join(map(str, sizes))}."
        )
    first = num_kv_heads * peers.rank // peers.size
    end = first + max(num_kv_heads // peers.size, 1)
    keys = Share(first * head_dim, end * head_dim, num_kv_heads * head_dim, peers)
    return even_shares(num_heads * head_dim, peers)[peers.rank], keys


def cut(matrix: Matrix, inputs: int | Share, outputs: int | Share) -> Matrix:
    columns, rows = as_share(inputs), as_share(outputs)
    if (len(rows), len(columns)) == (matrix.num_outputs, matrix.num_inputs):
        return matrix
    return Matrix(
        f"{matrix.name}[{rows.start}:{rows.end},{columns.start}:{columns.end}]",
        len(rows),
        len(columns),
        lambda start, end: matrix.read(rows.start + start, rows.start + end)[:, columns.span],
    )
