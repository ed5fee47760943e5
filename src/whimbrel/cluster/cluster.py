"""The workers behind one front end: which request is where, and what becomes of it when a worker is lost."""

import asyncio
import dataclasses
import os
from collections.abc import Mapping

from whimbrel.cluster import messages
from whimbrel.cluster.generation import Generation
from whimbrel.cluster.messages import Abort, Add, Report, Start
from whimbrel.cluster.placement import LocalPlacement, Placement
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.cluster.supervisor import Supervisor, WorkerStatus
from whimbrel.core.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError, StartupError, WorkerError
from whimbrel.core.request import EngineInfo, MediaTensors, Request
from whimbrel.core.settings import EngineSettings

__all__ = ["Cluster", "Generation", "WorkerStatus"]

_MAX_FAILED_STARTS = 3  # in a row, of every worker, before requests stop waiting for one


@dataclasses.dataclass
class _Desk:
    """The requests of one worker, by id.

    Those of a lost worker are resumed one at a time, each as soon as the one before has made a token. If one of
    them is what kills workers, it is then known which, and the others lose nothing.
    """

    running: dict[str, Generation] = dataclasses.field(default_factory=dict)
    to_resume: dict[str, Generation] = dataclasses.field(default_factory=dict)
    on_trial: Generation | None = None  # resumed, and no token yet


