"""`whimbrel bench`: offline throughput on random prompts, beside other engines."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from whimbrel.cli.bench.settings import BenchSettings
from whimbrel.cli.flags import add_settings, read_settings
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings

_COLUMNS = ("Inference Engine", "Output Tokens", "Time (s)", "Throughput (tokens/s)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, BenchSettings, "benchmark")
    add_settings(parser, EngineSettings, "engine (here --max-model-len defaults to 4096)")


def run(args: argparse.Namespace) -> int:
    args.max_model_len = read_settings(args, EngineSettings).max_model_len or 4096
    bench, engine = read_settings(args, BenchSettings), read_settings(args, EngineSettings)
    if not bench.model:
        raise StartupError("Name a model, as in `whimbrel bench --model HuggingFaceTB/SmolLM2-135M-Instruct`.")
    if bench.min_input_len > bench.max_input_len:
        raise StartupError(f"--min-input-len ({bench.min_input_len}) exceeds --max-input-len ({bench.max_input_len}).")
    if (longest := bench.max_input_len + bench.max_output_len) > args.max_model_len:
        raise StartupError(
            f"Input and output take up to {longest} tokens, but --max-model-len is {args.max_model_len}."
        )
    log = sys.stderr if bench.json else sys.stdout
    results = []
    for name in ("whimbrel", "vllm", "transformers") if bench.engine == "all" else (bench.engine,):
        print(f"Running {name}", file=log, flush=True)
        results.append(_measure(name, bench, engine))
        print(_summary(results[-1]), file=log, flush=True)
        if pool_bytes := results[-1].get("kv_cache_bytes"):  # engines mean different things by a share of the memory
            engine = replace(engine, kv_cache_memory=pool_bytes)
    print(json.dumps(results, indent=2) if bench.json else "\n" + _table(results, bench.markdown))
    return int("error" in results[0])  # Whimbrel, or the one engine that was asked for


def _measure(name: str, bench: BenchSettings, engine: EngineSettings) -> dict[str, Any]:
    """In a process of its own, so that it has all the memory and its crash ends no other."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "result.json")
        job = json.dumps({"name": name, "bench": asdict(bench), "engine": asdict(engine), "answer": str(answer)})
        command = [sys.executable, "-P", "-m", "whimbrel.cli.bench.engines"]
        status = subprocess.run(command, input=job.encode(), stdout=2, check=False).returncode
        result = json.loads(answer.read_text()) if answer.exists() else {"error": f"it crashed with status {status}"}
    return {"engine": name} | result


def _summary(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"{result['engine']} did not run: {result['error']}"
    lines = [
        f"Total: {result['output_tokens']}tok, Time: {result['seconds']:.2f}s, "
        f"Throughput: {result['tokens_per_second']:.2f}tok/s"
    ]
    if limits := result.get("limits"):
        lines.append(
            f"This machine reads {limits['bytes_per_second'] / 1e9:.1f} GB/s and peaks at "
            f"{limits['ops_per_second'] / 1e9:.0f} GOP/s in {result['precision']} ({result['instruction_set']})."
        )
    lines += [
        f"{phase.capitalize()} steps reach {shares['bandwidth']:.0%} of the bandwidth "
        f"and {shares['arithmetic']:.0%} of the arithmetic."
        for phase, shares in result.get("shares", {}).items()
    ]
    return "\n".join(lines)


def _table(results: list[dict[str, Any]], markdown: bool) -> str:
    rows = [_COLUMNS] + [
        (r["engine"], "-", "-", "did not run")
        if "error" in r
        else (r["engine"], str(r["output_tokens"]), f"{r['seconds']:.2f}", f"{r['tokens_per_second']:.2f}")
        for r in results
    ]
    lines = [[cell.ljust(len(title)) for cell, title in zip(row, _COLUMNS, strict=True)] for row in rows]
    lines.insert(1, ["-" * len(title) for title in _COLUMNS])
    return "\n".join(f"| {' | '.join(line)} |" if markdown else "  ".join(line).rstrip() for line in lines)
