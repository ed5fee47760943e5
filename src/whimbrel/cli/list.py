"""`whimbrel list`: the models on this disk."""

import argparse

from whimbrel.checkpoints.hub_cache import cache_root
from whimbrel.checkpoints.hub_store import total_bytes
from whimbrel.cli.stored import StoredModel, stored_models
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import size_text
from whimbrel.system.cache_folder import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It shows all of the Hugging Face cache, which other programs share, what Ollama has pulled, "
        "and those of your own folders and files that have been started."
    )


def run(args: argparse.Namespace) -> int:
    try:
        models = stored_models()
    except OSError as error:
        raise StartupError(f"{error.filename} cannot be read ({error.strerror}); check its permissions.") from None
    if not models:
        print("There is no model on this disk; `whimbrel pull HuggingFaceTB/SmolVLM-256M-Instruct` fetches one.")
        return 0
    rows = [("NAME", "SOURCE", "SIZE", "PACKED"), *map(_row, models)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for name, source, size, packed in rows:
        print(f"{name:{widths[0]}}  {source:{widths[1]}}  {size:>{widths[2]}}  {packed}".rstrip())
    downloaded = total_bytes(file for model in models if model.download for file in model.files)
    packs = {pack for model in models for pack in model.packs}
    print(f"\n{size_text(downloaded)} of downloads in {cache_root()}")
    print(f"{size_text(sum(pack.num_bytes for pack in packs))} of packed weights in {cache_folder()}")
    return 0


def _row(model: StoredModel) -> tuple[str, str, str, str]:
    name = model.name if model.name.isprintable() else repr(model.name)
    source = f"{model.source}, unfinished" if model.download and model.download.is_unfinished else model.source
    size = size_text(total_bytes(model.files)) if model.files else "gone"
    return name, source, size, ", ".join(f"{size_text(pack.num_bytes)} ({pack.precision})" for pack in model.packs)
