"""The blocks that most towers are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from whimbrel.models.layers.basic import Linear
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.rope import Rope
from whimbrel.ops.interface import Activation, Ops, Tensor

Step: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class EncoderLayer:
    """The pre-norm transformer layer. Each family fills it in under its own checkpoint's names."""

    ops: Ops
    head_dim: int
    norm1: Step
    qkv_proj: Callable[[Tensor], Sequence[Tensor]]
    out_proj: Step
    norm2: Step
    mlp: Step
    rope: Rope | None = None

    def __call__(self, hidden: Tensor, ranges: Tensor, positions: Tensor = None) -> Tensor:  # [rows, width]
        queries, keys, values = self.qkv_proj(self.norm1(hidden))
        if self.rope:
            rotate = self.rope(positions)
            queries, keys = rotate(queries), rotate(keys)
        mixed = self.ops.attention(queries, keys, values, ranges, self.head_dim, self.head_dim**-0.5)
        hidden = hidden + self.out_proj(mixed)
        return hidden + self.mlp(self.norm2(hidden))


class MLP:
    def __init__(self, builder: LayerBuilder, width: int, inner_width: int, activation: Activation) -> None:
        self.fc1 = builder.linear("fc1", width, inner_width, bias=True, activation=activation)
        self.fc2 = builder.linear("fc2", inner_width, width, bias=True)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.fc1(hidden))


def convolution(builder: LayerBuilder, *shape: int, bias: bool, activation: Activation | None = None) -> Linear:
    """A product with rows that are its windows. `shape` is the weight's: outputs, channels, and then the window."""
    kernel = builder.matrix("weight", *shape)
    return builder.unquantized().linear_of(kernel, builder.array("bias", shape[0]) if bias else None, activation)


def seeing_all(num_queries: int, num_keys: int) -> np.ndarray:
    """The ranges of `Ops.attention` in which every query sees the first `num_keys` rows."""
    return np.tile(np.array([0, num_keys], np.int32), (num_queries, 1))
