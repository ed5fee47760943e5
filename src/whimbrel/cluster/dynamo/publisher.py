"""Tell outsiders what the workers hold. The front end speaks for them, so that no step waits for it."""

import asyncio
import json
import logging
import os
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Iterable

import msgspec
import zmq

from whimbrel.cluster.dynamo import wire
from whimbrel.cluster.dynamo.directory import Directory
from whimbrel.cluster.dynamo.hashes import SEED, media_hash, request_hashes, request_seed
from whimbrel.cluster.settings import ClusterSettings
from whimbrel.core.errors import StartupError
from whimbrel.core.events import BlockRemoved, BlockStored, CacheEvent, EngineLoad
from whimbrel.core.hashing import block_hashes
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import flag_name

logger = logging.getLogger("whimbrel.cluster")

_LOAD_INTERVAL_SECONDS = 0.1
_MAX_SEEDS = 2**17  # far more than requests can be under way


def wants_hash_dump() -> bool:
    return os.environ.get("DYNAMO_DEBUG", "").lower() in ("1", "true")


def dump_hashes(request: Request, block_size: int, worker_id: int | None) -> None:
    line = {
        "request_id": request.request_id,
        "worker_id": worker_id,
        "num_tokens": len(request.prompt.token_ids),
        "local_hashes": request_hashes(request, block_size),
        "mm_objects": [
            {"mm_hash": media_hash(item.digest), "offsets": [[item.start, item.end]]} for item in request.prompt.media
        ],
    }
    print(json.dumps(line), file=sys.stderr, flush=True)


class _Outlet:
    """One worker's ports. They close while it is down, which is how a subscriber learns of that."""

    def __init__(self, worker_id: int, settings: ClusterSettings, host: str) -> None:
        self._worker_id, self._settings, self._host = worker_id, settings, host
        self.blocks: dict[bytes, tuple[int, wire.Stored]] = {}  # with the slot at which each starts
        self.load: wire.Load | None = None  # None while the worker is not ready
        self.is_open = False
        self._events: zmq.Socket | None = None
        self._loads: zmq.Socket | None = None
        self._num_batches = 0

    def open(self) -> None:
        try:
            self._events = self._bind("base_kv_events_port", zmq.XPUB)
            self._loads = self._bind("base_metrics_port", zmq.PUB)
        except StartupError:
            self.close()
            raise
        self.is_open, self._num_batches = True, 0

    def close(self) -> None:
        for each in filter(None, (self._events, self._loads)):
            each.close()
        self._events, self._loads, self.is_open = None, None, False

    def publish(self, events: list[wire.Event]) -> None:
        if self._events and events:
            self._events.send_multipart([b"", self._num_batches.to_bytes(8), wire.encode_batch(time.time(), events)])
            self._num_batches += 1

    def tick(self) -> None:
        if self._loads and self.load:
            self._loads.send(msgspec.json.encode(self.load))
        is_snapshot_wanted = False
        while self._events and self._events.poll(0):
            is_snapshot_wanted |= self._events.recv() == b"\x01" + wire.SNAPSHOT_TOPIC
        if is_snapshot_wanted:
            parents_first = sorted(self.blocks.values(), key=lambda entry: entry[0])
            self.publish([wire.Cleared(), *(event for _, event in parents_first)])

    def _bind(self, setting: str, kind: int) -> zmq.Socket | None:
        if (base_port := getattr(self._settings, setting)) is None:
            return None
        port = base_port + self._worker_id
        bound: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        bound.linger = 0
        if kind == zmq.XPUB:
            bound.xpub_verbose = True  # or else a second call for a snapshot would be swallowed
        try:
            bound.ipv6 = ":" in self._host
            bound.bind(
                f"tcp://[{self._host}]:{port}" if bound.ipv6 else f"tcp://{socket.gethostbyname(self._host)}:{port}"
            )
        except (zmq.ZMQError, OSError) as error:
            bound.close()
            raise StartupError(
                f"Port {port} cannot be opened ({error.strerror}); choose another with {flag_name(setting)}."
            ) from None
        return bound


class Publisher:
    def __init__(self, settings: ClusterSettings, block_size: int, host: str) -> None:
        self.directory = None if settings.router_port is None else Directory(settings.num_workers, block_size)
        self._block_size = block_size
        self._outlets = [_Outlet(worker_id, settings, host) for worker_id in range(settings.num_workers)]
        self._seeds: OrderedDict[bytes, int] = OrderedDict()  # by the hash of a chain's first block, if not SEED

    def open(self) -> None:
        """Raises StartupError."""
        for outlet in self._outlets:
            outlet.open()

    def close(self) -> None:
        for outlet in self._outlets:
            outlet.close()

    async def run(self) -> None:
        last_complaint = ""
        while True:
            await asyncio.sleep(_LOAD_INTERVAL_SECONDS)
            for worker_id, outlet in enumerate(self._outlets):
                if outlet.load and not outlet.is_open:
                    try:
                        outlet.open()
                    except StartupError as error:
                        if last_complaint != (last_complaint := str(error)):
                            logger.warning("%s", error)
                outlet.tick()
                if outlet.load and self.directory:
                    self.directory.note_load(worker_id, outlet.load)

    def note_request(self, request: Request) -> None:
        if (seed := request_seed(request)) != SEED:
            size = self._block_size
            first_block = request.prompt.token_ids[:size]
            for block_hash in block_hashes(request, first_block, size):
                self._seeds[block_hash] = seed
                self._seeds.move_to_end(block_hash)
            if len(self._seeds) > _MAX_SEEDS:
                self._seeds.popitem(last=False)

    def note_report(self, worker_id: int, load: EngineLoad, events: Iterable[CacheEvent] = ()) -> None:
        outlet = self._outlets[worker_id]
        outlet.load = wire.Load(load.num_waiting, load.kv_cache_usage)
        public: list[wire.Event] = []
        for event in events:
            if isinstance(event, BlockStored) and (stored := self._stored(event)):
                outlet.blocks[event.name] = (event.start, stored)
                public.append(stored)
            elif isinstance(event, BlockRemoved) and event.name in outlet.blocks:
                del outlet.blocks[event.name]
                public.append(wire.Removed([_block_id(event.name)]))
        outlet.publish(public)
        if self.directory:
            self.directory.note_state(worker_id, True)
            self.directory.note_events(worker_id, public)

    def note_loss(self, worker_id: int) -> None:
        outlet = self._outlets[worker_id]
        outlet.load = None
        outlet.blocks.clear()
        outlet.close()
        if self.directory:
            self.directory.note_state(worker_id, False)
            self.directory.note_events(worker_id, [wire.Cleared()])

    def _stored(self, block: BlockStored) -> wire.Stored | None:
        """None for a first block whose salt or adapter is not known, as when the answer is what fills it."""
        if block.parent is None and block.name not in self._seeds and not _is_plain(block):
            return None
        media = [wire.MediaObject(media_hash(item.digest), [(item.start, item.end)]) for item in block.media]
        return wire.Stored(
            block_hashes=[_block_id(block.name)],
            parent_block_hash=None if block.parent is None else _block_id(block.parent),
            token_ids=block.token_ids,
            block_size=self._block_size,
            block_mm_infos=[wire.BlockMedia(media)] if media else None,
            hash_seed=self._seeds.get(block.name),
        )


def _is_plain(first: BlockStored) -> bool:
    plain = Request("", Prompt(first.token_ids, first.media), SamplingParams())
    return block_hashes(plain, first.token_ids, len(first.token_ids)) == [first.name]


def _block_id(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[:8])
