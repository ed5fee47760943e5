"""The sequences that wait for a slot. Those of one parent keep their order, and parents take turns."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

from whimbrel.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self.by_parent: OrderedDict[str, OrderedDict[Sequence, None]] = OrderedDict()  # next in turn first
        self.num_tokens = 0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.by_parent.get(sequence.parent_id, ())

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for siblings in self.by_parent.values() for sequence in siblings)

    def first_of(self, parent_id: str) -> Sequence | None:
        return next(iter(self.by_parent.get(parent_id, ())), None)

    def first(self, num_running: Mapping[str, int]) -> Sequence | None:
        """Of the parent that has the fewest running, and of those the next in turn."""
        best = None
        for parent_id in self.by_parent:
            if parent_id not in num_running:
                return self.first_of(parent_id)
            if best is None or num_running[parent_id] < num_running[best]:
                best = parent_id
        return None if best is None else self.first_of(best)

    def add(self, sequence: Sequence, is_first: bool) -> None:
        siblings = self.by_parent.setdefault(sequence.parent_id, OrderedDict())
        siblings[sequence] = None
        if is_first:
            siblings.move_to_end(sequence, last=False)
            self.by_parent.move_to_end(sequence.parent_id, last=False)
        self.num_tokens += len(sequence.token_ids)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        siblings = self.by_parent[sequence.parent_id]
        del siblings[sequence]
        if not siblings:
            del self.by_parent[sequence.parent_id]
        self.num_tokens -= len(sequence.token_ids)
        self._length -= 1

    def end_turn(self, parent_id: str) -> None:
        if parent_id in self.by_parent:
            self.by_parent.move_to_end(parent_id)
