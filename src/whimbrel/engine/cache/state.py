"""Recurrent state, which cannot be cut back: one live slot for each running sequence, and snapshots in the rest.

Nothing is ever copied. A row reads its state from any slot and stores it to any, so a hit starts from the snapshot
itself, a snapshot is one more store, and each guess stores to a slot of its own.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from whimbrel.engine.cache.groups import Group
from whimbrel.engine.cache.sizing import PoolSize
from whimbrel.engine.cache.snapshot_pool import SnapshotPool
from whimbrel.engine.plan import Chunk, Plan
from whimbrel.engine.sequence import Sequence
from whimbrel.engine.step_inputs import Rows, column
from whimbrel.models.batch import FROM_ROW_BEFORE, FROM_ZEROS, NOT_STORED

SNAPSHOT_INTERVAL_TOKENS = 64
_QUESTION_TOKENS = 256  # prompts that share a document mostly part this close to their ends

# Weights. Of the regular snapshots every second has 2, every fourth 4 and every eighth 8, so they thin out evenly.
_SPARSE = 8
_MESSAGE_END = 16
_LANDMARK = 32  # where a prompt or an answer ends, and where one has gone on from
_FORK = 64  # where prompts have parted


@dataclass(slots=True)
class StateSlots:
    """What one sequence holds."""

    live: int | None = None  # its own from admission on, so that it never has to ask for a slot
    source: int = FROM_ZEROS  # has the state after its computed tokens: the live slot, or a snapshot
    fork: int = 0  # in blocks: where it parts from the prompts whose keys and values are cached
    # Of the planned step, by the number of tokens that the state covers. A last row that is not here stores to `live`.
    stores: dict[int, int] = field(default_factory=dict)
    weights: dict[int, int] = field(default_factory=dict)  # of the stores that are to be snapshots

    @property
    def held(self) -> list[int]:
        own = {self.live, self.source, *self.stores.values()}
        return [slot for slot in own if slot is not None and slot != FROM_ZEROS]


class _Snapshot(NamedTuple):
    weight: int
    num_tokens: int
    sequence: Sequence


class StateGroup(Group):
    pool: SnapshotPool

    def __init__(self, index: int, size: PoolSize, block_size: int, shares_prefixes: bool) -> None:
        super().__init__(index, size, block_size, shares_prefixes)
        self.pool = SnapshotPool(size.num_blocks)
        # Were every slot live, a busy server could never keep its system prompt, and would stay busy for that reason.
        self.max_sequences = size.num_blocks - (size.num_blocks + 5) // 8
        self.slots: dict[Sequence, StateSlots] = {}
        self._num_live = 0
        self._interval = max(SNAPSHOT_INTERVAL_TOKENS // block_size, 1)  # in blocks
        self._planned: set[bytes] = set()  # the blocks that the step being planned works on
        self._awaited: set[bytes] = set()  # those of them from which another sequence will go on
        self._moving: list[Sequence] = []  # those that the planned step does not just advance in place

    # Hits

    def longest_hit(self, hashes: list[bytes], first: int, last: int, cached: Container[bytes]) -> int:
        return next((end for end in range(last, first, -1) if hashes[end - 1] in cached), first)

    def adopt(self, sequence: Sequence, first: int, end: int) -> None:
        slots = self.slots.setdefault(sequence, StateSlots())
        self._move_source(slots, self.pool.acquire(sequence.block_hashes[end - 1]))
        self.pool.refresh(sequence.block_hashes[end - 1], _LANDMARK)
        # The first message's end, which the next conversation will want, must not age while a long one goes on.
        for block_hash in sequence.block_hashes[first:end]:
            slot = self.pool.block_of.get(block_hash)
            if slot is not None and self.pool.weight_of[slot] >= _MESSAGE_END:
                self.pool.refresh(block_hash)
                break

    def note_fork(self, sequence: Sequence, num_blocks: int) -> None:
        """The other groups could have gone on from here."""
        if num_blocks < sequence.first_wanted_slot // self.block_size:  # else nothing parts, or nothing is known
            self.slots.setdefault(sequence, StateSlots()).fork = num_blocks

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether it is better off, or only able to start, after the step that is being planned."""
        if self.num_lacking(sequence) and not self.pool.num_free:
            return self._num_live < self.max_sequences  # snapshots are being read, which is no reason to preempt
        if not self._planned:
            return False
        first, last = sequence.num_computed_tokens // self.block_size, sequence.first_wanted_slot // self.block_size
        end = self.longest_hit(sequence.block_hashes, first, last, self._planned)
        if end > first:
            self._awaited.add(sequence.block_hashes[end - 1])
        return end > first

    # The disk

    def blocks_for_hit(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        return [(end - 1, sequence.block_hashes[end - 1])]

    def blocks_to_save(self, sequence: Sequence, first: int, end: int) -> Iterable[tuple[int, bytes]]:
        """All snapshots together would be tens of times as large as the keys and values."""
        for index, block_hash in enumerate(sequence.block_hashes[first:end], first):
            slot = self.pool.block_of.get(block_hash)
            if slot is not None and self.pool.weight_of[slot] >= _SPARSE:
                yield index, block_hash

    def publish_loaded(self, sequence: Sequence, index: int, block: int, block_hash: bytes) -> None:
        self.pool.publish(block, block_hash, _LANDMARK)

    # A sequence's own slot

    def num_lacking(self, sequence: Sequence) -> int:
        return int(sequence not in self.slots or self.slots[sequence].live is None)

    def can_hold(self, sequences: list[Sequence]) -> bool:
        return self._num_live < self.max_sequences and super().can_hold(sequences)

    def admit(self, sequence: Sequence) -> None:
        self.slots.setdefault(sequence, StateSlots()).live = self.pool.allocate()
        self._num_live += 1

    def can_grow(self, sequence: Sequence, num_tokens: int) -> bool:
        return True

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        """State has one size."""

    def free(self, sequence: Sequence) -> None:
        slots = self.slots.pop(sequence, None)
        if slots is None:
            return
        for slot in slots.held:
            self.pool.release(slot)
        self._num_live -= slots.live is not None
        # The next turn, a retry or the sequence itself will go on from its latest snapshot.
        last = min(sequence.num_computed_tokens // self.block_size, len(sequence.block_hashes))
        if end := self.longest_hit(sequence.block_hashes, 0, last, self.pool.block_of):
            self.pool.refresh(sequence.block_hashes[end - 1], _LANDMARK)

    # A step

    def publish_planned(self, sequence: Sequence, num_tokens: int) -> None:
        """A snapshot cannot be read in the step that stores it. Those who could use one wait for it."""
        first = sequence.num_computed_tokens // self.block_size
        self._planned.update(sequence.block_hashes[first : self._num_blocks(num_tokens)])

    def publish_computed(self, sequence: Sequence) -> None:
        """`finish_step` publishes snapshots."""

    def finish_plan(self, plan: Plan) -> None:
        """Deal out the slots that no sequence needs: to landmarks, to guesses, and then to the other snapshots."""
        sequences = plan.decodes + [chunk.sequence for chunk in plan.chunks]
        wanted = sorted(self._wanted_snapshots(plan), key=lambda each: (each.weight, each.num_tokens), reverse=True)
        landmarks = [snapshot for snapshot in wanted if snapshot.weight >= _LANDMARK]
        for snapshot in landmarks:
            if self.pool.has_slot_for(snapshot.weight):
                self._plan_snapshot(snapshot)
        num_spare = self.pool.num_to_spare
        for chunk in plan.chunks:
            del chunk.draft[num_spare:]
            self._plan_guesses(chunk)
            num_spare -= len(chunk.draft)
        for snapshot in wanted[len(landmarks) :][:num_spare]:
            self._plan_snapshot(snapshot)
        slots = self.slots
        self._moving = [each for each in sequences if slots[each].stores or slots[each].source != slots[each].live]
        self._planned.clear()
        self._awaited.clear()

    def step_inputs(self, rows: Rows) -> dict[str, np.ndarray]:
        links: list[int] = []
        for sequence in rows.decodes:
            slots = self.slots[sequence]
            assert slots.live is not None
            links += (slots.source, slots.stores.get(sequence.num_computed_tokens + 1, slots.live))
        for chunk in rows.chunks:
            slots = self.slots[chunk.sequence]
            assert slots.live is not None
            own = [FROM_ROW_BEFORE, NOT_STORED] * chunk.num_rows
            own[0] = slots.source
            for num_tokens, slot in {chunk.end: slots.live, **slots.stores}.items():
                own[2 * (num_tokens - chunk.start) - 1] = slot
            links += own
        return {"links": column(links, 2)}

    def finish_step(self) -> None:
        """Publish the snapshots, and have each sequence go on from the state after its last accepted token."""
        moving, self._moving = self._moving, []
        for sequence in moving:
            if slots := self.slots.get(sequence):  # else it has ended meanwhile
                self._settle(sequence, slots)

    def _settle(self, sequence: Sequence, slots: StateSlots) -> None:
        assert slots.live is not None
        num_computed = sequence.num_computed_tokens
        for num_tokens, weight in sorted(slots.weights.items()):
            if num_tokens <= num_computed:
                block_hash = sequence.block_hashes[num_tokens // self.block_size - 1]
                self.pool.publish(slots.stores[num_tokens], block_hash, weight)
        latest = slots.stores.pop(num_computed, slots.live)
        self._move_source(slots, latest)
        if latest != slots.live and latest not in self.pool.hash_of:
            self.pool.release(slots.live)
            slots.live = latest
        for _, slot in sorted(slots.stores.items()):
            self.pool.release(slot)
        slots.stores.clear()
        slots.weights.clear()

    def _move_source(self, slots: StateSlots, source: int) -> None:
        if slots.source not in (slots.live, FROM_ZEROS):
            self.pool.release(slots.source)
        slots.source = source

    def _plan_snapshot(self, snapshot: _Snapshot) -> None:
        slots = self.slots[snapshot.sequence]
        slots.stores[snapshot.num_tokens] = self.pool.allocate()
        slots.weights[snapshot.num_tokens] = snapshot.weight

    def _plan_guesses(self, chunk: Chunk) -> None:
        slots = self.slots[chunk.sequence]
        for num_tokens in range(chunk.end + 1, chunk.end + 1 + len(chunk.draft)):
            slots.stores[num_tokens] = self.pool.allocate()
            if self.shares_prefixes and not num_tokens % (self._interval * self.block_size):
                slots.weights[num_tokens] = self._regular_weight(num_tokens // self.block_size)

    # Where snapshots are taken

    def _wanted_snapshots(self, plan: Plan) -> Iterator[_Snapshot]:
        if not self.shares_prefixes:
            return
        size = self.block_size
        ranges = [(chunk.sequence, chunk.start, chunk.end) for chunk in plan.chunks]
        for sequence in plan.decodes:
            if not (sequence.num_computed_tokens + 1) % size:
                ranges.append((sequence, sequence.num_computed_tokens, sequence.num_computed_tokens + 1))
        for sequence, start, end in ranges:
            for num_blocks in range(start // size + 1, end // size + 1):
                # A block that ends with an answer's latest token has no hash yet.
                block_hash = sequence.block_hashes[num_blocks - 1] if num_blocks <= len(sequence.block_hashes) else b""
                weight = _FORK if block_hash in self._awaited else self._weight(sequence, num_blocks)
                if block_hash in self.pool.block_of:
                    self.pool.refresh(block_hash, weight)
                elif weight:
                    yield _Snapshot(weight, num_blocks * size, sequence)

    def _weight(self, sequence: Sequence, num_blocks: int) -> int:
        """Of a snapshot after these blocks; 0 if none is taken there."""
        size, num_tokens = self.block_size, num_blocks * self.block_size
        num_left = sequence.num_prompt_tokens - num_tokens
        if num_blocks == self.slots[sequence].fork:
            return _FORK
        if 0 < num_left <= size:
            return _LANDMARK
        weight = self._regular_weight(num_blocks)
        if num_left <= 0:
            return weight
        if not sequence.turn_end_ids.isdisjoint(sequence.token_ids[num_tokens - 1 : num_tokens - 1 + size]):
            return _MESSAGE_END
        return _SPARSE if weight and num_left <= _QUESTION_TOKENS else weight

    def _regular_weight(self, num_blocks: int) -> int:
        count, rest = divmod(num_blocks, self._interval)
        return 0 if rest else min(count & -count, _SPARSE)
