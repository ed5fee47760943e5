"""Time the kernels' tiles on this GPU, and write the fastest to the table that the engine reads.

python benchmarks/tune_gpu.py [KERNEL ...]

The shapes are those of Qwen3-0.6B and Qwen3-30B-A3B. A tile whose result differs from the default tile's is left out.
"""

import argparse
import json
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from itertools import product

import torch
import triton
from torch import Tensor

from whimbrel.ops.cuda.kernels import attention, codes, experts, products, tiles
from whimbrel.ops.cuda.kernels.rotary import Pages

Launch = Callable[[], Tensor]

NUM_COPIES = 6  # launches that are timed together, each on other data, so that none reads from the L2 cache
BLOCK_SIZE, NUM_BLOCKS, HEAD_DIM = 32, 16384, 128
HEADS = [(16, 8), (32, 4)]
NUM_EXPERTS, TOP_K = 128, 8
EXPERT_SHAPES = [(1536, 2048), (2048, 768)]
DENSE_SHAPES = [(5120, 2048), (1024, 3072)]
PREFILL_WEIGHT = 0.1  # how often a step that has a graph is a chunk of one prompt
LOADS = {
    "decode_attention": [8, 32, 128, 512, 1024, 2048],  # rows times KV heads
    "prefill_attention": [8192],  # rows
    "experts_16": [0, 2, 8, 16, 32, 128, 512],  # rows for each expert
    "experts_8": [0, 8, 32, 512],
    "experts_4": [0, 8, 32, 512],
    "product_8": [16, 64, 256, 4096],  # rows
    "product_4": [16, 64, 256, 4096],
}


def candidates(kernel: str, load: int) -> list[tuple[int, ...]]:
    if kernel == "prefill_attention":
        return list(product([64, 128], [64, 128], [1], [4, 8], [2, 3]))
    if kernel == "decode_attention":
        splits = [count for count in (1, 2, 4, 8, 16, 32) if min(256, 8 * load) <= count * load <= 4096]
        narrow = product([16], [32, 64, 128], splits, [2, 4], [2, 3, 5])
        return [*narrow, *product([32, 64], [64], splits, [4], [2, 3, 5])]
    rows = [count for count in (16, 32, 64, 128) if min(load / 2, 64) <= count <= max(4 * load, 16)]
    outputs = [64, 128, 256] if kernel == "experts_16" else [64, 128]
    stages = [3, 5] if kernel == "experts_16" else [3]
    shapes = list(product(rows, outputs, [64, 128], stages))
    if 16 in rows:
        shapes += product([16], [16, 32, 64], [128, 256], [4])
    return [(*shape, 8 if shape[0] * shape[1] >= 128 * 128 else 4, num_stages) for *shape, num_stages in shapes]


@lru_cache(maxsize=2)
def random_pages(num_kv_heads: int, device: str) -> Pages:
    keys, values = torch.randn(2, NUM_BLOCKS * BLOCK_SIZE, num_kv_heads * HEAD_DIM, dtype=torch.bfloat16, device=device)
    return Pages(keys, values, BLOCK_SIZE, HEAD_DIM)


def attention_launch(heads: tuple[int, int], chunks: list[tuple[int, int]], device: str) -> Launch:
    """Each chunk is the tokens [start, end) of one sequence."""
    key_ranges, offset = [], 0
    for start, end in chunks:
        key_ranges += [(offset, 0, token + 1) for token in range(start, end)]
        offset += triton.cdiv(end, BLOCK_SIZE)
    table = torch.randperm(NUM_BLOCKS, dtype=torch.int32)[:offset, None].to(device)
    queries = torch.randn(len(key_ranges), heads[0] * HEAD_DIM, dtype=torch.bfloat16, device=device)
    ranges = torch.tensor(key_ranges, dtype=torch.int32).to(device)
    return partial(attention.paged_attention, queries, random_pages(heads[1], device), table, ranges, 0.1, False)


