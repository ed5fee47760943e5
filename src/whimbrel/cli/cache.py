"""`whimbrel cache`: what Whimbrel keeps on disk between starts."""

import argparse
import shutil
import time

from whimbrel.core.errors import StartupError
from whimbrel.ops.cpu import pack_store
from whimbrel.system.cache_folder import cache_folder, notes_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=list(_ACTIONS),
        default="list",
        help="verify reads every pack in full, and removes those that are damaged",
    )
    parser.epilog = (
        "The folder is WHIMBREL_CACHE_DIR, by default ~/.cache/whimbrel. All of it can be made again. "
        "WHIMBREL_CACHE_SIZE caps it (such as 50GiB; by default a quarter of its disk), or is off."
    )


def run(args: argparse.Namespace) -> int:
    try:
        _ACTIONS[args.action]()
    except OSError as error:
        raise StartupError(f"{cache_folder()} cannot be used ({error}); check its permissions.") from None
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


def _clear() -> None:
    shutil.rmtree(notes_folder(), ignore_errors=True)
    print(f"Freed {pack_store.remove_packs() / 2**20:,.0f} MiB in {cache_folder()}.")


def _verify() -> None:
    packs = pack_store.stored_packs()
    num_damaged = sum(pack_store.remove_if_damaged(pack.path) for pack in packs)
    print(f"{num_damaged} of {len(packs)} packs were damaged, and have been removed.")


_ACTIONS = {"list": _list, "clear": _clear, "verify": _verify}
