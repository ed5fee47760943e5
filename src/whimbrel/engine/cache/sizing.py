"""Deal the KV memory out among a model's cache groups."""

from dataclasses import dataclass

from whimbrel.core.errors import StartupError
from whimbrel.models.batch import CacheSpec


@dataclass(frozen=True)
class PoolSize:
    kind: CacheSpec
    num_blocks: int
    peak_blocks: int  # the most that one sequence holds at a time


def size_pools(
    block_bytes: dict[CacheSpec, int],
    memory_bytes: int,
    *,
    block_size: int,
    max_model_len: int,
    max_num_seqs: int,
    max_step_tokens: int,
) -> list[PoolSize]:
    """Every group gets the same number of blocks, unless that leaves the longest context without room."""
    context_blocks = -(-max_model_len // block_size)

    def peak(kind: CacheSpec) -> int:
        if kind.keeps == "everything":
            return context_blocks
        if kind.keeps == "media":
            return -(-kind.size // block_size)
        return min(context_blocks, -(-(kind.size + max_step_tokens) // block_size) + 1)

    even_blocks = memory_bytes // sum(block_bytes.values())
    bounded = [kind for kind in block_bytes if kind.keeps != "everything"]
    full_bytes = sum(size for kind, size in block_bytes.items() if kind not in bounded)
    counts = {}
    if bounded:
        # They give way to a long context, but keep a quarter so that short requests can still run side by side.
        spare_bytes = max(memory_bytes - full_bytes * context_blocks, memory_bytes // 4)
        spare_blocks = spare_bytes // sum(block_bytes[kind] for kind in bounded)
        counts = {kind: min(even_blocks, max(spare_blocks, peak(kind)), max_num_seqs * peak(kind)) for kind in bounded}
    left_bytes = memory_bytes - sum(block_bytes[kind] * count for kind, count in counts.items())
    full_blocks = min(left_bytes // max(full_bytes, 1), max_num_seqs * context_blocks)
    sizes = [PoolSize(kind, counts.get(kind, full_blocks), peak(kind)) for kind in block_bytes]
    if any(size.num_blocks < 1 for size in sizes):
        raise StartupError(
            f"The KV cache has {memory_bytes} bytes, but one block takes {sum(block_bytes.values())}. "
            "Raise --kv-cache-memory, free some memory, or use --quantization."
        )
    return sizes


def longest_sequence(sizes: list[PoolSize], block_size: int) -> int:
    """In tokens. A group that can hold its whole window sets no limit."""
    token_groups = [size for size in sizes if size.kind.keeps != "media"]
    limits = [s.num_blocks for s in token_groups if s.kind.keeps == "everything" or s.num_blocks < s.peak_blocks]
    return block_size * min(limits, default=2**31 // block_size)
