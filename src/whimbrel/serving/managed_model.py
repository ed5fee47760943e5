"""One of a server's models, which may be loaded and unloaded many times."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.safetensors import StoredTensors, weight_files
from whimbrel.cluster.cluster import Cluster, WorkerStatus
from whimbrel.serving.listing import ModelFacts, ModelListing, ModelState
from whimbrel.serving.loading import find_checkpoint, in_background, load_model
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.settings import ModelSpec


class Instance:
    """One stay of a model in memory, from the request that asks for it to its unloading."""

    def __init__(self, model: "ManagedModel") -> None:
        self.model = model
        self.num_leases = 0  # requests that use it, or wait for it to load
        self.last_used = time.monotonic()
        self.is_retiring = False  # it takes no new lease, and is unloaded after the last
        self.retiring_reason = ""  # for the log
        self.served: ServedModel | None = None
        self.error: str | None = None
        self.has_settled = asyncio.Event()  # one of the two above is set
        self.has_changed = asyncio.Event()
        self.has_ended = asyncio.Event()

    def retire(self, reason: str) -> None:
        self.retiring_reason = reason
        self.is_retiring = True
        self.has_changed.set()


class Lease:
    """Keeps a model loaded until it is released."""

    def __init__(self, instance: Instance) -> None:
        self.model = instance.model
        self._instance = instance
        self._is_held = True
        instance.num_leases += 1

    @property
    def served(self) -> ServedModel:
        assert self._instance.served
        return self._instance.served

    def release(self) -> None:
        if not self._is_held:
            return
        self._is_held = False
        instance = self._instance
        instance.num_leases -= 1
        instance.last_used = time.monotonic()
        if instance.num_leases == 0:
            instance.has_changed.set()


class ManagedModel:
    def __init__(self, spec: ModelSpec, idle_seconds: float | None, is_on_demand: bool) -> None:
        self.spec = spec
        self.is_on_demand = is_on_demand  # or else it is the only model, and stays
        self.idle_seconds = idle_seconds  # after which it is unloaded
        self.names = spec.names
        self.name = self.names[0]
        self.facts = ModelFacts()
        self.checkpoint: Checkpoint | None = None  # as it was last opened
        self.instance: Instance | None = None  # the latest
        self.cluster: Cluster | None = None
        self.served: ServedModel | None = None
        self.error: str | None = None
        self.failed_at = 0.0
        self.num_loads = 0
        self.num_failed_loads = 0
        self.load_seconds = 0.0
        self._adapter_scales: dict[int, float] | None = None  # those that a client has set outlast an unloading

    @property
    def state(self) -> ModelState:
        if self.served:
            return "loaded"
        if self.instance and not self.instance.has_settled.is_set():
            return "loading"
        return "failed" if self.error else "unloaded"

    @property
    def is_ready(self) -> bool:
        """Whether a lease can be had without waiting."""
        return bool(self.instance and self.instance.served and not self.instance.is_retiring)

    def workers(self) -> list[WorkerStatus]:
        return self.cluster.workers() if self.cluster else []

    def listings(self) -> list[ModelListing]:
        unloads_at = None
        if self.served and self.instance and self.idle_seconds is not None:
            idle_for = 0.0 if self.instance.num_leases else time.monotonic() - self.instance.last_used
            unloads_at = time.time() + self.idle_seconds - idle_for
        return [
            ModelListing(
                **vars(self.facts),
                name=name,
                parent=None if name in self.spec.settings.names else self.name,
                state=self.state,
                error=self.error,
                unloads_at=unloads_at,
            )
            for name in self.names
        ]

    async def open(self) -> Checkpoint:
        """Find its files, which may mean a download. Raises StartupError."""
        spec = self.spec
        must_fit = spec.workers.ray_address is None
        checkpoint = await in_background(lambda: find_checkpoint(spec.settings, spec.engine, must_fit))
        if spec.is_context_a_cap and (spec.engine.max_model_len or 0) > checkpoint.text_config.max_position_embeddings:
            spec = self.spec = replace(spec, engine=replace(spec.engine, max_model_len=None))
        self.facts = replace(ModelFacts.of(checkpoint, spec.engine), precision=self.facts.precision)
        self.checkpoint = checkpoint
        return checkpoint

    async def check_weights(self, checkpoint: Checkpoint) -> None:
        """Find a file that is missing or cut short, as `open` does in a GGUF. Raises StartupError."""
        spec, folder = self.spec, Path(checkpoint.folder)
        if not (checkpoint.gguf or spec.engine.load_format == "dummy" or spec.workers.ray_address):
            await in_background(lambda: StoredTensors(folder, weight_files(folder)))

    async def load(self, checkpoint: Checkpoint) -> ServedModel:
        """Into the workers of `cluster`. Raises StartupError."""
        assert self.cluster
        spec = self.spec
        served = await load_model(spec.settings, checkpoint, self.cluster, spec.prompts, spec.limits)
        if self._adapter_scales is not None:
            served.adapters.scales = self._adapter_scales
        self.facts = replace(
            self.facts,
            modalities=tuple(served.prompts.modalities),
            context_tokens=served.info.context_tokens,
            precision=served.info.precision,
        )
        self.served, self.error = served, None
        self.num_loads += 1
        return served

    async def unload(self) -> None:
        """End its workers, which frees all that they hold."""
        served, self.served = self.served, None
        cluster, self.cluster = self.cluster, None
        if served:
            self._adapter_scales = served.adapters.scales
            served.prompts.close()
        if cluster is None:
            return
        try:
            await cluster.let_workers_save()
        finally:
            await asyncio.to_thread(cluster.kill)  # a large process is slow to end, and other models are streaming
            await cluster.close()

    def note_failure(self, cause: str) -> None:
        self.error, self.failed_at = cause, time.monotonic()
        self.num_failed_loads += 1
