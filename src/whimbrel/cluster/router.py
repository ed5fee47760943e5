"""Choose a worker for each request. No socket and no clock, so a simulation runs this very code."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whimbrel.cluster.index import BlockIndex
from whimbrel.core.events import BlockRemoved, BlockStored, CacheEvent, EncodingRemoved, EncodingStored
from whimbrel.core.request import MediaItem
from whimbrel.engine.scheduler import doubling_position

# Work is counted in prompt tokens.
# A request's own work delays it, and then all who come after it, so it counts for more than a queue that is there
# anyway. On the Mooncake trace, weights from 1.5 to 3 do about equally well, and higher ones lengthen the tail.
OWN_WORK_WEIGHT = 3.0
# A running request takes a share of each step and will for a while.
RUNNING_REQUEST_TOKENS = 64.0
# One that finds every seat taken waits until another has ended.
SEAT_WAIT_TOKENS = 1024.0


@dataclass(frozen=True)
class Demand:
    """What a request asks of a worker."""

    num_tokens: int
    names: Sequence[Hashable] = ()  # of its full blocks
    media: Sequence[MediaItem] = ()


@dataclass
class _Ticket:
    worker_id: int
    work: float  # still to do before its first token
    promises: list[Hashable] = field(default_factory=list)


@dataclass(frozen=True)
class WorkModel:
    """What prefill and encoding cost, roughly, in tokens at the start of a prompt."""

    tokens_per_row: float = 1.0  # of a tower's output; 11 for SmolVLM-256M
    doubling_position: float = math.inf  # where attention makes a token cost twice as much

    @classmethod
    def of(cls, config: dict[str, Any]) -> "WorkModel":
        def width(part: dict[str, Any]) -> int:
            return part.get("embed_dim") or part.get("hidden_size") or 0

        def size(part: dict[str, Any]) -> int:
            return (part.get("num_hidden_layers") or part.get("depth") or 0) * width(part) ** 2

        tower, decoder = config.get("vision_config") or {}, config.get("text_config") or config
        merge = config.get("scale_factor") or tower.get("spatial_merge_size") or tower.get("pooling_kernel_size") or 1
        tokens_per_row = merge**2 * size(tower) / size(decoder) if size(tower) and size(decoder) else 1.0
        return cls(tokens_per_row, doubling_position(width(decoder)) or math.inf)

    # Both give whole numbers, so that sums of them come back to exactly 0.

    def prefill(self, start: Any, end: Any) -> Any:
        """Either bound may be an array."""
        return (end - start) * (1 + (start + end) / (2 * self.doubling_position)) // 1

    def encoding(self, item: MediaItem) -> float:
        return item.num_rows * self.tokens_per_row // 1


class Router:
    """The index holds what workers have cached, and also what the requests sent to them are about to leave there."""

    def __init__(self, num_workers: int, block_size: int, policy: str, model: WorkModel) -> None:
        self.index = BlockIndex(num_workers)  # of block names and of media digests
        self._block_size = block_size
        self._policy = policy
        self.model = model
        self._tickets: dict[str, _Ticket] = {}
        # For each worker, the names that are indexed but not yet stored: who will make each, and for how much work.
        self._promised: list[dict[Hashable, tuple[_Ticket, float]]] = [{} for _ in range(num_workers)]
        self._num_seats = np.zeros(num_workers)  # 0 while a worker is out
        self._num_requests = np.zeros(num_workers)
        self._queued_work = np.zeros(num_workers)
        self._free_tokens = np.full(num_workers, np.inf)
        self._last_turn = np.zeros(num_workers, np.int64)
        self._turn = 0

    def admit_worker(self, worker_id: int, num_seats: int) -> None:
        self._num_seats[worker_id] = num_seats

    def drop_worker(self, worker_id: int) -> None:
        """Forget a lost worker's caches. The caller finishes its requests."""
        self._num_seats[worker_id] = 0
        self._free_tokens[worker_id] = np.inf
        self._promised[worker_id].clear()
        self.index.clear(worker_id)

    def note_room(self, worker_id: int, num_free_tokens: float) -> None:
        """How much of the worker's KV pool no request holds."""
        self._free_tokens[worker_id] = num_free_tokens

    def note_events(self, worker_id: int, events: Iterable[CacheEvent]) -> None:
        promised = self._promised[worker_id]
        for event in events:
            match event:
                case BlockStored(name=name) | EncodingStored(digest=name):
                    self.index.add(worker_id, name)
                    if promise := promised.pop(name, None):
                        self._work_off(*promise)
                case BlockRemoved(name=name) | EncodingRemoved(digest=name):
                    self.index.remove(worker_id, name)

    def route(self, request_id: str, demand: Demand, among: Sequence[int] | None = None) -> int:
        """Choose among the admitted workers, or among those given, and count the request until `finish`."""
        candidates = np.flatnonzero(self._num_seats) if among is None else np.array(among)
        if self._policy == "kv":
            num_hits = self.index.prefix_lengths(demand.names)
            work = self._work(demand, num_hits * self._block_size)
            costs = self._costs(demand, work, num_hits * self._block_size)[candidates]
        else:
            costs = self._num_requests[candidates] * (self._policy == "least-loaded")
        best = candidates[costs == costs.min()]
        worker_id = int(best[self._last_turn[best].argmin()])  # equals take turns

        self._turn += 1
        self._last_turn[worker_id] = self._turn
        self._num_requests[worker_id] += 1
        ticket = self._tickets[request_id] = _Ticket(worker_id, 0.0)
        if self._policy == "kv":
            ticket.work = float(work[worker_id])
            self._queued_work[worker_id] += ticket.work
            self._promise(ticket, demand, int(num_hits[worker_id]))
        return worker_id

    def note_token(self, request_id: str) -> None:
        """Call after the events that came with it. Prefill is over, so what is still promised will never come."""
        ticket = self._tickets[request_id]
        if not ticket.work and not ticket.promises:
            return
        self._work_off(ticket, ticket.work)
        promised = self._promised[ticket.worker_id]
        for name in ticket.promises:
            if name in promised and promised[name][0] is ticket:
                del promised[name]
                self.index.remove(ticket.worker_id, name)
        ticket.promises.clear()

    def finish(self, request_id: str) -> None:
        if request_id in self._tickets:
            self.note_token(request_id)
            self._num_requests[self._tickets.pop(request_id).worker_id] -= 1

    def _work(self, demand: Demand, num_cached_tokens: np.ndarray) -> np.ndarray:
        """[workers]: the prefill and encoding that the request would need on each."""
        work = self.model.prefill(num_cached_tokens, demand.num_tokens)
        for item in {item.digest: item for item in demand.media}.values():  # the last use of each
            is_needed = (num_cached_tokens < item.end) & (self.index.prefix_lengths([item.digest]) == 0)
            work += is_needed * self.model.encoding(item)
        return work

    def _costs(self, demand: Demand, work: np.ndarray, num_cached_tokens: np.ndarray) -> np.ndarray:
        """[workers]: the time to the first token, and the delay to others, in prompt tokens."""
        num_unseated = np.maximum(self._num_requests + 1 - self._num_seats, 0)
        num_tokens_without_room = np.maximum(demand.num_tokens - num_cached_tokens - self._free_tokens, 0)
        return (
            OWN_WORK_WEIGHT * work
            + self._queued_work
            + RUNNING_REQUEST_TOKENS * self._num_requests
            + SEAT_WAIT_TOKENS * num_unseated
            + num_tokens_without_room
        )

    def _promise(self, ticket: _Ticket, demand: Demand, num_hits: int) -> None:
        starts = np.arange(num_hits, len(demand.names)) * self._block_size
        works = self.model.prefill(starts, starts + self._block_size).tolist()
        to_make: dict[Hashable, float] = dict(zip(demand.names[num_hits:], works, strict=True))
        for item in demand.media:
            if item.end > num_hits * self._block_size:
                to_make[item.digest] = self.model.encoding(item)
        for name, work in to_make.items():
            if not self.index.holds(ticket.worker_id, name):
                self.index.add(ticket.worker_id, name)
                self._promised[ticket.worker_id][name] = (ticket, work)
                ticket.promises.append(name)

    def _work_off(self, ticket: _Ticket, work: float) -> None:
        work = min(work, ticket.work)
        ticket.work -= work
        self._queued_work[ticket.worker_id] -= work