def attention_cases(kernel: str, load: int, device: str) -> list[tuple[float, list[Launch]]]:
    cases = []
    for heads in HEADS:
        if kernel == "prefill_attention":
            steps = [(1.0, [(0, 512)] * (load // 1024) + [(0, load // 2)])]
        else:
            num_rows = load // heads[1]
            ends = [1024] if num_rows == 1 else torch.randint(600, 1536, [num_rows]).tolist()
            steps = [(1.0, [(end - 1, end) for end in ends]), (PREFILL_WEIGHT, [(1024, 1024 + num_rows)])]
        for weight, chunks in steps:
            cases.append((weight, [attention_launch(heads, chunks, device) for _ in range(NUM_COPIES)]))
    return cases


def random_weight(shape: tuple[int, int], bits: int, num_matrices: int, device: str) -> codes.Packed:
    rows = torch.randn(num_matrices * shape[0], shape[1], dtype=torch.bfloat16, device=device)
    if bits == 16:
        return codes.Packed(*shape, rows)
    return codes.Packed(*shape, *codes.quantize(rows, bits), codes.Coding(bits))


def product_cases(kernel: str, load: int, device: str) -> list[tuple[float, list[Launch]]]:
    kind, bits = kernel.split("_")
    cases = []
    for shape in EXPERT_SHAPES if kind == "experts" else DENSE_SHAPES:
        if kind == "experts":
            weight = random_weight(shape, int(bits), NUM_EXPERTS, device)
            x = torch.randn(max(load * NUM_EXPERTS // TOP_K, 1), shape[1], dtype=torch.bfloat16, device=device)
            choices = [torch.rand(len(x), NUM_EXPERTS).topk(TOP_K).indices.int().to(device) for _ in range(NUM_COPIES)]
            groups = [experts.group_rows(x, chosen, NUM_EXPERTS)[1] for chosen in choices]
            launches = [partial(products.multiply, x, weight, False, each, TOP_K) for each in groups]
        else:
            x = torch.randn(load, shape[1], dtype=torch.bfloat16, device=device)
            weights = [random_weight(shape, int(bits), 1, device) for _ in range(NUM_COPIES)]
            launches = [partial(products.multiply, x, weight, False) for weight in weights]
        cases.append((1.0, launches))
    return cases


@lru_cache(maxsize=1)
def cases_of(kernel: str, load: int, device: str) -> list[tuple[float, list[Launch]]]:
    """Sets of launches, and the weight of each set's time."""
    return (attention_cases if kernel.endswith("attention") else product_cases)(kernel, load, device)


def use(kernel: str, tile: tuple[int, ...] | None) -> None:
    tiles.TABLE[tiles.architecture()] = {kernel: {"0": tile}} if tile else {}


def only_compile() -> None:
    launch = triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *args, warmup, **options: launch(kernel, *args, warmup=True, **options)


def compile_tile(kernel: str, load: int, tile: tuple[int, ...]) -> None:
    use(kernel, tile)
    for _, launches in cases_of(kernel, load, "meta"):
        launches[0]()


def compile_all(kernels: list[str], num_processes: int) -> None:
    """Fill Triton's cache on all cores, since compiling takes far longer than timing."""
    jobs = {}
    for kernel in kernels:
        for load in LOADS[kernel]:
            for tile in candidates(kernel, load):
                variant = (*tile[:2], tile[2] > 1, *tile[3:]) if kernel.endswith("attention") else tile
                jobs.setdefault((kernel, variant), (kernel, load, tile))
    with ProcessPoolExecutor(num_processes, multiprocessing.get_context("spawn"), only_compile) as pool:
        futures = {job: pool.submit(compile_tile, *job) for job in jobs.values()}
    for (kernel, _, tile), future in futures.items():
        if error := future.exception():
            print(f"{kernel} {tile} does not compile: {error!r}")


def microseconds(launches: list[Launch], ballast: Tensor) -> float:
    times = []
    for _ in range(2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        ballast.sum()  # keeps the GPU busy until all is queued, and empties its cache
        start.record()
        for launch in launches:
            launch()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / len(launches))
    return min(times)


def agree(got: Tensor, expected: Tensor) -> bool:
    return bool((got - expected).abs().max() < 0.02 * expected.abs().max())


def fastest(kernel: str, load: int, ballast: Tensor) -> tuple[int, ...]:
    cases, timed = cases_of(kernel, load, "cuda"), []
    use(kernel, None)
    expected = [launches[0]() for _, launches in cases]
    for tile in [tuple(tiles.look_up(kernel, load)), *candidates(kernel, load)]:
        use(kernel, tile)
        try:
            results = [launches[0]() for _, launches in cases]
        except (triton.OutOfResources, triton.CompilationError):
            continue
        if not all(map(agree, results, expected)):
            print(f"{kernel} {tile} gives another result")
            continue
        times = [microseconds(launches, ballast) for _, launches in cases]
        timed.append((sum(weight * time for (weight, _), time in zip(cases, times, strict=True)), tile, times))
    print(f"{kernel} at load {load}: the default tile, then the fastest; microseconds for each case")
    for _, tile, times in [timed[0], *sorted(timed)[:6]]:
        print(f"  {tile!s:24}", *(f"{time:8.1f}" for time in times), flush=True)
    return min(timed)[1]


def tune(kernels: list[str]) -> None:
    ballast = torch.ones(2**30, device="cuda")
    for kernel in kernels:
        chosen = {str(load): fastest(kernel, load, ballast) for load in LOADS[kernel]}
        table = json.loads(tiles.TABLE_PATH.read_text())
        own = table["architectures"].setdefault(tiles.architecture(), {})
        own |= {"measured_on": f"{torch.cuda.get_device_name()}, Triton {triton.__version__}", kernel: chosen}
        text = re.sub(r"\[[^]]*]", lambda tile: str(json.loads(tile[0])), json.dumps(table, indent=1))
        tiles.TABLE_PATH.write_text(text + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"{', '.join(LOADS)} (default: all)")
    kernels = parser.parse_args().kernels or list(LOADS)
    if unknown := set(kernels) - set(LOADS):
        parser.error(f"no kernel is named {', '.join(unknown)}")
    compile_all(kernels, min(len(os.sched_getaffinity(0)), 16))
    tune(kernels)


if __name__ == "__main__":
    main()
