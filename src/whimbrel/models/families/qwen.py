"""Qwen2, Qwen3 and Qwen3-MoE."""

from whimbrel.models.config import Config
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward, SelfAttention
from whimbrel.ops.interface import Tensor


class Qwen2(Llama):
    def make_attention(self, builder: LayerBuilder, config: Config, index: int) -> SelfAttention:
        return SelfAttention(
            builder, config, qkv_bias=True, out_bias=False, qk_norm=False, window=_window(config, index)
        )


class Qwen3(Llama):
    def make_attention(self, builder: LayerBuilder, config: Config, index: int) -> SelfAttention:
        bias = config.get("attention_bias", False)
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=True, window=_window(config, index))


class Qwen3Moe(Qwen3):
    def make_mlp(self, builder: LayerBuilder, config: Config, index: int) -> FeedForward:
        is_dense = index in config.get("mlp_only_layers", []) or (index + 1) % config.decoder_sparse_step
        return super().make_mlp(builder, config, index) if is_dense else SparseMLP(builder, config)


class SparseMLP:
    def __init__(self, builder: LayerBuilder, config: Config) -> None:
        width, inner_width = config.hidden_size, config.moe_intermediate_size
        experts = [builder / "experts" / i for i in range(config.get("num_experts") or config.num_local_experts)]
        self.ops, self.top_k, self.renormalize = builder.ops, config.num_experts_per_tok, config.norm_topk_prob
        self.gate = builder.unquantized().linear("gate", width, len(experts))
        self.experts = builder.experts(
            [expert.matrix("gate_proj.weight", inner_width, width) for expert in experts],
            [expert.matrix("up_proj.weight", inner_width, width) for expert in experts],
            [expert.matrix("down_proj.weight", width, inner_width) for expert in experts],
            config.activation(),
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.experts(hidden, *self.ops.route(self.gate(hidden), self.top_k, self.renormalize))


def _window(config: Config, index: int) -> int | None:
    layer_types = config.get("layer_types")
    return config.get("sliding_window") if not layer_types or layer_types[index] == "sliding_attention" else None
