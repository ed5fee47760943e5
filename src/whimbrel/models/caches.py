"""What a model says about its caches: one class for each kind. Layers with equal specs form a group.

A spec knows what its layers store and are given. `engine/cache/groups.py` has the class that manages its blocks.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from whimbrel.models.batch import FROM_ROW_BEFORE, FROM_ZEROS, NOT_STORED, GroupBatch, StateBatch
from whimbrel.ops.interface import Handle, Ops, Tensor


class CacheSpec(ABC):
    input_names: ClassVar[tuple[str, ...]]  # of the arrays that a step brings for the group
    grows_with_context: ClassVar[bool] = False

    @abstractmethod
    def bytes_per_block(self, ops: Ops, block_size: int) -> int:
        """Of one layer."""

    @abstractmethod
    def allocate(self, ops: Ops, num_blocks: int, block_size: int) -> Handle:
        """One layer's pages."""

    @abstractmethod
    def peak_blocks(self, block_size: int, max_model_len: int, max_step_tokens: int) -> int:
        """The most that one sequence holds at a time."""

    @abstractmethod
    def dummy_inputs(self, num_tokens: int) -> dict[str, np.ndarray]:
        """For a step that only measures, on a pool of one block."""

    @abstractmethod
    def batch(self, pages: list[Handle], inputs: dict[str, Tensor]) -> Any:
        """The group's part of a `Batch`."""

    def pools(self, pages: list[Handle]) -> list[Handle]:
        """What the backend gave for all the group's layers."""
        return pages

    def limits_length(self, num_blocks: int, peak_blocks: int) -> bool:
        """Whether a sequence can have no more tokens than a pool of this size holds."""
        return False


@dataclass(frozen=True)
class KVSpec(CacheSpec):
    """Keys and values, in pages."""

    num_heads: int
    head_dim: int

    input_names = ("slots", "table", "key_ranges")

    def bytes_per_block(self, ops: Ops, block_size: int) -> int:
        return block_size * ops.kv_bytes_per_token(self.num_heads, self.head_dim)

    def allocate(self, ops: Ops, num_blocks: int, block_size: int) -> Handle:
        return ops.allocate_kv(num_blocks, block_size, self.num_heads, self.head_dim)

    def dummy_inputs(self, num_tokens: int) -> dict[str, np.ndarray]:
        return {
            "slots": np.zeros((num_tokens, 1), np.int32),
            "table": np.zeros((1, 1), np.int32),
            "key_ranges": np.tile(np.array([0, 0, 1], np.int32), (num_tokens, 1)),
        }

    def batch(self, pages: list[Handle], inputs: dict[str, Tensor]) -> GroupBatch:
        return GroupBatch(pages, **inputs)


@dataclass(frozen=True)
class FullSpec(KVSpec):
    """A token sees everything before it."""

    sees_spans: bool = False  # as in `WindowSpec`

    grows_with_context = True

    def peak_blocks(self, block_size: int, max_model_len: int, max_step_tokens: int) -> int:
        return -(-max_model_len // block_size)

    def limits_length(self, num_blocks: int, peak_blocks: int) -> bool:
        return True


@dataclass(frozen=True)
class LatentSpec(FullSpec):
    """Multi-head latent attention: one key a token, whose first `latent_dim` elements are also its value."""

    latent_dim: int = 0

    def bytes_per_block(self, ops: Ops, block_size: int) -> int:
        return block_size * ops.kv_bytes_per_token(self.num_heads, self.head_dim, self.latent_dim)

    def allocate(self, ops: Ops, num_blocks: int, block_size: int) -> Handle:
        return ops.allocate_kv(num_blocks, block_size, self.num_heads, self.head_dim, self.latent_dim)


@dataclass(frozen=True)
class WindowSpec(KVSpec):
    """A token sees the last `size` tokens, itself included."""

    size: int
    sees_spans: bool = False  # a token inside one of the prompt's spans also sees the rest of that span

    def first_seen(self, slot: int) -> int:
        """The earliest token that the one at `slot` sees. It never falls as `slot` grows."""
        return slot - self.size + 1 if slot >= self.size else 0

    def peak_blocks(self, block_size: int, max_model_len: int, max_step_tokens: int) -> int:
        in_sight = -(-(self.size + max_step_tokens) // block_size) + 1
        return min(in_sight, -(-max_model_len // block_size))

    def limits_length(self, num_blocks: int, peak_blocks: int) -> bool:
        return num_blocks < peak_blocks


@dataclass(frozen=True)
class ChunkSpec(WindowSpec):
    """A token sees the earlier ones in its own run of `size` tokens."""

    def first_seen(self, slot: int) -> int:
        return slot - slot % self.size


@dataclass(frozen=True)
class CrossSpec(KVSpec):
    """Cross-attention: a token sees the rows of the latest media item. A model has at most one such group."""

    usual_rows: int  # the pool is sized for items of up to this many

    def peak_blocks(self, block_size: int, max_model_len: int, max_step_tokens: int) -> int:
        return -(-self.usual_rows // block_size)


@dataclass(frozen=True)
class StateSpec(CacheSpec):
    """The state of all recurrent layers, as a model's last group. A block is a slot: the state after one token."""

    pool_floats: tuple[int, ...]  # a slot's size in each pool

    input_names = ("links",)

    def bytes_per_block(self, ops: Ops, block_size: int) -> int:
        return 4 * sum(self.pool_floats)

    def allocate(self, ops: Ops, num_blocks: int, block_size: int) -> Handle:
        return [ops.allocate_state(num_blocks, num_floats) for num_floats in self.pool_floats]

    def peak_blocks(self, block_size: int, max_model_len: int, max_step_tokens: int) -> int:
        return 1

    def dummy_inputs(self, num_tokens: int) -> dict[str, np.ndarray]:
        links = np.tile(np.array([FROM_ROW_BEFORE, NOT_STORED], np.int32), (num_tokens, 1))
        links[0, 0] = FROM_ZEROS
        return {"links": links}

    def batch(self, pages: list[Handle], inputs: dict[str, Tensor]) -> StateBatch:
        return StateBatch(self.pools(pages), **inputs)

    def pools(self, pages: list[Handle]) -> list[Handle]:
        (pools,) = pages
        return list(pools)


@dataclass(frozen=True)
class CacheGroup:
    spec: CacheSpec
    num_layers: int
