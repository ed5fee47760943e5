"""One engine's run for embedding.py, which starts this with the peers' own Python and sends the job as JSON."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

Job = dict[str, Any]
Embed = Callable[[list[str]], np.ndarray]
OPTIONS = {"float32": {"dtype": "float32"}, "16-bit": {}, "int8": {"quantization": "int8"}}


@contextmanager
def whimbrel(job: Job) -> Iterator[Embed]:
    from whimbrel import LLM

    with LLM(job["model"], threads=job["threads"], **OPTIONS[job["precision"]]) as llm:
        yield lambda texts: np.array([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)])


@contextmanager
def onnxruntime(job: Job) -> Iterator[Embed]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(job["model"], options, providers=["CPUExecutionProvider"])
    yield in_sorted_batches(job, lambda inputs: session.run(None, inputs)[0])


@contextmanager
def openvino(job: Job) -> Iterator[Embed]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then reports nothing
    import openvino

    options = {"INFERENCE_NUM_THREADS": job["threads"]}
    if job["precision"] == "float32":
        options["INFERENCE_PRECISION_HINT"] = "f32"
    model = openvino.Core().compile_model(job["model"], "CPU", options)
    yield in_sorted_batches(job, lambda inputs: model(inputs)[0])


def in_sorted_batches(job: Job, forward: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
    """Sorted by tokens, which leaves less padding than sentence-transformers' order by characters."""
    from tokenizers import Tokenizer

    tokenizer, size = Tokenizer.from_file(job["tokenizer"]), job["batch_size"]
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> np.ndarray:
        token_ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(ids) for ids in token_ids], kind="stable")
        sums = []
        for start in range(0, len(texts), size):
            rows = [token_ids[index] for index in order[start : start + size]]
            ids = np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])
            mask = (ids != 0).astype(np.int64)
            hidden = forward({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
            sums.append((mask[:, None].astype(np.float32) @ hidden)[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


@contextmanager
def llama_cpp(job: Job) -> Iterator[Embed]:
    """It packs texts without padding, so it gets them all in one request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = (
        f"--embeddings --host 127.0.0.1 --port {port} -t {job['threads']} -np 4 -c 2048 -b 512 -ub 512 --cache-ram 0"
    )
    command = [job["llama_server"], "-m", job["model"], *flags.split()]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def embed(texts: list[str]) -> np.ndarray:
        with direct.open(f"http://127.0.0.1:{port}/v1/embeddings", json.dumps({"input": texts}).encode()) as reply:
            return np.array([each["embedding"] for each in json.load(reply)["data"]])

    try:
        while True:
            try:
                direct.open(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                if server.poll() is not None:
                    sys.exit(f"{' '.join(command)} has ended.")
                time.sleep(0.05)
        yield embed
    finally:
        server.terminate()
        server.wait()


def main() -> None:
    engine, result = sys.argv[1:]
    job = json.load(sys.stdin)
    engines = {"whimbrel": whimbrel, "onnxruntime": onnxruntime, "openvino": openvino, "llama.cpp": llama_cpp}
    with engines[engine](job) as embed:
        embed(job["passages"][-16:])
        started = time.perf_counter()
        vectors = embed(job["passages"])
        np.savez(result, seconds=time.perf_counter() - started, vectors=vectors)


if __name__ == "__main__":
    main()
