"""Prompt lookup: guess that the text goes on as it did the last time its latest words came up.

A guess is kept only where the sampler draws the same token anyway, so guessing changes speed and nothing else.
"""

from array import array

_MATCH_LENGTHS = (12, 5, 3, 2)
_SEARCHED_TOKENS = 32768
_MAX_REST_STEPS = 16


class Drafter:
    """One sequence's guesses: longer while they hit, rarer while they miss."""

    def __init__(self) -> None:
        self.length = 3
        self.num_misses = 0
        self.rest_steps = 0
        self.has_rival = False  # short matches mostly miss, so they are left to a model, which knows when to stop
        self.is_guessing = False  # whether the step's guesses are its own

    def propose(self, token_ids: "array[int]", limit: int) -> list[int]:
        self.rest_steps -= 1
        if limit <= 0:
            return []
        tokens = token_ids[-_SEARCHED_TOKENS:]
        text, size = tokens.tobytes(), tokens.itemsize
        # After a miss only a long match is worth a try, until the rest is over.
        num_lengths = 1 if self.rest_steps > 0 else 2 if self.has_rival else len(_MATCH_LENGTHS)
        for length in _MATCH_LENGTHS[:num_lengths]:
            found = text.rfind(text[-length * size :], 0, len(text) - size)
            if found >= 0 and found % size == 0:
                following = tokens[found // size + length :]
                count = min(limit, self.length, 2 * length)
                return [following[i % len(following)] for i in range(count)]  # past the end, a loop repeats
        return []

    def usable(self, draft: list[int]) -> list[int]:
        """The first of another's guesses, as far as they may be sent."""
        return draft

    def learn(self, num_proposed: int, num_accepted: int) -> None:
        self.num_misses = 0 if num_accepted else self.num_misses + 1
        self.rest_steps = min(2**self.num_misses, _MAX_REST_STEPS) if self.num_misses else 0
        self.length = max(self.length, 2 * num_proposed) if num_accepted == num_proposed else num_accepted + 2
