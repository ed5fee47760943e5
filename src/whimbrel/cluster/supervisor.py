"""Keep one worker alive: start it, notice its death or hang, and start it again."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol, TypeAlias

from whimbrel.cluster import messages
from whimbrel.cluster.link import Link
from whimbrel.cluster.messages import Ping, Ready, Report, Start, StartFailed, WorkerMessage
from whimbrel.cluster.placement import Placement, ProcessEnded
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.events import EngineLoad
from whimbrel.core.request import EngineInfo

logger = logging.getLogger("whimbrel.cluster")

State: TypeAlias = Literal["starting", "ready", "restarting"]

_CHECK_SECONDS = 0.5
_PING_AFTER_SECONDS = 1.0  # of silence; a multiple of the above
_EXIT_SECONDS = 0.05  # from a closed socket to an exit status, which names the cause better
_LEAST_WORK_SECONDS = 0.03  # of processor time: three clock ticks, which a blocked process does not reach
_START_PATIENCE = 12  # times the hang timeout, since a loading worker may wait for a slow disk
_FIRST_BACK_OFF_SECONDS = 0.5
_LONGEST_BACK_OFF_SECONDS = 30.0
_STABLE_SECONDS = 60.0  # a worker that lasted this long starts its back-off afresh
_PING = messages.encode(Ping())


@dataclass(frozen=True)
class WorkerStatus:
    id: int
    pid: int | None
    state: State
    load: EngineLoad | None


class Listener(Protocol):
    def start_message(self) -> Start: ...

    def on_ready(self, worker: "Supervisor") -> None: ...

    def on_report(self, worker: "Supervisor", report: Report) -> None: ...

    def on_loss(self, worker: "Supervisor", cause: str) -> None:
        """The worker is gone, or did not start."""


def back_off_seconds(num_recent_losses: int) -> float:
    """No wait after the first loss, then twice as long each time."""
    if num_recent_losses <= 1:
        return 0.0
    return min(_FIRST_BACK_OFF_SECONDS * 2 ** min(num_recent_losses - 2, 16), _LONGEST_BACK_OFF_SECONDS)


class Supervisor:
    def __init__(self, worker_id: int, placement: Placement, settings: ClusterSettings) -> None:
        self.id = worker_id
        self.state: State = "starting"
        self.info: EngineInfo | None = None
        self.load: EngineLoad | None = None
        self.num_failed_starts = 0  # in a row
        self._placement = placement
        self._settings = settings
        self._process = placement.spawn(worker_id)
        self._is_spawned = True
        self._link: Link | None = None
        self._refusal: str | None = None
        # Time is counted in checks, so that a pause of the front end itself is not held against the worker.
        self._silent_seconds = 0.0

    @property
    def is_alive(self) -> bool:
        return self._is_spawned and self._link is not None

    def status(self) -> WorkerStatus:
        return WorkerStatus(self.id, self._process.pid if self._is_spawned else None, self.state, self.load)

    def send(self, *frames: Any) -> None:
        assert self._link
        self._link.send(*frames)

    def ping(self) -> None:
        self.send(_PING)

    def kill(self) -> None:
        if self._is_spawned:
            self._is_spawned = False
            self._process.kill()

    async def run(self, listener: Listener) -> NoReturn:
        num_recent_losses = 0
        while True:
            began = time.monotonic()
            cause = await self._live(listener)
            was_ready = self.state == "ready"
            if self.state != "starting":
                logger.warning("%s Restarting it.", cause)
            self.state, self.load = "restarting", None
            self.num_failed_starts = 0 if was_ready else self.num_failed_starts + 1
            listener.on_loss(self, cause)
            await asyncio.to_thread(self._process.kill)
            self._is_spawned = False
            was_stable = was_ready and time.monotonic() - began > _STABLE_SECONDS
            num_recent_losses = 1 if was_stable else num_recent_losses + 1
            # A worker that does start may have been killed by a request, for which the others should not wait.
            await asyncio.sleep(back_off_seconds(max(min(num_recent_losses, 2), self.num_failed_starts + 1)))

    async def _live(self, listener: Listener) -> str:
        """See one process through to its end, and return the cause."""
        self._refusal, self._silent_seconds = None, 0.0
        try:
            if not self._is_spawned:
                self._process, self._is_spawned = self._placement.spawn(self.id), True
            endpoint, start = await self._process.prepare(listener.start_message())
            self._link = Link(endpoint, lambda message: self._receive(message, listener))
            self.send(messages.encode(start))
            return await self._watch(self._link)
        except ProcessEnded as end:
            return f"Worker {self.id} {end}."
        except OSError as error:
            return f"Worker {self.id} could not be started: {error}."
        finally:
            if self._link:
                self._link.close()
                self._link = None

    async def _watch(self, link: Link) -> str:
        """A slow step is silent too, but it uses the processor; a stopped or deadlocked worker does not."""
        idle_seconds = cpu_mark = 0.0
        while self._refusal is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await link.broken.wait()
            if link.broken.is_set():
                await asyncio.sleep(_EXIT_SECONDS)
            cpu_seconds = await self._process.cpu_seconds()
            if link.broken.is_set():
                return f"Worker {self.id} lost its connection."
            if self._silent_seconds < _PING_AFTER_SECONDS or cpu_seconds - cpu_mark >= _LEAST_WORK_SECONDS:
                idle_seconds, cpu_mark = 0.0, cpu_seconds
            self._silent_seconds += _CHECK_SECONDS
            idle_seconds += _CHECK_SECONDS
            is_ready = self.state == "ready"
            if idle_seconds > self._settings.hang_timeout * (1 if is_ready else _START_PATIENCE):
                return f"Worker {self.id} neither answered nor computed for {idle_seconds:.0f} s (--hang-timeout)."
            if is_ready and self._silent_seconds > self._settings.step_timeout:
                return f"Worker {self.id} spent {self._silent_seconds:.0f} s on one step (--step-timeout)."
            if is_ready and self._silent_seconds == _PING_AFTER_SECONDS:
                self.ping()
        return self._refusal

    def _receive(self, message: WorkerMessage, listener: Listener) -> None:
        self._silent_seconds = 0.0
        match message:
            case Report():
                self.load = message.load
                listener.on_report(self, message)
            case Ready():
                self.state, self.info, self.load, self.num_failed_starts = "ready", message.info, message.load, 0
                listener.on_ready(self)
            case StartFailed():
                self._refusal = message.cause
