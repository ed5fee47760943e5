"""Workers on a Ray cluster. An actor holds the CPUs and runs one ordinary worker process; requests bypass Ray."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster.messages import Endpoint, Start
from whimbrel.cluster.node_files import on_this_machine
from whimbrel.cluster.placement import LocalProcess, ProcessEnded
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.system.machine import usable_threads

try:
    import ray
except ImportError:
    raise StartupError("--ray-address needs Ray; run `pip install '.[ray]'` in Whimbrel's clone.") from None

_CONNECT_TIMEOUT_SECONDS = 5
_PLACEMENT_TIMEOUT_SECONDS = 60


# A call into Ray after `ray.shutdown` would connect anew, or even start a cluster; and kills come from other threads.
_CONNECTION = threading.RLock()


@contextmanager
def _connected() -> Iterator[None]:
    with _CONNECTION:
        if not ray.is_initialized():
            raise ProcessEnded("lost its connection to Ray")
        yield


class WorkerActor:
    """The actor. Its worker ends with it, as every worker does with its parent."""

    def __init__(self) -> None:
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            self._address = f"tcp://{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"
        self._process = LocalProcess(self._address)

    def describe(self) -> tuple[Endpoint, int, float, int]:
        """The worker's socket and pid, the CPUs that Ray counts on this node, and the threads that suit it."""
        node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
        return self._process.endpoint, self._process.pid, node["Resources"]["CPU"], usable_threads()

    def find_model(self, checkpoint: Checkpoint, with_weights: bool) -> Checkpoint:
        try:
            return on_this_machine(checkpoint, with_weights)
        except StartupError as error:
            raise ProcessEnded(f"found no model at {self._address}: {str(error).rstrip('.')}") from None

    async def cpu_seconds(self) -> float:
        return await self._process.cpu_seconds()

    def stop(self) -> None:
        self._process.kill()  # a stopped process would not notice that its parent has gone


class RayProcess:
    def __init__(self, num_cpus: int, num_gpus: int) -> None:
        self.pid: int | None = None
        self._num_cpus, self._num_gpus = num_cpus, num_gpus
        with _connected():
            actor_class = ray.remote(WorkerActor).options(
                num_cpus=num_cpus, num_gpus=num_gpus, scheduling_strategy="SPREAD"
            )
            self._actor: Any = actor_class.remote()
        self._cpu_seconds = 0.0
        self._question: Any = None

    async def prepare(self, start: Start) -> tuple[Endpoint, Start]:
        try:
            async with asyncio.timeout(_PLACEMENT_TIMEOUT_SECONDS):
                endpoint, self.pid, node_cpus, node_threads = await self._call("describe")
            checkpoint = await self._call("find_model", start.checkpoint, start.settings.load_format != "dummy")
        except TimeoutError:
            raise ProcessEnded(
                f"found no Ray node with {self._num_cpus} free CPUs and {self._num_gpus} GPUs; see `ray status`"
            ) from None
        except ray.exceptions.RayError as error:
            raise _ended(error) from None
        share = min(self._num_cpus / node_cpus, 1.0)
        settings = replace(
            start.settings,
            threads=start.settings.threads or max(min(self._num_cpus, int(node_threads * share)), 1),
            gpu_memory_utilization=max(start.settings.gpu_memory_utilization * (1 if self._num_gpus else share), 0.01),
        )
        return endpoint, msgspec.structs.replace(start, checkpoint=checkpoint, settings=settings)

    async def cpu_seconds(self) -> float:
        """The latest answer, without waiting: a lost node leaves a call open long after its silence has told."""
        if self._question and self._question.done():
            try:
                self._cpu_seconds, self._question = self._question.result(), None
            except ray.exceptions.RayError as error:
                raise _ended(error) from None
        self._question = self._question or self._call("cpu_seconds").future()
        return self._cpu_seconds

    def kill(self) -> None:
        with suppress(ProcessEnded), _connected():
            if self.pid is not None:
                self._call("stop")
            elif self._actor is not None:
                ray.kill(self._actor)
            self._actor = None  # Ray ends an actor whose handle is gone, once its calls are done

    def _call(self, method: str, *arguments: Any) -> Any:
        with _connected():
            if self._actor is None:
                raise ProcessEnded("was stopped")
            return getattr(self._actor, method).remote(*arguments)


class RayPlacement:
    def __init__(self, address: str, num_workers: int, engine: EngineSettings) -> None:
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpu_nodes = [node for node in nodes if node.get("GPU")] if engine.device in ("auto", "cuda") else []
        self._num_gpus = engine.tensor_parallel_size if gpu_nodes else 0  # Ray then sets CUDA_VISIBLE_DEVICES
        node_cpus = [int(node.get("CPU", 0)) for node in gpu_nodes or nodes]
        sizes = [engine.threads] if engine.threads else range(max(node_cpus), 0, -1)
        self._num_cpus = next((size for size in sizes if sum(cpus // size for cpus in node_cpus) >= num_workers), 0)
        if not self._num_cpus:
            self.close()
            raise StartupError(
                f"The Ray cluster's nodes have {node_cpus} CPUs, too few for {num_workers} workers of "
                f"{engine.threads or 1} each. Add nodes, or lower --num-workers or --threads."
            )

    def spawn(self, worker_id: int) -> RayProcess:
        return RayProcess(self._num_cpus, self._num_gpus)

    def close(self) -> None:
        with _CONNECTION:
            if self._owns_connection:
                self._owns_connection = False
                ray.shutdown()


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdecimal() and int(port) < 65536 and "/" not in host):
        raise StartupError(f"--ray-address must be HOST:PORT of the cluster's head, or auto, not {address!r}.")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(
            f"The Ray cluster at {address} cannot be joined ({error}). Run `ray start` on this machine first."
        ) from None


def _ended(error: Exception) -> ProcessEnded:
    cause = getattr(error, "cause", None)
    if isinstance(cause, ProcessEnded):
        return cause
    return ProcessEnded(f"was lost on its Ray node: {str(cause or error).strip().splitlines()[-1].rstrip('.')}")
