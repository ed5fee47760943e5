"""What a request adds to its logits. Counts are kept up as tokens come, so a step never reads the whole history."""

from array import array
from collections import Counter
from collections.abc import Collection

import numpy as np

from whimbrel.core.sampling import SamplingParams
from whimbrel.ops.interface import SamplingRow


class Tally:
    """How often each token has come up from one slot on."""

    def __init__(self, first_slot: int) -> None:
        self._num_read = first_slot
        self._places: dict[int, int] = {}  # by token id, in the two arrays
        self._ids, self._counts = array("i"), array("i")

    def count(self, token_ids: "array[int]", guesses: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ids and their counts. Guesses count as said, but for this once."""
        for token_id in token_ids[self._num_read :]:
            if (place := self._places.setdefault(token_id, len(self._ids))) == len(self._ids):
                self._ids.append(token_id)
                self._counts.append(0)
            self._counts[place] += 1
        self._num_read = len(token_ids)
        ids, counts = self._ids[:], self._counts[:]
        for token_id, count in Counter(guesses).items() if guesses else ():
            if token_id in self._places:
                counts[self._places[token_id]] += count
            else:
                ids.append(token_id)
                counts.append(count)
        return np.frombuffer(ids, np.int32), np.frombuffer(counts, np.int32)


class Penalties:
    def __init__(
        self,
        sampling: SamplingParams,
        num_prompt_tokens: int,
        stop_token_ids: frozenset[int],
        suppressed_ids: Collection[int] = (),
    ) -> None:
        """`suppressed_ids` are those that the checkpoint bans from every answer."""
        self._sampling = sampling
        self._seen, self._said = Tally(0), Tally(num_prompt_tokens)
        self._bias = np.fromiter(sampling.logit_bias, np.int32), np.fromiter(sampling.logit_bias.values(), np.float32)
        self._ban = _banned(stop_token_ids)
        self._suppressed = _banned(suppressed_ids) if suppressed_ids else None

    @staticmethod
    def are_asked_for(sampling: SamplingParams) -> bool:
        penalizes = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        return bool(penalizes or sampling.logit_bias or sampling.min_tokens)

    def apply(self, draw: SamplingRow, token_ids: "array[int]", guesses: list[int], may_end: bool) -> SamplingRow:
        """For the token that follows the guesses. That draw is kept only if they all were right."""
        sampling, parts = self._sampling, []
        if sampling.repetition_penalty != 1:
            seen, _ = self._seen.count(token_ids, guesses)
            draw = draw._replace(repetition_penalty=sampling.repetition_penalty, repeated_ids=seen)
        if sampling.frequency_penalty or sampling.presence_penalty:
            said, counts = self._said.count(token_ids, guesses)
            parts.append((said, (-sampling.frequency_penalty * counts - sampling.presence_penalty).astype(np.float32)))
        if sampling.logit_bias:
            parts.append(self._bias)
        if self._suppressed:
            parts.append(self._suppressed)
        if not may_end:
            parts.append(self._ban)
        if not parts:
            return draw
        bias_ids, biases = map(np.concatenate, zip(*parts, strict=True))
        return draw._replace(bias_ids=bias_ids, biases=biases)


def _banned(token_ids: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
    return np.fromiter(token_ids, np.int32), np.full(len(token_ids), -np.inf, np.float32)
