"""A checkpoint's config, read by attribute."""

import math
from typing import Any

from whimbrel.core.errors import StartupError
from whimbrel.ops.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}
# transformers checks the types only in the configs that it knows.
_COUNTS = ("_size", "_dim", "_heads", "_layers", "_embeddings")
_NUMBERS = (*_COUNTS, "_eps", "_theta", "factor")


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        if self.values.get(name) is None:
            raise StartupError(f"config.json has no {name}, which this architecture needs.")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        if isinstance(value, float) and value.is_integer() and name.endswith(_COUNTS):
            return int(value)
        is_no_number = isinstance(value, str | dict) or (isinstance(value, float) and not math.isfinite(value))
        if is_no_number and name.endswith(_NUMBERS):  # transformers hands on a NaN as a dict
            raise StartupError(f"config.json has {name} {value!r}, which must be a finite number without quotes.")
        if name.endswith("max_position_embeddings") and isinstance(value, int) and value < 1:
            raise StartupError(f"config.json has {name} {value}, which leaves no room for a token.")
        return default if value is None else Config(value) if isinstance(value, dict) else value

    def activation(self, key: str = "hidden_act") -> Activation:
        name = getattr(self, key)
        if name not in _ACTIVATIONS:
            raise StartupError(f"config.json has {key} {name!r}; supported are {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]
