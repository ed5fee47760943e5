"""Find the front end's model on another machine."""

import os
from pathlib import Path

from msgspec.structs import replace

from whimbrel.checkpoints.checkpoint import Checkpoint, GgufFiles
from whimbrel.checkpoints.hub_cache import origin_of
from whimbrel.checkpoints.names import NO_MMPROJ, find_model
from whimbrel.core.errors import StartupError


def on_this_machine(checkpoint: Checkpoint, with_weights: bool) -> Checkpoint:
    """The same checkpoint with this machine's paths. What came from the hub is downloaded, at the same commit."""
    if checkpoint.draft:
        checkpoint = replace(checkpoint, draft=on_this_machine(checkpoint.draft, with_weights))
    if checkpoint.tokenizer_folder:
        checkpoint = replace(checkpoint, tokenizer_folder=_folder(checkpoint.tokenizer_folder, with_weights=False))
    if not checkpoint.gguf:
        return replace(checkpoint, folder=_folder(checkpoint.folder, with_weights))
    model, mmproj = checkpoint.gguf.model, checkpoint.gguf.mmproj
    gguf = GgufFiles(_gguf_file(model), mmproj and _gguf_file(mmproj))
    return replace(checkpoint, folder=gguf.model, gguf=gguf)


def _folder(folder: str, with_weights: bool) -> str:
    if os.path.isdir(folder) and (not with_weights or any(Path(folder).glob("*.safetensors"))):
        return folder
    repository, commit, _ = _origin(folder)
    return str(find_model(f"hf.co/{repository}", commit, with_weights).folder)


def _gguf_file(file: str) -> str:
    if os.path.isfile(file):
        return file
    repository, commit, path = _origin(file)
    return str(find_model(f"hf.co/{repository}:{path}", commit, mmproj=NO_MMPROJ).gguf[0])


def _origin(path: str) -> tuple[str, str, str]:
    origin = origin_of(Path(path))
    if origin is None:
        raise StartupError(f"{path} is missing; copy it to every node.")
    return origin
