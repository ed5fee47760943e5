"""The layers that an adapter can change, and what each adds to its result for the adapters in force.

An update is computed beside the layer and multiplied by each row's scale. So base weights are never touched, whatever
their format, and a row whose scale is zero keeps the base model's bits. A tensor that an adapter has saved whole
(PEFT's `modules_to_save`) is an update too: its difference from the checkpoint's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from whimbrel.checkpoints.adapters import Adapter, LowRank
from whimbrel.checkpoints.gguf.value_heads import ValueHeads
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.weights import Weights
from whimbrel.core.request import AdapterUse
from whimbrel.models.layers.adapter_fit import Changes, fit
from whimbrel.models.layers.sharding import Shard, shard_matrix
from whimbrel.ops.interface import Format, Handle, Ops, Tensor

Update = TypeVar("Update")
_MAX_TOWER_RECORDINGS = 8  # of each layer, one for each choice of adapters and scales


class RowScales(NamedTuple):
    """For the tensors whose rows are those of `like`: each adapter's scale, as a column, by digest."""

    like: Tensor
    columns: Mapping[str, Tensor]


class Adapters:
    """The targets of one model, and the adapters that are attached to them."""

    def __init__(
        self, ops: Ops, weights: Weights, format: Format, head_dim: int, value_heads: ValueHeads | None = None
    ) -> None:
        self.ops, self.weights, self.format = ops, weights, format
        self.head_dim, self.value_heads = head_dim, value_heads
        self.targets: list[Target[Any]] = []
        self.digests: set[str] = set()
        self.tower_digests: set[str] = set()  # of those that reach a tower
        # Set while a step is recorded or a tower runs, so that no model file needs a word of adapters.
        self.row_scales: Sequence[RowScales] = ()
        self.tower_uses: tuple[AdapterUse, ...] = ()

    @contextmanager
    def applied(self, *row_scales: RowScales) -> Iterator[None]:
        self.row_scales = row_scales
        try:
            yield
        finally:
            self.row_scales = ()

    @contextmanager
    def applied_to_tower(self, uses: tuple[AdapterUse, ...]) -> Iterator[None]:
        """A tower works on one item at a time, so all its rows have the same scales."""
        self.tower_uses = uses
        try:
            yield
        finally:
            self.tower_uses = ()

    def attach(self, adapter: Adapter) -> None:
        """Raises StartupError, and then nothing has changed."""
        digest = adapter.info.digest
        tensors = {name: matrix for target in self.targets for name, matrix in target.tensors().items()}
        adapter = adapter.for_heads_of(self.head_dim).for_value_heads(self.value_heads)
        changes = fit(adapter, tensors, self.weights)
        updates = {target: target.load(changes, f"{digest} {index}") for index, target in enumerate(self.targets)}
        self.ops.finish_loading(None)
        for target, update in updates.items():
            if any(part is not None for part in update):
                target.updates[digest] = update
                if target.is_in_tower:
                    self.tower_digests.add(digest)
        self.digests.add(digest)

    def load_linear(self, name: str, values: np.ndarray) -> Handle:
        return self.ops.load_linear(Matrix.of_array(name, values), self.format)


class TowerOps:
    """A backend's ops, for a tower. What it records is recorded again for each choice of adapters."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapters.ops, name)

    def record(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        adapters = self._adapters
        base = adapters.ops.record(function)
        adapted = lru_cache(_MAX_TOWER_RECORDINGS)(lambda uses: adapters.ops.record(function))

        def call(*inputs: Tensor) -> Tensor:
            recording = adapted(adapters.tower_uses) if adapters.tower_uses else base
            return recording(*inputs)

        return call


@dataclass(eq=False)
class Target(ABC, Generic[Update]):
    adapters: Adapters
    is_in_tower: bool
    updates: dict[str, Update] = field(default_factory=dict, init=False)  # by digest

    def __post_init__(self) -> None:
        self.adapters.targets.append(self)

    @abstractmethod
    def tensors(self) -> dict[str, Matrix]:
        """The checkpoint's tensors that it can change, by name. A vector is one row."""

    @abstractmethod
    def load(self, changes: Changes, name: str) -> Update:
        """What the changes do here: a tuple, which is all None if they do nothing."""

    def _in_force(self, x: Tensor) -> list[tuple[Update, Tensor]]:
        """Each update with its scale for the rows of x, in the order of the digests."""
        adapters, ops = self.adapters, self.adapters.ops
        if self.is_in_tower:
            uses = [use for use in adapters.tower_uses if use.digest in self.updates]
            return [(self.updates[use.digest], ops.upload(np.full((1, 1), use.scale, np.float32))) for use in uses]
        if not any(digest in self.updates for each in adapters.row_scales for digest in each.columns):
            return []
        scales = next((each for each in adapters.row_scales if ops.have_same_rows(x, each.like)), None)
        assert scales, f"the rows of {[*self.tensors()]} follow none of the step's inputs"
        return [(self.updates[digest], column) for digest, column in scales.columns.items() if digest in self.updates]