class Cluster:
    """Apart from the constructor and `kill`, it is used from one event loop."""

    def __init__(self, engine: EngineSettings, settings: ClusterSettings) -> None:
        """Spawn the workers, which import while the caller opens the checkpoint."""
        self._settings = settings
        self._owner_pid = os.getpid()
        share = max(engine.gpu_memory_utilization / settings.num_workers, 0.01)
        self._engine = dataclasses.replace(engine, gpu_memory_utilization=share)
        self._placement: Placement = LocalPlacement(settings.num_workers)
        self._workers = [Supervisor(index, self._placement, settings) for index in range(settings.num_workers)]
        self._desks = [_Desk() for _ in self._workers]
        self._generations: dict[str, Generation] = {}
        self._unplaced: dict[str, Generation] = {}  # while no worker is ready
        self._tasks: list[asyncio.Task[None]] = []
        self._started: asyncio.Future[None] | None = None
        self._is_closed = False

    async def start(self, checkpoint: Checkpoint) -> EngineInfo:
        """Wait until every worker is ready. Raises StartupError."""
        self._started = asyncio.get_running_loop().create_future()
        start = Start(checkpoint, self._engine, wants_events=False)
        self._tasks = [asyncio.create_task(worker.run(start, self)) for worker in self._workers]
        try:
            await self._started
        except BaseException:
            await self.close()
            raise
        infos = [worker.info for worker in self._workers if worker.info]
        return min(infos, key=lambda info: info.context_tokens)  # what this one admits, all can run

    @property
    def is_ready(self) -> bool:
        return not self._is_closed and any(worker.state == "ready" for worker in self._workers)

    def workers(self) -> list[WorkerStatus]:
        return [worker.status() for worker in self._workers]

    def submit(self, request: Request, tensors: Mapping[str, MediaTensors]) -> Generation:
        """Route a request at once. If no worker is ready, it waits for one."""
        if self._is_closed:
            raise WorkerError("The engine has been shut down.")
        assert request.request_id not in self._generations
        assert all(item.digest in tensors for item in request.prompt.media)
        if (
            len(self._generations)
            >= len(self._workers) * self._engine.max_num_seqs + self._settings.max_queued_requests
        ):
            raise RequestError(
                f"The server is full, with {len(self._generations)} requests (--max-queued-requests). Try again soon.",
                status=429,
            )
        try:
            command = messages.encode(Add(request))
        except UnicodeEncodeError:
            raise RequestError("The request holds a lone surrogate, which is not text.") from None
        generation = self._generations[request.request_id] = Generation(request, tensors, self._abort)
        self._place(generation, command)
        return generation

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        if self._started and not self._started.done():
            self._started.set_exception(StartupError("The engine was shut down while it started."))
        for generation in list(self._generations.values()):
            self._end(generation, WorkerError("The engine was shut down before the answer was complete."))
        self.kill()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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

    def on_ready(self, worker: Supervisor) -> None:
        if self._started and not self._started.done() and all(each.state == "ready" for each in self._workers):
            self._started.set_result(None)
        unplaced, self._unplaced = self._unplaced, {}
        for generation in unplaced.values():
            self._place(generation)

    def on_report(self, worker: Supervisor, report: Report) -> None:
        desk = self._desks[worker.id]
        for piece in report.tokens:
            if generation := desk.running.get(piece.request_id):  # or else it was aborted
                generation.deliver(piece)
                if desk.on_trial is generation:
                    desk.on_trial = None
                if piece.finish_reason:
                    self._end(generation)
        for refusal in report.refusals:
            if generation := desk.running.get(refusal.request_id):
                self._end(generation, RequestError(refusal.cause, refusal.param, refusal.status))
        for digest in report.wanted_media:
            if holder := next((each for each in desk.running.values() if digest in each.tensors), None):
                worker.send(*messages.media_frames(digest, holder.tensors[digest]))
        # Only now, when the worker has just shown itself alive, so that an earlier death is not laid on the request.
        if desk.to_resume and not desk.on_trial:
            request_id = next(iter(desk.to_resume))
            desk.on_trial = desk.running[request_id] = desk.to_resume.pop(request_id)
            worker.send(messages.encode(Add(desk.on_trial.remainder())))

    def on_loss(self, worker: Supervisor, cause: str) -> None:
        if self._started and not self._started.done():
            self._started.set_exception(StartupError(cause))
        desk, self._desks[worker.id] = self._desks[worker.id], _Desk()
        suspects = (
            [desk.on_trial] if desk.on_trial else [each for each in desk.running.values() if each.num_lost_workers]
        )
        for generation in desk.running.values():
            generation.num_lost_workers += 1
        for generation in [*desk.running.values(), *desk.to_resume.values()]:
            generation.worker_id = None
            if suspects == [generation]:
                self._end(generation, WorkerError(f"Two workers were lost while they ran this request. {cause}"))
            else:
                self._place(generation)
        if all(each.num_failed_starts >= _MAX_FAILED_STARTS for each in self._workers):
            for generation in list(self._unplaced.values()):
                self._end(generation, WorkerError(f"No worker could be restarted. {cause}"))

    def _place(self, generation: Generation, command: bytes | None = None) -> None:
        request_id = generation.request.request_id
        ready = [worker for worker in self._workers if worker.state == "ready"]
        if not ready:
            self._unplaced[request_id] = generation
            return
        worker = min(ready, key=lambda each: len(self._desks[each.id].running))
        generation.worker_id = worker.id
        if generation.num_lost_workers:
            self._desks[worker.id].to_resume[request_id] = generation
            worker.ping()
        else:
            self._desks[worker.id].running[request_id] = generation
            worker.send(command or messages.encode(Add(generation.request)))

    def _abort(self, generation: Generation) -> None:
        worker_id, request_id = generation.worker_id, generation.request.request_id
        if not self._is_closed and worker_id is not None and request_id in self._desks[worker_id].running:
            self._workers[worker_id].send(messages.encode(Abort(request_id)))
        self._end(generation)

    def _end(self, generation: Generation, error: Exception | None = None) -> None:
        request_id = generation.request.request_id
        generation.end(error)
        del self._generations[request_id]
        self._unplaced.pop(request_id, None)
        if generation.worker_id is not None:
            desk = self._desks[generation.worker_id]
            desk.running.pop(request_id, None)
            desk.to_resume.pop(request_id, None)
            if desk.on_trial is generation:
                desk.on_trial = None
