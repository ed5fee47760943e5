"""From logits to tokens and logprobs. A draw depends on the request and its tokens so far, and on nothing else."""

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from whimbrel.core.request import TokenLogprobs
from whimbrel.engine.plan import Chunk, Sampled
from whimbrel.ops.interface import Ops, SamplingRow, Tensor


class WantedRow(Struct, gc=False):
    """A token whose logits are needed: to sample the token after it, or to score the prompt's."""

    chunk: Chunk
    slot: int
    row: int  # among the step's tokens
    is_sampled: bool
    result: Sampled


def wanted_rows(chunks: list[Chunk], results: list[Sampled]) -> list[WantedRow]:
    wanted, first_row = [], 0
    for chunk, result in zip(chunks, results, strict=True):
        sequence = chunk.sequence
        if chunk.num_rows == 1 and sequence.is_decoding:
            wanted.append(WantedRow(chunk, chunk.start, first_row, True, result))
        else:
            start = max(chunk.start, sequence.first_wanted_slot)
            end = min(chunk.start + chunk.num_rows, sequence.max_num_tokens - 1)
            for slot in range(start, end):
                is_sampled = slot >= len(sequence.token_ids) - 1
                wanted.append(WantedRow(chunk, slot, first_row + slot - chunk.start, is_sampled, result))
        first_row += chunk.num_rows
    return wanted


def needs_scores(rows: list[WantedRow]) -> bool:
    return any(not row.is_sampled or row.chunk.sequence.request.sampling.logprobs is not None for row in rows)


def draws_for(rows: list[WantedRow]) -> tuple[list[int], list[SamplingRow]]:
    """The places of the rows that a token is chosen from, and how each is chosen."""
    places = [place for place, row in enumerate(rows) if row.is_sampled and not row.chunk.sequence.is_over]
    return places, [_draw_for(rows[place]) for place in places]


def sample(ops: Ops, logits: Tensor, rows: list[WantedRow], vocab_size: int) -> None:
    """Add to each row's result what its row of `logits` gives."""
    places, draws = draws_for(rows)
    scored = []  # (place, token id, number of alternatives, where it goes)
    for place, token_id in zip(places, ops.sample(logits, places, draws), strict=True):
        row = rows[place]
        row.result.token_ids.append(token_id)
        if (num_top := row.chunk.sequence.request.sampling.logprobs) is not None:
            scored.append((place, max(token_id, 0), num_top, row.result.logprobs))
    for place, row in enumerate(rows) if len(places) < len(rows) else ():
        if not row.is_sampled:
            sequence = row.chunk.sequence
            num_top = sequence.request.sampling.prompt_logprobs or 0
            scored.append((place, sequence.token_ids[row.slot + 1], num_top, row.result.prompt_logprobs))
    if scored:
        indices, token_ids, counts, targets = zip(*scored, strict=True)
        scores = ops.score(logits, indices, token_ids, min(max(counts), vocab_size))
        for count, target, logprob, top_ids, top in zip(counts, targets, *(x.tolist() for x in scores), strict=True):
            target.append(TokenLogprobs(logprob, top_ids[:count], top[:count]))


def _draw_for(row: WantedRow) -> SamplingRow:
    sequence = row.chunk.sequence
    num_outputs = row.slot + 1 - sequence.num_prompt_tokens
    # A counter-based generator: any output token's number is had without those before it.
    uniform = (xxh3_64_intdigest(sequence.seed_bytes + num_outputs.to_bytes(8)) >> 11) * 2.0**-53
    draw = SamplingRow(*sequence.filters, uniform)
    if not (sequence.grammar_state or sequence.penalties):
        return draw
    num_guesses, must_end = row.slot + 1 - len(sequence.token_ids), False
    if sequence.grammar_state:
        mask, must_end = sequence.grammar_state.allowed(sequence.token_ids, row.chunk.draft, num_guesses)
        draw = draw._replace(mask=mask)
    if sequence.penalties:
        may_end = must_end or num_outputs >= sequence.request.sampling.min_tokens
        draw = sequence.penalties.apply(draw, sequence.token_ids, row.chunk.draft[:num_guesses], may_end)
    return draw
