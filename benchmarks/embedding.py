"""Embed passages of mixed length with all-MiniLM-L6-v2, beside ONNX Runtime, OpenVINO and llama.cpp.

    python -m venv peers && peers/bin/pip install onnxruntime openvino 'tokenizers<1'
    python benchmarks/embedding.py --peers-python peers/bin/python --llama-cpp ~/llama.cpp

Each engine runs in a process of its own, is warmed up, and is then timed from the texts to their unit vectors. Peers
get the passages sorted by length, in batches; Whimbrel gets them as they come. An error is the distance of a unit
vector from Whimbrel's at float32, which the tests hold to sentence-transformers: its mean and its largest.
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.system.machine import usable_threads

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
GGUF_TYPES = {"float32": "f32", "16-bit": "f16", "int8": "q8_0"}
ENGINES = ("whimbrel", "onnxruntime", "openvino", "llama.cpp")
MAX_TOKENS = 256


def make_passages(count: int, tokenizer: Tokenizer) -> list[str]:
    """Runs of 8 to 160 words from Python's language reference, with as many of each order of magnitude."""
    words = [word for word in " ".join(topics.values()).split() if len(word) < 20]
    rng, passages = random.Random(0), list[str]()
    while len(passages) < count:
        length, start = round(8 * 20 ** rng.random()), rng.randrange(len(words) - 160)
        passage = " ".join(words[start : start + length])
        if len(tokenizer.encode(passage)) <= MAX_TOKENS:
            passages.append(passage)
    return passages


def model_for(engine: str, precision: str, folder: Path, args: argparse.Namespace) -> str | None:
    """None if the engine is not at hand, or has no such precision."""
    if engine == "whimbrel":
        return str(folder)
    if engine != "llama.cpp":
        is_there = args.peers_python and precision in ONNX_FILES
        return hf_hub_download(ONNX_MODEL, ONNX_FILES[precision]) if is_there else None
    if not args.llama_cpp:
        return None
    path = args.cache / f"all-MiniLM-L6-v2-{GGUF_TYPES[precision]}.gguf"
    if not path.exists():
        converter = [sys.executable, args.llama_cpp / "convert_hf_to_gguf.py", folder]
        subprocess.run(
            [*converter, "--outfile", path, "--outtype", GGUF_TYPES[precision]], check=True, capture_output=True
        )
    return str(path)


def run(engine: str, job: dict[str, object], args: argparse.Namespace) -> tuple[float, np.ndarray]:
    python = args.peers_python if engine in ("onnxruntime", "openvino") else sys.executable
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.npz")
        command = [python, Path(__file__).with_name("embedding_engines.py"), engine, result]
        subprocess.run(command, input=json.dumps(job), text=True, check=True)
        with np.load(result) as saved:
            return float(saved["seconds"]), saved["vectors"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers-python", help="a Python with onnxruntime, openvino and tokenizers")
    parser.add_argument("--llama-cpp", type=Path, help="its source, built in build/")
    parser.add_argument("--engines", nargs="+", default=ENGINES, choices=ENGINES)
    parser.add_argument("--precisions", nargs="+", default=list(GGUF_TYPES), choices=list(GGUF_TYPES))
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8, help="of the peers")
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--rounds", type=int, default=3, help="each engine's fastest counts")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "embedding-benchmark"))
    args = parser.parse_args()
    args.cache.mkdir(exist_ok=True)

    folder = Path(open_checkpoint(MODEL).folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    passages = make_passages(args.passages, tokenizer)
    num_tokens = sum(map(len, tokenizer.encode_batch(passages)))
    print(f"{len(passages)} passages, {num_tokens} tokens, {args.threads} threads")
    job = {
        "passages": passages,
        "tokenizer": str(folder / "tokenizer.json"),
        "threads": args.threads,
        "batch_size": args.batch_size,
        "llama_server": str(args.llama_cpp / "build/bin/llama-server") if args.llama_cpp else None,
    }
    # The errors are those of the first passages, so that this run is short.
    exact = run("whimbrel", job | {"passages": passages[:64], "model": str(folder), "precision": "float32"}, args)[1]
    print(
        "| precision | engine | seconds | tokens/s | Whimbrel's lead | mean error | largest error |\n" + "|-" * 7 + "|"
    )
    for precision in args.precisions:
        models = {engine: model for engine in args.engines if (model := model_for(engine, precision, folder, args))}
        seconds, errors = dict.fromkeys(models, math.inf), {}
        for _ in range(args.rounds):
            for engine, model in models.items():
                taken, vectors = run(engine, job | {"model": model, "precision": precision}, args)
                seconds[engine] = min(seconds[engine], taken)
                errors[engine] = np.linalg.norm(vectors[: len(exact)] - exact, axis=1)
        for engine, taken in seconds.items():
            lead = taken / seconds.get("whimbrel", math.nan)
            figures = f"{taken:.2f} | {num_tokens / taken:.0f} | {lead:.2f}"
            error = f"{errors[engine].mean():.1e} | {errors[engine].max():.1e}"
            print(f"| {precision} | {engine} | {figures} | {error} |", flush=True)


if __name__ == "__main__":
    main()
