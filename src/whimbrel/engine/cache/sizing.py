"""Deal the KV memory out among a model's cache groups."""

from dataclasses import dataclass

from whimbrel.core.errors import StartupError
from whimbrel.models.caches import CacheSpec, StateSpec

_SLOTS_FOR_GUESSES = 16


@dataclass(frozen=True)
class PoolSize:
    spec: CacheSpec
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
    """Every KV group gets the same number of blocks, unless that leaves too few for the longest context."""
    context_blocks = -(-max_model_len // block_size)
    peaks = {spec: spec.peak_blocks(block_size, max_model_len, max_step_tokens) for spec in block_bytes}
    counts: dict[CacheSpec, int] = {
        spec: _num_state_slots(spec, block_bytes, peaks, memory_bytes, context_blocks, max_num_seqs)
        for spec in block_bytes
        if isinstance(spec, StateSpec)
    }
    kv_bytes = memory_bytes - sum(block_bytes[spec] * count for spec, count in counts.items())
    kv_specs = [spec for spec in block_bytes if spec not in counts]
    even_blocks = kv_bytes // max(sum(block_bytes[spec] for spec in kv_specs), 1)
    bounded = [spec for spec in kv_specs if not spec.grows_with_context]
    full_bytes = sum(size for spec, size in block_bytes.items() if spec.grows_with_context)
    if bounded:
        # They give way to a long context, but keep a quarter so that short requests can still run side by side.
        spare_bytes = max(kv_bytes - full_bytes * context_blocks, kv_bytes // 4)
        spare_blocks = spare_bytes // sum(block_bytes[spec] for spec in bounded)
        for spec in bounded:
            counts[spec] = min(even_blocks, max(spare_blocks, peaks[spec]), max_num_seqs * peaks[spec])
    left_bytes = memory_bytes - sum(block_bytes[spec] * count for spec, count in counts.items())
    full_blocks = min(left_bytes // max(full_bytes, 1), max_num_seqs * context_blocks)
    sizes = [PoolSize(spec, counts.get(spec, full_blocks), peaks[spec]) for spec in block_bytes]
    if any(size.num_blocks < 1 for size in sizes):
        raise StartupError(
            f"The KV cache has {memory_bytes} bytes, but one block takes {sum(block_bytes.values())}. "
            "Raise --kv-cache-memory, free some memory, or use --quantization."
        )
    return sizes


def _num_state_slots(
    state: StateSpec,
    block_bytes: dict[CacheSpec, int],
    peaks: dict[CacheSpec, int],
    memory_bytes: int,
    context_blocks: int,
    max_num_seqs: int,
) -> int:
    """State gets half of the memory, down to a quarter if one long context needs that, and what KV has no use for."""
    sequence_bytes = sum(size * peaks[spec] for spec, size in block_bytes.items() if spec != state)
    share = min(max(memory_bytes - sequence_bytes, memory_bytes // 4), memory_bytes // 2)
    share = max(share, memory_bytes - max_num_seqs * sequence_bytes)
    # There is at most one snapshot a block.
    num_snapshots = min(memory_bytes // sum(block_bytes.values()), max_num_seqs * context_blocks)
    num_useful = num_snapshots + 2 * max_num_seqs + _SLOTS_FOR_GUESSES
    at_least = min(memory_bytes // block_bytes[state], 1)
    return max(min(share // block_bytes[state], num_useful), at_least)


def longest_sequence(sizes: list[PoolSize], block_size: int) -> int:
    """In tokens."""
    limits = [size.num_blocks for size in sizes if size.spec.limits_length(size.num_blocks, size.peak_blocks)]
    return block_size * min(limits, default=2**31 // block_size)
