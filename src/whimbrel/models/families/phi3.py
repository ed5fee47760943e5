"""Phi-3, Phi-3.5 and Phi-4: a Llama whose projections are stored fused."""

from whimbrel.checkpoints.configs.phi3 import Phi3Config
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import FeedForward, GatedMLP, SelfAttention


class Phi3(Llama[Phi3Config]):
    def make_attention(self, builder: LayerBuilder, config: Phi3Config, index: int) -> SelfAttention:
        window = config.window(index)
        return SelfAttention(
            builder, config, qkv_bias=False, out_bias=False, qk_norm=False, window=window, qkv_module="qkv_proj"
        )

    def make_mlp(self, builder: LayerBuilder, config: Phi3Config, index: int) -> FeedForward:
        names = "gate_up_proj", "gate_up_proj", "down_proj"
        return GatedMLP(builder, config.hidden_size, config.intermediate_size, config.hidden_act, names)
