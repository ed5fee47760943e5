"""How a server's cost grows with the job, and what one hard client does to the others. Linux only.

    python benchmarks/scaling.py [growth] [neighbours] [refusals]

The model is the soak's tiny one, with one token a byte, so that the figures are the server's and not the arithmetic's.
Once it has started, the front end may map only 2 GiB more, and no request may take longer than two minutes.
"""

import base64
import http.client
import io
import json
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image
from soak_model import write_checkpoint

CONTEXT_TOKENS = 2**16
SPARE_BYTES = 2 * 2**30
PATIENCE_SECONDS = 120
RNG = np.random.default_rng(0)
SALTS = count()  # so that no request finds another's KV


@dataclass(frozen=True)
class Server:
    port: int
    front_end: psutil.Process
    worker: psutil.Process

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)

    def send(self, body: bytes) -> http.client.HTTPConnection:
        connection = self.connect()
        connection.request("POST", "/v1/chat/completions" if b'"messages"' in body[:20] else "/v1/completions", body)
        return connection

    def ask(self, *bodies: bytes, status: int = 200) -> bytes:
        """All at once. Gives the last reply, unparsed: parsing it would hold up the watchers in this process."""
        with ExitStack() as connections:
            for connection in [connections.enter_context(closing(self.send(body))) for body in bodies]:
                response = connection.getresponse()
                reply = response.read()
                assert response.status == status, reply[:500]
        return reply


@contextmanager
def serving() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        config = write_checkpoint(Path(folder, "model")) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT_TOKENS}))
        command = [sys.executable, "-m", "whimbrel.cli", "serve", str(config.parent), "--port", "0", "--threads", "1"]
        command += ["--disable-log-requests", "--shutdown-timeout", "0", "--offload-dir", folder]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                port = next(found[1] for line in process.stdout if (found := re.match(r"Ready .*:(\d+)/v1", line)))
                server = Server(int(port), process, process.children()[0])
                server.ask(*pictures(4), chat(clip(1)), *queue(8))  # the lazy imports and the threads
                process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + SPARE_BYTES,) * 2)
                yield server
            finally:
                process.terminate()


def body(**fields: Any) -> bytes:
    defaults = {"max_tokens": 1, "ignore_eos": True, "seed": 0, "cache_salt": str(next(SALTS))}
    return json.dumps(fields | {name: value for name, value in defaults.items() if name not in fields}).encode()


def chat(content: Any, **fields: Any) -> bytes:
    return body(messages=[{"role": "user", "content": content}], **fields)


def text(num_tokens: int) -> str:
    return RNG.choice(np.frombuffer(b"etaoin shrdlu ", np.uint8), num_tokens).tobytes().decode()


def part(kind: str, content: bytes) -> dict[str, Any]:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(content).decode()}"}}


def pictures(num_pictures: int) -> list[bytes]:
    files = [io.BytesIO() for _ in range(num_pictures)]
    for file in files:
        Image.fromarray(RNG.integers(0, 256, (448, 448, 3), np.uint8)).save(file, "JPEG")
    return [chat([part("image", file.getvalue()) for file in files])]


