"""What the prompt cache on disk gains after a restart, and what writing it costs.

python benchmarks/prompt_cache.py MODEL [--quantization int4] [--only restart | writing] [--folder DIR]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from random import Random

from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.core.request import NewTokens, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

NUM_REQUESTS, NUM_PROMPT_TOKENS, NUM_OUTPUT_TOKENS = 4, 256, 24  # of one round of traffic


def request(seed: int, num_prompt_tokens: int, num_output_tokens: int) -> Request:
    sampling = SamplingParams(temperature=0, max_tokens=num_output_tokens, ignore_eos=True, seed=0, logprobs=0)
    return Request(str(seed), Prompt(Random(seed).choices(range(100, 10000), k=num_prompt_tokens)), sampling)


def answer(engine: Engine, requests: list[Request]) -> tuple[float, list[NewTokens]]:
    """The seconds until the last token. Whatever is still unsaved then stays so."""
    began, news = time.perf_counter(), []
    for each in requests:
        engine.add(each)
    while engine.scheduler.sequences:
        news += engine.step()
    return time.perf_counter() - began, news


def save_all(engine: Engine) -> float:
    began = time.perf_counter()
    while engine.has_work:
        engine.step()
    return time.perf_counter() - began


def forget_pages(folder: str) -> None:
    """Take the entries out of the system's page cache, as a reboot would."""
    for file in Path(folder).rglob("*.entry"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_restart(checkpoint: Checkpoint, settings: EngineSettings, num_tokens: int) -> None:
    assert settings.prompt_cache_dir
    long = [request(0, num_tokens, 1)]
    engine = Engine(checkpoint, settings)
    cold, [expected] = answer(engine, long)
    saving = save_all(engine)
    saved_mib = engine.load().num_saved_bytes / 2**20
    print(f"{num_tokens:,} tokens, cold: {cold:.2f} s; {saved_mib:,.0f} MiB, all saved {saving:.2f} s later")
    del engine
    for case in ("restart", "reboot") if hasattr(os, "posix_fadvise") else ("restart",):
        if case == "reboot":
            forget_pages(settings.prompt_cache_dir)
        warm, [got] = answer(Engine(checkpoint, settings), long)
        assert (got.token_ids, got.logprobs) == (expected.token_ids, expected.logprobs)
        print(f"after a {case}: {warm:.2f} s, {cold / warm:.0f} times sooner, {got.num_cached_tokens:,} tokens cached")


def time_writing(checkpoint: Checkpoint, settings: EngineSettings, num_rounds: int) -> None:
    """Every prompt is new and the engine is never idle, which is the most that writing can cost."""
    engine = Engine(checkpoint, settings)
    disk, ratios = engine.kv_cache.disk, []
    for number in range(num_rounds):
        seconds = {}
        for is_writing in (True, False) if number % 2 else (False, True):  # in turns, so that noise slows both
            engine.kv_cache.disk = disk if is_writing else None
            first_seed = 1 + NUM_REQUESTS * (2 * number + is_writing)
            traffic = [request(first_seed + each, NUM_PROMPT_TOKENS, NUM_OUTPUT_TOKENS) for each in range(NUM_REQUESTS)]
            seconds[is_writing], _ = answer(engine, traffic)
        ratios.append(seconds[False] / seconds[True])
    engine.kv_cache.disk = disk
    busy_mib = engine.load().num_saved_bytes / 2**20
    saving = save_all(engine)
    all_mib = engine.load().num_saved_bytes / 2**20
    spread = f"{1 - max(ratios):.1%} to {1 - min(ratios):.1%}"
    print(f"writing costs {1 - statistics.median(ratios):.1%} of throughput (the median of {num_rounds}, {spread})")
    print(f"{busy_mib:,.0f} of {all_mib:,.0f} MiB were saved while busy, and the rest in {saving:.2f} s of idle time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--only", choices=["restart", "writing"])
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", help="on the disk that is to be measured (default: the temporary folder)")
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        settings = EngineSettings(quantization=args.quantization, speculation="off", prompt_cache_dir=folder)
        if args.only != "writing":
            time_restart(checkpoint, settings, args.tokens)
        if args.only != "restart":
            time_writing(checkpoint, settings, args.rounds)


if __name__ == "__main__":
    main()
