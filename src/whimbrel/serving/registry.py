"""The models behind a server's ports, and the names that reach them."""

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from whimbrel.cluster.cluster import Cluster
from whimbrel.core.errors import RequestError, StartupError, WhimbrelError
from whimbrel.core.tasks import Task, check_task
from whimbrel.serving.access_log import AccessLog
from whimbrel.serving.listing import ModelListing
from whimbrel.serving.managed_model import Lease, ManagedModel
from whimbrel.serving.residency import Residency
from whimbrel.serving.response_store import ResponseStore
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.settings import ModelSpec, ServerSettings, check_names
from whimbrel.system.machine import usable_threads

_DEFAULT_IDLE_SECONDS = 300.0
_RETRY_SECONDS = 5.0  # after a failed load, so that a client that tries again at once does not start worker upon worker


class ModelRegistry:
    """What the HTTP routes and the socket share. Apart from the constructor, it is used from one event loop."""

    def __init__(
        self,
        settings: ServerSettings,
        specs: Sequence[ModelSpec],
        cluster: Cluster | None = None,
        launched_at: float | None = None,
    ) -> None:
        """`cluster` has workers for the first model, which the caller has spawned early."""
        check_names(specs)
        self.settings = settings
        self.limits = specs[0].limits
        self.has_several = len(specs) > 1
        self.models = [self._manage(spec) for spec in specs]
        self.models[0].cluster = cluster
        self.residency = Residency(settings, self._spawn)
        self.access_log = AccessLog([model.name for model in self.models], settings.disable_log_requests)
        self.stored_responses = ResponseStore(settings.max_stored_responses_size)
        self.is_started = False
        self.is_draining = False
        self.created = int(time.time())
        self.load_seconds = 0.0  # from the launch until it took requests
        self._by_name = {name: model for model in self.models for name in model.names}
        # It has no name, so nothing is left of it however the server ends.
        self._turn_file = tempfile.TemporaryFile() if _share_cores(specs) else None  # noqa: SIM115
        self._launched_at = launched_at or time.monotonic()

    async def start(self) -> None:
        """Load the only model, or find the files of each of several; then let requests in. Raises StartupError."""
        if self.has_several:
            await asyncio.gather(*map(self._prepare, self.models))
        else:
            await self.residency.start(self.models[0]).has_settled.wait()
        if all(model.error for model in self.models):
            causes = [f"{model.name}: {model.error}" for model in self.models]
            raise StartupError("\n".join(["No model can be served.", *causes]) if causes[1:] else self.models[0].error)
        self.load_seconds = time.monotonic() - self._launched_at
        self.is_started = True

    async def start_only_model(self) -> ServedModel:
        await self.start()
        return self.find()

    async def stop_workers(self) -> None:
        """Requests that are still under way end with an error."""
        self.is_draining = True
        await asyncio.gather(*(model.cluster.close() for model in self.models if model.cluster))

    async def close(self) -> None:
        self.is_draining = True
        await self.residency.close()
        if self._turn_file:
            self._turn_file.close()

    def check_open(self) -> None:
        """Raises RequestError, with 503, while the server takes no requests."""
        if self.is_draining:
            raise RequestError("The server is shutting down; send the request to another.", status=503)
        if not self.is_started:
            raise RequestError("Loading model", status=503)

    def check_queue(self) -> None:
        """Refuse what can be refused before a request's body, and so its model, is known."""
        self.check_open()
        if not self.has_several and (served := self.models[0].served):
            served.check_queue()

    def listing(self) -> list[ModelListing]:
        """Every name that a request may give. It loads nothing."""
        self.check_open()
        return [entry for model in self.models for entry in model.listings()]

    def describe(self, name: str | None = None, task: Task | None = None) -> ModelListing:
        """The entry of the listing that a request for `name` would reach. It loads nothing."""
        entries = self.resolve(name, task).listings()
        return next((entry for entry in entries if entry.name == name), entries[0])

    def resolve(self, name: str | None = None, task: Task | None = None) -> ManagedModel:
        """Without a name, the first model that does `task`.

        Any name reaches the only model of a server, unless it could be a misspelt adapter's.
        """
        self.check_open()
        if not name:
            return next((model for model in self.models if task in model.facts.tasks), self.models[0])
        if name in self._by_name:
            return self._by_name[name]
        if not self.has_several and not self.models[0].spec.engine.lora_modules:
            return self.models[0]
        raise self.unknown_name(name)

    def check_task(self, name: str | None, task: Task) -> None:
        """Refuse a model that is made for another task before it is loaded, which may push another out."""
        model = self.resolve(name, task)
        if model.facts.tasks:  # or else its files could not be read, which loading explains
            check_task(model.name, model.facts.tasks[0], task)

    def unknown_name(self, name: str) -> RequestError:
        known = ", ".join(self._by_name)
        return RequestError(f"No model is named {name!r:.100}; /v1/models lists the names: {known}.", "model", 404)

    def find(self, name: str | None = None, task: Task | None = "generate") -> ServedModel:
        """For a caller that holds a lease on this model, or whose only model is never unloaded."""
        served = self.resolve(name, task).served
        assert served, "the caller holds no lease"
        return served

    async def acquire(self, name: str | None = None, task: Task | None = "generate") -> Lease:
        """Load the model if need be, and keep it loaded. Raises RequestError.

        Release one lease before asking for another: the second model may be waiting for the place of the first.
        """
        return await self._acquire(self.resolve(name, task))

    @asynccontextmanager
    async def lease(self, name: str | None = None, task: Task | None = "generate") -> AsyncIterator[ServedModel]:
        lease = await self.acquire(name, task)
        try:
            yield lease.served
        finally:
            lease.release()

    async def _acquire(self, model: ManagedModel) -> Lease:
        instance = model.instance
        if instance is None or instance.is_retiring:
            if model.error and time.monotonic() < model.failed_at + _RETRY_SECONDS:
                raise _load_failure(model, model.error)
            instance = self.residency.start(model)
        lease = Lease(instance)
        try:
            if not instance.has_settled.is_set():
                if instance.num_leases > model.spec.engine.max_num_seqs + model.spec.workers.max_queued_requests:
                    message = f"Too many requests wait for {model.name} to load (--max-queued-requests)."
                    raise RequestError(f"{message} Try again soon.", status=429)
                await instance.has_settled.wait()
            if instance.served is None:
                raise _load_failure(model, instance.error or "The server is shutting down.")
        except BaseException:
            lease.release()
            raise
        return lease

    async def _prepare(self, model: ManagedModel) -> None:
        if model.spec.settings.preload:
            await self.residency.start(model).has_settled.wait()
            return
        try:
            await model.open()
        except (WhimbrelError, OSError) as error:
            model.note_failure(str(error))
            logging.getLogger("whimbrel").warning("%s cannot be loaded. %s", model.name, error)

    def _manage(self, spec: ModelSpec) -> ManagedModel:
        idle_seconds = spec.settings.idle_timeout
        if idle_seconds is None and self.has_several and not spec.settings.preload:
            idle_seconds = _DEFAULT_IDLE_SECONDS
        return ManagedModel(spec, idle_seconds or None, is_on_demand=self.has_several or bool(idle_seconds))

    def _spawn(self, model: ManagedModel) -> Cluster:
        turn_file = self._turn_file.fileno() if self._turn_file else None
        return Cluster(model.spec.engine, model.spec.workers, self.settings.host, turn_file)


def _share_cores(specs: Sequence[ModelSpec]) -> bool:
    """Models whose --threads add up to no more than the cores need not take turns."""
    num_cores = usable_threads()
    num_threads = sum((spec.engine.threads or num_cores) * spec.workers.num_workers for spec in specs)
    return len(specs) > 1 and num_threads > num_cores


def _load_failure(model: ManagedModel, cause: str) -> RequestError:
    return RequestError(f"The model {model.name} failed to load. {cause}", "model", 503)
