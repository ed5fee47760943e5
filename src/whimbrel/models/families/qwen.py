"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import TypeVar

from whimbrel.checkpoints.configs.qwen import Qwen2Config, Qwen3MoeConfig
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward, SelfAttention
from whimbrel.models.layers.names import find_experts
from whimbrel.ops.interface import Tensor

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
        return SparseMLP(builder, config) if config.has_experts(index) else super().make_mlp(builder, config, index)


class SparseMLP:
    def __init__(self, builder: LayerBuilder, config: Qwen3MoeConfig) -> None:
        width, count = config.hidden_size, config.num_experts
        self.ops, self.top_k, self.renormalize = builder.ops, config.num_experts_per_tok, config.norm_topk_prob
        self.gate = builder.unquantized().linear("gate", width, count)
        matrices = find_experts(builder, count, width, config.moe_intermediate_size)
        self.experts = builder.experts(*matrices, config.hidden_act)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.experts(hidden, *self.ops.route(self.gate(hidden), self.top_k, self.renormalize))
