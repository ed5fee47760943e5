"""Mixtures of experts: a router chooses a few for each token."""

from collections.abc import Callable
from typing import TypeAlias

from whimbrel.models.layers.basic import Experts
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward
from whimbrel.ops.interface import SigmoidRouting, Tensor

Router: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Gives the ids of each token's experts, and their shares."""


class SoftmaxRouter:
    def __init__(
        self,
        builder: LayerBuilder,
        name: str,
        width: int,
        count: int,
        top_k: int,
        renormalize: bool = True,
        bias: bool = False,
    ) -> None:
        self.ops, self.top_k, self.renormalize = builder.ops, top_k, renormalize
        self.linear = builder.unquantized().linear(name, width, count, bias)

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route(self.linear(hidden), self.top_k, self.renormalize)


class SigmoidRouter:
    """`bias` sways which experts are chosen, and not their shares."""

    def __init__(
        self, builder: LayerBuilder, name: str, width: int, count: int, routing: SigmoidRouting, bias: Tensor
    ) -> None:
        self.ops, self.routing, self.bias = builder.ops, routing, bias
        self.linear = builder.unquantized().linear(name, width, count)

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route_by_sigmoid(self.linear(hidden), self.bias, self.routing)


class SparseMLP:
    """The chosen experts, plus a shared one that every token goes through."""

    def __init__(self, router: Router, experts: Experts, shared: FeedForward | None = None) -> None:
        self.router, self.experts, self.shared = router, experts, shared

    def __call__(self, hidden: Tensor) -> Tensor:
        routed = self.experts(hidden, *self.router(hidden))
        return routed + self.shared(hidden) if self.shared else routed
