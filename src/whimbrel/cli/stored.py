"""The models on this disk, each with its packed weights, for `whimbrel list` and `whimbrel rm`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from whimbrel.checkpoints import names, ollama, selection
from whimbrel.checkpoints.hub_cache import origin_of
from whimbrel.checkpoints.hub_store import HubModel, hub_models
from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import pack_store


@dataclass(frozen=True)
class Pack:
    path: Path
    num_bytes: int
    precision: str
    label: str  # the end of the path of the folder or GGUF that it was made from


@dataclass(eq=False)
class StoredModel:
    name: str
    source: Literal["hub", "Ollama", "local"]
    files: list[Path]
    download: HubModel | None = None  # only these files may be removed
    packs: list[Pack] = field(default_factory=list)

    def is_origin_of(self, pack: Pack) -> bool:
        if self.download:
            origin = origin_of(Path(pack.label))
            return bool(origin and (origin[0], origin[2] or None) == (self.download.repository, self.download.gguf))
        return _is_label_of(pack.label, Path(self.name) if self.source == "local" else self.files[0])


def stored_models() -> list[StoredModel]:
    """A folder or file of the user's is known only by its packs."""
    models = [StoredModel(model.name, "hub", list(model.blobs), model) for model in hub_models()]
    models += [StoredModel(f"ollama:{name}", "Ollama", files) for name, files in ollama.pulled_models().items()]
    for file in pack_store.stored_packs():
        header = pack_store.read_header(file.path)
        pack = Pack(file.path, file.num_bytes, str(header.get("precision", "")), str(header.get("model", "")))
        if not pack.label:
            continue  # damaged, which `whimbrel cache` shows
        owners = [model for model in models if model.is_origin_of(pack)]  # Ollama may have two names for a file
        if not owners:
            owners = [StoredModel(pack.label, "local", _weight_files(Path(pack.label)))]
            models += owners
        for owner in owners:
            owner.packs.append(pack)
    return models


def find_stored(name: str, models: list[StoredModel]) -> StoredModel:
    """By any name that starts the model. Nothing is asked of the hub. Raises StartupError."""
    path = Path(os.path.expanduser(name)).absolute()
    if not name.strip():
        raise StartupError("The model's name is empty; `whimbrel list` shows the names.")
    if name.startswith("ollama:") and not os.path.lexists(path):
        path = ollama.find_ollama_model(name.removeprefix("ollama:").removeprefix("//"), is_quiet=True)[0]
        return next(model for model in models if model.source == "Ollama" and model.files[0] == path)
    if names.is_on_disk(name):
        files = names.find_model(name)
        return _local(files.gguf[0] if files.gguf else files.folder, models)
    if (gone := _local(path, models)).packs:
        return gone
    return _download_named(name, models)


def _local(path: Path, models: list[StoredModel]) -> StoredModel:
    packs = {pack for model in models for pack in model.packs if _is_label_of(pack.label, path)}
    return StoredModel(str(path), "local", _weight_files(path), packs=sorted(packs, key=lambda pack: pack.path))


def _download_named(name: str, models: list[StoredModel]) -> StoredModel:
    repository, tag = names.hub_name(name)
    found = {
        model.download.gguf: model for model in models if model.download and model.download.repository == repository
    }
    if not found:
        raise StartupError(f"{name} is not on this disk; `whimbrel list` shows what is.")
    if tag is None and (None in found or len(found) == 1):
        return found.get(None) or next(iter(found.values()))
    choices = selection.enumerated([model.name for model in found.values()])
    if tag is None:
        raise StartupError(f"This disk has {len(found)} models of {repository}; name some of {choices}.")
    parts = [part for gguf in filter(None, found) for part in selection.split_parts(gguf)]
    try:
        return found[selection.split_parts(selection.select_gguf(repository, parts, tag))[0]]
    except StartupError:
        raise StartupError(f"{name} is not on this disk, which has {choices}.") from None


def _is_label_of(label: str, path: Path) -> bool:
    is_same_place = os.path.realpath(label) == os.path.realpath(path)
    return is_same_place or (not os.path.isabs(label) and str(path).endswith(label))  # a long path is stored cut


def _weight_files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        return list(path.glob("*.safetensors"))
    return [part for part in map(Path, selection.split_parts(str(path))) if os.path.isfile(part)]
