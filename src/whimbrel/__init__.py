"""Whimbrel: an engine and server for open multimodal models. Same request, same bits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whimbrel.compat.socket.client import SocketClient
    from whimbrel.core.errors import WhimbrelError
    from whimbrel.core.sampling import SamplingParams
    from whimbrel.offline.llm import LLM
    from whimbrel.offline.outputs import CompletionOutput, RequestOutput
    from whimbrel.serving.adapters import LoRARequest

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "LoRARequest", "RequestOutput", "SamplingParams", "SocketClient", "WhimbrelError"]

# Imported on first use, since every worker and every `--help` passes through this file.
_MODULES = {
    "LLM": "offline.llm",
    "CompletionOutput": "offline.outputs",
    "LoRARequest": "serving.adapters",
    "RequestOutput": "offline.outputs",
    "SamplingParams": "core.sampling",
    "SocketClient": "compat.socket.client",
    "WhimbrelError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'whimbrel' has no attribute {name!r}")
    return getattr(import_module(f"whimbrel.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
