"""From logits to tokens and logprobs. A draw depends on the request and its tokens so far, and on nothing else."""

from typing import NamedTuple

import xxhash

from whimbrel.core.request import TokenLogprobs
from whimbrel.engine.plan import Chunk, Sampled
from whimbrel.ops.interface import Ops, SamplingRow, Tensor


class WantedRow(NamedTuple):
    """A token whose logits are needed: to score the prompt token after it, or to sample one."""

    chunk: Chunk
    slot: int
    result: Sampled

    @property
    def is_sampled(self) -> bool:
        return self.slot >= len(self.chunk.sequence.token_ids) - 1


def wanted_slots(chunk: Chunk) -> range:
    sequence = chunk.sequence
    end = min(chunk.start + chunk.num_rows, sequence.max_num_tokens - 1)
    return range(max(chunk.start, sequence.first_wanted_slot), end)


def sample(ops: Ops, logits: Tensor, rows: list[WantedRow], vocab_size: int) -> None:
    """Add to each row's result what its row of `logits` gives."""
    sampled = [index for index, row in enumerate(rows) if row.is_sampled]
    chosen = dict(zip(sampled, ops.sample(logits, sampled, [draw_for(rows[index]) for index in sampled]), strict=True))
    scored = []  # (index, token id, alternatives, where it goes)
    for index, (chunk, slot, result) in enumerate(rows):
        sampling = chunk.sequence.request.sampling
        if index not in chosen:
            scored.append(
                (index, chunk.sequence.token_ids[slot + 1], sampling.prompt_logprobs or 0, result.prompt_logprobs)
            )
            continue
        result.token_ids.append(chosen[index])
        if sampling.logprobs is not None:
            scored.append((index, max(chosen[index], 0), sampling.logprobs, result.logprobs))
    if scored:
        indices, token_ids, counts, targets = zip(*scored, strict=True)
        scores = ops.score(logits, indices, token_ids, min(max(counts), vocab_size))
        for count, target, logprob, top_ids, top in zip(counts, targets, *(x.tolist() for x in scores), strict=True):
            target.append(TokenLogprobs(logprob, top_ids[:count], top[:count]))


def draw_for(row: WantedRow) -> SamplingRow:
    sequence = row.chunk.sequence
    sampling = sequence.request.sampling
    num_outputs = row.slot + 1 - sequence.num_prompt_tokens
    draw = SamplingRow(
        sampling.temperature,
        max(sampling.top_k, 0),
        sampling.top_p,
        sampling.min_p,
        uniform(sampling.seed or 0, num_outputs),
    )
    num_guesses, must_end = row.slot + 1 - len(sequence.token_ids), False
    if sequence.grammar_state:
        mask, must_end = sequence.grammar_state.allowed(sequence.token_ids, row.chunk.draft, num_guesses)
        draw = draw._replace(mask=mask)
    if sequence.penalties:
        may_end = must_end or num_outputs >= sampling.min_tokens
        draw = sequence.penalties.apply(draw, sequence.token_ids, row.chunk.draft[:num_guesses], may_end)
    return draw


def uniform(seed: int, index: int) -> float:
    """A counter-based generator: any output token's number is had without those before it."""
    return (xxhash.xxh3_64_intdigest((seed % 2**64).to_bytes(8) + index.to_bytes(8)) >> 11) * 2.0**-53
