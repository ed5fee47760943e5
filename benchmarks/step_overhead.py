"""What Python costs in a step, measured with a backend that does nothing.

    python benchmarks/step_overhead.py

Times are the process's CPU time, so a busy machine disturbs them little. The mean covers the steps in which requests
complete a block and take a new one; prompts differ in length, so some do in every step.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine
from whimbrel.ops.interface import QueuedTokens, SamplingRow

SHAPE = Path(__file__).parent / "shapes" / "qwen3-0.6b"
NOTHING = object()


class IdleOps:
    """Every op returns at once, and every token is 1."""

    device = instruction_set = "none"
    num_threads = 1
    num_spare_rows = 16
    max_logit_rows = 512

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "queue_sample":
            raise AttributeError(name)
        return lambda *args, **kwargs: NOTHING

    def record(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: NOTHING

    def kv_bytes_per_token(self, num_heads: int, head_dim: int) -> int:
        return 1

    def sample(self, logits: Any, rows: Sequence[int], draws: Sequence[SamplingRow]) -> list[int]:
        return [1] * len(rows)


class AsynchronousIdleOps(IdleOps):
    def queue_sample(self, logits: Any, rows: Sequence[int], draws: Sequence[SamplingRow]) -> QueuedTokens:
        return QueuedTokens(NOTHING, lambda: [1] * len(rows))


def step_seconds(ops: IdleOps, num_requests: int, num_steps: int) -> list[float]:
    settings = EngineSettings(load_format="dummy", kv_cache_memory=2**30, max_num_seqs=num_requests, speculation="off")
    with mock.patch("whimbrel.engine.engine.open_backend", return_value=ops):
        engine = Engine(open_checkpoint(str(SHAPE), with_weights=False), settings)
    rng = Random(0)
    for number in range(num_requests):
        prompt = Prompt(rng.choices(range(10000), k=rng.randint(100, 1024)))
        sampling = SamplingParams(temperature=0.6, seed=number, max_tokens=None, ignore_eos=True)
        engine.add(Request(str(number), prompt, sampling))
    while engine.load().num_pending_tokens:
        engine.step()
    seconds = []
    for _ in range(num_steps):
        start = time.process_time()
        num_news = len(engine.step())
        engine.take_events()
        seconds.append(time.process_time() - start)
    assert num_news == num_requests
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--steps", type=int, default=256)
    args = parser.parse_args()
    print("| Backend | Decoding requests | Best step, ms | Median | Mean |\n|-|-|-|-|-|")
    for name, kind in {"synchronous": IdleOps, "asynchronous": AsynchronousIdleOps}.items():
        for num_requests in args.requests:
            seconds = step_seconds(kind(), num_requests, args.steps)
            figures = (f"{1000 * summary(seconds):.3f}" for summary in (min, statistics.median, statistics.mean))
            print(f"| {name} | {num_requests} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
