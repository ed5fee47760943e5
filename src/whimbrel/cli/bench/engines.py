"""Time one engine on the benchmark's prompts. Each goes from token ids to token ids, after one warm-up."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from whimbrel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from whimbrel.cli.bench.settings import BenchSettings
from whimbrel.core.errors import StartupError, WhimbrelError
from whimbrel.core.settings import EngineSettings

if TYPE_CHECKING:
    from whimbrel.engine.engine import Engine

_HIGHEST_TOKEN_ID = 10000
_WARM_UP_TOKENS = 4
_TRANSFORMERS_BATCH = 32  # it pads a batch to its longest prompt and keeps all of its KV


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    bench: BenchSettings
    engine: EngineSettings

    @property
    def text_config(self) -> dict[str, Any]:
        return self.checkpoint.filled_config.get("text_config") or self.checkpoint.filled_config

    def prompts(self) -> list[list[int]]:
        rng, highest = Random(self.bench.seed), min(_HIGHEST_TOKEN_ID, self.text_config["vocab_size"] - 1)
        lengths = (rng.randint(self.bench.min_input_len, self.bench.max_input_len) for _ in range(self.bench.num_seqs))
        return [[rng.randint(0, highest) for _ in range(length)] for length in lengths]

    def time(self, generate: Callable[[list[list[int]], int], int]) -> dict[str, Any]:
        """`generate` takes prompts and an output length, and returns the number of tokens it made."""
        generate([[0]], min(_WARM_UP_TOKENS, self.bench.max_output_len))
        prompts, start = self.prompts(), time.perf_counter()
        num_tokens = generate(prompts, self.bench.max_output_len)
        seconds = time.perf_counter() - start
        if num_tokens != (wanted := len(prompts) * self.bench.max_output_len):
            raise StartupError(f"it made {num_tokens} of {wanted} tokens; check --kv-cache-memory.")
        return {"output_tokens": num_tokens, "seconds": seconds, "tokens_per_second": num_tokens / seconds}


def time_whimbrel(job: Job) -> dict[str, Any]:
    from tqdm import tqdm

    from whimbrel.cli.bench.peaks import Meter, measure_limits
    from whimbrel.core.request import Prompt, Request
    from whimbrel.core.sampling import SamplingParams
    from whimbrel.engine.engine import Engine
    from whimbrel.ops.backends import warn_of_unused_gpu

    if job.engine.device == "auto":
        warn_of_unused_gpu()
    # Models loop on random prompts, which would flatter speculation.
    engine = Engine(job.checkpoint, replace(job.engine, speculation="off"))
    meter = Meter(job.text_config, engine.info.precision)

    def generate(prompts: list[list[int]], length: int) -> int:
        for index, prompt in enumerate(prompts):
            sampling = SamplingParams(job.bench.temperature, length, ignore_eos=True, seed=job.bench.seed + index)
            engine.add(Request(str(index), Prompt(prompt), sampling))
        meter.totals.clear()
        num_tokens = 0
        with tqdm(
            total=len(prompts) * length, unit="tok", disable=not job.bench.tqdm or length <= _WARM_UP_TOKENS
        ) as bar:
            while engine.has_work:
                count = sum(len(new.token_ids) for new in meter.step(engine))
                num_tokens += count
                bar.update(count)
        return num_tokens

    result = job.time(generate)
    limits = measure_limits(engine.runner.ops, engine.info.precision)
    result["kv_cache_bytes"] = _pool_bytes(engine)
    result |= {"precision": engine.info.precision, "instruction_set": engine.info.instruction_set}
    return result | ({"limits": asdict(limits), "shares": meter.shares(limits)} if limits else {})


def _pool_bytes(engine: "Engine") -> int:
    """Of one rank."""
    ops, groups = engine.executor.ops, zip(engine.executor.loaded.cache_groups, engine.kv_cache.groups, strict=True)
    return sum(
        layers.num_layers * layers.spec.bytes_per_block(ops, engine.info.block_size) * group.pool.num_blocks
        for layers, group in groups
    )


def time_vllm(job: Job) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    shared = (
        "dtype",
        "load_format",
        "max_model_len",
        "gpu_memory_utilization",
        "tensor_parallel_size",
        "enforce_eager",
    )
    options = {name: getattr(job.engine, name) for name in shared}
    if job.engine.kv_cache_memory:
        options["kv_cache_memory_bytes"] = job.engine.kv_cache_memory
    llm = LLM(job.checkpoint.folder, skip_tokenizer_init=True, seed=job.bench.seed, **options)

    def generate(prompts: list[list[int]], length: int) -> int:
        sampling = SamplingParams(
            temperature=job.bench.temperature, max_tokens=length, ignore_eos=True, detokenize=False
        )
        results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=job.bench.tqdm)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return job.time(generate)


def time_transformers(job: Job) -> dict[str, Any]:
    import torch
    from tqdm import tqdm
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

    device = "cuda" if job.engine.device != "cpu" and torch.cuda.is_available() else "cpu"
    maker = AutoModelForImageTextToText if job.checkpoint.family.modalities else AutoModelForCausalLM
    if job.engine.load_format == "dummy":
        with torch.device(device):
            dtype = "bfloat16" if job.engine.dtype == "auto" else job.engine.dtype
            model = maker.from_config(AutoConfig.from_pretrained(job.checkpoint.folder), dtype=getattr(torch, dtype))
    else:
        model = maker.from_pretrained(job.checkpoint.folder, dtype=job.engine.dtype).to(device)
    model.eval().generation_config = GenerationConfig(pad_token_id=0)  # no EOS, and none of the checkpoint's sampling
    sampling = {"do_sample": True, "temperature": job.bench.temperature, "top_k": 0} if job.bench.temperature else {}
    torch.manual_seed(job.bench.seed)

    def generate(prompts: list[list[int]], length: int) -> int:
        num_tokens, prompts = 0, sorted(prompts, key=len)
        for start in tqdm(range(0, len(prompts), _TRANSFORMERS_BATCH), unit="batch", disable=not job.bench.tqdm):
            batch = prompts[start : start + _TRANSFORMERS_BATCH]
            ids = torch.tensor([[-1] * (len(batch[-1]) - len(prompt)) + prompt for prompt in batch], device=device)
            out = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=length, **sampling)
            num_tokens += out[:, ids.shape[1] :].cpu().numel()
        return num_tokens

    return job.time(generate)


ENGINES = {"whimbrel": time_whimbrel, "vllm": time_vllm, "transformers": time_transformers}


def main() -> None:
    order = json.load(sys.stdin)
    name, bench, engine = order["name"], BenchSettings(**order["bench"]), EngineSettings(**order["engine"])
    try:
        if not find_spec(name):
            raise StartupError(f"it is not installed (pip install {name}).")
        if name != "whimbrel" and engine.quantization:
            print(f"{name} runs without --quantization, which is Whimbrel's own.", file=sys.stderr)
        checkpoint = open_checkpoint(
            bench.model or "", None, engine.load_format != "dummy", engine.mmproj, engine.tokenizer
        )
        if checkpoint.task != "generate" or engine.task not in ("auto", "generate") or engine.pooling:
            raise StartupError("it is timed only on models that generate text.")
        if name != "whimbrel" and checkpoint.gguf:
            raise StartupError("it is compared on checkpoints only, not on GGUF files.")
        result = ENGINES[name](Job(checkpoint, bench, engine))
    except WhimbrelError as error:
        result = {"error": str(error)}
    Path(order["answer"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
