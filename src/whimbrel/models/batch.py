"""What a model is given for one step."""

from dataclasses import dataclass

from whimbrel.ops.interface import Handle, Tensor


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
