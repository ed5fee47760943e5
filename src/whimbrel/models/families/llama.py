"""Llama, and the decoder that other families vary by overriding `make_...`."""

import logging
from dataclasses import replace
from typing import Generic, TypeVar

from msgspec import structs

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.models.batch import Batch
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, SelfAttention
from whimbrel.models.layers.names import find_decoder
from whimbrel.models.layers.rope import Rope, Rotation, stretched_positions
from whimbrel.models.model import Model
from whimbrel.ops.interface import Tensor

logger = logging.getLogger(__name__)

ConfigT = TypeVar("ConfigT", bound=LlamaConfig)


class Llama(Model, Generic[ConfigT]):
    norm_offset = 0.0  # what the family adds to the stored weights of its norms
    embedding_name, norm_name = "embed_tokens", "norm"

    def __init__(
        self,
        builder: LayerBuilder,
        config: ConfigT,
        body: str = "model",
        head: str = "lm_head",
        tied: bool | None = None,
    ) -> None:
        """`body` and `head` are their published names. A multimodal config has its own say on `tied`."""
        self.ops = builder.ops
        builder = replace(builder, norm_offset=self.norm_offset)
        rope = config.rope_parameters.for_context(builder.settings.max_model_len)
        config = structs.replace(config, rope_parameters=rope)
        is_tied = config.tie_word_embeddings if tied is None else tied
        body, embedding, head, self.vocab_size = find_decoder(
            builder, body, head, config.vocab_size, is_tied, self.embedding_name, self.norm_name
        )
        self.hidden_size = config.hidden_size
        self.max_positions = stretched_positions(rope, config.max_position_embeddings)
        if self.max_positions < config.max_position_embeddings and not builder.settings.max_model_len:
            logger.info(
                f"The context is {self.max_positions:,} tokens, for LongRoPE's short factors. "
                f"--max-model-len allows up to {config.max_position_embeddings:,}, with the long ones."
            )
        self.embed_tokens = builder.embedding(embedding, self.vocab_size, self.hidden_size)
        self.rope = self.make_rope(config)
        self.layers = [
            self.make_layer(builder / body / "layers" / i, config, i) for i in range(config.num_hidden_layers)
        ]
        self.norm = (builder / body).rms_norm(self.norm_name, self.hidden_size, config.rms_norm_eps)
        self.lm_head = builder.head(head, self.hidden_size, self.vocab_size)

    def make_rope(self, config: ConfigT) -> Rope:
        return Rope.from_config(self.ops, config.rope_parameters, config.head_dim)

    def make_layer(self, builder: LayerBuilder, config: ConfigT, index: int) -> DecoderLayer:
        attention = self.make_attention(builder / "self_attn", config, index)
        return DecoderLayer(builder, config, attention, self.make_mlp(builder / "mlp", config, index))

    def make_attention(self, builder: LayerBuilder, config: ConfigT, index: int) -> SelfAttention:
        bias = config.attention_bias
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=False)

    def make_mlp(self, builder: LayerBuilder, config: ConfigT, index: int) -> FeedForward:
        return GatedMLP(builder, config.hidden_size, config.intermediate_size, config.hidden_act)

    def embed(self, batch: Batch) -> Tensor:
        return self.ops.put_rows(self.embed_tokens(batch.token_ids), batch.media_targets, batch.media_rows)

    def rotations(self, batch: Batch) -> list[Rotation]:
        """One for each layer."""
        return [self.rope(batch.positions)] * len(self.layers)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed(batch)
        for layer, rotate in zip(self.layers, self.rotations(batch), strict=True):
            hidden = layer.attend(hidden, rotate, batch)
            if layer is self.layers[-1]:  # past the last attention, no token matters to another
                hidden = self.ops.take_rows(hidden, batch.wanted_rows)
            hidden = layer.feed_forward(hidden)
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
