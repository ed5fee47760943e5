"""`whimbrel cache`: what Whimbrel keeps on disk between starts."""

import argparse
import os
import shutil
import time
from pathlib import Path

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import absolute_path
from whimbrel.ops.cpu import pack_store
from whimbrel.system.cache_folder import cache_folder, notes_folder
from whimbrel.system.prompt_folder import DamagedEntryError, PromptFolder, read_entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=list(_ACTIONS),
        default="list",
        help="verify reads every pack in full, and removes those that are damaged",
    )
    parser.add_argument(
        "--prompt-cache-dir",
        type=absolute_path,
        metavar="DIR",
        help="act on the prompts in this folder instead of the packed weights",
    )
    parser.epilog = (
        "The folder is WHIMBREL_CACHE_DIR, by default ~/.cache/whimbrel. All of it can be made again. "
        "WHIMBREL_CACHE_SIZE caps it (such as 50GiB; by default a quarter of its disk), or is off."
    )


def run(args: argparse.Namespace) -> int:
    try:
        if args.prompt_cache_dir:
            _PROMPT_ACTIONS[args.action](_prompt_folder(args.prompt_cache_dir))
        else:
            _ACTIONS[args.action]()
    except OSError as error:
        folder = args.prompt_cache_dir or cache_folder()
        raise StartupError(f"{folder} cannot be used ({error}); check its permissions.") from None
    return 0


def _list() -> None:
    packs = pack_store.stored_packs()
    for pack in packs:
        header = pack_store.read_header(pack.path)
        day = time.strftime("%Y-%m-%d", time.localtime(pack.last_used))
        precision, model = header.get("precision", ""), header.get("model", "(damaged)")
        print(f"{pack.num_bytes / 2**20:>9,.0f} MiB  {day}  {precision!s:8} {model}")
    total, cap = sum(pack.num_bytes for pack in packs), pack_store.cap_bytes()
    limit = f"the cap is {cap / 2**20:,.0f} MiB" if cap else "the cache is off"
    print(f"{total / 2**20:>9,.0f} MiB  of packed weights in {cache_folder()} ({limit})")
    if (chosen := os.environ.get("WHIMBREL_PROMPT_CACHE_DIR")) and PromptFolder(absolute_path(chosen)).path.is_dir():
        _list_prompts(PromptFolder(absolute_path(chosen)))


def _clear() -> None:
    shutil.rmtree(notes_folder(), ignore_errors=True)
    print(f"Freed {pack_store.remove_packs() / 2**20:,.0f} MiB in {cache_folder()}.")


def _verify() -> None:
    packs = pack_store.stored_packs()
    num_damaged = sum(pack_store.remove_if_damaged(pack.path) for pack in packs)
    print(f"{num_damaged} of {len(packs)} packs were damaged, and have been removed.")


def _prompt_folder(chosen: str) -> PromptFolder:
    folder = PromptFolder(chosen)
    if not folder.path.is_dir():
        raise StartupError(f"{chosen} holds no prompt cache; give the folder that `whimbrel serve` was given.")
    return folder


def _list_prompts(folder: PromptFolder) -> None:
    total = 0
    for model in folder.models():
        if entries := folder.entries(model):
            num_bytes = sum(entry.num_bytes for entry in entries)
            day = time.strftime("%Y-%m-%d", time.localtime(max(entries).last_used_ns / 1e9))
            print(f"{num_bytes / 2**20:>9,.0f} MiB  {day}  {folder.label(model)}")
            total += num_bytes
    print(f"{total / 2**20:>9,.0f} MiB  of cached prompts in {folder.path}")


def _clear_prompts(folder: PromptFolder) -> None:
    num_bytes = sum(entry.num_bytes for model in folder.models() for entry in folder.entries(model))
    with folder.writing(0, cap_bytes=0, waits=True):
        print(f"Freed {num_bytes / 2**20:,.0f} MiB in {folder.path}.")


def _verify_prompts(folder: PromptFolder) -> None:
    entries = [entry for model in folder.models() for entry in folder.entries(model)]
    num_damaged = 0
    for entry in entries:
        try:
            read_entry(Path(entry.path))
        except DamagedEntryError:
            num_damaged += 1
        except FileNotFoundError:  # a running server has trimmed the folder
            pass
    print(f"{num_damaged} of {len(entries)} entries were damaged, and have been removed.")


_ACTIONS = {"list": _list, "clear": _clear, "verify": _verify}
_PROMPT_ACTIONS = {"list": _list_prompts, "clear": _clear_prompts, "verify": _verify_prompts}
