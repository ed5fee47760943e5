"""What attention costs one decoded token deep in a context, with each type of KV cache, at Qwen3-0.6B's shape.

python benchmarks/deep_attention.py [--depth 12288]
"""

import argparse
import statistics
import time

import numpy as np

from whimbrel.ops.cpu.backend import CpuOps

NUM_LAYERS, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE = 28, 16, 8, 128, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=12288)
    depth, rng = parser.parse_args().depth, np.random.default_rng(0)
    num_blocks = -(-depth // BLOCK_SIZE)
    for dtype in ("bfloat16", "int16", "int8"):
        ops = CpuOps(kv_cache_dtype=dtype)
        rows = ops.upload(rng.standard_normal((depth, NUM_KV_HEADS * HEAD_DIM), np.float32))
        slots, table = (ops.upload(np.arange(count, dtype=np.int32)[:, None]) for count in (depth, num_blocks))
        layers = [ops.allocate_kv(num_blocks, BLOCK_SIZE, NUM_KV_HEADS, HEAD_DIM) for _ in range(NUM_LAYERS)]
        for pages in layers:
            ops.write_kv(pages, rows, rows, slots)
        query = ops.upload(rng.standard_normal((1, NUM_HEADS * HEAD_DIM), np.float32))
        key_range, seconds = ops.upload(np.array([[0, 0, depth]], np.int32)), []
        for _ in range(20):
            start = time.perf_counter()
            for pages in layers:
                ops.paged_attention(query, pages, table, key_range, HEAD_DIM**-0.5)
            seconds.append(time.perf_counter() - start)
        size = sum(pages.num_bytes for pages in layers) / 2**20
        print(f"{dtype}: {1000 * statistics.median(seconds):.1f} ms a token, {size:.0f} MiB")


if __name__ == "__main__":
    main()
