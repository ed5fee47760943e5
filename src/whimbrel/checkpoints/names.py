"""From a model's name, as people write it, to its files on this disk."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from whimbrel.checkpoints import hub, selection
from whimbrel.checkpoints.hub_cache import CachedRepository
from whimbrel.checkpoints.ollama import find_ollama_model
from whimbrel.checkpoints.selection import Selection
from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

NO_MMPROJ = "none"
_HUB_PREFIX = re.compile(r"(https?://)?(hf\.co|huggingface\.co)/")
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_CHECKPOINT_SUFFIXES = (".safetensors", ".json")
_FILE_SUFFIXES = (".gguf", ".bin", ".pt", ".pth", *_CHECKPOINT_SUFFIXES)


@dataclass(frozen=True)
class ModelFiles:
    """Paths are absolute, but links are not followed: in the hub's cache only the links have names."""

    folder: Path  # a checkpoint's, or the one that holds the GGUF
    gguf: tuple[Path, ...] = ()  # every part of a split, in order; empty for a checkpoint
    mmproj: Path | None = None


def find_model(
    name: str,
    revision: str | None = None,
    with_weights: bool = True,
    mmproj: str | None = None,
    check: hub.Check = lambda download: None,
) -> ModelFiles:
    """Download what is missing. `check` sees a model on the hub before its weights are fetched.

    `mmproj` is a file on this disk or in the model's repository, or NO_MMPROJ. By default one is looked for.
    """
    name = os.fspath(name)
    if not name.strip():
        raise StartupError("The model's name is empty; give a file, a folder or a repository on the Hugging Face hub.")
    own_mmproj = _absolute(mmproj) if mmproj and mmproj != NO_MMPROJ and os.path.isfile(_absolute(mmproj)) else None
    files = _find(name, revision, with_weights, NO_MMPROJ if own_mmproj else mmproj, check)
    if mmproj and not files.gguf:
        raise StartupError(f"--mmproj goes with a GGUF model, but {name} is a checkpoint with towers of its own.")
    for part in files.gguf:
        if not os.path.isfile(part):
            kind = f"It is one of the {len(files.gguf)} parts of a split" if len(files.gguf) > 1 else "It is a link"
            raise StartupError(f"{part} is missing. {kind}; {hub.how_to_replace(part)}.")
    return replace(files, mmproj=own_mmproj or files.mmproj)


def is_on_disk(name: str) -> bool:
    """Whether the name is that of a file or a folder, with or without a tag."""
    folder = name.rpartition(":")[0]
    return os.path.lexists(_absolute(name)) or bool(folder and os.path.isdir(_absolute(folder)))


def _find(name: str, revision: str | None, with_weights: bool, mmproj: str | None, check: hub.Check) -> ModelFiles:
    if os.path.lexists(_absolute(name)):
        return _on_disk(_absolute(name), None, mmproj)
    if name.startswith("ollama:"):
        model, projector = find_ollama_model(name.removeprefix("ollama:").removeprefix("//"))
        if mmproj not in (None, NO_MMPROJ):
            raise StartupError(f"--mmproj names {mmproj}, but there is no such file.")
        return ModelFiles(model.parent, (model,), None if mmproj else projector)
    folder, _, tag = name.rpartition(":")
    if folder and os.path.isdir(_absolute(folder)):
        return _on_disk(_absolute(folder), tag, mmproj)
    repository, tag_on_hub = hub_name(name)

    def select(listing: Collection[str]) -> Selection:
        if tag_on_hub is None and not selection.is_gguf_source(listing):
            return selection.select_checkpoint(repository, listing, with_weights)
        return _with_projector(listing, selection.select_gguf(repository, listing, tag_on_hub), mmproj)

    snapshot, chosen = hub.fetch(repository, revision, select, check)
    if chosen.gguf:
        logger.info(f"{name} is {' with '.join(filter(None, [chosen.gguf[0], chosen.mmproj]))}.")
    return _model_files(snapshot, chosen)


