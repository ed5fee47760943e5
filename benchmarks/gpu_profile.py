"""Where the time of a step goes on a GPU, kernel by kernel, on the prompts of `whimbrel bench`.

python benchmarks/gpu_profile.py --model benchmarks/shapes/qwen3-0.6b --load-format dummy
"""

import argparse
import time
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.cli import bench
from whimbrel.cli.bench.engines import Job
from whimbrel.cli.bench.settings import BenchSettings
from whimbrel.cli.flags import read_settings
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.engine import Engine

NUM_KERNELS_SHOWN = 14


def timed_steps(engine: Engine, num_steps: int) -> float:
    """Milliseconds a step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(num_steps):
        engine.step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / num_steps


def report(title: str, engine: Engine, num_steps: int) -> None:
    timed_steps(engine, num_steps)  # compiles what is new
    step_ms = timed_steps(engine, num_steps)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        timed_steps(engine, num_steps)
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy_ms = sum(kernel.device_time_total for kernel in kernels) / 1e3 / num_steps
    print(f"\n{title}: {step_ms:.2f} ms a step, {busy_ms:.2f} ms in kernels")
    for kernel in kernels[:NUM_KERNELS_SHOWN]:
        kernel_ms = kernel.device_time_total / 1e3 / num_steps
        print(f"{kernel_ms:8.3f} ms {kernel.count / num_steps:6.0f} calls  {kernel.key[:70]}", flush=True)


def start(engine: Engine, prompts: list[list[int]], sampling: SamplingParams) -> None:
    for request_id in list(engine.scheduler.sequences):
        engine.abort(request_id)
    for index, prompt in enumerate(prompts):
        engine.add(Request(f"{index}-{time.monotonic_ns()}", Prompt(prompt), sampling))


def finish_prefill(engine: Engine) -> None:
    answering = set()
    while len(answering) < len(engine.scheduler.sequences):
        answering.update(new.request_id for new in engine.step())


def report_all(engine: Engine, prompts: list[list[int]], workload: BenchSettings) -> None:
    plain = SamplingParams(workload.temperature, workload.max_output_len, ignore_eos=True, seed=0)
    filtered = SamplingParams(
        workload.temperature, workload.max_output_len, top_k=20, top_p=0.95, ignore_eos=True, seed=0
    )

    start(engine, prompts, plain)
    report("Prefill", engine, 3)
    finish_prefill(engine)
    report(f"Decode, {len(prompts)} requests", engine, 10)
    for title, chosen, sampling in [
        (f"Decode, {len(prompts)} requests with top-k and top-p", prompts, filtered),
        ("Decode, 16 requests", prompts[:16], plain),
        ("Decode, 1 request", prompts[:1], plain),
    ]:
        start(engine, chosen, sampling)
        finish_prefill(engine)
        report(title, engine, 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_arguments(parser)
    args = parser.parse_args()
    workload = read_settings(args, BenchSettings)
    settings = replace(read_settings(args, EngineSettings), device="cuda", speculation="off", max_model_len=4096)
    checkpoint = open_checkpoint(workload.model, with_weights=settings.load_format != "dummy")
    engine = Engine(checkpoint, settings)
    report_all(engine, Job(checkpoint, workload, settings).prompts(), workload)


if __name__ == "__main__":
    main()
