"""Move one rank's part of some blocks between its pages and their files. The bytes mean nothing here."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct

from whimbrel.ops.interface import Handle, Ops
from whimbrel.system.prompt_folder import SUFFIX, read_entry, write_entry

_MAX_THREADS = 8


class StoredBlock(Struct, frozen=True):
    group: int
    block: int
    block_hash: bytes
    last_used_ns: int = 0


class Transfer(Struct, frozen=True, tag=True):
    direction: Literal["save", "load"]
    folder: str
    blocks: list[StoredBlock]


def entry_path(folder: str, group: int, block_hash: bytes, rank: int) -> str:
    return f"{folder}/{block_hash.hex()}-{group}-{rank}{SUFFIX}"


def run_transfer(transfer: Transfer, ops: Ops, pools: list[list[Handle]], rank: int) -> list[str | None]:
    """For each block, what went wrong. `pools` are by group."""

    def move(stored: StoredBlock) -> str | None:
        path = Path(entry_path(transfer.folder, stored.group, stored.block_hash, rank))
        try:
            if transfer.direction == "load":
                ops.import_block(pools[stored.group], stored.block, np.frombuffer(read_entry(path), np.uint8))
            else:
                write_entry(path, ops.export_block(pools[stored.group], stored.block))
                os.utime(path, ns=(stored.last_used_ns, stored.last_used_ns))
        except OSError as error:
            return str(error)
        return None

    num_threads = min(ops.num_threads, len(transfer.blocks), _MAX_THREADS)
    if num_threads <= 1:
        return list(map(move, transfer.blocks))
    with ThreadPoolExecutor(num_threads) as threads:  # no step runs meanwhile, so its cores are free
        return list(threads.map(move, transfer.blocks))