def clip(seconds: int) -> list[dict[str, Any]]:
    """320 x 240 at 10 frames a second, of which 32 are shown to the model."""
    file, scene = io.BytesIO(), RNG.integers(0, 256, (30, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = [av.VideoFrame.from_ndarray(np.roll(scene, 8 * at, 1)).reformat(format="yuv420p") for at in range(40)]
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast"}, width=320, height=240)
        for at in range(10 * seconds):
            frames[at % 40].pts = at
            container.mux(stream.encode(frames[at % 40]))
        container.mux(stream.encode())
    return [part("video", file.getvalue()) | {"max_frames": 32}]


def queue(num_requests: int) -> list[bytes]:
    return [chat(text(100), max_tokens=16) for _ in range(num_requests)]


# What grows: its usual size, and the requests of a size.
JOBS: dict[str, tuple[int, Callable[[int], list[bytes]]]] = {
    "Prompt tokens, 4 requests": (1000, lambda size: [chat(text(size)) for _ in range(4)]),
    "Messages, 4 requests": (
        50,
        lambda size: [body(messages=[{"role": "user", "content": text(8)} for _ in range(size)]) for _ in range(4)],
    ),
    "Output tokens, streamed": (500, lambda size: [chat("a", max_tokens=size, stream=True, stop=["the end"])]),
    "Output tokens, whole, 5 logprobs": (500, lambda size: [chat("a", max_tokens=size, top_logprobs=5)]),
    "Pictures of 448 x 448": (4, pictures),
    "Requests at once": (200, queue),
}


def cost(server: Server, bodies: list[bytes]) -> list[str]:
    """Processor time, and how far resident memory rose above what the process held before."""
    processes = (server.front_end, server.worker)
    seconds = [sum(process.cpu_times()[:2]) for process in processes]
    peaks = resident = [process.memory_info().rss for process in processes]
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(server.ask, *bodies)
        while not asking.done():
            time.sleep(0.005)
            peaks = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, processes, strict=True)]
        asking.result()
    return [
        f"{sum(process.cpu_times()[:2]) - before:.2f} s, {(peak - held) / 2**20:.0f} MiB"
        for process, before, peak, held in zip(processes, seconds, peaks, resident, strict=True)
    ]


def growth(server: Server) -> None:
    print("| What grows | Sizes | Front end | at ten times | Worker | at ten times |\n|---|---|---|---|---|---|")
    usual = {name: cost(server, make(size)) for name, (size, make) in JOBS.items()}
    for name, (size, make) in JOBS.items():
        figures = [figure for pair in zip(usual[name], cost(server, make(10 * size)), strict=True) for figure in pair]
        print(f"| {name} | {size:,} and {10 * size:,} | {' | '.join(figures)} |", flush=True)


def beside(server: Server, work: Callable[[], object]) -> str:
    """How long `work` took, and meanwhile the longest gap of a stream and the slowest answer of /health."""
    is_over, is_streaming = threading.Event(), threading.Event()

    def stream() -> float:
        arrivals = []
        while not is_over.is_set():
            with closing(server.send(chat("a", max_tokens=5000, stream=True, return_token_ids=True))) as connection:
                response = connection.getresponse()
                while not is_over.is_set() and response.read1():
                    arrivals.append(time.perf_counter())
                    is_streaming.set()
        return max(later - earlier for earlier, later in pairwise([*arrivals, time.perf_counter()]))

    def poll() -> float:
        longest = 0.0
        with closing(server.connect()) as connection:
            while not is_over.wait(0.005):
                began = time.perf_counter()
                connection.request("GET", "/health")
                assert json.load(connection.getresponse())["status"] == "ok"
                longest = max(longest, time.perf_counter() - began)
        return longest

    with ThreadPoolExecutor(2) as threads:
        watchers = [threads.submit(stream), threads.submit(poll)]
        is_streaming.wait(PATIENCE_SECONDS)
        began = time.perf_counter()
        try:
            work()
        finally:
            is_over.set()
        seconds = time.perf_counter() - began
    return " | ".join([f"{seconds:.2f}", *(f"{1000 * watcher.result():.0f}" for watcher in watchers)])


def read_slowly(server: Server, num_bytes: int) -> None:
    """For three seconds, of a stream that has soon filled every buffer on its way."""
    with closing(server.send(chat("a", max_tokens=20_000, top_logprobs=100, stream=True))) as connection:
        for _ in range(30):
            time.sleep(0.1)
            connection.sock.recv(num_bytes)


def send_slowly(server: Server) -> None:
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n")
        for _ in range(20):
            time.sleep(0.1)
            connection.sendall(b" ")


