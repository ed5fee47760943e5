"""Keep a server with two workers and a small KV pool under mixed load, kill a worker now and then, and check it.

python benchmarks/soak.py
python benchmarks/soak.py --model HuggingFaceTB/SmolVLM-256M-Instruct --kv-cache-memory 128MiB

Other flags go to `whimbrel serve`. The exit status is 1 if a check fails. A run of much under 10,000 requests may fail
the check of memory, since caches are then still filling.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from soak_model import write_adapter, write_checkpoint
from soak_traffic import ADAPTERS, PATIENCE_SECONDS, Job, Outcome, Traffic, send, with_fields

from whimbrel.checkpoints.checkpoint import open_checkpoint

# The caches are small enough to be full well before the second half, where memory must be flat.
FLAGS = "--num-workers 2 --kv-cache-memory 2MiB --encoder-cache-memory 256KiB --processor-cache-memory 4MiB"
# Whose turn it is, early in each eighth of the run. Worker 0 then lives on, so that a leak would add up.
VICTIMS = (0, 1, 0, 1, 1, 1, 1, 1)


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, process: psutil.Process) -> "Usage":
        return cls(process.memory_info().rss / 2**20, process.num_threads(), process.num_fds())


# What a process may gain over the second half: an allocator settles slowly, and a pool may start one more thread.
SLACK = Usage(mebibytes=8, threads=2, descriptors=0)


class Server:
    def __init__(self, process: subprocess.Popen[bytes], log_path: Path) -> None:
        self.pid, self.log_path = process.pid, log_path
        self.loads: dict[int, dict[str, Any]] = {}  # the latest of each life of a worker, by pid
        self.slowest_health_seconds = 0.0

        def announced() -> re.Match[str] | None:
            if process.poll() is not None:
                sys.exit(log_path.read_text())
            return re.search(r"Ready +http://127.0.0.1:(\d+)", log_path.read_text())

        self.port = int(until(announced, "the server's start")[1])

    def get(self, route: str) -> str:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET", route)
            return connection.getresponse().read().decode()

    def health(self) -> dict[str, Any]:
        began = time.monotonic()
        state = json.loads(self.get("/health"))
        self.slowest_health_seconds = max(self.slowest_health_seconds, time.monotonic() - began)
        self.loads |= {worker["pid"]: worker["load"] for worker in state["workers"] if worker["load"]}
        return state

    def ready_workers(self) -> list[dict[str, Any]] | None:
        workers = self.health()["workers"]
        return workers if all(worker["state"] == "ready" for worker in workers) else None

    def usage_at_rest(self) -> dict[str, Usage]:
        """Exits unless every request leaves the workers, and every block comes free."""

        def at_rest() -> list[dict[str, Any]] | None:
            workers = self.ready_workers() or []
            busy = [each["load"][name] for each in workers for name in ("num_running", "num_waiting", "kv_cache_usage")]
            return None if any(busy) else workers

        workers = until(at_rest, "workers that are ready and hold no request and no block")
        time.sleep(1)  # for the last connections to close
        pids = {"front end": self.pid} | {f"worker {each['id']}": each["pid"] for each in workers}
        return {name: Usage.of(psutil.Process(pid)) for name, pid in pids.items()}


class Soak:
    def __init__(self, server: Server, num_requests: int, concurrency: int, seed: int) -> None:
        self.server, self.num_requests, self.concurrency = server, num_requests, concurrency
        state = server.health()
        self.traffic = Traffic(num_requests, state["modalities"], state["context_tokens"], seed)
        self.solos: dict[int | None, Outcome] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.num_sent = self.num_kills = 0
        self._lock = threading.Lock()

    def run_alone(self) -> None:
        """One at a time and whole, each under a salt of its own, so that it finds no block cached."""
        for job in chain(*self.traffic.seeded.values()):
            outcome = self.solos[job.original] = send(self.server.port, with_fields(job, cache_salt=str(job.original)))
            if outcome.error:
                sys.exit(f"A sound request was refused: {outcome.error}")
        self.before = self.totals()

    def run_together(self, jobs: Iterator[Job]) -> None:
        with ThreadPoolExecutor(self.concurrency) as clients:
            running: set[Future[None]] = {clients.submit(self._client, jobs) for _ in range(self.concurrency)}
            while running:
                done, running = wait(running, 0.25)
                for client in done:
                    client.result()
                workers = self.server.ready_workers()
                if workers and self.num_sent / self.num_requests > (self.num_kills + 0.2) / len(VICTIMS):
                    psutil.Process(workers[VICTIMS[self.num_kills]]["pid"]).kill()
                    self.num_kills += 1

    def totals(self) -> Counter[str]:
        self.server.health()
        return sum((Counter(load) for load in self.server.loads.values()), Counter())

    def _client(self, jobs: Iterator[Job]) -> None:
        while True:
            with self._lock:
                if (job := next(jobs, None)) is None:
                    return
                self.num_sent += 1
            try:
                ending = self._judge(job, send(self.server.port, job))
            except Exception as error:
                ending = "FAULT"
                self.faults.append(f"{error!r:.500} in {job!r:.1000}")
            with self._lock:
                self.counts[f"{job.kind}: {ending}"] += 1

    def _judge(self, job: Job, outcome: Outcome) -> str:
        if job.kind == "abandoned":
            return "left"
        if job.kind == "malformed":
            assert outcome.error and outcome.error["code"] in (400, 404), outcome
            return "refused"
        if outcome.error:  # a request that two kills hit in a row may be taken for their cause
            assert outcome.error["code"] == 503 and "lost its worker twice" in outcome.error["message"], outcome.error
            return "given up"
        if job.original is None:
            return "answered"
        assert outcome == self.solos[job.original], "it differs from its solo run"
        return "equal to its solo run"


def until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited in vain for {what}.")
        time.sleep(0.2)
    return result


@contextmanager
def serving(model: str | None, flags: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        checkpoint = Path(open_checkpoint(model).folder) if model else write_checkpoint(Path(folder, "model"))
        adapters = [f"{name}={write_adapter(checkpoint, Path(folder, name), at)}" for at, name in enumerate(ADAPTERS)]
        command = [sys.executable, "-m", "whimbrel.cli", "serve", str(checkpoint), "--lora-modules", *adapters]
        command += ["--port", "0", "--shutdown-timeout", "0", "--disable-log-requests", *FLAGS.split(), *flags]
        environment = os.environ | ({} if model else {"WHIMBREL_CACHE_DIR": folder})
        with subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.terminate()


def report(soak: Soak, readings: list[dict[str, Usage]]) -> list[str]:
    """Print what happened, and return what is wrong with it."""
    server, faults, totals = soak.server, soak.faults, soak.totals() - soak.before
    failovers = re.search(r"^whimbrel:failovers_total\S* (\S+)", server.get("/metrics"), re.MULTILINE)
    happenings = {
        "workers killed": soak.num_kills,
        "answers moved to another worker": int(float(failovers[1])) if failovers else 0,
        "preemptions": totals["num_preemptions"],
        "prompt tokens": totals["num_prompt_tokens"],
        "prompt tokens found cached": totals["num_cached_tokens"],
        "output tokens": totals["num_output_tokens"],
    }
    media = {"media found encoded": totals["num_encoder_hits"], "media encoded": totals["num_encoder_misses"]}
    happenings |= media if "media" in soak.traffic.seeded else {}
    for name, count in [*sorted(soak.counts.items()), *happenings.items()]:
        print(f"{count:10,}  {name}")
    print(f"The slowest /health took {server.slowest_health_seconds:.2f} s. Every block is free.")
    faults += [f"There were no {name}, so the run shows too little." for name, n in happenings.items() if not n]
    print("At rest after a half, three quarters and all of the requests:")
    for name in readings[0]:
        series = dict(zip(Usage._fields, zip(*(each[name] for each in readings), strict=True), strict=True))
        print(f"  {name:10}", *(f"{unit} {[round(x, 1) for x in values]}" for unit, values in series.items()))
        for (unit, values), slack in zip(series.items(), SLACK, strict=True):
            if values[-1] > values[0] + slack:
                faults.append(f"The {unit} of {name} rose from {values[0]:.0f} to {values[-1]:.0f}.")
    log = server.log_path.read_text()
    if "Traceback" in log or log.count("Restarting it") != soak.num_kills:
        faults.append(f"The log shows a crash, or a worker that ended by itself:\n{log}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", help="a name on the hub or a folder (default: a tiny seeded Qwen2-VL)")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    with serving(args.model, flags) as server:
        soak, began = Soak(server, args.requests, args.concurrency, args.seed), time.monotonic()
        soak.run_alone()
        print(f"{len(soak.solos):,} solo runs took {time.monotonic() - began:.0f} s.", flush=True)
        jobs, readings, began = iter(soak.traffic), [], time.monotonic()
        for count in (args.requests // 2, args.requests // 4, None):
            soak.run_together(islice(jobs, count))
            readings.append(server.usage_at_rest())
            print(f"{soak.num_sent:,} requests after {time.monotonic() - began:.0f} s.", flush=True)
        faults = report(soak, readings)
    if faults:
        sys.exit("\n".join([f"FAILED, {len(faults)} times:", *faults[:20]]))
    print("PASSED")


if __name__ == "__main__":
    main()
