"""How each kernel cuts its work, by the GPU's architecture and the size of the launch.

`tiles.json` maps architecture, kernel and the largest load to a tile; a kernel's last tile also takes all greater
loads. `benchmarks/tune_gpu.py` writes an architecture's part. The part named "default" fits the 99 KB of shared
memory that every supported GPU has. All tiles are for 16-bit activations, and those of attention for heads of 128.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

TABLE_PATH = Path(__file__).with_name("tiles.json")
TABLE = json.loads(TABLE_PATH.read_text())["architectures"]


class ProductTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int


class AttentionTile(NamedTuple):
    lanes: int  # a lane is one query head of one row
    tokens: int
    num_splits: int  # programs that share one row's keys
    num_warps: int
    num_stages: int


# The order of a sum follows the tile, so --deterministic takes these for every batch.
DETERMINISTIC_PRODUCT = ProductTile(32, 64, 64, 4, 4)
DETERMINISTIC_ATTENTION = AttentionTile(32, 64, 4, 4, 2)
FLOAT32_PRODUCT = ProductTile(16, 32, 64, 4, 2)


@cache
def architecture() -> str:
    if triton.knobs.runtime.interpret:
        return "default"
    return f"sm_{triton.runtime.driver.active.get_current_target().arch}"


def look_up(kernel: str, load: int) -> list[int]:
    tiles = TABLE.get(architecture(), {}).get(kernel) or TABLE["default"][kernel]
    for largest_load, tile in tiles.items():
        if load <= int(largest_load):
            return tile
    return tile