def neighbours(server: Server) -> None:
    def asking(content: bytes, status: int = 200) -> Callable[[], object]:
        return lambda: server.ask(content, status=status)

    clients = {
        "None": lambda: time.sleep(2),
        "Reads 10 kB a second": lambda: read_slowly(server, 1000),
        "Reads nothing": lambda: read_slowly(server, 0),
        "Sends 10 bytes a second": lambda: send_slowly(server),
        "A prompt of 20,000 tokens": asking(chat(text(20_000))),
        "A prompt of 8 million tokens, refused": asking(chat(text(8_000_000)), 400),
        "A video of 10 minutes": asking(chat(clip(600))),
        "A reply with 500,000 logprobs": asking(body(prompt=text(5000), echo=True, logprobs=99)),
        "A body of 120 MiB": asking(body(prompt="a", user="x" * 120 * 2**20)),
        "A body of 4 million token ids, refused": asking(body(prompt=[5] * 4_000_000), 400),
        "A body of 460,000 empty lists": asking(body(prompt="a", user=[[]] * 460_000)),
    }
    print("| The other client | Took, s | Longest gap of a stream, ms | Slowest /health, ms |\n|---|---|---|---|")
    for name, work in clients.items():
        print(f"| {name} | {beside(server, work)} |", flush=True)


def refusals(server: Server) -> None:
    """Each request is far past its limit."""
    tool = {"type": "function", "function": {"name": "f", "description": "x" * 2**24}}
    requests = {
        "--max-json-values": (413, lambda: b"[" + b"[]," * 40_000_000),
        "--max-json-depth": (400, lambda: b"[" * 500_000),
        "--max-messages": (400, lambda: body(messages=[{"role": "user", "content": ""}] * 100_000)),
        "--max-prompt-characters": (400, lambda: chat("x" * 10**8)),
        "--limit-mm-per-prompt": (400, lambda: chat([part("image", b"x")] * 20_000)),
        "--max-n": (400, lambda: chat("a", n=60_000)),
        "--max-answers": (400, lambda: body(prompt=["a"] * 1_000_000, n=128)),
        "--max-stop-strings": (400, lambda: chat("a", stop=["x"] * 1_000_000)),
        "--max-stop-length": (400, lambda: chat("a", stop="x" * 10**8)),
        "--max-logprobs": (400, lambda: chat("a", top_logprobs=1000)),
        "--max-reply-entries": (400, lambda: chat(text(60_000), n=128, prompt_logprobs=100)),
        "--max-schema-length": (400, lambda: chat("a", tools=[tool])),
    }
    print("| Past | Refused after, s | Front end's processor time, s |\n|---|---|---|")

    def time_refusal(flag: str, refuse: Callable[[], bytes]) -> None:
        began, used = time.perf_counter(), sum(server.front_end.cpu_times()[:2])
        assert flag.encode() in (reply := refuse()), reply
        seconds = time.perf_counter() - began
        print(f"| `{flag}` | {seconds:.2f} | {sum(server.front_end.cpu_times()[:2]) - used:.2f} |", flush=True)

    for flag, (status, make) in requests.items():
        time_refusal(flag, partial(server.ask, make(), status=status))
    time_refusal("--max-body-size", partial(server.ask, b" " * 2**28, status=413))
    with ExitStack() as waiting:
        for num_prompts in (8, 8, 2):  # times 128: every slot and every place in the queue
            asked = body(prompt=["a"] * num_prompts, n=128, max_tokens=60_000, stream=True)
            waiting.enter_context(closing(server.send(asked))).getresponse()
        time_refusal("--max-queued-requests", partial(server.ask, chat("a"), status=429))


def main(names: list[str]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a connection for each request of the queue
    parts = {each.__name__: each for each in (growth, neighbours, refusals)}
    if not set(names) <= set(parts):
        sys.exit(__doc__)
    with serving() as server:
        for name in names or parts:
            parts[name](server)
            print()


if __name__ == "__main__":
    main(sys.argv[1:])
