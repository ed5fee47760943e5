"""LFM2 and LFM2.5: short convolutions among attention layers, dense or with experts."""

import numpy as np

from whimbrel.checkpoints.configs.lfm2 import Lfm2Config, Lfm2MoeConfig
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, Mixer, SelfAttention
from whimbrel.models.layers.moe import SigmoidRouter, SparseMLP
from whimbrel.models.layers.names import find_experts
from whimbrel.models.layers.recurrent import ShortConvolution
from whimbrel.ops.interface import SigmoidRouting


class Lfm2(Llama[Lfm2Config]):
    norm_name = "embedding_norm"

    def make_layer(self, builder: LayerBuilder, config: Lfm2Config, index: int) -> DecoderLayer:
        mixer: Mixer
        if config.layer_types[index] == "conv":
            mixer = ShortConvolution(builder / "conv", config.hidden_size, config.conv_L_cache, config.conv_bias)
        else:
            mixer = self.make_attention(builder / "self_attn", config, index)
        mlp = self.make_mlp(builder / "feed_forward", config, index)
        return DecoderLayer(builder, config, mixer, mlp, ("operator_norm", "ffn_norm"))

    def make_attention(self, builder: LayerBuilder, config: Lfm2Config, index: int) -> SelfAttention:
        names = "out_proj", "q_layernorm", "k_layernorm"
        return SelfAttention(builder, config, qkv_bias=False, out_bias=False, qk_norm=True, names=names)

    def make_mlp(self, builder: LayerBuilder, config: Lfm2Config, index: int) -> FeedForward:
        if isinstance(config, Lfm2MoeConfig) and index >= config.num_dense_layers:
            return _sparse_mlp(builder, config)
        return GatedMLP(builder, config.hidden_size, config.mlp_width, "silu", ("w1", "w3", "w2"))


def _sparse_mlp(builder: LayerBuilder, config: Lfm2MoeConfig) -> SparseMLP:
    width, count = config.hidden_size, config.num_experts
    bias = builder.array("expert_bias", count) if config.use_expert_bias else np.zeros(count, np.float32)
    routing = SigmoidRouting(config.num_experts_per_tok, config.norm_topk_prob, config.routed_scaling_factor, eps=1e-6)
    router = SigmoidRouter(builder, "gate", width, count, routing, builder.ops.upload(bias[None]))
    return SparseMLP(
        router, builder.experts(*find_experts(builder, count, width, config.moe_intermediate_size), "silu")
    )