def hub_name(name: str) -> tuple[str, str | None]:
    """The repository and the tag. A name that looks like a path is refused, so that it never leaves the machine."""
    prefix = _HUB_PREFIX.match(name)
    repository, _, tag = name[prefix.end() if prefix else 0 :].partition(":")
    owner, has_owner, _ = repository.partition("/")
    if not _REPOSITORY.fullmatch(repository) or (not prefix and repository.lower().endswith(_FILE_SUFFIXES)):
        raise StartupError(
            f"{_absolute(name)} {_why_missing(_absolute(name))}. "
            "A model on the Hugging Face hub is named OWNER/REPO, OWNER/REPO:Q4_K_M or OWNER/REPO:FILE.gguf."
        )
    if tag and not has_owner:
        raise StartupError(f"{name!r} is no file, folder or repository; for a model of Ollama's, write ollama:{name}.")
    is_in_folder = has_owner and not prefix and os.path.isdir(owner)
    if is_in_folder and not os.path.isdir(CachedRepository(repository).folder):
        raise StartupError(f"{_absolute(name)} does not exist. For the Hugging Face hub's, write hf.co/{name}.")
    return repository, None if tag in ("", "latest") else tag


def _on_disk(path: Path, tag: str | None, mmproj: str | None) -> ModelFiles:
    if os.path.isdir(path):
        return _in_folder(path, tag, mmproj)
    if not os.path.exists(path):
        raise StartupError(f"{path} links to {path.readlink()}, which is missing.")
    if not os.path.isfile(path):
        raise StartupError(f"{path} is neither a file nor a folder.")
    if path.suffix in _CHECKPOINT_SUFFIXES:
        return ModelFiles(path.parent)
    # A repository keeps a split in a subfolder that is named after its type, and the mmproj above it.
    is_in_subfolder = bool(re.search(rf"[-.]{re.escape(path.parent.name)}-\d{{5}}-of-", path.name))
    folder = path.parent.parent if is_in_subfolder else path.parent
    model = path.relative_to(folder).as_posix()
    listing = {model, *_listing(folder, "*")}
    return _local_gguf(folder, listing, model, mmproj)


def _in_folder(folder: Path, tag: str | None, mmproj: str | None) -> ModelFiles:
    listing = _listing(folder, "*")
    if tag is None and "config.json" in listing and any(path.endswith(".safetensors") for path in listing):
        return ModelFiles(folder)
    if tag or not selection.gguf_models(listing):
        listing += _listing(folder, "*/*")
    models = selection.gguf_models(listing)
    if tag is None and not models:
        return ModelFiles(folder)
    if tag is None and len(models) > 1:
        raise StartupError(f"{folder} holds {len(models)} models; name one of {selection.enumerated(models)}.")
    return _local_gguf(folder, listing, selection.select_gguf(str(folder), listing, tag), mmproj)


def _local_gguf(folder: Path, listing: Collection[str], model: str, mmproj: str | None) -> ModelFiles:
    chosen = _with_projector(listing, model, mmproj)
    if mmproj is None and chosen.mmproj:
        logger.info(f"The towers come from {folder / chosen.mmproj}; --mmproj chooses another file, or {NO_MMPROJ}.")
    elif mmproj is None and (others := selection.projectors(listing)):
        logger.info(f"No mmproj bears the name of {model}. If {selection.enumerated(others)} is its own, use --mmproj.")
    return _model_files(folder, chosen)


def _with_projector(listing: Collection[str], model: str, mmproj: str | None) -> Selection:
    parts = selection.split_parts(model)
    if mmproj is None:
        return Selection(gguf=parts, mmproj=selection.select_projector(listing, model))
    if mmproj == NO_MMPROJ:
        return Selection(gguf=parts)
    if not (named := selection.files_named(listing, mmproj)):
        raise StartupError(f"--mmproj names {mmproj}, but there is no such file, here or beside the model.")
    return Selection(gguf=parts, mmproj=named[0])


def _model_files(folder: Path, chosen: Selection) -> ModelFiles:
    if not chosen.gguf:
        return ModelFiles(folder)
    parts = tuple(folder / part for part in chosen.gguf)
    return ModelFiles(parts[0].parent, parts, folder / chosen.mmproj if chosen.mmproj else None)


def _listing(folder: Path, pattern: str) -> list[str]:
    try:
        return [path.relative_to(folder).as_posix() for path in folder.glob(pattern) if not os.path.isdir(path)]
    except OSError as error:
        raise StartupError(f"{folder} cannot be opened ({error.strerror}).") from None


def _why_missing(path: Path) -> str:
    try:
        path.stat()
    except (FileNotFoundError, ValueError):
        pass
    except OSError as error:
        return f"cannot be opened ({error.strerror})"
    return "does not exist"


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()
