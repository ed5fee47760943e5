"""Follow outside workers' events and load, and mend what was missed."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import msgspec
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from whimbrel.cluster.dynamo import wire
from whimbrel.cluster.dynamo.directory import Directory
from whimbrel.cluster.link import raise_socket_limits
from whimbrel.cluster.settings import RouterSettings

logger = logging.getLogger("whimbrel.cluster")

_HEARTBEAT_MILLISECONDS = 1000  # a frozen peer or a lost machine closes no connection
_HEARTBEAT_TIMEOUT_MILLISECONDS = 5000
_REPLAY_TIMEOUT_MILLISECONDS = 2000


@asynccontextmanager
async def following(directory: Directory, settings: RouterSettings) -> AsyncIterator[None]:
    """Keep the directory up to date."""
    raise_socket_limits(zmq.asyncio.Context.instance(), 7 * settings.num_workers)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(Subscriber(directory, each, settings).run()) for each in range(settings.num_workers)]
        yield
        for task in tasks:
            task.cancel()


class Subscriber:
    """A worker is up while either of its ports is connected.

    After a gap, vLLM's replay port is asked for what is missing. If that fails, the worker's blocks are forgotten,
    as any may have been evicted, and a snapshot is called for, which Whimbrel's workers answer.
    """

    def __init__(self, directory: Directory, worker_id: int, settings: RouterSettings) -> None:
        self._directory, self._worker_id = directory, worker_id
        self._events_address = settings.address(worker_id, settings.base_kv_events_port)
        self._load_address = settings.address(worker_id, settings.base_metrics_port)
        replay_port = settings.base_replay_port
        self._replay_address = None if replay_port is None else settings.address(worker_id, replay_port)
        self._connected: set[str] = set()
        self._next_number = 0
        self._last_live_number = -1
        self._turn = asyncio.Lock()  # a replay and live batches must not interleave
        self._has_warned = False

    async def run(self) -> None:
        with ExitStack() as sockets:
            events, events_monitor = _subscribe(self._events_address, sockets)
            loads, load_monitor = _subscribe(self._load_address, sockets)
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_connection(events_monitor, self._events_address, events))
                tasks.create_task(self._follow_connection(load_monitor, self._load_address))
                tasks.create_task(self._follow_events(events))
                tasks.create_task(self._follow_load(loads))

    async def _follow_connection(
        self, monitor: zmq.asyncio.Socket, address: str, events: zmq.asyncio.Socket | None = None
    ) -> None:
        async for frames in _messages(monitor):
            is_connected = parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            (self._connected.add if is_connected else self._connected.discard)(address)
            self._directory.note_state(self._worker_id, bool(self._connected))
            if events is None:
                continue
            async with self._turn:
                if is_connected:
                    _call_for_snapshot(events)
                    await self._replay()
                else:
                    self._forget()

    async def _follow_load(self, loads: zmq.asyncio.Socket) -> None:
        async for frames in _messages(loads):
            try:
                self._directory.note_load(self._worker_id, msgspec.json.decode(frames[-1], type=wire.Load))
            except (ValueError, msgspec.DecodeError) as error:
                self._warn(error)

    async def _follow_events(self, events: zmq.asyncio.Socket) -> None:
        async for frames in _messages(events):
            if len(frames) != 3 or len(frames[1]) != 8:
                self._warn(ValueError("the frames must be a topic, an 8-byte number and a batch"))
                continue
            number = int.from_bytes(frames[1])
            async with self._turn:
                if number <= self._last_live_number:  # the publisher has started again
                    self._forget()
                self._last_live_number = number
                if number > self._next_number:
                    await self._replay()
                if number > self._next_number and not _starts_afresh(frames[2]):
                    _call_for_snapshot(events)
                self._apply(number, frames[2])

    async def _replay(self) -> None:
        if self._replay_address is None:
            return
        with _open(zmq.DEALER, self._replay_address) as replay:
            replay.connect(self._replay_address)
            await replay.send_multipart([b"", self._next_number.to_bytes(8)])
            while await replay.poll(_REPLAY_TIMEOUT_MILLISECONDS):
                frames = await replay.recv_multipart()  # newer releases put the topic before the number
                if len(frames) < 3 or not frames[-1]:
                    return
                self._apply(int.from_bytes(frames[-2]), frames[-1])

    def _apply(self, number: int, payload: bytes) -> None:
        if number < self._next_number:  # a replay has brought it already
            return
        try:
            events = wire.decode_batch(payload, self._warn)
        except (ValueError, msgspec.DecodeError) as error:
            self._warn(error)  # and the next batch finds a gap
            return
        is_after_gap = number > self._next_number > 0
        self._directory.note_events(self._worker_id, [wire.Cleared(), *events] if is_after_gap else events)
        self._next_number = number + 1

    def _forget(self) -> None:
        self._directory.note_events(self._worker_id, [wire.Cleared()])
        self._next_number, self._last_live_number = 0, -1

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            logger.warning("Worker %d sent a message that cannot be read: %s.", self._worker_id, error)
        self._has_warned = True


def _open(kind: int, address: str) -> zmq.asyncio.Socket:
    opened = zmq.asyncio.Context.instance().socket(kind)
    opened.linger, opened.ipv6 = 0, "[" in address
    return opened


def _subscribe(address: str, sockets: ExitStack) -> tuple[zmq.asyncio.Socket, zmq.asyncio.Socket]:
    subscriber = sockets.enter_context(_open(zmq.SUB, address))
    subscriber.heartbeat_ivl, subscriber.heartbeat_timeout = _HEARTBEAT_MILLISECONDS, _HEARTBEAT_TIMEOUT_MILLISECONDS
    subscriber.subscribe(b"")
    monitor = sockets.enter_context(
        subscriber.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    )
    sockets.callback(subscriber.disable_monitor)
    subscriber.connect(address)
    return subscriber, monitor


def _call_for_snapshot(events: zmq.asyncio.Socket) -> None:
    events.subscribe(wire.SNAPSHOT_TOPIC)
    events.unsubscribe(wire.SNAPSHOT_TOPIC)


def _starts_afresh(payload: bytes) -> bool:
    try:
        return wire.decode_batch(payload)[:1] == [wire.Cleared()]
    except (ValueError, msgspec.DecodeError):
        return False


async def _messages(source: zmq.asyncio.Socket) -> AsyncIterator[list[bytes]]:
    while True:
        yield await source.recv_multipart()
        await asyncio.sleep(0)  # a message that is already there does not yield, and a flood must not starve HTTP
