"""The smallest pieces of a model: an op with its weights. `Parts` makes them."""

from dataclasses import dataclass

from whimbrel.models.batch import Batch
from whimbrel.ops.interface import Activation, Handle, Ops, Tensor


@dataclass(frozen=True)
class Linear:
    ops: Ops
    weight: Handle
    bias: Tensor | None = None
    activation: Activation | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight, self.bias, self.activation)


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input, as one product."""

    linear: Linear
    widths: tuple[int, ...]

    def __call__(self, x: Tensor) -> list[Tensor]:
        return self.linear.ops.split(self.linear(x), self.widths)


@dataclass(frozen=True)
class Experts:
    ops: Ops
    weights: Handle
    activation: Activation

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return self.ops.experts(x, ids, shares, self.weights, self.activation)


@dataclass(frozen=True)
class Embedding:
    ops: Ops
    table: Handle

    def __call__(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids, self.table)


@dataclass(frozen=True)
class RMSNorm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


@dataclass(frozen=True)
class LayerNorm:
    ops: Ops
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class KVCache:
    """One layer's place in a cache group. Layers that share keys and values share this."""

    ops: Ops
    group: int
    layer: int

    def write(self, keys: Tensor, values: Tensor, batch: Batch) -> None:
        group = batch.groups[self.group]
        self.ops.write_kv(group.pages[self.layer], keys, values, group.slots)

    def attend(self, queries: Tensor, batch: Batch, scale: float) -> Tensor:
        group = batch.groups[self.group]
        return self.ops.paged_attention(queries, group.pages[self.layer], group.table, group.views, scale)
