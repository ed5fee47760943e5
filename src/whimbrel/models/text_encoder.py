"""What the engine asks of a family whose tokens see each other in both directions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from whimbrel.checkpoints.configs.encoder import EncoderConfig
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.ops.interface import Handle, Tensor


@dataclass(frozen=True)
class EncoderBatch:
    """Whole texts, end to end.

    Each has KV blocks of its own, so its bits do not depend on where in the batch it lies. No key outlives its layer,
    so all layers write to the same pages.
    """

    pages: Handle
    token_ids: Tensor  # [tokens, 1]
    type_ids: Tensor  # [tokens, 1]: 1 in the second text of a pair
    positions: Tensor  # [tokens, 1]
    wanted_rows: Tensor  # [wanted, 1]: the tokens that are pooled
    slots: Tensor  # [tokens, 1]
    table: Tensor  # this and the next two as `Ops.paged_attention` takes them
    key_ranges: Tensor  # the token's whole text
    near_ranges: Tensor  # the part of it within the model's `reach`


class TextEncoder(ABC):
    """Built as `Family(builder, config, has_classifier)`, which names every weight that it will use."""

    num_token_types = 1
    reach = 0  # how far to either side a token sees in a layer with a window

    def __init__(self, builder: LayerBuilder, config: EncoderConfig) -> None:
        self.ops = builder.ops
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        self.num_heads = config.num_attention_heads
        self.head_dim = config.head_dim

    @abstractmethod
    def forward(self, batch: EncoderBatch) -> Tensor:
        """The final hidden states of `batch.wanted_rows`."""

    def classify(self, pooled: Tensor) -> Tensor:
        """[texts, 1]: the logit of each pair."""
        raise ValueError("this model has no classifier")

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: EncoderBatch, ranges: Tensor) -> Tensor:
        self.ops.write_kv(batch.pages, keys, values, batch.slots)
        return self.ops.paged_attention(queries, batch.pages, batch.table, ranges, self.head_dim**-0.5)
