"""The smallest pieces of a model: an op with its weights. `LayerBuilder` makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from whimbrel.models.batch import Batch
from whimbrel.models.layers.lora import EmbeddingTarget, HeadsTarget, LoraTarget, NormTarget
from whimbrel.ops.interface import Activation, Handle, Ops, Tensor

Collective: TypeAlias = Callable[[Any], Any]
"""Makes a layer's whole result out of each rank's part of it."""


def _whole(ops: Ops, collective: Collective | None, part: Tensor) -> Tensor:
    return ops.call_host(collective, part) if collective else part


@dataclass(frozen=True)
class Linear:
    ops: Ops
    weight: Handle
    bias: Tensor | None = None
    activation: Activation | None = None
    lora_target: LoraTarget | None = None
    collective: Collective | None = None

    def __call__(self, x: Tensor) -> Tensor:
        bias = self.lora_target.add_updates(x, self.bias) if self.lora_target else self.bias
        return _whole(self.ops, self.collective, self.ops.linear(x, self.weight, bias, self.activation))


@dataclass(frozen=True)
class Head:
    """It takes no bias, since a quantized head computes its largest logits anew."""

    ops: Ops
    weight: Handle
    lora_target: LoraTarget
    collective: Collective | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return _whole(self.ops, self.collective, self.lora_target.add_updates(x, self.ops.linear(x, self.weight)))


@dataclass(frozen=True)
class FusedLinear:
    """Several projections of one input, as one product for each format."""

    products: tuple[tuple[Linear, tuple[int, ...]], ...]  # each with the widths of its projections

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [y for linear, widths in self.products for y in linear.ops.split(linear(x), widths)]


@dataclass(frozen=True)
class LinearByHead:
    """Each head goes through a matrix of its own."""

    ops: Ops
    weights: Handle
    lora_target: HeadsTarget

    def __call__(self, x: Tensor) -> Tensor:
        return self.lora_target.add_updates(x, self.ops.linear_by_head(x, self.weights))


@dataclass(frozen=True)
class Experts:
    ops: Ops
    weights: Handle
    activation: Activation
    collective: Collective | None = None

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        return _whole(self.ops, self.collective, self.ops.experts(x, ids, shares, self.weights, self.activation))


@dataclass(frozen=True)
class Embedding:
    ops: Ops
    table: Handle
    lora_target: EmbeddingTarget

    def __call__(self, ids: Tensor) -> Tensor:
        return self.lora_target.add_updates(ids, self._look_up(ids))

    def _look_up(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids, self.table)


@dataclass(frozen=True)
class ShardedEmbedding(Embedding):
    """A rank's table has only its own rows. For all other ids it adds zeros."""

    own_rows: Tensor  # [ids, 1]
    is_own: Tensor  # [ids, 1]: 1 or 0
    all_reduce: Collective

    def _look_up(self, ids: Tensor) -> Tensor:
        rows = super()._look_up(self.ops.take_rows(self.own_rows, ids))
        return self.ops.call_host(self.all_reduce, rows * self.ops.take_rows(self.is_own, ids))


@dataclass(frozen=True)
class RMSNorm:
    ops: Ops
    weight: Tensor
    eps: float
    lora_target: NormTarget | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.rms_norm(x, self.weight, self.eps)
        return self.lora_target.add_updates(x, y, self.ops.rms_norm, self.eps) if self.lora_target else y


@dataclass(frozen=True)
class LayerNorm:
    ops: Ops
    weight: Tensor
    bias: Tensor
    eps: float
    lora_target: NormTarget | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.layer_norm(x, self.weight, self.bias, self.eps)
        return self.lora_target.add_updates(x, y, self.ops.layer_norm, self.eps) if self.lora_target else y


@dataclass(frozen=True)
class KVCache:
    """One layer's place in a cache group. Layers that share keys and values share this."""

    ops: Ops
    group: int
    layer: int

    def write(self, keys: Tensor, values: Tensor | None, batch: Batch) -> None:
        group = batch.groups[self.group]
        self.ops.write_kv(group.pages[self.layer], keys, values, group.slots)

    def attend(
        self, queries: Tensor, batch: Batch, scale: float, sinks: Tensor | None = None, soft_cap: float = 0.0
    ) -> Tensor:
        group = batch.groups[self.group]
        pages = group.pages[self.layer]
        return self.ops.paged_attention(queries, pages, group.table, group.key_ranges, scale, sinks, soft_cap)
