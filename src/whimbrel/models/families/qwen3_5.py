"""The decoders of Qwen3.5, its successors and Qwen3-Next: Gated DeltaNet, with an attention layer among every few."""

import numpy as np

from whimbrel.checkpoints.configs.qwen3_5 import Qwen35MoeTextConfig, Qwen35TextConfig
from whimbrel.models.batch import Batch
from whimbrel.models.caches import FullSpec
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, Mixer
from whimbrel.models.layers.lora import NormTarget
from whimbrel.models.layers.moe import SoftmaxRouter, SparseMLP
from whimbrel.models.layers.names import find_experts, find_module
from whimbrel.models.layers.recurrent import GatedDeltaNet
from whimbrel.models.layers.rope import Rotation
from whimbrel.models.layers.sharding import Selection
from whimbrel.ops.interface import Tensor


class GatedAttention:
    """Each head's query comes with a gate on what the head reads."""

    def __init__(self, builder: LayerBuilder, config: Qwen35TextConfig) -> None:
        self.ops, width, head_dim, bias = builder.ops, config.hidden_size, config.head_dim, config.attention_bias
        q, kv = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        queries, gates = np.arange(2 * q.total).reshape(-1, 2, head_dim).swapaxes(0, 1).reshape(2, -1)
        queries_and_gates = Selection.of(2 * q.total, queries[q.span], gates[q.span])
        self.qkv_proj = builder.fused_linear(width, bias, q_proj=queries_and_gates, k_proj=kv, v_proj=kv)
        self.o_proj = builder.linear("o_proj", q, width, bias)
        self.q_norm = builder.rms_norm("q_norm", head_dim, config.rms_norm_eps)
        self.k_norm = builder.rms_norm("k_norm", head_dim, config.rms_norm_eps)
        self.cache = builder.kv_cache(FullSpec(len(kv) // head_dim, head_dim))
        self.widths, self.scale = [len(q)] * 2, head_dim**-0.5

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries_and_gates, keys, values = self.qkv_proj(hidden)
        queries, gates = self.ops.split(queries_and_gates, self.widths)
        self.cache.write(rotate(self.k_norm(keys)), values, batch)
        read = self.cache.attend(rotate(self.q_norm(queries)), batch, self.scale)
        return self.o_proj(read * self.ops.activate(gates, "sigmoid"))


class SharedExpert:
    """Every token goes through it, and decides on its share."""

    def __init__(self, builder: LayerBuilder, config: Qwen35MoeTextConfig) -> None:
        width = config.hidden_size
        self.mlp = GatedMLP(builder / "shared_expert", width, config.shared_expert_intermediate_size, config.hidden_act)
        self.gate = builder.unquantized().linear("shared_expert_gate", width, 1, activation="sigmoid")

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.mlp(hidden) * self.gate(hidden)


class Qwen35(Llama[Qwen35TextConfig]):
    def __init__(
        self,
        builder: LayerBuilder,
        config: Qwen35TextConfig,
        body: str = "model",
        head: str = "lm_head",
        tied: bool | None = None,
    ) -> None:
        self.norm_offset = 0.0 if _is_from_mlx(builder) else 1.0
        super().__init__(builder, config, body, head, tied)
        if not self.norm_offset:
            _compare_adapters_without_the_one(builder)
        for prefix in ("mtp.", "model.mtp.", "language_model.mtp."):  # the block that guesses further tokens
            builder.weights.ignore(prefix=prefix)

    def make_layer(self, builder: LayerBuilder, config: Qwen35TextConfig, index: int) -> DecoderLayer:
        mixer: Mixer
        if config.layer_types[index] == "linear_attention":
            mixer = GatedDeltaNet(builder / "linear_attn", config)
        else:
            mixer = GatedAttention(builder / "self_attn", config)
        return DecoderLayer(builder, config, mixer, self.make_mlp(builder / "mlp", config, index))

    def make_mlp(self, builder: LayerBuilder, config: Qwen35TextConfig, index: int) -> FeedForward:
        if not (isinstance(config, Qwen35MoeTextConfig) and config.has_experts(index)):
            return super().make_mlp(builder, config, index)
        width, count = config.hidden_size, config.num_experts
        router = SoftmaxRouter(builder, "gate", width, count, config.num_experts_per_tok, config.norm_topk_prob)
        matrices = find_experts(builder, count, width, config.moe_intermediate_size)
        return SparseMLP(router, builder.experts(*matrices, config.hidden_act), SharedExpert(builder, config))


def _is_from_mlx(builder: LayerBuilder) -> bool:
    """mlx adds the 1 to the norms' weights when it converts. That shows only in its convolutions, which it turns."""
    kernel = "layers.0.linear_attn.conv1d.weight"
    body = find_module(builder, kernel, "model", "language_model.model", "model.language_model")
    return body.has(kernel) and builder.weights.stored_shape(body.prefix + kernel)[2:] == (1,)


def _compare_adapters_without_the_one(builder: LayerBuilder) -> None:
    """An adapter that replaces a norm has its weight as transformers does."""
    for target in builder.adapters.targets:
        if isinstance(target, NormTarget) and not target.is_in_tower:
            target.vectors = {name: vector - (".linear_attn." not in name) for name, vector in target.vectors.items()}
