"""A server's first and second start, its memory, and its CPU use at rest. Linux only.

python benchmarks/start_and_memory.py HuggingFaceTB/SmolVLM-256M-Instruct --quantization int8
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

IDLE_SECONDS = 5


def start(arguments: list[str], cache: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "whimbrel.cli", "serve", *arguments, "--port", str(port)]
    began = time.perf_counter()
    server = psutil.Popen(command, env=os.environ | {"WHIMBREL_CACHE_DIR": cache}, stdout=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as http:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.1)
            seconds, processes = time.perf_counter() - began, [server, *server.children(recursive=True)]
            statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
            peak_mib = sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024
            http.post("/v1/completions", json={"prompt": [100] * 200, "max_tokens": 32}).raise_for_status()
        resident_mib = sum(process.memory_full_info().pss for process in processes) / 2**20
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(IDLE_SECONDS)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / IDLE_SECONDS
        return f"{seconds:.1f} s, peak {peak_mib:.0f} MiB, resident {resident_mib:.0f} MiB, idle CPU {idle:.1%}"
    finally:
        server.terminate()
        server.wait()


def main(arguments: list[str]) -> None:
    imports = f"import torch, transformers; transformers.AutoProcessor.from_pretrained({arguments[0]!r})"
    with tempfile.TemporaryDirectory() as cache:
        print("first start:", start(arguments, cache))
        print("second start:", start(arguments, cache))
        print(f"packed weights: {sum(pack.stat().st_size for pack in Path(cache).rglob('*.pack')) / 2**20:.0f} MiB")
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", imports], check=True)
    print(f"importing torch and the processor: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
