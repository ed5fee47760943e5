"""Fill the spare rows of a step with guesses, and keep those that the sampler confirms."""

from whimbrel.core.request import FinishReason
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.plan import Chunk
from whimbrel.engine.sequence import NO_TOKEN


def add_drafts(chunks: list[Chunk], num_spare_rows: int, kv_cache: KVCacheManager) -> None:
    if not chunks or num_spare_rows < len(chunks):
        return
    for chunk in chunks:
        sequence = chunk.sequence
        if not sequence.is_decoding or sequence.awaited_row is not None:
            continue
        limit = min(num_spare_rows // len(chunks), sequence.max_num_tokens - chunk.end - 1)
        draft = sequence.drafter.propose(sequence.token_ids, limit)
        if draft and kv_cache.grow(sequence, chunk.end + len(draft)):
            chunk.draft = draft
            chunk.num_rows += len(draft)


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
