"""The one factory of layers. It alone knows of the checkpoint's files and of precision."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from whimbrel.core.settings import EngineSettings
from whimbrel.models.batch import CacheGroup, CacheKind
from whimbrel.models.layers import Embedding, Experts, FusedLinear, KVCache, LayerNorm, Linear, RMSNorm
from whimbrel.models.weights import Weights
from whimbrel.ops.interface import Activation, Matrix, Ops, Precision, Tensor


@dataclass(frozen=True)
class Parts:
    """Stands at one module of the checkpoint; `parts / "mlp"` goes down a level."""

    ops: Ops
    weights: Weights
    settings: EngineSettings
    quantization: str | None
    prefix: str = ""
    # Shared by all levels of one model.
    layers_of_kind: Counter[CacheKind] = field(default_factory=Counter)
    elements_of_type: Counter[str] = field(default_factory=Counter)

    def __truediv__(self, name: str | int) -> "Parts":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def for_tower(self) -> "Parts":
        """Encoders stay at 8 bits or more."""
        return replace(self, quantization=self.quantization and "int8")

    def unquantized(self) -> "Parts":
        """For small layers that decide much, such as a router."""
        return replace(self, quantization=None)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        return [CacheGroup(kind, count) for kind, count in self.layers_of_kind.items()]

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

    # Layers

    def linear(
        self, name: str, num_inputs: int, num_outputs: int, bias: bool = False, activation: Activation | None = None
    ) -> Linear:
        matrix = self.matrix(f"{name}.weight", num_outputs, num_inputs)
        return self.linear_of(matrix, self.array(f"{name}.bias", num_outputs) if bias else None, activation)

    def linear_of(
        self,
        matrix: Matrix,
        bias: np.ndarray | None = None,
        activation: Activation | None = None,
        gate: Matrix | None = None,
    ) -> Linear:
        bias_row = None if bias is None else self.ops.upload(bias[None])
        return Linear(self.ops, self.ops.load_linear(matrix, self.precision, gate), bias_row, activation)

    def fused_linear(self, num_inputs: int, bias: bool = False, **widths: int) -> FusedLinear:
        matrix = stacked([self.matrix(f"{name}.weight", width, num_inputs) for name, width in widths.items()])
        biases = np.concatenate([self.array(f"{name}.bias", width) for name, width in widths.items()]) if bias else None
        return FusedLinear(self.linear_of(matrix, biases), tuple(widths.values()))

    def gated_linear(self, gate: str, up: str, num_inputs: int, num_outputs: int, activation: Activation) -> Linear:
        """activation(gate x) * up x"""
        gate_matrix, up_matrix = (self.matrix(f"{name}.weight", num_outputs, num_inputs) for name in (gate, up))
        return self.linear_of(up_matrix, None, activation, gate_matrix)

    def head(self, name: str, num_inputs: int, vocab_size: int) -> Linear:
        matrix = self.matrix(f"{name}.weight", vocab_size, num_inputs)
        return Linear(self.ops, self.ops.load_head(matrix, self.precision))

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> Experts:
        return Experts(self.ops, self.ops.load_experts(gates, ups, downs, self.precision), activation)

    def embedding(self, name: str, num_rows: int, width: int) -> Embedding:
        matrix = self.matrix(f"{name}.weight", num_rows, width)
        return Embedding(self.ops, self.ops.load_embedding(matrix, self._float_precision))

    def rms_norm(self, name: str, width: int, eps: float) -> RMSNorm:
        return RMSNorm(self.ops, self.row(f"{name}.weight", width), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.ops, self.row(f"{name}.weight", width), self.row(f"{name}.bias", width), eps)

    def kv_cache(self, kind: CacheKind) -> KVCache:
        self.layers_of_kind[kind] += 1
        return KVCache(self.ops, list(self.layers_of_kind).index(kind), self.layers_of_kind[kind] - 1)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of several matrices, one after another."""

    def read(start: int, end: int) -> np.ndarray:
        pieces, first = [], 0
        for matrix in matrices:
            if (low := max(start - first, 0)) < (high := min(end - first, matrix.num_outputs)):
                pieces.append(matrix.read(low, high))
            first += matrix.num_outputs
        return np.concatenate(pieces, dtype=pieces[0].dtype if len({p.dtype for p in pieces}) == 1 else np.float32)

    name = "+".join(matrix.name for matrix in matrices)
    return Matrix(name, sum(matrix.num_outputs for matrix in matrices), matrices[0].num_inputs, read)
