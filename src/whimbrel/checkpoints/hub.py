"""Bring the chosen files of a repository on the Hugging Face hub into the hub's own cache."""

import errno
import glob
import logging
import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from whimbrel.checkpoints.hub_cache import CachedRepository, cache_root, is_commit, origin_of
from whimbrel.checkpoints.selection import Selection
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import size_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A model whose weights are about to be fetched."""

    name: str
    selection: Selection
    sizes: Mapping[str, int]  # of every file in the repository
    folder: Path | None  # a checkpoint's, which has all but its weights by now


Select: TypeAlias = Callable[[Collection[str]], Selection]  # from a listing; raises StartupError
Check: TypeAlias = Callable[[Download], object]  # raises StartupError

# A copy without one of these is not whole. Other programs leave out the rest, since they have no use for them.
_ESSENTIAL = re.compile(r"[^/]*(config\.json|\.safetensors)|tokenizer\.json|chat_template\.\w+")


def fetch(name: str, revision: str | None, select: Select, check: Check) -> tuple[Path, Selection]:
    """The folder that holds what `select` chose. `check` sees the model before any weights are fetched.

    The hub is asked only for files that the cache lacks, or where `revision` names a branch or a tag.
    """
    cache = CachedRepository(name)
    snapshot = cache.snapshot(revision)
    if snapshot and (revision is None or is_commit(revision)):
        selection = _whole_selection(snapshot, cache.listing(snapshot) or (), select)
        if selection:
            if revision is None:
                logger.info(
                    f"{name} is in the cache, at commit {snapshot.name[:7]}; --revision main looks for a newer."
                )
            return snapshot, selection
    try:
        return _download(name, revision, select, check)
    except StartupError:
        raise
    except Exception as error:  # the hub, its HTTP client and its native downloader each have their own
        return _older_copy(name, revision, select, error)


def how_to_replace(path: Path) -> str:
    """The hub takes a file in its cache for whole, so a damaged one is fetched again only by force."""
    if origin := origin_of(path):
        name, commit, file = origin
        return f"run `{shlex.join(['hf', 'download', name, file, '--revision', commit, '--force-download'])}`"
    return "download or copy it again"


def _whole_selection(snapshot: Path, listing: Collection[str], select: Select) -> Selection | None:
    with suppress(StartupError):
        selection = select(listing)
        if all(os.path.isfile(snapshot / path) for path in selection.files):
            return selection
    return None


def _download(name: str, revision: str | None, select: Select, check: Check) -> tuple[Path, Selection]:
    from huggingface_hub import HfApi, RepoFile, constants

    info = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    cache, commit = CachedRepository(name), str(info.sha)
    # Mirrors give sizes only in the tree.
    tree = HfApi().list_repo_tree(name, revision=commit, recursive=True)
    files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    sizes = {path: file.size for path, file in files.items()}
    selection = select(list(files))
    folder = _download_files(name, commit, selection.descriptions) if selection.descriptions else None
    blob_ids = {path: file.lfs.sha256 if file.lfs else file.blob_id for path, file in files.items()}
    if missing := [path for path in selection.weights if not cache.has(commit, path, blob_ids.get(path))]:
        check(Download(name, selection, sizes, folder))
        _check_disk(sum(sizes.get(path, 0) for path in missing))
    snapshot = _download_files(name, commit, selection.files)
    cache.move_ref(revision, commit)  # only now, so that a failed update leaves the old copy in use
    return snapshot, selection


def _check_disk(num_bytes: int) -> None:
    existing = next(folder for folder in (cache_root(), *cache_root().parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and num_bytes > usage.free:  # some network file systems report no size
        raise OSError(errno.ENOSPC, f"it takes {size_text(num_bytes)}, and the disk has {size_text(usage.free)} free")


def _download_files(name: str, commit: str, paths: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class DelayedBar(tqdm):
        """Shows only once there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["delay"] = 1
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:  # the hub calls `refresh`, which ignores the delay
            if self.format_dict["elapsed"] >= 1:
                super().display(*args, **options)

    patterns = [glob.escape(path) for path in paths]
    folder = snapshot_download(
        name, revision=commit, cache_dir=cache_root(), allow_patterns=patterns, tqdm_class=DelayedBar
    )
    return Path(folder)


def _older_copy(name: str, revision: str | None, select: Select, error: Exception) -> tuple[Path, Selection]:
    """After a failed download: the newest whole copy in the cache."""
    from huggingface_hub import errors

    cache = CachedRepository(name)
    for snapshot in cache.snapshots(revision):
        present = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if os.path.isfile(path)]
        essential = filter(_ESSENTIAL.fullmatch, cache.listing(snapshot) or ())
        if selection := _whole_selection(snapshot, sorted({*present, *essential}), select):
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning(
                    f"{name} could not be brought up to date ({_cause(error)}), so its copy in {snapshot} is used."
                )
            return snapshot, selection
    raise StartupError(_advice(name, revision, error)) from None


def _advice(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; check --revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name!r} is neither a folder nor a model on the Hugging Face hub; check its spelling."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{cache_root()} lacks the files of {name} that were asked for, and HF_HUB_OFFLINE forbids a download."
    code = _error_number(error)
    if code in (errno.ENOSPC, errno.EDQUOT):
        cause = getattr(error, "strerror", None) or os.strerror(code)
        return (
            f"There is no room to download {name} into {cache_root()} ({cause}); "
            "free some, or set HF_HOME to a folder on another disk."
        )
    if code in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR):
        return f"{name} cannot be downloaded ({_cause(error)}); set HF_HOME to a folder that you may write to."
    return (
        f"{name!r} is not a folder and could not be downloaded ({_cause(error)}); check its spelling and the network."
    )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _error_number(error: Exception) -> int | None:
    in_text = re.search(r"\(os error (\d+)\)", str(error))  # as the native downloader reports it
    return int(in_text[1]) if in_text else getattr(error, "errno", None)
