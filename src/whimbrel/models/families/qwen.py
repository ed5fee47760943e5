"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import TypeVar

from whimbrel.checkpoints.configs.qwen import Qwen2Config, Qwen3MoeConfig
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward, SelfAttention
from whimbrel.models.layers.moe import SoftmaxRouter, SparseMLP
from whimbrel.models.layers.names import find_experts

QwenT = TypeVar("QwenT", bound=Qwen2Config)


class Qwen2(Llama[QwenT]):
    def make_attention(self, builder: LayerBuilder, config: QwenT, index: int) -> SelfAttention:
        return SelfAttention(builder, config, qkv_bias=True, out_bias=False, qk_norm=False, window=config.window(index))


class Qwen3(Llama[QwenT]):
    def make_attention(self, builder: LayerBuilder, config: QwenT, index: int) -> SelfAttention:
        bias = config.attention_bias
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=config.window(index))


class Qwen3Moe(Qwen3[Qwen3MoeConfig]):
    def make_mlp(self, builder: LayerBuilder, config: Qwen3MoeConfig, index: int) -> FeedForward:
        return sparse_mlp(builder, config) if config.has_experts(index) else super().make_mlp(builder, config, index)


def sparse_mlp(builder: LayerBuilder, config: Qwen3MoeConfig) -> SparseMLP:
    width, count = config.hidden_size, config.num_experts
    router = SoftmaxRouter(builder, "gate", width, count, config.num_experts_per_tok, config.norm_topk_prob)
    matrices = find_experts(builder, count, width, config.moe_intermediate_size)
    return SparseMLP(router, builder.experts(*matrices, config.hidden_act))
