"""How prefill and decode speed up with the number of threads, on random weights of a model's shape.

python benchmarks/thread_scaling.py --model benchmarks/shapes/qwen3-0.6b --threads 1 2 4 8 16
"""

import argparse
import statistics
import time

import numpy as np

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

PROMPT_TOKENS, NUM_STEPS, NUM_ROUNDS = 512, 24, 2


def step_seconds(engine: Engine) -> list[float]:
    sampling = SamplingParams(temperature=0, max_tokens=1 + NUM_STEPS, ignore_eos=True, seed=0)
    engine.add(Request("r", Prompt(list(range(100, 100 + PROMPT_TOKENS))), sampling))
    seconds = []
    while engine.has_work:
        start = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--threads", type=int, nargs="+", required=True)
    args = parser.parse_args()
    settings = EngineSettings(
        device="cpu",
        quantization=args.quantization,
        load_format="dummy",
        speculation="off",
        enable_prefix_caching=False,
    )
    engine = Engine(open_checkpoint(args.model), settings)
    ops, probe = engine.runner.ops, np.ones(2**30, np.uint8)
    print(f"{ops.instruction_set}, {args.quantization}")
    print("| Threads | Prefill, tokens/s | Decode, tokens/s | The machine reads, GB/s |\n|-|-|-|-|")
    for num_threads in args.threads:
        ops.pool = ops.core.ThreadPool(num_threads)
        rounds = [step_seconds(engine) for _ in range(NUM_ROUNDS)]
        prefill = PROMPT_TOKENS / min(seconds[0] for seconds in rounds)
        decode = 1 / min(statistics.median(seconds[1:]) for seconds in rounds)
        bandwidth = ops.pool.measure_bytes_per_second(probe) / 1e9
        print(f"| {num_threads} | {prefill:.0f} | {decode:.1f} | {bandwidth:.0f} |", flush=True)


if __name__ == "__main__":
    main()
