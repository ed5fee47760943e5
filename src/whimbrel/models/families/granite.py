"""Granite and Granite MoE: a Llama with four multipliers."""

from typing import TypeVar

from whimbrel.checkpoints.configs.granite import GraniteConfig, GraniteMoeConfig
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, Mixer, SelfAttention
from whimbrel.models.layers.moe import SoftmaxRouter, SparseMLP
from whimbrel.models.layers.names import find_experts
from whimbrel.models.layers.rope import Rotation
from whimbrel.ops.interface import Tensor

GraniteT = TypeVar("GraniteT", bound=GraniteConfig)


class GraniteLayer(DecoderLayer):
    def __init__(self, builder: LayerBuilder, config: GraniteConfig, self_attn: Mixer, mlp: FeedForward) -> None:
        super().__init__(builder, config, self_attn, mlp)
        self.multiplier = config.residual_multiplier

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        return hidden + self.self_attn(self.input_layernorm(hidden), rotate, batch) * self.multiplier

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden)) * self.multiplier


class Granite(Llama[GraniteT]):
    def __init__(self, builder: LayerBuilder, config: GraniteT) -> None:
        super().__init__(builder, config)
        self.embedding_multiplier, self.logits_scaling = config.embedding_multiplier, config.logits_scaling

    def make_layer(self, builder: LayerBuilder, config: GraniteT, index: int) -> DecoderLayer:
        attention = self.make_attention(builder / "self_attn", config, index)
        return GraniteLayer(builder, config, attention, self.make_mlp(builder / "mlp", config, index))

    def make_attention(self, builder: LayerBuilder, config: GraniteT, index: int) -> SelfAttention:
        bias, scale = config.attention_bias, config.attention_multiplier
        return SelfAttention(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=False, scale=scale)

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(batch) * self.embedding_multiplier

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) * (1 / self.logits_scaling)


class GraniteMoe(Granite[GraniteMoeConfig]):
    def make_layer(self, builder: LayerBuilder, config: GraniteMoeConfig, index: int) -> DecoderLayer:
        attention = self.make_attention(builder / "self_attn", config, index)
        return GraniteLayer(builder, config, attention, sparse_mlp(builder, config))


def sparse_mlp(layer: LayerBuilder, config: GraniteMoeConfig) -> SparseMLP:
    builder, width, count = layer / "block_sparse_moe", config.hidden_size, config.num_local_experts
    name = "router" if builder.has("router.weight") else "router.layer"
    router = SoftmaxRouter(builder, name, width, count, config.num_experts_per_tok)
    experts = builder.experts(*find_experts(builder, count, width, config.intermediate_size), config.hidden_act)
    return SparseMLP(router, experts, shared_mlp(layer, config) if config.shared_intermediate_size else None)


def shared_mlp(layer: LayerBuilder, config: GraniteMoeConfig) -> GatedMLP:
    builder, sizes = layer / "shared_mlp", (config.hidden_size, config.shared_intermediate_size)
    if builder.has("gate_proj.weight"):  # a GGUF has the two apart, and may quantize them differently
        return GatedMLP(builder, *sizes, config.hidden_act)
    return GatedMLP(builder, *sizes, config.hidden_act, ("input_linear", "input_linear", "output_linear"))
