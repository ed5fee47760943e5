"""Keep every route of a server busy while its models load and unload, kill a worker now and then, and check it.

python benchmarks/soak_several.py [--seconds 120]

Five models share three places, and a sixth cannot be loaded. Every answer must equal that of a quiet server. In the end
no worker may be left, and the front end may hold no more than it did halfway. The exit status is 1 if a check fails.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import httpx
import psutil
from soak import Server, Usage, until
from soak_model import write_adapter, write_checkpoint
from soak_routes import Call, refused_calls, send, sound_calls
from soak_traffic import PATIENCE_SECONDS

CONFIG = """
port = 0
shutdown-timeout = 0
disable-log-requests = true
max-loaded-models = 3
idle-timeout = 1
max-stored-responses-size = "64KiB"

[models.chat]
lora-modules = { adapter = "adapter" }

[models.other]
model = "chat"
quantization = "int8"
num-workers = 2

[models.embed]
model = "sentence-transformers/all-MiniLM-L6-v2"

[models.rerank]
model = "cross-encoder/ms-marco-MiniLM-L6-v2"

[models.speech]
model = "openai/whisper-tiny"
quantization = "int8"

[models.broken]
"""
# Tokenizers come and go, and the allocator keeps some of what they had. Thread pools fill slowly.
SLACK = Usage(mebibytes=40, threads=4, descriptors=0)
_SECONDS_BETWEEN_KILLS = 15
_REFUSED_SHARE = _ABANDONED_SHARE = 0.08


class Soak:
    def __init__(self, server: Server, seed: int) -> None:
        self.server, self.rng = server, Random(seed)
        self.sound, self.refused = sound_calls(self.rng), refused_calls(self.rng)
        self.solos: dict[Call, object] = {}
        self.endings: list[str] = []
        self.faults: list[str] = []
        self.num_kills = self.most_loaded = 0

    def client(self) -> httpx.Client:
        return httpx.Client(base_url=f"http://127.0.0.1:{self.server.port}", trust_env=False)

    def run_alone(self) -> None:
        with self.client() as client:
            for call in self.sound:
                status, self.solos[call] = send(client, call, PATIENCE_SECONDS)
                if status != 200:
                    sys.exit(f"A sound request to {call.route} was refused: {self.solos[call]}")

    def run_together(self, seconds: float, concurrency: int) -> None:
        ends_at, kill_at = time.monotonic() + seconds, time.monotonic() + _SECONDS_BETWEEN_KILLS / 2
        with ThreadPoolExecutor(concurrency) as pool:
            clients = [pool.submit(self._client, Random(self.rng.random()), ends_at) for _ in range(concurrency)]
            while wait(clients, 0.25).not_done:
                loaded = [model for model in self.server.health()["models"] if model["state"] == "loaded"]
                self.most_loaded = max(self.most_loaded, len(loaded))
                workers = [each for model in loaded for each in model["workers"] if each["state"] == "ready"]
                if workers and time.monotonic() > kill_at:
                    with suppress(psutil.NoSuchProcess):
                        psutil.Process(self.rng.choice(workers)["pid"]).kill()
                        self.num_kills += 1
                    kill_at = time.monotonic() + _SECONDS_BETWEEN_KILLS
        for client in clients:
            client.result()

    def usage_at_rest(self) -> Usage:
        """Exits unless every model is unloaded, which shows that no lease is left."""
        until(lambda: not self.server.health()["workers"], "every model to be unloaded")
        time.sleep(1)  # for the last connections to close
        front_end = psutil.Process(self.server.pid)
        if left := [each for each in front_end.children() if "whimbrel.cluster.worker" in each.cmdline()]:
            self.faults.append(f"Workers are left: {left}")
        return Usage.of(front_end)

    def _client(self, rng: Random, ends_at: float) -> None:
        """Like a real one, it stays with a model for a while."""
        with self.client() as client:
            while time.monotonic() < ends_at:
                model = rng.choice(self.sound).model
                for _ in range(rng.randint(1, 2 if model == "speech" else 30)):
                    if time.monotonic() < ends_at:
                        self._call(client, rng, model)

    def _call(self, client: httpx.Client, rng: Random, model: str | None) -> None:
        calls = self.refused if rng.random() < _REFUSED_SHARE else [each for each in self.sound if each.model == model]
        call, leaves = rng.choice(calls), rng.random() < _ABANDONED_SHARE
        try:
            status, reply = send(client, call, rng.choice([0.002, 0.05, 0.5]) if leaves else PATIENCE_SECONDS)
            if "lost its worker" in str(reply):  # a request that several kills hit may be taken for their cause
                self.endings.append(f"{call.route}: given up")
                return
            assert status == call.status, f"{status}: {reply}"
            assert status != 200 or reply == self.solos[call], f"it differs from its solo run: {reply}"
            ending = "equal to its solo run" if status == 200 else "refused"
        except Exception as error:
            ending = "left" if leaves and isinstance(error, httpx.TimeoutException) else "FAULT"
            if ending == "FAULT":
                self.faults.append(f"{error!r:.500} in {call.route} {call.body!r:.300}")
        self.endings.append(f"{call.route}: {ending}")


@contextmanager
def serving() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:
        folder = Path(name)
        checkpoint = write_checkpoint(folder / "chat")
        write_adapter(checkpoint, folder / "adapter", 0)
        os.truncate(shutil.copytree(checkpoint, folder / "broken") / "model.safetensors", 100_000)
        (folder / "models.toml").write_text(CONFIG)
        command = [sys.executable, "-m", "whimbrel.cli", "serve", "--config", str(folder / "models.toml")]
        environment = os.environ | {"WHIMBREL_CACHE_DIR": name}
        with subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.terminate()


def report(soak: Soak, halfway: Usage, last: Usage) -> list[str]:
    """Print what happened, and return what is wrong with it."""
    server, faults = soak.server, soak.faults
    loads = re.findall(r'^whimbrel:model_loads_total\{model_name="(\w+)"\} (\d+)', server.get("/metrics"), re.MULTILINE)
    for name, count in sorted(Counter(soak.endings).items()):
        print(f"{count:8,}  {name}")
    print(f"Loads: {', '.join(f'{name} {count}' for name, count in loads)}. Workers killed: {soak.num_kills}.")
    print(f"The slowest /health took {server.slowest_health_seconds:.2f} s.")
    faults += [f"{name} was never reloaded." for name, count in loads if int(count) < 2 and name != "broken"]
    if soak.most_loaded > 3:
        faults.append(f"{soak.most_loaded} models were loaded at once.")
    for unit, before, after, slack in zip(Usage._fields, halfway, last, SLACK, strict=True):
        print(f"The front end's {unit} at rest: {before:.0f} halfway, {after:.0f} in the end.")
        if after > before + slack:
            faults.append(f"The front end's {unit} rose.")
    log = server.log_path.read_text()
    if "Traceback" in log or log.count("Restarting it") > soak.num_kills:
        faults.append(f"The log shows a crash, or a worker that ended by itself:\n{log}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--concurrency", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with serving() as server:
        soak, readings = Soak(server, args.seed), []
        soak.run_alone()
        for _ in range(2):
            soak.run_together(args.seconds / 2, args.concurrency)
            readings.append(soak.usage_at_rest())
        faults = report(soak, *readings)
    if faults:
        sys.exit("\n".join([f"FAILED, {len(faults)} times:", *faults[:20]]))
    print("PASSED")


if __name__ == "__main__":
    main()
