"""Fill the spare rows of a step with guesses, and keep those that the sampler confirms."""

from whimbrel.core.request import FinishReason
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.plan import Chunk, Plan
from whimbrel.engine.sequence import NO_TOKEN, Sequence
from whimbrel.engine.speculation.proposer import Proposer


def add_drafts(plan: Plan, num_spare_rows: int, kv_cache: KVCacheManager, proposer: Proposer | None) -> None:
    """A decode that gets guesses becomes a chunk."""
    if not 0 < plan.num_sequences <= num_spare_rows:
        return
    decoding = [chunk.sequence for chunk in plan.chunks if chunk.sequence.is_decoding] + plan.decodes
    for sequence in decoding:
        sequence.drafter.has_rival = proposer is not None
    if proposer and (len(decoding) < plan.num_sequences or not proposer.takes(len(decoding))):
        proposer = None
    chunk_of = {chunk.sequence: chunk for chunk in plan.chunks}
    for sequence, draft in _guesses(decoding, num_spare_rows // plan.num_sequences, proposer).items():
        num_tokens = len(sequence.token_ids)
        if not draft or not kv_cache.grow(sequence, num_tokens + len(draft)):
            continue
        if sequence in chunk_of:
            chunk_of[sequence].draft.extend(draft)
        else:
            plan.decodes.remove(sequence)
            plan.chunks.append(Chunk(sequence, sequence.num_computed_tokens, num_tokens, True, draft))


def _guesses(decoding: list[Sequence], num_rows: int, proposer: Proposer | None) -> dict[Sequence, list[int]]:
    """The grammar guesses first, then lookup, and a model for the sequences that are left."""
    drafts, left = {}, {}
    for sequence in decoding:
        limit = min(num_rows, sequence.max_num_tokens - len(sequence.token_ids) - 1)
        if sequence.is_awaiting_token or limit <= 0:
            continue
        drafter = sequence.drafter
        drafts[sequence] = drafter.propose(sequence.token_ids, limit)
        drafter.is_guessing = bool(drafts[sequence])
        if not drafter.is_guessing:
            left[sequence] = limit
    if proposer and left:
        proposed = proposer.propose(left, decoding, len(decoding) + sum(map(len, drafts.values())))
        for sequence in left:
            drafts[sequence] = sequence.drafter.usable(proposed.get(sequence, []))
    return drafts


def accept_draft(chunk: Chunk, token_ids: list[int]) -> tuple[int, FinishReason | None]:
    """Append the sampled tokens up to the first that ends the answer or differs from the guess. Returns how many."""
    sequence = chunk.sequence
    for token_id, guess in zip(token_ids, [*chunk.draft, NO_TOKEN], strict=True):
        reason = sequence.append(token_id)
        if reason or token_id != guess:
            break
    count = len(sequence.token_ids) - chunk.end
    if sequence.drafter.is_guessing:
        sequence.drafter.learn(len(chunk.draft), count - 1)
    return count, reason
