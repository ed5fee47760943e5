"""`whimbrel cache`: what Whimbrel keeps on disk between starts."""

import argparse
import shutil
import time

from whimbrel.core.errors import StartupError
from whimbrel.system.cache_folder import cache_folder, notes_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.epilog = "The folder is WHIMBREL_CACHE_DIR, by default ~/.cache/whimbrel. All of it can be made again."


def run(args: argparse.Namespace) -> int:
    from whimbrel.ops.cpu.pack_file import pack_folder, read_header, remove_packs

    try:
        if args.action == "clear":
            shutil.rmtree(notes_folder(), ignore_errors=True)
            print(f"Freed {remove_packs() / 2**20:,.0f} MiB in {cache_folder()}.")
            return 0
        packs = sorted((path.stat().st_mtime, path.stat().st_size, path) for path in pack_folder().glob("*.pack"))
    except OSError as error:
        raise StartupError(f"{cache_folder()} cannot be used ({error}); check its permissions.") from None
    for modified, num_bytes, path in packs:
        header, day = read_header(path), time.strftime("%Y-%m-%d", time.localtime(modified))
        precision, model = header.get("precision", ""), header.get("model", "(damaged)")
        print(f"{num_bytes / 2**20:>9,.0f} MiB  {day}  {precision!s:9}{model}")
    print(f"{sum(size for _, size, _ in packs) / 2**20:>9,.0f} MiB  of packed weights in {cache_folder()}")
    return 0
