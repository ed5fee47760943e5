"""Choose a worker for each request. No socket and no clock, so a simulation runs this very code."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from whimbrel.cluster.index import BlockIndex
from whimbrel.core.events import BlockRemoved, BlockStored, CacheEvent, EncodingRemoved, EncodingStored
from whimbrel.core.request import MediaItem
from whimbrel.core.work import doubling_position

# Work is counted in prompt tokens.
# A request's own work delays it, and then all who come after it, so it counts for more than a queue that is there
# anyway. On the Mooncake trace, weights from 1.5 to 3 do about equally well, and higher ones lengthen the tail.
OWN_WORK_WEIGHT = 3.0
# A running request takes a share of each step and will for a while.
RUNNING_REQUEST_TOKENS = 64.0
# One that finds every slot taken waits until another has ended.
SLOT_WAIT_TOKENS = 1024.0


@dataclass(frozen=True)
class Demand:
    """What a request asks of a worker."""

    num_tokens: int
    block_hashes: Sequence[Hashable] = ()  # of its full blocks
    media: Sequence[MediaItem] = ()


@dataclass
class _Assignment:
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
        self.index = BlockIndex(num_workers)  # of block hashes and of media digests
        self._block_size = block_size
        self._policy = policy
        self.model = model
        self._assignments: dict[str, _Assignment] = {}
        # For each worker, the keys that are indexed but not yet stored: who will make each, and for how much work.
        self._promised: list[dict[Hashable, tuple[_Assignment, float]]] = [{} for _ in range(num_workers)]
        self._num_slots = np.zeros(num_workers)  # 0 while a worker is out
        self._num_requests = np.zeros(num_workers)
        self._queued_work = np.zeros(num_workers)
        self._free_tokens = np.full(num_workers, np.inf)
        self._last_turn = np.zeros(num_workers, np.int64)
        self._turn = 0

    def admit_worker(self, worker_id: int, num_slots: int) -> None:
        self._num_slots[worker_id] = num_slots

    def drop_worker(self, worker_id: int) -> None:
        """Forget a lost worker's caches. The caller finishes its requests."""
        self._num_slots[worker_id] = 0
        self._free_tokens[worker_id] = np.inf
        self._promised[worker_id].clear()
        self.index.clear(worker_id)

    def note_free_tokens(self, worker_id: int, num_free_tokens: float) -> None:
        """How much of the worker's KV pool no request holds."""
        self._free_tokens[worker_id] = num_free_tokens

    def note_events(self, worker_id: int, events: Iterable[CacheEvent]) -> None:
        promised = self._promised[worker_id]
        for event in events:
            match event:
                case BlockStored(name=key) | EncodingStored(digest=key):
                    self.index.add(worker_id, key)
                    if promise := promised.pop(key, None):
                        self._work_off(*promise)
                case BlockRemoved(name=key) | EncodingRemoved(digest=key):
                    self.index.remove(worker_id, key)

    def route(self, request_id: str, demand: Demand, among: Sequence[int] | None = None) -> int:
        """Choose among the admitted workers, or among those given, and count the request until `finish`."""
        candidates = np.flatnonzero(self._num_slots) if among is None else np.array(among)
        if self._policy == "kv":
            num_hits = self.index.prefix_lengths(demand.block_hashes)
            work = self._work(demand, num_hits * self._block_size)
            costs = self._costs(demand, work, num_hits * self._block_size)[candidates]
        else:
            costs = self._num_requests[candidates] * (self._policy == "least-loaded")
        best = candidates[costs == costs.min()]
        worker_id = int(best[self._last_turn[best].argmin()])  # equals take turns

        self._turn += 1
        self._last_turn[worker_id] = self._turn
        self._num_requests[worker_id] += 1
        assignment = self._assignments[request_id] = _Assignment(worker_id, 0.0)
        if self._policy == "kv":
            assignment.work = float(work[worker_id])
            self._queued_work[worker_id] += assignment.work
            self._promise(assignment, demand, int(num_hits[worker_id]))
        return worker_id

    def note_token(self, request_id: str) -> None:
        """Call after the events that came with it. Prefill is over, so what is still promised will never come."""
        assignment = self._assignments[request_id]
        if not assignment.work and not assignment.promises:
            return
        self._work_off(assignment, assignment.work)
        promised = self._promised[assignment.worker_id]
        for key in assignment.promises:
            if key in promised and promised[key][0] is assignment:
                del promised[key]
                self.index.remove(assignment.worker_id, key)
        assignment.promises.clear()

    def finish(self, request_id: str) -> None:
        if request_id in self._assignments:
            self.note_token(request_id)
            self._num_requests[self._assignments.pop(request_id).worker_id] -= 1

    def _work(self, demand: Demand, num_cached_tokens: np.ndarray) -> np.ndarray:
        """[workers]: the prefill and encoding that the request would need on each."""
        work = self.model.prefill(num_cached_tokens, demand.num_tokens)
        for item in {item.digest: item for item in demand.media}.values():  # the last use of each
            is_needed = (num_cached_tokens < item.end) & (self.index.prefix_lengths([item.digest]) == 0)
            work += is_needed * self.model.encoding(item)
        return work

    def _costs(self, demand: Demand, work: np.ndarray, num_cached_tokens: np.ndarray) -> np.ndarray:
        """[workers]: the time to the first token, and the delay to others, in prompt tokens."""
        num_without_slot = np.maximum(self._num_requests + 1 - self._num_slots, 0)
        num_tokens_past_pool = np.maximum(demand.num_tokens - num_cached_tokens - self._free_tokens, 0)
        return (
            OWN_WORK_WEIGHT * work
            + self._queued_work
            + RUNNING_REQUEST_TOKENS * self._num_requests
            + SLOT_WAIT_TOKENS * num_without_slot
            + num_tokens_past_pool
        )

    def _promise(self, assignment: _Assignment, demand: Demand, num_hits: int) -> None:
        starts = np.arange(num_hits, len(demand.block_hashes)) * self._block_size
        works = self.model.prefill(starts, starts + self._block_size).tolist()
        to_make: dict[Hashable, float] = dict(zip(demand.block_hashes[num_hits:], works, strict=True))
        for item in demand.media:
            if item.end > num_hits * self._block_size:
                to_make[item.digest] = self.model.encoding(item)
        for key, work in to_make.items():
            if not self.index.holds(assignment.worker_id, key):
                self.index.add(assignment.worker_id, key)
                self._promised[assignment.worker_id][key] = (assignment, work)
                assignment.promises.append(key)

    def _work_off(self, assignment: _Assignment, work: float) -> None:
        work = min(work, assignment.work)
        assignment.work -= work
        self._queued_work[assignment.worker_id] -= work
