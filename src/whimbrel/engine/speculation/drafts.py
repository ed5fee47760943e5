"""Fill the spare rows of a step with guesses, and keep those that the sampler confirms."""

from whimbrel.core.request import FinishReason
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.plan import Chunk, Plan
from whimbrel.engine.sequence import NO_TOKEN, Sequence


def add_drafts(plan: Plan, num_spare_rows: int, kv_cache: KVCacheManager) -> None:
    """A decode that gets guesses becomes a chunk."""
    if not 0 < plan.num_sequences <= num_spare_rows:
        return
    share = num_spare_rows // plan.num_sequences
    for chunk in plan.chunks:
        if chunk.sequence.is_decoding:
            chunk.draft.extend(_draft(chunk.sequence, share, kv_cache))
    for sequence in list(plan.decodes):
        if draft := _draft(sequence, share, kv_cache):
            plan.decodes.remove(sequence)
            plan.chunks.append(Chunk(sequence, sequence.num_computed_tokens, len(sequence.token_ids), True, draft))


def _draft(sequence: Sequence, num_rows: int, kv_cache: KVCacheManager) -> list[int]:
    if sequence.is_awaiting_token:
        return []
    num_tokens = len(sequence.token_ids)
    draft = sequence.drafter.propose(sequence.token_ids, min(num_rows, sequence.max_num_tokens - num_tokens - 1))
    return draft if draft and kv_cache.grow(sequence, num_tokens + len(draft)) else []


def accept_draft(chunk: Chunk, token_ids: list[int]) -> tuple[int, FinishReason | None]:
    """Append the sampled tokens up to the first that ends the answer or differs from the guess. Returns how many."""
    sequence = chunk.sequence
    for token_id, guess in zip(token_ids, [*chunk.draft, NO_TOKEN], strict=True):
        reason = sequence.append(token_id)
        if reason or token_id != guess:
            break
    count = len(sequence.token_ids) - chunk.end
    sequence.drafter.learn(len(chunk.draft), count - 1)
    return count, reason
