"""Find a model by hub name or folder, and read what describes it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import Struct

from whimbrel.checkpoints.families import Family, family_of
from whimbrel.checkpoints.hub import download, how_to_replace
from whimbrel.core.errors import StartupError
from whimbrel.system.cache_folder import disk_cached


class Checkpoint(Struct, frozen=True):
    """Plain data, so that a worker needs neither the hub nor transformers to build the model."""

    folder: str
    config: dict[str, Any]  # with transformers' defaults filled in
    generation_config: dict[str, Any]

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        for source in (self.generation_config, self.config, self.config.get("text_config") or {}):
            if (ids := source.get("eos_token_id")) is not None:
                return tuple(ids) if isinstance(ids, list) else (ids,)
        return ()


def open_checkpoint(model: str, revision: str | None = None, with_weights: bool = True) -> Checkpoint:
    """Download the model unless it is a folder. No code of the checkpoint's is fetched or run."""
    folder = Path(os.path.expanduser(model))
    try:
        is_folder = folder.is_dir()
    except OSError as error:
        raise StartupError(f"{folder} cannot be opened ({error.strerror}).") from None
    if not is_folder:
        folder = download(model, revision, with_weights, lambda folder: family_of(read_json(folder / "config.json")))
    config = read_json(folder / "config.json")
    if family_of(config).in_transformers:
        config = _with_defaults(config, folder)
    generation_file = folder / "generation_config.json"
    generation_config = read_json(generation_file) if os.path.lexists(generation_file) else {}
    checkpoint = Checkpoint(str(folder.resolve()), config, generation_config)
    if strays := [repr(each) for each in checkpoint.eos_token_ids if not isinstance(each, int)]:
        file = generation_file if generation_config.get("eos_token_id") is not None else folder / "config.json"
        raise StartupError(f"eos_token_id in {file} must be a token id or a list of them, not {listed(strays)}.")
    return checkpoint


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            raise StartupError(
                f"{path.parent} has no {path.name}; give the folder of a Hugging Face checkpoint."
            ) from None
        raise StartupError(f"{fault_in(path, error)}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{fault_in(path, 'it does not hold a JSON object')}.")
    return content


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


def listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:5]) + (f" and {len(ordered) - 5} more" if len(ordered) > 5 else "")


def _with_defaults(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    if isinstance(text := config.get("text_config"), dict) and "attn_temperature_tuning" in text:
        # Llama 4 was published with 4 for true, which transformers has since come to refuse.
        config = config | {"text_config": text | {"attn_temperature_tuning": bool(text["attn_temperature_tuning"])}}

    def ask_transformers() -> bytes:
        from transformers import CONFIG_MAPPING

        try:
            return CONFIG_MAPPING[config["model_type"]].from_dict(config).to_json_string(use_diff=False).encode()
        except Exception as error:  # each config class rejects values in a way of its own
            raise StartupError(f"{folder / 'config.json'} is not a valid config: {error}") from None

    # Asking imports torch, which takes seconds and 600 MB that a text model has no other use for.
    return json.loads(disk_cached(f"config {version('transformers')} {json.dumps(config)}", ask_transformers))