class Projection(NamedTuple):
    """A module of the checkpoint, and the outputs of it that this rank computes."""

    module: str
    matrix: Matrix
    outputs: Shard
    bias: np.ndarray | None = None  # of all outputs


class LinearUpdate(NamedTuple):
    low_rank: tuple[Handle, Handle] | None  # a and b
    dense: Handle | None
    bias: Handle | None  # a matrix of one input, which is given the scale


@dataclass(eq=False)
class LoraTarget(Target[LinearUpdate]):
    """A product: one projection, or several of one input side by side. Updates enter it as a bias for each row."""

    inputs: Shard
    projections: Sequence[Projection]

    def add_updates(self, x: Tensor, total: Tensor | None) -> Tensor | None:
        ops, in_force = self.adapters.ops, self._in_force(x)
        for update, scale in in_force:  # first, since in a tower these have one row
            if update.bias is not None:
                total = ops.linear(scale, update.bias, total)
        for update, scale in in_force:
            if update.dense is not None:
                total = ops.linear(x * scale, update.dense, total)
            if update.low_rank is not None:
                a, b = update.low_rank
                total = ops.linear(ops.linear(x, a) * scale, b, total)
        return total

    def tensors(self) -> dict[str, Matrix]:
        weights = {f"{each.module}.weight": each.matrix for each in self.projections}
        biases = {f"{each.module}.bias": _as_row(each.bias) for each in self.projections if each.bias is not None}
        return weights | biases

    def load(self, changes: Changes, name: str) -> LinearUpdate:
        return LinearUpdate(
            self._load_low_rank(changes, name), self._load_dense(changes), self._load_bias(changes, name)
        )

    def _load_low_rank(self, changes: Changes, name: str) -> tuple[Handle, Handle] | None:
        """One a and one b for all the projections: each a below the last, and the b's along a diagonal."""
        modules = [changes.low_ranks.get(f"{each.module}.weight") for each in self.projections]
        if not any(modules):
            return None
        a = np.concatenate([_scaled_a(module)[:, self.inputs.span] for module in modules if module])
        b = np.zeros((sum(len(each.outputs) for each in self.projections), len(a)), np.float32)
        row = column = 0
        for projection, module in zip(self.projections, modules, strict=True):
            if module:
                own = module.b[projection.outputs.span]
                b[row : row + len(own), column : column + len(module.a)] = own
                column += len(module.a)
            row += len(projection.outputs)
        return self.adapters.load_linear(f"{name} a", a), self.adapters.load_linear(f"{name} b", b)

    def _load_dense(self, changes: Changes) -> Handle | None:
        differences = [changes.differences.get(f"{each.module}.weight") for each in self.projections]
        if not any(differences):
            return None
        shards = [
            shard_matrix(difference or _zeros_like(each.matrix), self.inputs, each.outputs)
            for difference, each in zip(differences, self.projections, strict=True)
        ]
        return self.adapters.ops.load_linear(Matrix.stack(shards), self.adapters.format)

    def _load_bias(self, changes: Changes, name: str) -> Handle | None:
        differences = [changes.differences.get(f"{each.module}.bias") for each in self.projections]
        if not any(differences) or self.inputs.start > 0:  # of ranks that sum, one adds it
            return None
        parts = [
            difference.read(0, 1)[0, each.outputs.span] if difference else np.zeros(len(each.outputs), np.float32)
            for difference, each in zip(differences, self.projections, strict=True)
        ]
        return self.adapters.load_linear(f"{name} bias", np.concatenate(parts)[:, None])


