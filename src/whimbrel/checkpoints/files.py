"""Read the small files of a model or an adapter, and say what is wrong with one that cannot be read."""

import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from whimbrel.checkpoints.hub import how_to_replace
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)


def read_optional_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A link to a missing one is a fault."""
    return read_json(path) if os.path.lexists(path) else {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=partial(_as_object, path))
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            raise StartupError(f"{path.parent} has no {path.name}; {_what_to_give(path.parent)}.") from None
        raise StartupError(f"{fault_in(path, error)}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{fault_in(path, 'it does not hold a JSON object')}.")
    return content


def _as_object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A user adds "rope_scaling" at the top of a file that has it as null further down."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key in {key for key, value in pairs if value != values[key]}:
            _warn_of_repeat(path, key)
    return values


@cache
def _warn_of_repeat(path: Path, key: str) -> None:
    logger.warning(f"{path} has {key!r} more than once, with different values. The last one holds.")


def fault_in(path: Path, cause: Exception | str) -> str:
    """What is wrong with a file of a model or an adapter, and what to do. `cause` is what its reader found."""
    if isinstance(cause, PermissionError):
        return f"{path} may not be read; check its permissions and those of its folder"
    if isinstance(cause, FileNotFoundError):
        if path.is_symlink():
            return f"{path} links to {path.readlink()}, which is missing; copy such a folder with `cp -rL`"
        return f"{path} is missing; {how_to_replace(path)}"
    with suppress(OSError), path.open("rb") as stream:
        if (start := stream.read(32)).startswith(b"version https://git-lfs"):
            return f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder"
        cause = cause if start else "it is empty"
    if isinstance(cause, json.JSONDecodeError):
        return f"{path} is not valid JSON ({cause}); mend it, or {how_to_replace(path)}"
    return f"{path} cannot be read ({cause}); {how_to_replace(path)}"


def _what_to_give(folder: Path) -> str:
    if (folder / "adapter_config.json").exists():
        return "it holds an adapter, so name its base model, and give this folder to --lora"
    # A trainer's checkpoint-500, a merger's output, or a snapshot in the hub's cache.
    inside = [file.parent for pattern in ("*/config.json", "snapshots/*/config.json") for file in folder.glob(pattern)]
    if inside:
        return f"give one of the checkpoints inside it: {listed(str(each.relative_to(folder)) for each in inside)}"
    return "give the folder of a Hugging Face checkpoint"


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")
