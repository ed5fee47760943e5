"""`whimbrel pull`: download a model, or bring it up to date, without starting it."""

import argparse
import asyncio
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from whimbrel.checkpoints.hub_cache import origin_of
from whimbrel.checkpoints.names import is_on_disk
from whimbrel.cli.flags import add_settings, read_settings
from whimbrel.core.settings import EngineSettings
from whimbrel.serving.settings import ModelSettings

if TYPE_CHECKING:
    from whimbrel.checkpoints.checkpoint import Checkpoint

_ENGINE_FLAGS = ("mmproj", "quantization")  # these decide what is fetched, and whether it fits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="as `whimbrel serve` takes it")
    parser.add_argument("--revision", default="main", help="branch, tag or commit (default: the newest of main)")
    parser.add_argument("--force", action="store_true", help="download a model that is too large for this memory")
    others = [entry.name for entry in fields(EngineSettings) if entry.name not in _ENGINE_FLAGS]
    add_settings(parser, EngineSettings, "as it will be started", without=others)


def run(args: argparse.Namespace) -> int:
    engine = read_settings(args, EngineSettings)
    for name in args.models:
        checkpoint = asyncio.run(_fetch(ModelSettings(model=name, revision=args.revision), engine, not args.force))
        origin = origin_of(Path(checkpoint.folder))
        if origin and not is_on_disk(name):
            print(f"{name} is ready, at commit {origin[1][:7]}: {checkpoint.folder}")
        else:
            print(f"{name} is on this disk, so there is nothing to download: {checkpoint.folder}")
    return 0


async def _fetch(settings: ModelSettings, engine: EngineSettings, must_fit: bool) -> "Checkpoint":
    """In the background, or Ctrl-C would wait for the files that are under way."""
    from whimbrel.serving.loading import find_checkpoint, in_background

    return await in_background(lambda: find_checkpoint(settings, engine, must_fit))
