"""`whimbrel rm`: remove a model's download and its packed weights."""

import argparse
import sys
from contextlib import suppress

from whimbrel.checkpoints.hub_cache import CachedRepository
from whimbrel.checkpoints.hub_store import blobs_freed, remove_models, total_bytes
from whimbrel.cli.stored import StoredModel, find_stored, stored_models
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import size_text
from whimbrel.ops.cpu import pack_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Of your own folders and files, and of Ollama's models, only the packed weights are removed."
    parser.add_argument("models", nargs="+", metavar="MODEL", help="as `whimbrel list` or `whimbrel serve` names it")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask, even on a terminal")
    parser.add_argument("--dry-run", action="store_true", help="say what would be removed, and remove nothing")


def run(args: argparse.Namespace) -> int:
    try:
        return _remove(args)
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be removed ({error.strerror}); check its permissions.") from None


def _remove(args: argparse.Namespace) -> int:
    stored = stored_models()
    chosen = list(dict.fromkeys(find_stored(name, stored) for name in args.models))
    downloads = [model.download for model in chosen if model.download]
    all_downloads = [model.download for model in stored if model.download]
    freed = blobs_freed(downloads, all_downloads)
    packs = {pack for model in chosen for pack in model.packs}
    for model in chosen:
        if any(pack_store.is_held(pack.path) for pack in model.packs):
            raise StartupError(f"{model.name} is in use; stop the program that runs it first.")
    for model in chosen:
        print(_plan(model, total_bytes(freed.intersection(model.files))))
    if args.dry_run or not (downloads or packs):
        print("Nothing was removed.")
        return 0
    if sys.stdin.isatty() and not args.yes and not _is_confirmed():
        print("Nothing was removed.")
        return 1
    num_bytes = total_bytes(freed)
    remove_models(downloads, all_downloads)
    num_bytes += sum(pack_store.remove_unless_written(pack.path) for pack in packs)
    print(f"Removed {size_text(num_bytes)}.")
    return 0


def _plan(model: StoredModel, num_downloaded_bytes: int) -> str:
    lines = [model.name]
    if model.download:
        folder = CachedRepository(model.download.repository).folder
        lines.append(f"  remove {size_text(num_downloaded_bytes)} of downloads in {folder}")
    for pack in model.packs:
        lines.append(f"  remove {size_text(pack.num_bytes)} of packed weights ({pack.precision}), {pack.path}")
    if model.source == "Ollama":
        lines.append(f"  keep Ollama's files, which `ollama rm {model.name.removeprefix('ollama:')}` removes")
    elif model.source == "local" and model.files:
        lines.append("  keep the model's own files, which are yours")
    return "\n".join(lines)


def _is_confirmed() -> bool:
    with suppress(EOFError):
        return input("Go on? [y/N] ").strip().lower() in ("y", "yes")
    return False
