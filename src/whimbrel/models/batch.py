"""What a model says about its caches, and what it is given for one step."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from whimbrel.ops.interface import Handle, Tensor

Keeps: TypeAlias = Literal["everything", "window", "chunk", "media"]


@dataclass(frozen=True)
class CacheSpec:
    """Layers of one kind form a group, with a block table of its own.

    A token sees everything before it, the last `size` tokens ("window"), those in its run of `size` ("chunk"),
    or the rows of the latest media item ("media": cross-attention, with usually at most `size` rows an item).
    """

    num_heads: int
    head_dim: int
    keeps: Keeps = "everything"
    size: int = 0
    sees_spans: bool = False  # a token inside one of the prompt's spans also sees the rest of that span

    def first_seen(self, slot: int) -> int:
        """The earliest token that the one at `slot` sees. It never falls as `slot` grows."""
        if self.keeps == "window":
            return max(0, slot - self.size + 1)
        return slot - slot % self.size if self.keeps == "chunk" else 0


@dataclass(frozen=True)
class CacheGroup:
    kind: CacheSpec
    num_layers: int


@dataclass(frozen=True)
class GroupBatch:
    pages: list[Handle]  # one a layer
    slots: Tensor  # [tokens, 1]: where each token's key and value go
    table: Tensor  # these two as `Ops.paged_attention` takes them
    key_ranges: Tensor


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, of all requests, end to end."""

    token_ids: Tensor  # [tokens, 1]
    positions: Tensor  # [tokens, position axes]
    wanted_rows: Tensor  # [wanted, 1]: the tokens whose logits someone needs
    media_targets: Tensor  # [placeholders, 1]: the tokens whose embeddings come from a tower
    media_rows: Tensor  # [placeholders, width]
    groups: list[GroupBatch]
