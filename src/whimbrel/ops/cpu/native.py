"""Pick the build of the C++ core that this CPU runs."""

import json
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whimbrel.core.errors import StartupError

if TYPE_CHECKING:
    from whimbrel.ops.cpu._core import Core

_REBUILD = "install Whimbrel again with pip, with WHIMBREL_INSTRUCTION_SETS unset"


@cache
def _table() -> list[dict[str, Any]]:
    """Best first. CMakeLists.txt builds from it too."""
    return json.loads(Path(__file__).with_name("instruction_sets.json").read_bytes())


def instruction_sets() -> dict[str, frozenset[str]]:
    """The CPU features that each set needs."""
    return {row["name"]: frozenset(row["needs"].split()) for row in _table()}


def load_core(instruction_set: str) -> "Core":
    return _import(instruction_set)


def _import(name: str) -> Any:
    try:
        return import_module(f"whimbrel.ops.cpu._{name}")
    except ImportError as error:
        raise StartupError(f"The native core cannot be loaded ({error}); {_REBUILD}.") from None


def runnable_instruction_sets() -> list[str]:
    features = set(_import("cpu_features").names.split())
    return [name for name, needs in instruction_sets().items() if needs <= features]


def supported_instruction_sets() -> list[str]:
    """Those that this CPU runs and that were built, best first."""
    return [name for name in runnable_instruction_sets() if find_spec(f"whimbrel.ops.cpu._{name}")]


def chosen_instruction_set() -> str:
    runnable, supported = runnable_instruction_sets(), supported_instruction_sets()
    opt_in = [row["name"] for row in _table() if row["is_opt_in"]]
    default = next(name for name in (*supported, *runnable) if name not in opt_in)
    name = os.environ.get("WHIMBREL_ISA", "").strip().lower() or default
    if name not in runnable:
        raise StartupError(f"WHIMBREL_ISA is {name!r}, but this CPU runs only {', '.join(runnable)}.")
    if name in opt_in and name not in supported:
        raise StartupError(f"The {name} core is built only by name: install with WHIMBREL_INSTRUCTION_SETS=all,{name}.")
    if name not in supported:
        raise StartupError(f"The native core was not built for {name}; {_REBUILD}.")
    return name
