"""Two busy models on one server, against the same work done one model after the other.

    python benchmarks/several_models.py [MODEL MODEL]

Exits with 1 if together they keep less than 85% of the throughput of taking turns.
"""

import argparse
import asyncio
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"]
TARGET = 0.85
# name: (requests to each model, prompt tokens, output tokens)
WORKLOADS = {"one stream each": (1, 32, 96), "eight requests each": (8, 64, 32)}


@contextmanager
def serving(models: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "whimbrel.cli", "serve", *models, "--port", "0", "--preload"]
    flags = ["--disable-log-requests", "--no-enable-prefix-caching", "--speculation", "off"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield next(match[1] for line in server.stdout if (match := re.match(r"Ready +(\S+)", line)))
        finally:
            server.terminate()


async def seconds_for(client: httpx.AsyncClient, models: list[str], workload: tuple[int, int, int]) -> float:
    num_requests, num_prompt_tokens, num_output_tokens = workload
    numbers = random.Random(0)

    async def ask(model: str) -> None:
        prompt = [numbers.randrange(100, 10000) for _ in range(num_prompt_tokens)]
        body = {"model": model, "prompt": prompt, "max_tokens": num_output_tokens, "ignore_eos": True, "seed": 0}
        response = await client.post("/completions", json=body)
        assert response.json()["usage"]["completion_tokens"] == num_output_tokens, response.text

    started_at = time.perf_counter()
    await asyncio.gather(*(ask(model) for model in models for _ in range(num_requests)))
    return time.perf_counter() - started_at


async def measure(url: str, models: list[str], num_rounds: int) -> bool:
    meets_target = True
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        await seconds_for(client, models, (1, 8, 8))
        for name, workload in WORKLOADS.items():
            in_turn, together = [], []
            for _ in range(num_rounds):
                in_turn.append(sum([await seconds_for(client, [model], workload) for model in models]))
                together.append(await seconds_for(client, models, workload))
            kept = statistics.median(in_turn) / statistics.median(together)
            times = f"in turn {statistics.median(in_turn):.2f} s, together {statistics.median(together):.2f} s"
            print(f"{name}: {times}, {kept:.0%} kept")
            meets_target &= kept >= TARGET
    return meets_target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with serving(args.models) as url:
        return 0 if asyncio.run(measure(url, args.models, args.rounds)) else 1


if __name__ == "__main__":
    sys.exit(main())
