"""From logits to tokens and logprobs. A draw depends on the request and its tokens so far, and on nothing else."""

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from whimbrel.core.request import TokenLogprobs
from whimbrel.engine.plan import Chunk, ChunkResult
from whimbrel.engine.sampling.timestamps import apply_rules
from whimbrel.engine.sequence import Sequence
from whimbrel.ops.interface import Ops, SamplingRow, Tensor

_UNEDITED = tuple(SamplingRow._field_defaults.values())
_new_tuple = tuple.__new__


class ChunkRow(NamedTuple):
    """A token of a chunk whose logits are needed: to sample the token after it, or to score the prompt's."""

    chunk: Chunk
    slot: int
    row: int  # among the step's
    is_sampled: bool
    result: ChunkResult


class Wanted(NamedTuple):
    """What some rows of logits are for. Those of the decodes come first."""

    decodes: list[Sequence]
    chunk_rows: list[ChunkRow]

    @property
    def num_rows(self) -> int:
        return len(self.decodes) + len(self.chunk_rows)

    @property
    def needs_scores(self) -> bool:
        return any(not row.is_sampled or row.chunk.sequence.wants_logprobs for row in self.chunk_rows)

    def part(self, start: int, end: int) -> "Wanted":
        skipped = len(self.decodes)
        return Wanted(self.decodes[start:end], self.chunk_rows[max(start - skipped, 0) : max(end - skipped, 0)])

    def draws(self) -> tuple[list[int], list[SamplingRow]]:
        """The rows that a token is chosen from, and how each is chosen."""
        places = list(range(len(self.decodes)))
        no_draft: list[int] = []
        draws = [_draw(sequence, no_draft, 0) for sequence in self.decodes]
        for place, row in enumerate(self.chunk_rows, len(self.decodes)):
            if row.is_sampled:
                places.append(place)
                draws.append(_draw(row.chunk.sequence, row.chunk.draft, row.slot + 1 - row.chunk.end))
        return places, draws

    def deal_out(self, token_ids: list[int]) -> list[int]:
        """Of the tokens that `draws` gave, add the chunks' to their results, and return the decodes'."""
        sampled = (row for row in self.chunk_rows if row.is_sampled)
        for row, token_id in zip(sampled, token_ids[len(self.decodes) :], strict=True):
            row.result.token_ids.append(token_id)
        return token_ids[: len(self.decodes)]


def chunk_rows(placed_chunks: Iterable[tuple[int, Chunk]], results: list[ChunkResult]) -> list[ChunkRow]:
    rows = []
    for (first_row, chunk), result in zip(placed_chunks, results, strict=True):
        sequence = chunk.sequence
        start = max(chunk.start, sequence.first_wanted_slot)
        end = min(chunk.start + chunk.num_rows, sequence.max_num_tokens - 1)
        for slot in range(start, end):
            is_sampled = slot >= len(sequence.token_ids) - 1
            rows.append(ChunkRow(chunk, slot, first_row + slot - chunk.start, is_sampled, result))
    return rows


def sample(ops: Ops, logits: Tensor, wanted: Wanted, vocab_size: int) -> list[int]:
    """Returns the decodes' tokens, and adds to the chunks' results what their rows of `logits` give."""
    places, draws = wanted.draws()
    needs_scores = wanted.needs_scores
    if needs_scores:
        logits = _within_timestamp_rules(ops, logits, wanted)
    token_ids = ops.sample(logits, places, draws)
    if needs_scores:
        _score(ops, logits, wanted, dict(zip(places, token_ids, strict=True)), vocab_size)
    return wanted.deal_out(token_ids)


def _within_timestamp_rules(ops: Ops, logits: Tensor, wanted: Wanted) -> Tensor:
    edited = None
    for place, row in enumerate(wanted.chunk_rows, len(wanted.decodes)):
        sequence = row.chunk.sequence
        if row.is_sampled and (rules := sequence.request.timestamp_rules):
            edited = ops.download(logits) if edited is None else edited
            guesses = row.chunk.draft[: row.slot + 1 - row.chunk.end]
            apply_rules(rules, edited[place], [*sequence.token_ids[sequence.num_prompt_tokens :], *guesses])
    return logits if edited is None else ops.upload(edited)


def _score(ops: Ops, logits: Tensor, wanted: Wanted, chosen: dict[int, int], vocab_size: int) -> None:
    scored = []  # (place, token id, number of alternatives, where it goes)
    for place, row in enumerate(wanted.chunk_rows, len(wanted.decodes)):
        sequence = row.chunk.sequence
        sampling = sequence.request.sampling
        if not row.is_sampled:
            token_id = sequence.token_ids[row.slot + 1]
            scored.append((place, token_id, sampling.prompt_logprobs or 0, row.result.prompt_logprobs))
        elif sampling.logprobs is not None:
            scored.append((place, max(chosen[place], 0), sampling.logprobs, row.result.logprobs))
    places, token_ids, counts, targets = zip(*scored, strict=True)
    scores = ops.score(logits, places, token_ids, min(max(counts), vocab_size))
    for count, target, logprob, top_ids, top in zip(counts, targets, *(x.tolist() for x in scores), strict=True):
        target.append(TokenLogprobs(logprob, top_ids[:count], top[:count]))


def plain_draw(sequence: Sequence, num_guesses: int) -> SamplingRow:
    """For the token that follows the sequence's own and this many guesses, without penalties or a grammar."""
    num_outputs = len(sequence.token_ids) + num_guesses - sequence.num_prompt_tokens
    # A counter-based generator: any output token's number is had without those before it.
    uniform = (xxh3_64_intdigest(sequence.seed_bytes + num_outputs.to_bytes(8)) >> 11) * 2.0**-53
    # As SamplingRow(*filters, uniform), in half the time.
    return _new_tuple(SamplingRow, sequence.filters + (uniform,) + _UNEDITED)  # noqa: RUF005


def _draw(sequence: Sequence, draft: list[int], num_guesses: int) -> SamplingRow:
    """For the token that follows the sequence's own and the first guesses of the draft."""
    draw = plain_draw(sequence, num_guesses)
    if (sequence.grammar_state is None and sequence.penalties is None) or sequence.is_over:
        return draw
    must_end = False
    if sequence.grammar_state:
        mask, must_end = sequence.grammar_state.allowed(sequence.token_ids, draft, num_guesses)
        draw = draw._replace(mask=mask)
    if sequence.penalties:
        may_end = must_end or sequence.num_output_tokens + num_guesses >= sequence.request.sampling.min_tokens
        draw = sequence.penalties.apply(draw, sequence.token_ids, draft[:num_guesses], may_end)
    return draw
