"""The logprobs of prompts that have been scored, by block. Without them, scoring could skip no cached token."""

from collections import OrderedDict
from typing import NamedTuple

from whimbrel.core.request import TokenLogprobs
from whimbrel.engine.sequence import Sequence

# About 32 MiB: 100,000 tokens with one alternative each, or 20,000 with twenty.
_CAPACITY = 2**19
_COST_OF_TOKEN = 4  # and 1 for each alternative, which takes some 70 bytes


class BlockScores(NamedTuple):
    logprobs: list[TokenLogprobs]  # of the block's tokens, but for the first of a prompt, which has none
    num_top: int

    @property
    def cost(self) -> int:
        return len(self.logprobs) * (_COST_OF_TOKEN + self.num_top)


class ScoreCache:
    """A block's hash covers all that its tokens' logprobs depend on. Prompt token t has `prompt_logprobs[t - 1]`."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.entries: OrderedDict[bytes, BlockScores] = OrderedDict()  # least recently used first
        self.cost = 0

    def next_hash(self, sequence: Sequence) -> bytes | None:
        """Of the block with the sequence's next unscored token, if that block is full."""
        index = self._num_scored_blocks(sequence)
        return sequence.block_hashes[index] if index < len(sequence.block_hashes) else None

    def recall(self, sequence: Sequence) -> None:
        """Add to the sequence's logprobs those that follow them here."""
        assert sequence.prompt_logprobs is not None
        num_top = sequence.request.sampling.prompt_logprobs or 0
        while block_hash := self.next_hash(sequence):
            entry = self.entries.get(block_hash)
            if entry is None or entry.num_top < num_top:
                return
            self.entries.move_to_end(block_hash)
            num_unscored = self.block_size - (len(sequence.prompt_logprobs) + 1) % self.block_size
            sequence.prompt_logprobs += [
                TokenLogprobs(each.logprob, each.top_token_ids[:num_top], each.top_logprobs[:num_top])
                for each in entry.logprobs[-num_unscored:]
            ]

    def store(self, sequence: Sequence) -> None:
        assert sequence.prompt_logprobs is not None
        num_top = sequence.request.sampling.prompt_logprobs or 0
        for index in reversed(range(self._num_scored_blocks(sequence))):  # so that a tail is evicted before its head
            block_hash = sequence.block_hashes[index]
            old = self.entries.get(block_hash)
            if old is None or old.num_top < num_top:
                start, end = index * self.block_size, (index + 1) * self.block_size
                new = BlockScores(sequence.prompt_logprobs[max(start - 1, 0) : end - 1], num_top)
                self.entries[block_hash] = new
                self.cost += new.cost - (old.cost if old else 0)
            self.entries.move_to_end(block_hash)
        while self.cost > _CAPACITY:
            self.cost -= self.entries.popitem(last=False)[1].cost

    def _num_scored_blocks(self, sequence: Sequence) -> int:
        return (len(sequence.prompt_logprobs or ()) + 1) // self.block_size
