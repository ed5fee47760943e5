"""The one factory of layers. It alone knows of the checkpoint's files, of precision, of sharding and of adapters."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import cast

import numpy as np

from whimbrel.checkpoints.matrix import Matrix
from whimbrel.checkpoints.weights import Weights
from whimbrel.core.settings import EngineSettings
from whimbrel.models.caches import CacheGroup, CacheSpec, StateSpec
from whimbrel.models.layers.basic import (
    Embedding,
    Experts,
    FusedLinear,
    Head,
    KVCache,
    LayerNorm,
    Linear,
    LinearByHead,
    RMSNorm,
    ShardedEmbedding,
)
from whimbrel.models.layers.formats import Role, format_for
from whimbrel.models.layers.lora import (
    Adapters,
    EmbeddingTarget,
    HeadsTarget,
    LoraTarget,
    NormTarget,
    Projection,
    TowerOps,
)
from whimbrel.models.layers.sharding import (
    ProcessGroup,
    Shard,
    as_shard,
    even_shards,
    head_shards,
    shard_matrix,
    side_by_side,
)
from whimbrel.models.layers.state import StatePool
from whimbrel.ops.interface import Activation, ClampedGate, Format, Ops, Tensor


@dataclass(frozen=True)
class LayerBuilder:
    """Stands at one module of the checkpoint; `builder / "mlp"` goes down a level."""

    ops: Ops
    weights: Weights
    settings: EngineSettings
    adapters: Adapters
    process_group: ProcessGroup | None = None  # of tensor parallelism
    num_layers: int = 0  # of the decoder
    prefix: str = ""
    role: Role = "decoder"
    is_in_tower: bool = False
    norm_offset: float = 0.0  # what the family adds to the stored weights of its RMS norms
    inputs_first: bool = False  # whether linear layers are stored as [inputs, outputs], as GPT-2's are
    # Shared by all levels of one model.
    layers_of_spec: Counter[CacheSpec] = field(default_factory=Counter)
    state_floats: list[int] = field(default_factory=list)
    weights_in_format: Counter[str] = field(default_factory=Counter)

    def __truediv__(self, name: str | int) -> "LayerBuilder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def for_tower(self) -> "LayerBuilder":
        """Encoders stay at 8 bits or more, and whole: rank 0 runs them alone."""
        ops = cast(Ops, TowerOps(self.adapters))
        return replace(self, ops=ops, role="tower", is_in_tower=True, process_group=None)

    def for_values(self) -> "LayerBuilder":
        """For what makes attention's values, which stays at 8 bits or more."""
        return replace(self, role="values")

    def unquantized(self) -> "LayerBuilder":
        """For small layers that decide much, such as a router."""
        return replace(self, role="sensitive")

    @property
    def cache_groups(self) -> list[CacheGroup]:
        groups = [CacheGroup(spec, count) for spec, count in self.layers_of_spec.items()]
        if self.state_floats:
            groups.append(CacheGroup(StateSpec(tuple(self.state_floats)), 1))
        return groups

    @property
    def precision(self) -> str:
        """What to call the model's format: the one that was asked for, or else that of most weights."""
        return self.settings.quantization or self.weights_in_format.most_common(1)[0][0]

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
        return self.weights.matrix(self.prefix + name, shape)

    def expert_matrices(self, name: str, num_experts: int, num_outputs: int, num_inputs: int) -> list[Matrix]:
        """Of a tensor that holds every expert's."""
        shape = num_experts, num_outputs, num_inputs
        return self.weights.matrix(self.prefix + name, shape, num_row_dims=2).split_rows(num_experts)

    # Sharding. A linear layer takes a shard in place of a width. With a shard of its outputs it gives only those;
    # with a shard of its inputs it takes only those, and gives the sum over all ranks.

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
        inputs = as_shard(num_inputs)
        return self._product(inputs, [self._projection(name, inputs, num_outputs, bias)], activation)

    def fused_linear(
        self, num_inputs: int, bias: bool = False, module: str | None = None, **widths: int | Shard
    ) -> FusedLinear:
        """Neighbouring projections of one format make one product. `module` is the one that holds them all, if any."""
        inputs = as_shard(num_inputs)
        outputs = side_by_side(list(widths.values())) if module else widths.values()
        projections = {
            name: self._projection(module or name, inputs, own, bias) for name, own in zip(widths, outputs, strict=True)
        }
        builders = dict.fromkeys(widths, self)
        if self.role == "decoder" and "v_proj" in widths:
            builders["v_proj"] = self.for_values()

        def kind_of(name: str) -> object:
            matrix = projections[name].matrix
            chosen = format_for(builders[name].role, self.settings, matrix)
            return matrix.storage if chosen == "stored" else chosen

        products = []
        for _, (first, *others) in groupby(projections, kind_of):
            run = [projections[name] for name in (first, *others)]
            linear = builders[first]._product(inputs, run)
            products.append((linear, tuple(len(each.outputs) for each in run)))
        return FusedLinear(tuple(products))

    def gated_linear(
        self, gate: str, up: str, num_inputs: int, num_outputs: int | Shard, activation: Activation
    ) -> Linear:
        """activation(gate x) * up x. If both have one name, that module has the gate's outputs first."""
        inputs = as_shard(num_inputs)
        outputs = side_by_side([num_outputs] * 2) if gate == up else [as_shard(num_outputs)] * 2
        projections = [self._projection(name, inputs, own) for name, own in zip((gate, up), outputs, strict=True)]
        gate_matrix, up_matrix = (shard_matrix(each.matrix, inputs, each.outputs) for each in projections)
        linear = self.linear_of(up_matrix, None, activation, gate_matrix)
        return replace(linear, lora_target=LoraTarget(self.adapters, self.is_in_tower, inputs, projections))

    def linear_of(
        self,
        matrix: Matrix,
        bias: np.ndarray | None = None,
        activation: Activation | None = None,
        gate: Matrix | None = None,
    ) -> Linear:
        """For weights that are not a module's as they stand, and so are neither sharded nor adapted."""
        bias_row = None if bias is None else self.ops.upload(bias[None])
        chosen = self._format(matrix, gate) if gate else self._format(matrix)
        return Linear(self.ops, self.ops.load_linear(matrix, chosen, gate), bias_row, activation)

    def linear_by_head(
        self, name: str, matrix: Matrix, cut: Callable[[Matrix], Sequence[Matrix]], heads: Sequence[Matrix] = ()
    ) -> LinearByHead:
        """`cut` gives this rank's heads of the module's `matrix`. `heads` are the same, if the file has them apart."""
        heads = heads or cut(matrix)
        weights = self.ops.load_linear_by_head(heads, self._format(*heads))
        return LinearByHead(self.ops, weights, HeadsTarget(self.adapters, False, self.prefix + name, matrix, cut))

    def head(self, name: str, num_inputs: int, vocab_size: int) -> Head:
        inputs, outputs = as_shard(num_inputs), self.shard(vocab_size)
        projection = self._projection(name, inputs, outputs)._replace(module="lm_head")  # even if its weight is tied
        matrix = shard_matrix(projection.matrix, inputs, outputs)
        weight = self.ops.load_head(matrix, self._format(matrix))
        process_group = self.process_group
        join = (
            partial(process_group.join, [len(shard) for shard in even_shards(vocab_size, process_group)])
            if process_group
            else None
        )
        return Head(self.ops, weight, LoraTarget(self.adapters, self.is_in_tower, inputs, [projection]), join)

    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: Activation,
        clamped: ClampedGate | None = None,
    ) -> Experts:
        """Each rank has a shard of every expert, so all have the same work whichever are chosen."""
        width, inner = ups[0].num_inputs, self._shard_between_groups(downs[0])
        gates, ups = ([shard_matrix(matrix, width, inner) for matrix in matrices] for matrices in (gates, ups))
        downs = [shard_matrix(down, inner, down.num_outputs) for down in downs]
        if clamped:
            inner_biases = np.hstack([half[:, inner.span] for half in np.hsplit(clamped.inner_biases, 2)])
            down_biases = clamped.down_biases * np.float32(inner.start == 0)  # of ranks that sum, one adds it
            clamped = ClampedGate(clamped.limit, inner_biases, down_biases)
        weights = self.ops.load_experts(gates, ups, downs, self._format(*gates, *ups, *downs), clamped)
        return Experts(self.ops, weights, activation, self.process_group.all_reduce if self.process_group else None)

    def embedding(self, name: str, num_rows: int, width: int) -> Embedding:
        shard = self.shard(num_rows)
        whole = self.matrix(f"{name}.weight", num_rows, width)
        target = EmbeddingTarget(self.adapters, self.is_in_tower, self.prefix + name, whole)
        matrix = whole.rows(shard.start, shard.end)
        table = self.ops.load_embedding(matrix, format_for("table", self.settings, matrix))
        if not self.process_group:
            return Embedding(self.ops, table, target)
        own_rows, is_own = np.zeros((num_rows, 1), np.int32), np.zeros((num_rows, 1), np.float32)
        own_rows[shard.span, 0] = np.arange(len(shard))
        is_own[shard.span] = 1
        upload = self.ops.upload
        return ShardedEmbedding(
            self.ops, table, target, upload(own_rows), upload(is_own), self.process_group.all_reduce
        )

    def rms_norm(self, name: str, width: int, eps: float, offset: float | None = None) -> RMSNorm:
        target = self._norm_target(width, f"{name}.weight")
        (stored,) = target.vectors.values()
        weight = stored + np.float32(self.norm_offset if offset is None else offset)
        return RMSNorm(self.ops, self.ops.upload(weight[None]), eps, target)

    def weightless_norm(self, width: int, eps: float) -> RMSNorm:
        return RMSNorm(self.ops, self.ops.upload(np.ones((1, width), np.float32)), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        target = self._norm_target(width, f"{name}.weight", f"{name}.bias")
        weight, bias = (self.ops.upload(vector[None]) for vector in target.vectors.values())
        return LayerNorm(self.ops, weight, bias, eps, target)

    def kv_cache(self, spec: CacheSpec) -> KVCache:
        self.layers_of_spec[spec] += 1
        return KVCache(self.ops, list(self.layers_of_spec).index(spec), self.layers_of_spec[spec] - 1)

    def state_pool(self, num_floats: int) -> StatePool:
        """Recurrent state of this many floats a sequence, on this rank."""
        self.state_floats.append(num_floats)
        return StatePool(len(self.state_floats) - 1)

    def _shard_between_groups(self, matrix: Matrix) -> Shard:
        """Of its inputs. Where it can, it cuts at a multiple of 32, so that a quantized matrix stays packed."""
        num_groups, rest = divmod(matrix.num_inputs, 32)
        if matrix.quantized and self.process_group and not rest and num_groups >= self.process_group.size:
            return self.shard(num_groups).times(32)
        return self.shard(matrix.num_inputs)

    def _format(self, *matrices: Matrix) -> Format:
        chosen = format_for(self.role, self.settings, *matrices, num_layers=self.num_layers)
        for matrix in matrices:
            name = matrix.quantized.encoding.name if matrix.quantized and chosen == "stored" else chosen
            self.weights_in_format[name] += matrix.num_outputs * matrix.num_inputs
        return chosen

    def _norm_target(self, width: int, *names: str) -> NormTarget:
        vectors = {self.prefix + name: self.array(name, width) for name in names}
        return NormTarget(self.adapters, self.is_in_tower, vectors)

    def _projection(self, name: str, inputs: Shard, num_outputs: int | Shard, has_bias: bool = False) -> Projection:
        outputs = as_shard(num_outputs)
        if self.inputs_first:
            matrix = self.matrix(f"{name}.weight", inputs.total, outputs.total).transposed()
        else:
            matrix = self.matrix(f"{name}.weight", outputs.total, inputs.total)
        bias = self.array(f"{name}.bias", outputs.total) if has_bias else None
        return Projection(self.prefix + name, matrix, outputs, bias)

    def _product(
        self, inputs: Shard, projections: Sequence[Projection], activation: Activation | None = None
    ) -> Linear:
        assert not (inputs.process_group and activation), "an activation would come before the sum over ranks"
        matrix = Matrix.stack([shard_matrix(each.matrix, inputs, each.outputs) for each in projections])
        biases = [each.bias[each.outputs.span] for each in projections if each.bias is not None]
        bias = np.concatenate(biases) if biases and inputs.start == 0 else None  # of ranks that sum, one adds it
        return replace(
            self.linear_of(matrix, bias, activation),
            lora_target=LoraTarget(self.adapters, self.is_in_tower, inputs, projections),
            collective=inputs.process_group.all_reduce if inputs.process_group else None,
        )
