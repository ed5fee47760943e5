"""Whimbrel: an engine and server for open multimodal models. Same request, same bits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whimbrel.api.adapters import LoRARequest
    from whimbrel.api.llm import LLM
    from whimbrel.api.outputs import CompletionOutput, RequestOutput
    from whimbrel.api.socket.client import SocketClient
    from whimbrel.core.errors import WhimbrelError
    from whimbrel.core.sampling import SamplingParams

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "LoRARequest", "RequestOutput", "SamplingParams", "SocketClient", "WhimbrelError"]

# Imported on first use, since every worker and every `--help` passes through this file.
_MODULES = {
    "LLM": "api.llm",
    "CompletionOutput": "api.outputs",
    "LoRARequest": "api.adapters",
    "RequestOutput": "api.outputs",
    "SamplingParams": "core.sampling",
    "SocketClient": "api.socket.client",
    "WhimbrelError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'whimbrel' has no attribute {name!r}")
    return getattr(import_module(f"whimbrel.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
