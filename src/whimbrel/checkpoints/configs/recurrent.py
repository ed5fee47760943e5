"""What the configs of hybrid models share."""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

from msgspec import Meta

from whimbrel.checkpoints.configs.section import Section, Values

Taps: TypeAlias = Annotated[int, Meta(ge=2, le=16, description="a whole number from 2 to 16")]
KeyDim: TypeAlias = Annotated[int, Meta(ge=2, le=4096, multiple_of=2, description="an even number from 2 to 4,096")]

_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_INFINITY = (math.inf, {"__float__": "Infinity"}, "Infinity", None)  # as one writer of JSON or another has it


class Mamba2Shape(NamedTuple):
    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share their B and C, and are normalized together
    state_size: int
    num_taps: int
    conv_bias: bool
    proj_bias: bool


def with_layer_types(values: Values, kinds: Any) -> Values:
    """Under today's names for the two kinds of layer."""
    if isinstance(kinds, list):
        kinds = [_OLD_LAYER_TYPES.get(kind, kind) if isinstance(kind, str) else kind for kind in kinds]
    return values | {"layer_types": kinds}


def require_no_step_limit(config: Section, limit: Any) -> None:
    """No published model has one, and transformers applies it to prompts only."""
    is_open = isinstance(limit, list | tuple) and len(limit) == 2 and limit[0] == 0 and limit[1] in _INFINITY
    config.require(limit is None or is_open, "time_step_limit", "is not supported; it must be from 0 to infinity")
