"""A checkpoint's config, read by attribute."""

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


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        if self.values.get(name) is None:
            raise StartupError(f"config.json has no {name}, which this architecture needs.")
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else Config(value) if isinstance(value, dict) else value

    def activation(self, key: str = "hidden_act") -> Activation:
        name = getattr(self, key)
        if name not in _ACTIVATIONS:
            raise StartupError(f"config.json has {key} {name!r}; supported are {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]
