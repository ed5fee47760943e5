"""What a guessing model reads of a sequence: a draft model its tokens, and an MTP block the hidden states too."""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from whimbrel.engine.sequence import Sequence
from whimbrel.engine.speculation.draft_runner import MAX_GUESSES, MAX_SEQUENCES, DraftContext, DraftRunner
from whimbrel.engine.step_inputs import Rows

# An MTP block starts this far back in a prompt. Each such token costs about one more layer, and no cache holds it.
MTP_PROMPT_TOKENS = 256


class Unread(NamedTuple):
    """What a context must take in before it can guess, after being rewound to `start` tokens."""

    context: DraftContext
    start: int
    token_ids: list[int]
    hidden: list[np.ndarray] | None


@dataclass
class _Tenancy:
    sequence: "ref[Sequence]"
    cache_salt: str | None
    num_confirmed: int = 0  # the context's first tokens, which are known to be the sequence's
    first_slot: int = 0  # of the sequence, at which the context starts


class TokenSource:
    """For a draft model. A context outlives its sequence, so the next turn of a conversation goes on from it."""

    def __init__(self, runner: DraftRunner) -> None:
        self.runner = runner
        self._tenancies: dict[DraftContext, _Tenancy] = {}  # least recently used first

    def unread(self, sequence: Sequence, running: list[Sequence]) -> Unread | None:
        """None if it cannot guess for this sequence."""
        token_ids = sequence.token_ids
        if sequence.request.prompt.media or len(token_ids) + MAX_GUESSES > self.runner.max_tokens:
            return None
        context, tenancy = self._context_of(sequence, running)
        num_shared = min(_num_shared(context, sequence, tenancy.num_confirmed), len(token_ids) - 1)
        start = tenancy.num_confirmed = self.runner.reachable(context, num_shared)
        return Unread(context, start, token_ids[start:].tolist(), None)

    def blank_hidden(self, num_tokens: int) -> list[np.ndarray] | None:
        return None

    def confirm(self, context: DraftContext) -> None:
        """It has read all that was unread, and no guess yet."""
        self._tenancies[context].num_confirmed = len(context.token_ids)

    def _context_of(self, sequence: Sequence, running: list[Sequence]) -> tuple[DraftContext, _Tenancy]:
        tenancies, salt = self._tenancies, sequence.request.cache_salt
        context = next((each for each, tenancy in tenancies.items() if tenancy.sequence() is sequence), None)
        if context:
            tenancies[context] = tenancies.pop(context)
            return context, tenancies[context]
        unused = [each for each in self.runner.contexts if each not in tenancies]
        vacant = [each for each, tenancy in tenancies.items() if tenancy.sequence() not in running]

        def num_reusable(each: DraftContext) -> int:
            return _num_shared(each, sequence, 0) if each in tenancies and tenancies[each].cache_salt == salt else 0

        context = max([*unused, *vacant], key=num_reusable)
        if not num_reusable(context):
            self.runner.rewind(context, 0)
        tenancies.pop(context, None)
        tenancies[context] = _Tenancy(ref(sequence), salt)
        return context, tenancies[context]


class HiddenSource(TokenSource):
    """For an MTP block, whose entry for a slot is the model's final hidden state there, and the token after it.

    It is also the runner's `HiddenReader`.
    """

    def __init__(self, runner: DraftRunner) -> None:
        super().__init__(runner)
        self._hidden: WeakKeyDictionary[Sequence, dict[int, np.ndarray]] = WeakKeyDictionary()  # by slot

    def blank_hidden(self, num_tokens: int) -> list[np.ndarray]:
        return [np.zeros(self.runner.model.hidden_size, np.float32)] * num_tokens

    def rows_to_read(self, rows: Rows) -> list[int]:
        if len(rows.sequences) > MAX_SEQUENCES:
            return []
        placed = enumerate(zip(rows.per_row(rows.sequences), rows.slots, strict=True))
        return [row for row, (sequence, slot) in placed if slot >= len(sequence.token_ids) - MTP_PROMPT_TOKENS]

    def read(self, rows: Rows, hidden_of_row: dict[int, np.ndarray]) -> None:
        sequences = rows.per_row(rows.sequences)
        for row, hidden in hidden_of_row.items():
            of_slot = self._hidden.setdefault(sequences[row], {})
            of_slot[rows.slots[row]] = hidden
            of_slot.pop(rows.slots[row] - 2 * MTP_PROMPT_TOKENS, None)

    def unread(self, sequence: Sequence, running: list[Sequence]) -> Unread | None:
        of_slot, end = self._hidden.get(sequence, {}), sequence.num_computed_tokens
        if end - 1 not in of_slot:
            return None
        context, tenancy = self._context_of(sequence, running)
        start = min(tenancy.num_confirmed, len(context.token_ids), max(end - 1 - tenancy.first_slot, 0))
        first = end - 1
        while first - 1 in of_slot and first > max(tenancy.first_slot + start, end - MTP_PROMPT_TOKENS):
            first -= 1
        is_full = end - tenancy.first_slot + MAX_GUESSES > self.runner.max_tokens
        if first != tenancy.first_slot + start or is_full:  # positions count only against each other, so it starts anew
            first = max(first, end - max(self.runner.max_tokens // 2, 1))
            start, tenancy.first_slot, tenancy.num_confirmed = 0, first, 0
        hidden = [of_slot[slot] for slot in range(first, end)]
        return Unread(context, start, sequence.token_ids[first + 1 : end + 1].tolist(), hidden)


def _num_shared(context: DraftContext, sequence: Sequence, num_known: int) -> int:
    """The length of the start that they share. Unless the context has lost them, its first `num_known` tokens do."""
    start, end = min(num_known, len(context.token_ids)), min(len(context.token_ids), len(sequence.token_ids))
    differences = np.flatnonzero(np.not_equal(context.token_ids[start:end], sequence.token_ids[start:end]))
    return start + int(differences[0]) if len(differences) else end
