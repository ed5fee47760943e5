"""The models in the Hugging Face cache, and their removal.

A repository there has `blobs/`, and for each commit a folder under `snapshots/` of links to them. Whatever else lies in
those folders is somebody's own, and is never removed.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from whimbrel.checkpoints import selection
from whimbrel.checkpoints.hub_cache import CachedRepository, cache_root

_BLOB = re.compile(r"[0-9a-f]{40,64}((\.\w+)?\.incomplete)?")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".onnx", ".pt", ".pth", ".ckpt", ".h5", ".npz")  # other programs' too


@dataclass(frozen=True)
class HubModel:
    """One GGUF of a repository with its projectors, or all the rest of a repository, at every commit."""

    name: str  # as the commands take it
    repository: str
    gguf: str | None
    links: frozenset[Path]
    blobs: frozenset[Path]
    is_unfinished: bool = False


def hub_models() -> list[HubModel]:
    folders = sorted(cache_root().glob("models--*"))
    names = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    return [model for name in names for model in _models_of(name)]


def total_bytes(files: Iterable[Path]) -> int:
    """Repositories may share a blob, which then counts once."""
    return sum(os.path.getsize(file) for file in set(map(os.path.realpath, files)) if os.path.isfile(file))


def blobs_freed(models: Collection[HubModel], stored: Iterable[HubModel]) -> set[Path]:
    """Those that no other stored model needs."""
    kept = {blob for other in stored if other not in models for blob in other.blobs}
    return {blob for model in models for blob in model.blobs} - kept


def remove_models(models: Collection[HubModel], stored: Collection[HubModel]) -> None:
    """Raises OSError."""
    from huggingface_hub import DeleteCacheStrategy

    kept = [other for other in stored if other not in models]
    links = {link for model in models for link in model.links} - {link for other in kept for link in other.links}
    blobs = blobs_freed(models, stored)
    # The client also frees what a blob points to in the store that repositories share.
    nothing: frozenset[Path] = frozenset()
    DeleteCacheStrategy(
        0, frozenset(blobs - links), nothing, nothing, nothing, frozenset(links), cache_root()
    ).execute()
    for blob in blobs:
        blob.unlink(missing_ok=True)  # the client only logs a failure
    for name in {model.repository for model in models} - {other.repository for other in kept}:
        _remove_records(CachedRepository(name).folder)


def _models_of(name: str) -> list[HubModel]:
    repository = CachedRepository(name)
    blobs_by_link = _downloads(repository)
    paths = {link: "/".join(link.relative_to(repository.folder).parts[2:]) for link in blobs_by_link}
    listing = set(paths.values())

    def model_of(title: str, gguf: str | None, files: Collection[str], loose: Collection[Path] = ()) -> HubModel:
        links = frozenset(link for link, path in paths.items() if path in files)
        blobs = frozenset([*(blobs_by_link[link] for link in links), *loose])
        lacks_part = any(part not in listing for path in files for part in selection.split_parts(path))
        lacks_weights = gguf is None and not any(path.endswith(_WEIGHT_SUFFIXES) for path in files)
        is_unfinished = lacks_part or lacks_weights or any(blob.suffix == ".incomplete" for blob in loose)
        return HubModel(title, name, gguf, links, blobs, is_unfinished)

    models = []
    rest = set(listing)
    for gguf in selection.gguf_models(listing):
        files = {*selection.split_parts(gguf), *selection.projectors(listing)}
        models.append(model_of(f"{name}:{selection.tag_of(listing, gguf)}", gguf, files))
        rest -= files
    all_blobs = {blob for blob in repository.folder.glob("blobs/*") if _BLOB.fullmatch(blob.name)}
    loose = all_blobs - set(blobs_by_link.values())
    return [model_of(name, None, rest, loose), *models] if rest or loose else models


def _downloads(repository: CachedRepository) -> dict[Path, Path]:
    """Each downloaded file of the snapshots, with the blob that holds its bytes."""
    files = [file for file in repository.folder.glob("snapshots/*/**/*") if not file.is_dir()]
    targets = {file: Path(os.path.abspath(file.parent / file.readlink())) for file in files if file.is_symlink()}
    if targets:
        return {link: blob for link, blob in targets.items() if blob.parent == repository.folder / "blobs"}
    # On a file system without links, the client puts the files themselves there.
    snapshots = repository.folder.glob("snapshots/*")
    listed = {snapshot / path for snapshot in snapshots for path in repository.listing(snapshot) or ()}
    return {file: file for file in files if file in listed}


def _remove_records(folder: Path) -> None:
    """What the client notes about a repository, and then the folders that are empty."""
    for pattern in ("refs/**/*", "trees/*.json", ".no_exist/**/*"):
        for record in list(folder.glob(pattern)):
            if not record.is_dir():
                record.unlink()
    for inner, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(inner)
