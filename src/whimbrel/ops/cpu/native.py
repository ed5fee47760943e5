"""Pick the build of the C++ core that this CPU runs."""

import os
from importlib import import_module
from types import ModuleType

from whimbrel.core.errors import StartupError


def load_core(instruction_set: str) -> ModuleType:
    try:
        return import_module(f"whimbrel.ops.cpu._{instruction_set}")
    except ImportError as error:
        raise StartupError(f"The native core cannot be loaded ({error}); install Whimbrel again with pip.") from None


def supported_instruction_sets() -> list[str]:
    """Best first."""
    return load_core("portable").supported_instruction_sets()


def chosen_instruction_set() -> str:
    supported = supported_instruction_sets()
    name = os.environ.get("WHIMBREL_ISA", "").strip().lower() or supported[0]
    if name not in supported:
        raise StartupError(f"WHIMBREL_ISA is {name!r}, but this CPU runs only {', '.join(supported)}.")
    return name
