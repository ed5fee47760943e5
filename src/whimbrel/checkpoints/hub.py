"""Bring a model from the Hugging Face hub into the hub's own cache."""

import errno
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whimbrel.core.errors import StartupError

logger = logging.getLogger(__name__)

_DESCRIPTIONS = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = "model*.safetensors"


def download(name: str, revision: str | None, with_weights: bool, check: Callable[[Path], object]) -> Path:
    """`check` sees the folder before the large files are fetched, and may raise StartupError."""
    from huggingface_hub import constants, errors

    try:
        check(folder := _fetch(name, revision, _DESCRIPTIONS))
        return _fetch(name, revision, [*_DESCRIPTIONS, _WEIGHTS]) if with_weights else folder
    except StartupError:
        raise
    except errors.GatedRepoError:
        advice = f"{name} is gated: accept its terms at huggingface.co/{name}, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        advice = f"{name} has no revision {revision!r}; check --revision."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        advice = f"{name!r} is neither a folder nor a model on the Hugging Face hub; check its spelling."
    except Exception as error:  # the hub, its HTTP client and its native downloader each have their own
        code, cause = _error_number(error), str(error).strip().partition("\n")[0] or type(error).__name__
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise StartupError(
                f"There is no room to download {name} into {constants.HF_HUB_CACHE} ({os.strerror(code)}); "
                "free some, or set HF_HOME to a folder on another disk."
            ) from None
        if cached := _cached(name, revision, with_weights):
            logger.warning(f"{name} could not be brought up to date ({cause}), so its copy in {cached} is used.")
            return cached
        if code in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR):
            advice = f"{name} cannot be downloaded ({cause}); set HF_HOME to a folder that you may write to."
        else:
            advice = f"{name!r} is not a folder and could not be downloaded ({cause}); "
            advice += "check its spelling and the network."
    raise StartupError(advice)


def how_to_replace(path: Path) -> str:
    """The hub takes a file in its cache for whole, so a damaged one is fetched again only by force."""
    if found := re.search(r"/models--([^/]+)/snapshots/([^/]+)/(.+)", path.as_posix()):
        name, revision, file = found.groups()
        return f"run `hf download {name.replace('--', '/')} {file} --revision {revision} --force-download`"
    return "download or copy it again"


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Patient(tqdm):
        """Shows only once there is something to wait for, so a model that is already here starts quietly."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["delay"] = 1
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:  # the hub calls `refresh`, which ignores the delay
            if self.format_dict["elapsed"] >= 1:
                super().display(*args, **options)

    return Path(
        snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=["onnx/*"], tqdm_class=Patient
        )
    )


def _cached(name: str, revision: str | None, with_weights: bool) -> Path | None:
    """A copy that may be older than the hub's, or lack files that the program that fetched it had no use for."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except OSError:
        return None
    if isinstance(config, str) and (not with_weights or any(Path(config).parent.glob(_WEIGHTS))):
        return Path(config).parent
    return None


def _error_number(error: Exception) -> int | None:
    in_text = re.search(r"\(os error (\d+)\)", str(error))  # as the native downloader reports it
    return int(in_text[1]) if in_text else getattr(error, "errno", None)
