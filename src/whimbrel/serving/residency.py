"""Which models are in memory: each is loaded when it is asked for, and unloaded when it is idle or in the way."""

import asyncio
import ctypes
import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import WhimbrelError
from whimbrel.serving.managed_model import Instance, ManagedModel
from whimbrel.serving.settings import ServerSettings
from whimbrel.system.machine import free_memory_bytes

_logger = logging.getLogger("whimbrel")

_WORKER_BYTES = 128 * 2**20  # a worker's interpreter, its activations and the first pages of its KV pool
_RESERVE_BYTES = 256 * 2**20  # with less than this to spare, memory is short
_MEMORY_CHECK_SECONDS = 5.0


class Residency:
    def __init__(self, settings: ServerSettings, spawn: Callable[[ManagedModel], Cluster]) -> None:
        self.on_change: Callable[[], None] = lambda: None  # after a load, an unloading or a failure
        self._settings = settings
        self._spawn = spawn
        self._resident: list[Instance] = []  # loading, loaded or being unloaded
        self._admission = asyncio.Lock()  # first come, first served, so that no model waits for ever
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, model: ManagedModel) -> Instance:
        """Begin to load a model. The instance settles once that has worked or failed."""
        earlier, instance = model.instance, Instance(model)
        model.instance = instance
        task = asyncio.create_task(self._live(instance, earlier))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return instance

    async def close(self) -> None:
        self.on_change = lambda: None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _live(self, instance: Instance, earlier: Instance | None) -> None:
        model = instance.model
        try:
            if earlier:
                await earlier.has_ended.wait()
            await self._load(instance)
            self.on_change()
            reason = await self._until_unwanted(instance)
            _logger.info("Unloading %s: %s.", model.name, reason)
        except Exception as error:
            is_ours = not isinstance(error, WhimbrelError | OSError)
            instance.error = repr(error) if is_ours else str(error)
            model.note_failure(instance.error)
            if model.is_on_demand or is_ours:
                _logger.warning("%s failed to load. %s", model.name, instance.error, exc_info=is_ours)
        finally:
            instance.is_retiring = True
            instance.has_settled.set()
            await model.unload()
            if instance in self._resident:
                self._resident.remove(instance)
            instance.has_ended.set()
            self.on_change()
        instance.served = None
        gc.collect()  # its tokenizer and its cache of media are in cycles, and are large
        await asyncio.to_thread(_return_free_memory)

    async def _load(self, instance: Instance) -> None:
        model = instance.model
        checkpoint = await model.open()  # first, so that a model whose files are wrong pushes no other out
        if self._resident:
            await model.check_weights(checkpoint)
        async with self._admission:
            await self._make_space(model)
            self._resident.append(instance)
        started_at = time.monotonic()
        model.cluster = model.cluster or self._spawn(model)
        instance.served = await model.load(checkpoint)
        instance.last_used = time.monotonic()
        model.load_seconds = instance.last_used - started_at
        instance.has_settled.set()
        if model.is_on_demand:
            _logger.info("Loaded %s in %.1f s.", model.name, model.load_seconds)

    async def _make_space(self, model: ManagedModel) -> None:
        """A busy model finishes the requests that it has; its later ones wait, and load it again."""
        while self._resident and not self._fits(model):
            victim = min(self._resident, key=_eviction_order)
            victim.retire("another model needs its place")
            await victim.has_ended.wait()

    def _fits(self, model: ManagedModel) -> bool:
        settings = self._settings
        if settings.max_loaded_models and len(self._resident) >= settings.max_loaded_models:
            return False
        total_bytes = sum(each.model.facts.size_bytes for each in self._resident) + model.facts.size_bytes
        if settings.max_loaded_size and total_bytes > settings.max_loaded_size:
            return False
        return self._spare_bytes() >= _weight_bytes(model) + model.spec.workers.num_workers * _WORKER_BYTES

    def _spare_bytes(self) -> int:
        """Weights are mapped files, which the system counts as free memory."""
        return free_memory_bytes() - sum(_weight_bytes(each.model) for each in self._resident) - _RESERVE_BYTES

    async def _until_unwanted(self, instance: Instance) -> str:
        """Returns the reason, at a moment when the instance has no lease."""
        model = instance.model
        if not model.is_on_demand:
            await asyncio.Event().wait()
        while True:
            instance.has_changed.clear()
            wait_seconds = None
            if instance.num_leases == 0:
                if instance.is_retiring:
                    return instance.retiring_reason
                wait_seconds = _MEMORY_CHECK_SECONDS
                if model.idle_seconds is not None:
                    seconds_left = instance.last_used + model.idle_seconds - time.monotonic()
                    if seconds_left <= 0:
                        return f"it was idle for {model.idle_seconds:g} s"
                    wait_seconds = min(wait_seconds, seconds_left)
                if self._should_give_way(instance):
                    return "memory is short"
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await instance.has_changed.wait()

    def _should_give_way(self, instance: Instance) -> bool:
        is_first_to_go = len(self._resident) > 1 and instance is min(self._resident, key=_eviction_order)
        return is_first_to_go and self._spare_bytes() < 0


def _return_free_memory() -> None:
    """glibc would keep what a model has freed, in the arena of each thread that ever loaded one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _eviction_order(instance: Instance) -> tuple[bool, bool, bool, float]:
    """One that is leaving anyway; then idle before busy, one that may be unloaded before one kept, oldest first."""
    is_kept = instance.model.idle_seconds is None
    return not instance.is_retiring, instance.num_leases > 0, is_kept, instance.last_used


def _weight_bytes(model: ManagedModel) -> int:
    """An estimate, which takes weights that are quantized at load to have had 16 bits."""
    engine = model.spec.engine
    size_bytes = model.facts.size_bytes // {"int8": 2, "int4": 4}.get(engine.quantization or "", 1)
    return min(size_bytes, engine.max_cpu_memory or size_bytes)
