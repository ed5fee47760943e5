"""Where workers run: the interface, and processes on this machine."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec
import psutil
import zmq

from whimbrel.cluster.messages import SECRET_KEY_VARIABLE, Endpoint, Start
from whimbrel.cluster.turns import TurnShare
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.backends import deal_gpus
from whimbrel.system.machine import physical_cores, usable_threads
from whimbrel.system.processes import child_environment

WORKER_COMMAND = [sys.executable, "-P", "-m", "whimbrel.cluster.worker"]
_MAX_SOCKET_FOLDER_BYTES = 60  # a Unix socket's whole path must fit in about 100


class Process(Protocol):
    """One life of one worker."""

    @property
    def pid(self) -> int | None: ...

    async def prepare(self, start: Start) -> tuple[Endpoint, Start]:
        """Wait for its machine. Returns its socket, and `start` fitted to its share. Raises ProcessEnded."""

    async def cpu_seconds(self) -> float:
        """The processor time it has used. Raises ProcessEnded."""

    def kill(self) -> None: ...


class Placement(Protocol):
    def spawn(self, worker_id: int) -> Process: ...

    def close(self) -> None: ...


class ProcessEnded(Exception):
    """Its message completes "The worker ..."."""


class LocalProcess:
    def __init__(
        self,
        address: str,
        cores: Sequence[int] = (),
        settings: EngineSettings | None = None,
        gpus: str | None = None,
        turns: TurnShare | None = None,
    ) -> None:
        self.endpoint, self._settings = Endpoint(address), settings
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        if address.startswith("tcp://"):
            public_key, secret_key = zmq.curve_keypair()
            self.endpoint, environment[SECRET_KEY_VARIABLE] = Endpoint(address, public_key), secret_key.decode()
        turn_arguments = ["--turns", *map(str, turns)] if turns else []
        self._popen = subprocess.Popen(
            [*WORKER_COMMAND, address, str(os.getpid()), *map(str, cores), *turn_arguments],
            pass_fds=[turns.file_descriptor] if turns else [],
            env=environment,
            stdin=subprocess.DEVNULL,
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self.pid = self._popen.pid
        self._observed = psutil.Process(self.pid)

    async def prepare(self, start: Start) -> tuple[Endpoint, Start]:
        return self.endpoint, msgspec.structs.replace(start, settings=self._settings or start.settings)

    async def cpu_seconds(self) -> float:
        if (code := self._popen.poll()) is not None:
            raise ProcessEnded(f"exited with status {code}" if code >= 0 else f"ended: {signal.strsignal(-code)}")
        try:
            times = self._observed.cpu_times()
        except psutil.Error:
            raise ProcessEnded("exited") from None
        return times.user + times.system

    def kill(self) -> None:
        self._popen.kill()  # a worker holds nothing that is worth a gentler end
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(2)
        if (address := self.endpoint.address).startswith("ipc://"):
            Path(address.removeprefix("ipc://")).unlink(missing_ok=True)


class LocalPlacement:
    """Workers on this machine, reached through sockets in a folder that only this user can enter."""

    def __init__(self, num_workers: int, engine: EngineSettings, turn_file: int | None = None) -> None:
        self._turn_file = turn_file
        self._gpus = deal_gpus(engine, num_workers)
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER_BYTES
        self._folder = tempfile.mkdtemp(prefix="whimbrel-", dir=None if is_short else "/tmp")
        self._num_spawned = 0
        self._settings = engine
        self._cores: list[list[int]] = [[]] * num_workers
        if num_workers > 1:
            threads = engine.threads or max(usable_threads() // num_workers, 1)  # they share a cgroup's quota too
            memory = max(engine.gpu_memory_utilization / (1 if self._gpus[0] else num_workers), 0.01)
            self._settings = replace(engine, threads=threads, gpu_memory_utilization=memory)
            if hasattr(os, "sched_getaffinity"):
                dealt = deal_cores(physical_cores(), num_workers)
                self._cores = dealt if threads <= min(map(len, dealt)) else self._cores

    def spawn(self, worker_id: int) -> LocalProcess:
        self._num_spawned += 1
        os.makedirs(self._folder, mode=0o700, exist_ok=True)  # a cleaner of old temporary files may have been here
        address = f"ipc://{self._folder}/{self._num_spawned}"
        turns = None if self._turn_file is None else TurnShare(self._turn_file, worker_id, len(self._cores))
        return LocalProcess(address, self._cores[worker_id], self._settings, self._gpus[worker_id], turns)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def deal_cores(cores: list[list[int]], num_workers: int) -> list[list[int]]:
    """Give each worker a run of neighbouring cores (each a list of hardware threads); share only if too few."""
    if len(cores) < num_workers:
        threads = [thread for core in cores for thread in core]
        return [[threads[worker % len(threads)]] for worker in range(num_workers)]
    bounds = [len(cores) * worker // num_workers for worker in range(num_workers + 1)]
    return [[cpu for core in cores[bounds[at] : bounds[at + 1]] for cpu in core] for at in range(num_workers)]