@dataclass(eq=False)
class HeadsTarget(Target[tuple[Handle | None]]):
    """A module that is cut into a matrix for each head. Its update is multiplied out, and cut in the same way."""

    module: str
    matrix: Matrix
    cut: Callable[[Matrix], Sequence[Matrix]]

    def add_updates(self, x: Tensor, total: Tensor) -> Tensor:
        for (update,), scale in self._in_force(x):
            total = total + self.adapters.ops.linear_by_head(x * scale, update)
        return total

    def tensors(self) -> dict[str, Matrix]:
        return {f"{self.module}.weight": self.matrix}

    def load(self, changes: Changes, name: str) -> tuple[Handle | None]:
        parts = []
        if module := changes.low_ranks.get(f"{self.module}.weight"):
            parts.append(module.b.astype(np.float32) @ _scaled_a(module))
        if difference := changes.differences.get(f"{self.module}.weight"):
            parts.append(difference.read(0, difference.num_outputs))
        if not parts:
            return (None,)
        update = Matrix.of_array(name, np.sum(parts, axis=0))
        return (self.adapters.ops.load_linear_by_head(self.cut(update), self.adapters.format),)


class EmbeddingUpdate(NamedTuple):
    low_rank: tuple[Handle, Handle] | None  # a as a table, and b
    dense: Handle | None


@dataclass(eq=False)
class EmbeddingTarget(Target[EmbeddingUpdate]):
    """Every rank holds the whole of an update."""

    module: str
    matrix: Matrix

    def add_updates(self, ids: Tensor, rows: Tensor) -> Tensor:
        ops = self.adapters.ops
        for update, scale in self._in_force(ids):
            if update.dense is not None:
                rows = rows + ops.embed(ids, update.dense) * scale
            if update.low_rank is not None:
                a, b = update.low_rank
                rows = ops.linear(ops.embed(ids, a) * scale, b, rows)
        return rows

    def tensors(self) -> dict[str, Matrix]:
        return {f"{self.module}.weight": self.matrix}

    def load(self, changes: Changes, name: str) -> EmbeddingUpdate:
        adapters, low_rank, dense = self.adapters, None, None
        if module := changes.low_ranks.get(f"{self.module}.weight"):
            # As for any weight, the update is b @ a: the ids pick rows of b.
            table = adapters.ops.load_embedding(Matrix.of_array(f"{name} b", module.b), adapters.format)
            low_rank = table, adapters.load_linear(f"{name} a", np.ascontiguousarray(_scaled_a(module).T))
        if difference := changes.differences.get(f"{self.module}.weight"):
            dense = adapters.ops.load_embedding(difference, adapters.format)
        return EmbeddingUpdate(low_rank, dense)


@dataclass(eq=False)
class NormTarget(Target[tuple[Tensor | None, ...]]):
    """A norm is linear in its weight and bias, so the update is the same norm with their differences."""

    vectors: Mapping[str, np.ndarray]  # the weight, and then any bias

    def add_updates(self, x: Tensor, total: Tensor, norm: Callable[..., Tensor], eps: float) -> Tensor:
        for vectors, scale in self._in_force(x):
            total = total + norm(x, *vectors, eps) * scale
        return total

    def tensors(self) -> dict[str, Matrix]:
        return {name: _as_row(vector) for name, vector in self.vectors.items()}

    def load(self, changes: Changes, name: str) -> tuple[Tensor | None, ...]:
        if changes.differences.keys().isdisjoint(self.vectors):
            return (None,)
        rows = [changes.differences.get(key) or _zeros_like(base) for key, base in self.tensors().items()]
        return tuple(self.adapters.ops.upload(row.read(0, 1)) for row in rows)


def _scaled_a(module: LowRank) -> np.ndarray:
    return module.a.astype(np.float32) * np.float32(module.scale)


def _as_row(vector: np.ndarray) -> Matrix:
    return Matrix.of_array("vector", vector[None])


def _zeros_like(matrix: Matrix) -> Matrix:
    shape = matrix.num_outputs, matrix.num_inputs
    return Matrix(f"zeros {shape}", *shape, lambda start, end: np.zeros((end - start, shape[1]), np.float32))
