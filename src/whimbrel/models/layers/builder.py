"""The one factory of layers. It alone knows of the checkpoint's files, of precision, of sharding and of adapters."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from whimbrel.checkpoints.weights import Weights
from whimbrel.core.settings import EngineSettings
from whimbrel.models.batch import CacheGroup, CacheSpec
from whimbrel.models.layers.basic import (
    Embedding,
    Experts,
    FusedLinear,
    Head,
    KVCache,
    LayerNorm,
    Linear,
    RMSNorm,
    ShardedEmbedding,
)
from whimbrel.models.layers.lora import Adapters, Projection
from whimbrel.models.layers.sharding import ProcessGroup, Shard, as_shard, even_shards, head_shards, shard_matrix
from whimbrel.ops.interface import Activation, Matrix, Ops, Precision, Tensor


@dataclass(frozen=True)
class LayerBuilder:
    """Stands at one module of the checkpoint; `builder / "mlp"` goes down a level."""

    ops: Ops
    weights: Weights
    settings: EngineSettings
    quantization: str | None
    adapters: Adapters
    process_group: ProcessGroup | None = None  # of tensor parallelism
    prefix: str = ""
    # Shared by all levels of one model.
    layers_of_spec: Counter[CacheSpec] = field(default_factory=Counter)
    elements_of_type: Counter[str] = field(default_factory=Counter)

    def __truediv__(self, name: str | int) -> "LayerBuilder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def for_tower(self) -> "LayerBuilder":
        """Encoders stay at 8 bits or more, and whole: rank 0 runs them alone."""
        return replace(self, quantization=self.quantization and "int8", process_group=None)

    def unquantized(self) -> "LayerBuilder":
        """For small layers that decide much, such as a router."""
        return replace(self, quantization=None)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        return [CacheGroup(kind, count) for kind, count in self.layers_of_spec.items()]

    @property
    def precision(self) -> Precision:
        """Follows the type that most of the weights named so far are stored in."""
        return cast(Precision, self.quantization or self._float_precision)

    @property
    def _float_precision(self) -> Precision:
        if self.settings.dtype != "auto":
            return cast(Precision, self.settings.dtype)
        return "float16" if self.elements_of_type.most_common(1)[0][0] == "float16" else "bfloat16"

    # Tensors

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def array(self, name: str, *shape: int) -> np.ndarray:
        self.weights.claim(self.prefix + name, shape)
        return self.weights.read(self.prefix + name, 0, math.prod(shape)).astype(np.float32).reshape(shape)

    def row(self, name: str, width: int) -> Tensor:
        return self.ops.upload(self.array(name, width)[None])

    def matrix(self, name: str, *shape: int) -> Matrix:
        """Dimensions after the first are flattened, so a patch convolution is a matrix too."""
        name, width = self.prefix + name, math.prod(shape[1:])
        self.elements_of_type[self.weights.claim(name, shape)] += math.prod(shape)
        return Matrix(
            name,
            shape[0],
            width,
            lambda start, end: self.weights.read(name, start * width, end * width).reshape(-1, width),
        )

    # Sharding. A linear layer takes a share in place of a width. With a share of its outputs it gives only those;
    # with a share of its inputs it takes only those, and gives the sum over all ranks.

    def shard(self, width: int) -> Shard:
        return (
            even_shards(width, self.process_group)[self.process_group.rank] if self.process_group else as_shard(width)
        )

    def shard_heads(self, num_heads: int, num_kv_heads: int, head_dim: int) -> tuple[Shard, Shard]:
        """Of the queries' width, and of the keys' or values'."""
        if self.process_group:
            return head_shards(num_heads, num_kv_heads, head_dim, self.process_group)
        return as_shard(num_heads * head_dim), as_shard(num_kv_heads * head_dim)

    # Layers

    def linear(
        self,
        name: str,
        num_inputs: int | Shard,
        num_outputs: int | Shard,
        bias: bool = False,
        activation: Activation | None = None,
    ) -> Linear:
        return self._product(as_shard(num_inputs), {name: num_outputs}, bias, activation)

    def fused_linear(self, num_inputs: int, bias: bool = False, **widths: int | Shard) -> FusedLinear:
        runs = [(self, widths)]
        *others, last = widths.items()
        if self.quantization == "int4" and others and last[0] == "v_proj":
            # Weight for weight, rounding the values costs five times what the MLP's does, and there are few of them.
            runs = [(self, dict(others)), (replace(self, quantization="int8"), dict([last]))]
        return FusedLinear(
            tuple(
                (builder._product(as_shard(num_inputs), run, bias), tuple(len(as_shard(w)) for w in run.values()))
                for builder, run in runs
            )
        )

    def gated_linear(
        self, gate: str, up: str, num_inputs: int, num_outputs: int | Shard, activation: Activation
    ) -> Linear:
        """activation(gate x) * up x"""
        inputs = as_shard(num_inputs)
        projections = [self._projection(name, inputs, num_outputs) for name in (gate, up)]
        gate_matrix, up_matrix = (shard_matrix(each.matrix, inputs, num_outputs) for each in projections)
        linear = self.linear_of(up_matrix, None, activation, gate_matrix)
        return replace(linear, lora_target=self.adapters.lora_target(inputs, projections))

    def linear_of(
        self,
        matrix: Matrix,
        bias: np.ndarray | None = None,
        activation: Activation | None = None,
        gate: Matrix | None = None,
    ) -> Linear:
        """For weights that are not a module's as they stand, and so are neither sharded nor adapted."""
        bias_row = None if bias is None else self.ops.upload(bias[None])
        return Linear(self.ops, self.ops.load_linear(matrix, self.precision, gate), bias_row, activation)

    def head(self, name: str, num_inputs: int, vocab_size: int) -> Head:
        inputs, outputs = as_shard(num_inputs), self.shard(vocab_size)
        projection = self._projection(name, inputs, outputs)._replace(module="lm_head")  # even if its weight is tied
        weight = self.ops.load_head(shard_matrix(projection.matrix, inputs, outputs), self.precision)
        process_group = self.process_group
        join = (
            partial(process_group.join, [len(shard) for shard in even_shards(vocab_size, process_group)])
            if process_group
            else None
        )
        return Head(self.ops, weight, self.adapters.lora_target(inputs, [projection]), join)

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> Experts:
        """Each rank has a share of every expert, so all have the same work whichever are chosen."""
        width, inner = ups[0].num_inputs, self.shard(ups[0].num_outputs)
        gates, ups = ([shard_matrix(matrix, width, inner) for matrix in matrices] for matrices in (gates, ups))
        downs = [shard_matrix(down, inner, down.num_outputs) for down in downs]
        weights = self.ops.load_experts(gates, ups, downs, self.precision)
        return Experts(self.ops, weights, activation, self.process_group.all_reduce if self.process_group else None)

    def embedding(self, name: str, num_rows: int, width: int) -> Embedding:
        matrix = self.matrix(f"{name}.weight", num_rows, width)
        if not self.process_group:
            return Embedding(self.ops, self.ops.load_embedding(matrix, self._float_precision))
        shard = self.shard(num_rows)
        zeros = Matrix("zeros", 1, width, lambda start, end: np.zeros((1, width), np.float32))
        table = self.ops.load_embedding(stacked([shard_matrix(matrix, width, shard), zeros]), self._float_precision)
        own_rows = np.full((num_rows, 1), len(shard), np.int32)
        own_rows[shard.span, 0] = np.arange(len(shard))
        return ShardedEmbedding(self.ops, table, self.ops.upload(own_rows), self.process_group.all_reduce)

    def rms_norm(self, name: str, width: int, eps: float) -> RMSNorm:
        return RMSNorm(self.ops, self.row(f"{name}.weight", width), eps)

    def weightless_norm(self, width: int, eps: float) -> RMSNorm:
        return RMSNorm(self.ops, self.ops.upload(np.ones((1, width), np.float32)), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.ops, self.row(f"{name}.weight", width), self.row(f"{name}.bias", width), eps)

    def kv_cache(self, kind: CacheSpec) -> KVCache:
        self.layers_of_spec[kind] += 1
        return KVCache(self.ops, list(self.layers_of_spec).index(kind), self.layers_of_spec[kind] - 1)

    def _projection(self, name: str, inputs: Shard, num_outputs: int | Shard) -> Projection:
        outputs = as_shard(num_outputs)
        return Projection(self.prefix + name, self.matrix(f"{name}.weight", outputs.total, inputs.total), outputs)

    def _product(
        self, inputs: Shard, widths: Mapping[str, int | Shard], has_bias: bool, activation: Activation | None = None
    ) -> Linear:
        assert not (inputs.process_group and activation), "an activation would come before the sum over ranks"
        projections = {name: self._projection(name, inputs, width) for name, width in widths.items()}
        matrix = stacked([shard_matrix(each.matrix, inputs, each.outputs) for each in projections.values()])
        biases = [
            self.array(f"{name}.bias", each.outputs.total)[each.outputs.span]
            for name, each in projections.items()
            if has_bias
        ]
        bias = np.concatenate(biases) if has_bias and inputs.start == 0 else None  # of ranks that sum, one adds it
        return replace(
            self.linear_of(matrix, bias, activation),
            lora_target=self.adapters.lora_target(inputs, list(projections.values())),
            collective=inputs.process_group.all_reduce if inputs.process_group else None,
        )


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of several matrices, one after another."""
    if len(matrices) == 1:
        return matrices[0]

    def read(start: int, end: int) -> np.ndarray:
        pieces, first = [], 0
        for matrix in matrices:
            if (low := max(start - first, 0)) < (high := min(end - first, matrix.num_outputs)):
                pieces.append(matrix.read(low, high))
            first += matrix.num_outputs
        return np.concatenate(pieces, dtype=pieces[0].dtype if len({p.dtype for p in pieces}) == 1 else np.float32)

    name = "+".join(matrix.name for matrix in matrices)
    return Matrix(name, sum(matrix.num_outputs for matrix in matrices), matrices[0].num_inputs, read)
