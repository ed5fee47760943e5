"""What a model is given for one step."""

from dataclasses import dataclass

from whimbrel.ops.interface import Handle, Tensor


@dataclass(frozen=True)
class GroupBatch:
    pages: list[Handle]  # one a layer
    slots: Tensor  # [tokens, 1]: where each token's key and value go
    table: Tensor  # these two as `Ops.paged_attention` takes them
    key_ranges: Tensor


FROM_ROW_BEFORE = -1
FROM_ZEROS = -2
NOT_STORED = -1


@dataclass(frozen=True)
class StateBatch:
    """Row r starts from the state in slot `links[r, 0]`, and the state after it is stored to slot `links[r, 1]`.

    Only a sequence's first row in the step names a slot or FROM_ZEROS; its other rows follow it, with FROM_ROW_BEFORE.
    Any of them may store to the slot that the first started from, unless another sequence starts from it too. No slot
    is stored to twice in a step. A padding row stores nothing.
    """

    pools: list[Handle]  # each float32 [slots, floats a slot]
    links: Tensor  # int32 [tokens, 2]


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, of all requests, end to end."""

    token_ids: Tensor  # [tokens, 1]
    positions: Tensor  # [tokens, position axes]
    wanted_rows: Tensor  # [wanted, 1]: the tokens whose logits someone needs
    media_targets: Tensor  # [placeholders, 1]: the tokens whose embeddings come from a tower
    media_rows: Tensor  # [placeholders, width]
    groups: list[GroupBatch]
    state: StateBatch | None = None  # if the model has recurrent layers
