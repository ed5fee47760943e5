"""Find a model by hub name or folder, and read what describes it."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, to_builtins

from whimbrel.checkpoints.configs.decoder import DecoderConfig, ModelConfig
from whimbrel.checkpoints.configs.section import SectionT, read_section
from whimbrel.checkpoints.families import FAMILIES, Family, family_of
from whimbrel.checkpoints.hub import download, how_to_replace
from whimbrel.core.errors import StartupError


class Checkpoint(Struct, frozen=True):
    """Plain data, so that a worker does not need the hub to build the model."""

    folder: str
    config: dict[str, Any]  # config.json as it stands
    generation_config: dict[str, Any]

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def config_file(self) -> Path:
        return Path(self.folder, "config.json")

    @property
    def typed_config(self) -> ModelConfig:
        return self.config_as(self.family.config_class())

    def config_as(self, kind: type[SectionT]) -> SectionT:
        """For code that knows its family. `kind` is the family's config class, or one that it derives from."""
        own_kind = self.family.config_class()
        assert issubclass(own_kind, kind)
        return read_section(own_kind, self.config, self.config_file)

    @property
    def text_config(self) -> DecoderConfig:
        return self.typed_config.decoder

    @property
    def filled_config(self) -> dict[str, Any]:
        """The typed config as a dict, for estimates that look for the same keys in every family."""
        return to_builtins(self.typed_config) if self.config.get("model_type") in FAMILIES else self.config

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        filled = self.filled_config
        for source in (self.generation_config, self.config, filled.get("text_config") or filled):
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
    generation_file = folder / "generation_config.json"
    generation_config = read_json(generation_file) if os.path.lexists(generation_file) else {}
    checkpoint = Checkpoint(str(folder.resolve()), config, generation_config)
    _ = checkpoint.typed_config  # a bad value stops the start here, before there is a worker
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
