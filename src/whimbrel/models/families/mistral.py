"""Mistral, Ministral, Ministral 3 and Mixtral."""

from typing import TypeVar

import numpy as np

from whimbrel.checkpoints.configs.mistral import MistralConfig, MixtralConfig
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, SelfAttention
from whimbrel.models.layers.moe import SoftmaxRouter, SparseMLP
from whimbrel.models.layers.names import find_experts, find_module
from whimbrel.models.layers.rope import Rotation
from whimbrel.ops.interface import Tensor

MistralT = TypeVar("MistralT", bound=MistralConfig)


class Mistral(Llama[MistralT]):
    """Ministral and Ministral 3 too, which differ only by their configs."""

    query_scales: Tensor | None = None  # [positions, 1]

    def make_attention(self, builder: LayerBuilder, config: MistralT, index: int) -> SelfAttention:
        rope, window = config.rope_parameters, config.window(index)
        if not rope.llama_4_scaling_beta:
            return SelfAttention(builder, config, qkv_bias=False, out_bias=False, qk_norm=False, window=window)
        if self.query_scales is None:
            count = min(self.max_positions, builder.settings.max_model_len or self.max_positions)
            steps = np.arange(count, dtype=np.float32) // rope.original_max_position_embeddings
            self.query_scales = self.ops.upload((1 + rope.llama_4_scaling_beta * np.log1p(steps))[:, None])
        return GrowingAttention(builder, config, window, self.query_scales)


class GrowingAttention(SelfAttention):
    """Ministral 3's queries grow in steps with their position, so that long contexts stay in focus."""

    def __init__(self, builder: LayerBuilder, config: MistralConfig, window: int | None, query_scales: Tensor) -> None:
        super().__init__(builder, config, qkv_bias=False, out_bias=False, qk_norm=False, window=window)
        self.ops, self.query_scales = builder.ops, query_scales

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv_proj(hidden)
        self.cache.write(rotate(keys), values, batch)
        queries = rotate(queries) * self.ops.take_rows(self.query_scales, batch.positions)
        return self.o_proj(self.cache.attend(queries, batch, self.scale))


class Mixtral(Mistral[MixtralConfig]):
    def make_layer(self, builder: LayerBuilder, config: MixtralConfig, index: int) -> DecoderLayer:
        attention = self.make_attention(builder / "self_attn", config, index)
        moe = find_module(builder, "gate.weight", "block_sparse_moe", "mlp")
        width, count = config.hidden_size, config.num_local_experts
        router = SoftmaxRouter(moe, "gate", width, count, config.num_experts_per_tok)
        experts = moe.experts(*find_experts(moe, count, width, config.intermediate_size), config.hidden_act)
        return DecoderLayer(builder, config, attention, SparseMLP(router, experts))
