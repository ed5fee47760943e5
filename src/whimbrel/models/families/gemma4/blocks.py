"""The pieces that Gemma 4's two towers have in common."""

from functools import reduce
from operator import add

from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.ops.interface import Ops, Tensor


def sum_of_runs(ops: Ops, x: Tensor, count: int, width: int) -> Tensor:
    """From [rows, count * width] to [rows, width]."""
    return reduce(add, ops.split(x, [width] * count))


class ClippedLinear:
    """A tower's product. The E-series was trained with its inputs and outputs held within learned bounds."""

    def __init__(self, builder: LayerBuilder, num_inputs: int, num_outputs: int, is_clipped: bool) -> None:
        self.ops, self.linear = builder.ops, builder.linear("linear", num_inputs, num_outputs)
        names = ("input_min", "input_max", "output_min", "output_max") if is_clipped else ()
        self.bounds = [float(builder.array(name)) for name in names]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.bounds:
            return self.linear(x)
        return self.ops.clamp(self.linear(self.ops.clamp(x, *self.bounds[:2])), *self.bounds[2:])


class MediaEmbedder:
    """From a tower's rows to the decoder's width."""

    def __init__(self, builder: LayerBuilder, width: int, text_width: int, eps: float) -> None:
        self.norm = builder.weightless_norm(width, eps)
        self.embedding_projection = builder.linear("embedding_projection", width, text_width)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.embedding_projection(self.norm(rows))
