"""The worker process: one engine, stepped for as long as it has work."""

import argparse
import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import zmq

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cluster import messages
from whimbrel.cluster.messages import Abort, Add, Media, Ping, Ready, Refusal, Report, Start, StartFailed
from whimbrel.cluster.turns import Turn, TurnShare
from whimbrel.core.errors import RequestError, WhimbrelError
from whimbrel.core.events import CacheEvent
from whimbrel.core.request import NewTokens
from whimbrel.core.settings import EngineSettings
from whimbrel.system.logs import start_worker_logging
from whimbrel.system.processes import wait_until_orphaned

if TYPE_CHECKING:
    from whimbrel.cluster.warm_up import AnyEngine

MakeEngine: TypeAlias = Callable[[Checkpoint, EngineSettings], "AnyEngine"]

# Each report wakes the front end, which takes a core from the kernels, so what nobody waits for is sent in bulk.
REPORT_INTERVAL_SECONDS = 0.2
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # arithmetic on the enums costs a microsecond


class StepLoop:
    def __init__(self, socket: zmq.Socket, engine: "AnyEngine", wants_events: bool, turn: Turn | None = None) -> None:
        self._turn = turn
        self._socket = socket
        self._engine = engine
        self._wants_events = wants_events
        self._watched: set[str] = set()
        self._tokens: list[NewTokens] = []
        self._refusals: list[Refusal] = []
        self._report_due = 0.0

    def run(self) -> None:
        engine = self._engine
        while True:
            is_urgent = False if engine.has_work else self._wait_for_work()
            while self._socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                is_urgent |= self._obey()
            if wanted := engine.take_wanted_media():  # before the step, so that the tensors travel during it
                self._report(wanted)
            if engine.has_work and (self._turn is None or self._turn.take()):
                is_urgent |= self._step()
            elif engine.has_work and not is_urgent:
                self._wait_for_turn()
            wanted = engine.take_wanted_media()
            if is_urgent or wanted or not engine.has_work or time.monotonic() >= self._report_due:
                self._report(wanted)

    def _wait_for_work(self) -> bool:
        """Block until a command comes, and carry it out."""
        if turn := self._turn:
            turn.give_up()
            while turn.is_awaited and not self._socket.poll(0):  # its last request was aborted while it was in line
                self._wait_for_turn()
                turn.give_up()
        return self._obey()

    def _wait_for_turn(self) -> None:
        """Or for a command."""
        assert self._turn
        zmq.select([self._socket, self._turn.wake_descriptor], [], [])

    def _obey(self) -> bool:
        """Carry out the next command, and say whether the front end waits for a report."""
        head, *rest = self._socket.recv_multipart(copy=False)
        match messages.decode_command(head.buffer):
            case Add(request, adapters):
                try:
                    for adapter in adapters:
                        self._engine.load_adapter(adapter)
                    self._engine.add(request)
                except RequestError as error:
                    self._refusals.append(Refusal(request.request_id, str(error), error.param, error.status))
                    return True
                if request.is_watched:
                    self._watched.add(request.request_id)
            case Abort(request_id):
                self._engine.abort(request_id)
                self._watched.discard(request_id)
            case Media() as media:
                self._engine.supply_media(media.digest, messages.media_tensors(media, [each.buffer for each in rest]))
            case Ping():
                return True
        return False

    def _step(self) -> bool:
        """Step once, and say whether someone waits for what came of it."""
        is_urgent = False
        pieces = self._engine.step()
        self._tokens += pieces
        for piece in pieces:
            if piece.finish_reason:
                self._watched.discard(piece.request_id)
                is_urgent = True
            elif piece.offset == 0 or piece.request_id in self._watched:  # the front end times the first token
                is_urgent = True
        for request_id, cause in self._engine.take_failures():
            self._refusals.append(Refusal(request_id, cause))
            self._watched.discard(request_id)
            is_urgent = True
        return is_urgent

    def _report(self, wanted_media: list[str]) -> None:
        events: list[CacheEvent] = self._engine.take_events()  # taken even if unwanted, or they would pile up
        load = self._engine.load()
        prefills = self._engine.prefills() if load.num_pending_tokens else []
        report = Report(
            load, self._tokens, self._refusals, wanted_media, events if self._wants_events else [], prefills
        )
        self._socket.send(messages.encode(report))
        self._tokens, self._refusals = [], []
        self._report_due = time.monotonic() + REPORT_INTERVAL_SECONDS


def _exit_with_parent(parent_pid: int, address: str) -> None:
    wait_until_orphaned(parent_pid)
    if address.startswith("ipc://"):
        path = Path(address.removeprefix("ipc://"))
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()
    os._exit(1)


def _pinned_engine(start: Start, make_engine: MakeEngine) -> "AnyEngine":
    start.pin.check_weights(start.checkpoint, start.settings)
    engine = make_engine(start.checkpoint, start.settings)
    start.pin.check_weights(start.checkpoint, start.settings)  # they may have been replaced while they were read
    start.pin.check_adapters(engine.info.adapters)
    return engine


def main(make_engine: MakeEngine) -> None:
    parser = argparse.ArgumentParser(description="One Whimbrel worker. The front end starts it.")
    parser.add_argument("address")
    parser.add_argument("parent_pid", type=int)
    parser.add_argument("cores", type=int, nargs="*")
    parser.add_argument("--turns", type=int, nargs=3)
    args = parser.parse_args()

    start_worker_logging()
    faulthandler.enable()  # a crash in native code then says where it was
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C means is for the front end to decide
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it comes, with SIGCONT, to a paused orphan, which must still tidy up
    if args.cores:
        os.sched_setaffinity(0, args.cores)  # before any thread starts, so that all inherit it
    threading.Thread(target=_exit_with_parent, args=(args.parent_pid, args.address), daemon=True).start()

    socket = zmq.Context().socket(zmq.DEALER)
    socket.sndhwm = socket.rcvhwm = 0  # admission bounds the traffic, and no message may be dropped
    socket.ipv6 = args.address.startswith("tcp://[")
    if secret_key := os.environ.pop(messages.SECRET_KEY_VARIABLE, None):
        socket.curve_server, socket.curve_secretkey = True, secret_key.encode()
    socket.bind(args.address)
    start = messages.decode_command(socket.recv())
    assert isinstance(start, Start)
    try:
        engine = _pinned_engine(start, make_engine)
    except WhimbrelError as error:
        socket.send(messages.encode(StartFailed(str(error))))
        threading.Event().wait()  # the front end ends this process once it has read the cause
        return
    socket.send(messages.encode(Ready(engine.info, engine.load())))
    turn = Turn(TurnShare(*args.turns)) if args.turns and engine.info.device != "cuda" else None
    StepLoop(socket, engine, start.wants_events, turn).run()


if __name__ == "__main__":
    from whimbrel.cluster.warm_up import open_engine

    try:
        main(open_engine)
    except Exception:
        logging.getLogger("whimbrel").exception("The worker failed.")
        os._exit(1)  # the socket and the process end together, so the front end can name the exit status
