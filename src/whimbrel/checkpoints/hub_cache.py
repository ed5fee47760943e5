"""Read the Hugging Face cache without the hub's client, which takes longer to import than a model takes to start."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

_LISTING_VERSION = 1  # of the client's trees/COMMIT.json


def cache_root() -> Path:
    """The variables are the client's, in its order."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(root))).absolute()


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch(r"[0-9a-f]{40}", revision))


def origin_of(path: Path) -> tuple[str, str, str] | None:
    """The repository and commit of a path in the cache, and the rest of the path."""
    found = re.search(r"/models--([^/]+)/snapshots/([^/]+)/?(.*)", path.as_posix())
    return (found[1].replace("--", "/"), found[2], found[3]) if found else None


class CachedRepository:
    def __init__(self, name: str) -> None:
        self.folder = cache_root() / f"models--{name.replace('/', '--')}"

    def snapshot(self, revision: str | None) -> Path | None:
        """Where the revision was when the hub was last asked. The folder may lack files, or be missing."""
        commit = revision if is_commit(revision) else self._commit_of(self._ref(revision))
        return self.folder / "snapshots" / commit if commit else None

    def snapshots(self, revision: str | None) -> list[Path]:
        """Those that may stand for the revision, newest first.

        Other programs move `main` before their download is complete, so what no branch or tag names is an older `main`.
        """
        current = self.snapshot(revision)
        older: list[Path] = []
        if revision in (None, "main"):
            with suppress(OSError):
                named = {self._commit_of(ref) for ref in self.folder.glob("refs/**/*")}
                unnamed = [folder for folder in self.folder.glob("snapshots/*") if folder.name not in named]
                older = sorted(unnamed, key=os.path.getmtime, reverse=True)
        return [current, *older] if current else older

    def listing(self, snapshot: Path) -> list[str] | None:
        """All that the hub has at this commit, if the client has noted it."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            tree = json.loads((self.folder / "trees" / f"{snapshot.name}.json").read_bytes())
            if tree["format_version"] == _LISTING_VERSION:
                return list(tree["files"])
        return None

    def has(self, commit: str, path: str, blob_id: str | None) -> bool:
        """Whether a file needs no download. Its bytes may have come with another commit."""
        is_blob_there = bool(blob_id) and os.path.isfile(f"{self.folder}/blobs/{blob_id}")
        return is_blob_there or os.path.isfile(self.folder / "snapshots" / commit / path)

    def move_ref(self, revision: str | None, commit: str) -> None:
        ref = self._ref(revision)
        if is_commit(revision) or self._commit_of(ref) == commit:
            return
        with suppress(OSError):  # in a read-only cache, the next start asks the hub again
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)

    def _ref(self, revision: str | None) -> Path:
        return self.folder / "refs" / (revision or "main")

    @staticmethod
    def _commit_of(ref: Path) -> str | None:
        with suppress(OSError, ValueError):
            if is_commit(commit := ref.read_text().strip()):
                return commit
        return None
