"""The workers behind one front end: which request is where, and what becomes of it when a worker is lost."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping

import zmq
from msgspec.structs import replace

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster import messages
from whimbrel.cluster.dynamo.publisher import Publisher, dump_hashes, wants_hash_dump
from whimbrel.cluster.generation import Generation
from whimbrel.cluster.link import raise_socket_limits
from whimbrel.cluster.messages import Abort, Add, Report, Start
from whimbrel.cluster.pin import Pin, digest_of, stamps_of
from whimbrel.cluster.placement import LocalPlacement, Placement
from whimbrel.cluster.router import Demand, Router, WorkModel
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.cluster.supervisor import Supervisor, WorkerStatus
from whimbrel.cluster.worker_requests import WorkerRequests
from whimbrel.core.errors import RequestError, StartupError, WorkerError
from whimbrel.core.hashing import block_hashes, root_hash
from whimbrel.core.request import AdapterInfo, EngineInfo, MediaTensors, Request
from whimbrel.core.settings import EngineSettings

__all__ = ["Cluster", "Generation", "WorkerStatus"]

_MAX_FAILED_STARTS = 3  # in a row, of every worker, before requests stop waiting for one
_BUSY_CHECK_SECONDS = 0.2
_SAVE_SECONDS = 8.0  # for the prompt cache at the end; `docker stop` kills after 10
_SAVE_CHECK_SECONDS = 0.02


def _placement(engine: EngineSettings, settings: ClusterSettings, turn_file: int | None) -> Placement:
    if settings.ray_address is None:
        return LocalPlacement(settings.num_workers, engine, turn_file)
    from whimbrel.cluster.ray_placement import RayPlacement

    return RayPlacement(settings.ray_address, settings.num_workers, engine)


class Cluster:
    """Apart from the constructor, `add_adapter` and `kill`, it is used from one event loop."""

    def __init__(
        self, engine: EngineSettings, settings: ClusterSettings, host: str = "127.0.0.1", turn_file: int | None = None
    ) -> None:
        """Spawn the workers, which import while the caller opens the checkpoint. Port flags bind to `host`.

        Clusters that are given one `turn_file` take turns on this machine's cores (see turns.py).
        """
        self.settings = settings
        self.engine_settings = engine
        self.num_failovers = 0  # requests that were placed again after their worker's loss
        self._added_adapters: dict[str, AdapterInfo] = {}
        self._owner_pid = os.getpid()
        raise_socket_limits(zmq.Context.instance(), 5 * settings.num_workers)
        self._placement = _placement(engine, settings, turn_file)
        self._workers = [Supervisor(index, self._placement, settings) for index in range(settings.num_workers)]
        self._requests_of = [WorkerRequests() for _ in self._workers]
        self._router = Router(settings.num_workers, engine.block_size, settings.router_policy, WorkModel())
        self._routes_by_cache = settings.num_workers > 1 and settings.router_policy == "kv"
        self._last_hashed: tuple[object, list[bytes]] = None, []
        self.publisher = Publisher(settings, engine.block_size, host) if settings.is_published else None
        self._dumps_hashes = wants_hash_dump()
        self._generations: dict[str, Generation] = {}
        self._unplaced: dict[str, Generation] = {}  # while no worker is ready
        self._tasks: list[asyncio.Task[None]] = []
        self._started: asyncio.Future[None] | None = None
        self._is_closed = False

    async def start(self, checkpoint: Checkpoint) -> EngineInfo:
        """Wait until every worker is ready. Raises StartupError."""
        self._started = asyncio.get_running_loop().create_future()
        self._router.model = WorkModel.of(checkpoint.filled_config)
        wants_events = self._routes_by_cache or self.publisher is not None
        self._pin = Pin(stamps_of(checkpoint, self.engine_settings))
        self._start = Start(checkpoint, self.engine_settings, wants_events, self._pin)
        try:
            if self.settings.ray_address is not None:  # on another machine, stamps say nothing
                await asyncio.to_thread(self._pin_digest)
            if self._is_closed:
                raise StartupError("The engine was shut down before it started.")
            if self.publisher:
                self.publisher.open()
                self._tasks.append(asyncio.create_task(self.publisher.run()))
            self._tasks += [asyncio.create_task(worker.run(self)) for worker in self._workers]
            await self._started
            infos = [worker.info for worker in self._workers if worker.info]
            self._pin = replace(self._pin, adapters=infos[0].adapters)
            for info in infos:
                self._pin.check_adapters(info.adapters)
        except BaseException:
            self._started.cancel()
            await self.close()
            raise
        if self._pin.digest is None:
            threading.Thread(target=self._pin_digest, name="whimbrel-pin", daemon=True).start()
        return min(infos, key=lambda info: info.context_tokens)  # what this one admits, all can run

    @property
    def is_ready(self) -> bool:
        return not self._is_closed and any(worker.state == "ready" for worker in self._workers)

    def workers(self) -> list[WorkerStatus]:
        return [worker.status() for worker in self._workers]

    def add_adapter(self, adapter: AdapterInfo) -> None:
        """Let requests use it. A worker, new or restarted, loads it with the first one that does."""
        self._added_adapters[adapter.digest] = adapter

    def check_queue(self, num_requests: int, num_coming: int = 0) -> None:
        """Refuse what the queue cannot take, if `num_coming` others have been promised a place."""
        num_places = len(self._workers) * self.engine_settings.max_num_seqs + self.settings.max_queued_requests
        if num_requests > num_places:
            raise RequestError(
                f"The request asks for {num_requests} answers, and the limit is {num_places} (--max-queued-requests)."
            )
        if (num_taken := len(self._generations) + num_coming) + num_requests > num_places:
            raise RequestError(
                f"The server is full, with {num_taken} requests (--max-queued-requests). Try again soon.", status=429
            )

    def submit(self, request: Request, tensors: Mapping[str, MediaTensors], worker_id: int | None = None) -> Generation:
        """Route a request at once, to `worker_id` if that one is ready. If no worker is, it waits for one."""
        if self._is_closed:
            raise WorkerError("The engine has been shut down.")
        assert request.request_id not in self._generations
        assert all(item.digest in tensors for item in request.prompt.media)
        if not request.texts:  # a call for embeddings is admitted as a whole, and paces its own requests
            self.check_queue(1)
        try:
            command = self._add_command(request)
        except UnicodeEncodeError:
            raise RequestError("The request holds a lone surrogate, which is not text.") from None
        generation = self._generations[request.request_id] = Generation(request, tensors, self._abort)
        if self.publisher:
            self.publisher.note_request(request)
        self._place(generation, command, worker_id)
        if self._dumps_hashes:
            dump_hashes(request, self.engine_settings.block_size, generation.worker_id)
        return generation

    async def close(self) -> None:
        self._is_closed = True
        if self._started and not self._started.done():
            self._started.set_exception(StartupError("The engine was shut down while it started."))
        for generation in list(self._generations.values()):
            if generation.worker_id is not None and self._workers[generation.worker_id].is_alive:
                self._workers[generation.worker_id].send(messages.encode(Abort(generation.request.request_id)))
            self._end(generation, WorkerError("The engine was shut down before the answer was complete."))
        try:
            await self.let_workers_save()
        finally:
            for task in self._tasks:
                task.cancel()
            self.kill()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.publisher:
            self.publisher.close()

    async def let_workers_save(self) -> None:
        """With no request left, they write what their prompt cache on disk still lacks."""
        deadline = time.monotonic() + _SAVE_SECONDS
        while self.engine_settings.prompt_cache_dir and time.monotonic() < deadline:
            loads = [worker.load for worker in self._workers if worker.is_alive and worker.load]
            if not any(load.num_unsaved_blocks or load.num_running for load in loads):
                return
            await asyncio.sleep(_SAVE_CHECK_SECONDS)

    def kill(self) -> None:
        """End the workers now, from any thread."""
        if os.getpid() != self._owner_pid:  # a forked child runs its parent's finalizers too
            return
        self._is_closed = True
        for task in self._tasks:
            if not task.get_loop().is_closed():
                task.get_loop().call_soon_threadsafe(task.cancel)
        for worker in self._workers:
            worker.kill()
        self._placement.close()

    # What the supervisors call.

    def start_message(self) -> Start:
        return replace(self._start, pin=self._pin)

    def on_ready(self, worker: Supervisor) -> None:
        assert worker.info and worker.load
        self._router.admit_worker(worker.id, worker.info.max_num_seqs)
        if self.publisher:
            self.publisher.note_report(worker.id, worker.load)
        if self._started and not self._started.done() and all(each.state == "ready" for each in self._workers):
            self._started.set_result(None)
        unplaced, self._unplaced = self._unplaced, {}
        for generation in unplaced.values():
            self._place(generation)

    def on_report(self, worker: Supervisor, report: Report) -> None:
        assert worker.info
        self._router.note_events(worker.id, report.events)
        self._router.note_free_tokens(worker.id, worker.info.kv_capacity_tokens * (1 - report.load.kv_cache_usage))
        if self.publisher:
            self.publisher.note_report(worker.id, report.load, report.events)
        requests = self._requests_of[worker.id]
        for piece in report.tokens:
            if generation := requests.running.get(piece.request_id):  # or else it was aborted
                generation.deliver(piece)
                requests.mark_healthy(generation)
                self._router.note_token(piece.request_id)
                if piece.finish_reason:
                    self._end(generation)
        for progress in report.prefills:
            if generation := requests.running.get(progress.request_id):
                generation.note_progress(progress)
        for refusal in report.refusals:
            if generation := requests.running.get(refusal.request_id):
                self._end(generation, RequestError(refusal.cause, refusal.param, refusal.status))
        for digest in report.wanted_media:
            if holder := next((each for each in requests.running.values() if digest in each.tensors), None):
                worker.send(*messages.media_frames(digest, holder.tensors[digest]))
        # Only now that the worker has shown itself alive, so that an earlier death is not laid on the request.
        for generation in requests.due(time.monotonic()):
            worker.send(self._add_command(generation.remainder()))

    def on_loss(self, worker: Supervisor, cause: str) -> None:
        if self._started and not self._started.done():
            self._started.set_exception(StartupError(cause))
        self._router.drop_worker(worker.id)
        if self.publisher:
            self.publisher.note_loss(worker.id)
        requests, self._requests_of[worker.id] = self._requests_of[worker.id], WorkerRequests()
        culprit = requests.note_loss()
        for generation in [*requests.running.values(), *requests.to_resume.values()]:
            self._router.finish(generation.request.request_id)
            if generation is culprit:
                reason = f"This request lost its worker {generation.num_lost_workers} times, so it is given up."
                self._end(generation, WorkerError(f"{reason} {cause}"))
            else:
                self.num_failovers += 1
                self._place(generation)
        if all(each.num_failed_starts >= _MAX_FAILED_STARTS for each in self._workers):
            for generation in list(self._unplaced.values()):
                self._end(generation, WorkerError(f"No worker could be restarted. {cause}"))

    def _pin_digest(self) -> None:
        """Runs in a thread. Files that are new to the cache are read in full, but only while no request runs."""

        def wait_until_idle() -> None:
            while self._generations and not self._is_closed:
                time.sleep(_BUSY_CHECK_SECONDS)
            if self._is_closed:
                raise InterruptedError

        checkpoint = self._start.checkpoint
        digest = digest_of(checkpoint, self.engine_settings, wait_until_idle)
        if stamps_of(checkpoint, self.engine_settings) == self._pin.stamps:
            self._pin = replace(self._pin, digest=digest)

    def _add_command(self, request: Request) -> bytes:
        added = self._added_adapters
        return messages.encode(
            Add(request, tuple(added[use.digest] for use in request.adapters if use.digest in added))
        )

    def _place(self, generation: Generation, command: bytes | None = None, worker_id: int | None = None) -> None:
        request = generation.request
        if not self.is_ready:
            self._unplaced[request.request_id] = generation
            return
        demand = self._demand(request)
        asked_for = [worker_id] if worker_id is not None and self._workers[worker_id].state == "ready" else None
        worker = self._workers[self._router.route(request.request_id, demand, asked_for or self._alike(generation))]
        assert worker.info
        generation.worker_id, generation.instruction_set = worker.id, worker.info.instruction_set
        if generation.num_lost_workers:
            self._requests_of[worker.id].to_resume[request.request_id] = generation
            worker.ping()
        else:
            self._requests_of[worker.id].running[request.request_id] = generation
            worker.send(command or self._add_command(request))

    def _demand(self, request: Request) -> Demand:
        prompt, settings = request.prompt, self.engine_settings
        if not self._routes_by_cache:
            return Demand(len(prompt.token_ids))
        # The `n` answers to a prompt come in a row, and hashing its blocks for each would hold up the event loop.
        if settings.enable_prefix_caching and self._last_hashed[0] != (key := (prompt, root_hash(request))):
            self._last_hashed = key, block_hashes(request, prompt.token_ids, settings.block_size)
        return Demand(len(prompt.token_ids), self._last_hashed[1], prompt.media)

    def _alike(self, generation: Generation) -> list[int] | None:
        """The workers that would go on with the very bits that a lost one began with, if there are any."""
        if not generation.num_lost_workers:
            return None
        infos = {each.id: each.info for each in self._workers if each.state == "ready" and each.info}
        return [each for each, info in infos.items() if info.instruction_set == generation.instruction_set] or None

    def _abort(self, generation: Generation) -> None:
        worker_id, request_id = generation.worker_id, generation.request.request_id
        if not self._is_closed and worker_id is not None and request_id in self._requests_of[worker_id].running:
            self._workers[worker_id].send(messages.encode(Abort(request_id)))
        self._end(generation)

    def _end(self, generation: Generation, error: Exception | None = None) -> None:
        request_id = generation.request.request_id
        generation.end(error)
        del self._generations[request_id]
        self._unplaced.pop(request_id, None)
        self._router.finish(request_id)
        if generation.worker_id is not None:
            self._requests_of[generation.worker_id].remove(generation)
