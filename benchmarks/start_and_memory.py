"""What an install and a start cost, in time, disk and memory. Linux only; run it on a quiet machine.

python benchmarks/start_and_memory.py                  # starts of a text and of a vision model
python benchmarks/start_and_memory.py MODEL [FLAGS]    # starts of that model
python benchmarks/start_and_memory.py --install        # `make serve` and `pip install`, in a clean clone of HEAD
"""

import base64
import io
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from PIL import Image

from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.cluster.pin import files_read_by_workers
from whimbrel.core.settings import EngineSettings

MODELS = [[f"HuggingFaceTB/{name}-Instruct", "--quantization", "int8"] for name in ("SmolLM2-135M", "SmolVLM-256M")]
IMPORTS = "import numpy, tokenizers, uvicorn, jinja2, zmq, PIL.Image"
NUM_RUNS = 5
IDLE_SECONDS = 5
POLL_SECONDS = 0.02
# Without bytecode, every start would compile what it imports.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def seconds_of(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def row(name, value, target=""):
    print(f"| {name} | {value} | {target} |", flush=True)


@contextmanager
def serving(command, variables, folder=None):
    """Gives the process, a client, and the seconds until /health said yes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = ENVIRONMENT | variables | {"WHIMBREL_PORT": str(port)}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http:
        began = time.perf_counter()
        process = psutil.Popen(command, env=environment, cwd=folder, stdout=subprocess.DEVNULL, process_group=0)
        try:
            while not is_ready(http):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} ended with status {process.returncode}.")
                time.sleep(POLL_SECONDS)
            yield process, http, time.perf_counter() - began
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def complete(http, token_id):
    body = {"prompt": [token_id] * 32, "max_tokens": 8, "ignore_eos": True}
    http.post("/v1/completions", json=body).raise_for_status()


def describe_picture(http):
    file = io.BytesIO()
    Image.effect_mandelbrot((1024, 768), (-2, -1, 1, 1), 100).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe this picture."}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 16}
    http.post("/v1/chat/completions", json=body).raise_for_status()


def read_files(files):
    buffer = bytearray(2**20)
    for file in files:
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def drop_from_page_cache(files):
    for file in files:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_starts(arguments, import_seconds):
    checkpoint = open_checkpoint(arguments[0])
    files = files_read_by_workers(checkpoint, EngineSettings())
    command = [sys.executable, "-m", "whimbrel.cli", "serve", *arguments]
    row(f"**{' '.join(arguments)}**", "")
    with tempfile.TemporaryDirectory() as cache:
        variables = {"WHIMBREL_CACHE_DIR": cache}
        with serving(command, variables) as (server, http, _):
            measure_memory(server, http, takes_images="image" in checkpoint.family.modalities)
        runs = []
        for _ in range(NUM_RUNS):
            with serving(command, variables) as (_, http, seconds):
                runs.append((seconds, seconds_of(lambda: complete(http, 100)), seconds_of(lambda: complete(http, 101))))
    second, first_request, next_request = map(statistics.median, zip(*runs, strict=True))
    row("A second start", f"{second:.2f} s, {second / import_seconds:.1f} times the imports", "at most 4 times")
    row("Its first request, and its next", f"{first_request:.3f} s, {next_request:.3f} s")
    for place, prepare in (("on disk", drop_from_page_cache), ("in memory", read_files)):
        prepare(files)
        reading = seconds_of(lambda: read_files(files))
        prepare(files)
        with tempfile.TemporaryDirectory() as cache, serving(command, {"WHIMBREL_CACHE_DIR": cache}) as (_, _, first):
            times = f"{(first - second) / reading:.1f} times their reading ({reading:.2f} s)"
            row(f"A first start, files {place}", f"{first:.2f} s: a second start and {times}", "at most 3 times")


def measure_memory(server, http, takes_images):
    complete(http, 100)
    if takes_images:
        describe_picture(http)
    processes = [server, *server.children(recursive=True)]
    row("The front end, resident", f"{server.memory_info().rss / 2**20:.0f} MiB", "under 200 MiB")
    row("All processes", f"{sum(each.memory_full_info().pss for each in processes) / 2**20:.0f} MiB")
    time.sleep(IDLE_SECONDS)  # a first start hashes the checkpoint once it is idle
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(IDLE_SECONDS)
    after = sum(sum(each.cpu_times()[:2]) for each in processes)
    row("CPU at rest", f"{(after - before) / IDLE_SECONDS:.1%}")


def measure_install():
    """With empty caches of pip, the hub and Whimbrel, so the network's speed is part of it."""
    with tempfile.TemporaryDirectory() as folder:
        clone, plain = Path(folder, "clone"), Path(folder, "plain")
        subprocess.run(["git", "clone", "-q", Path(__file__).parents[1], clone], check=True)
        variables = {name: f"{folder}/{name}" for name in ("PIP_CACHE_DIR", "HF_HUB_CACHE", "WHIMBREL_CACHE_DIR")}
        variables["PYTHONPATH"] = ""
        with serving(["make", "serve"], variables, clone) as (_, http, seconds):
            seconds += seconds_of(lambda: describe_picture(http))
        row("`make serve`, to the first answer about a picture", f"{seconds:.0f} s", "under 90 s")
        subprocess.run([sys.executable, "-m", "venv", plain], check=True)
        empty_mb = megabytes_on_disk(plain)
        subprocess.run([plain / "bin/pip", "install", "-q", clone], env=ENVIRONMENT | variables, check=True)
        whole_mb = megabytes_on_disk(plain)
        row("`pip install .`", f"{whole_mb - empty_mb:.0f} MB, or {whole_mb:.0f} with pip itself", "under 500 MB")


def megabytes_on_disk(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*")) / 1e6


def main(arguments):
    print("| What | Measured | Target |\n|-|-|-|")
    if arguments == ["--install"]:
        measure_install()
        return
    runs = [
        seconds_of(lambda: subprocess.run([sys.executable, "-c", IMPORTS], env=ENVIRONMENT, check=True))
        for _ in range(NUM_RUNS)
    ]
    row(f"`{IMPORTS}`", f"{statistics.median(runs):.2f} s")
    for model in [arguments] if arguments else MODELS:
        measure_starts(model, statistics.median(runs))


if __name__ == "__main__":
    main(sys.argv[1:])
