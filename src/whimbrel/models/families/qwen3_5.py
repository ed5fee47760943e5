"""The decoders of Qwen3.5 and its successors: mostly Gated DeltaNet, with an attention layer among every few."""

from dataclasses import replace

import numpy as np

from whimbrel.checkpoints.configs.qwen3_5 import Qwen35TextConfig
from whimbrel.models.batch import Batch
from whimbrel.models.caches import FullSpec
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.basic import RMSNorm
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, Mixer
from whimbrel.models.layers.recurrent import GatedDeltaNet
from whimbrel.models.layers.rope import Rope, Rotation, rope_frequencies
from whimbrel.models.layers.sharding import Selection
from whimbrel.ops.interface import Tensor


def plus_one(norm: RMSNorm) -> RMSNorm:
    """The checkpoint holds each weight's distance from 1."""
    return replace(norm, weight=norm.ops.upload(norm.ops.download(norm.weight) + 1))


class GatedAttention:
    """Each head's query comes with a gate on what the head reads."""

    def __init__(self, builder: LayerBuilder, config: Qwen35TextConfig) -> None:
        self.ops, width, head_dim, bias = builder.ops, config.hidden_size, config.head_dim, config.attention_bias
        q, kv = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        queries, gates = np.arange(2 * q.total).reshape(-1, 2, head_dim).swapaxes(0, 1).reshape(2, -1)
        queries_and_gates = Selection.of(2 * q.total, queries[q.span], gates[q.span])
        self.qkv_proj = builder.fused_linear(width, bias, q_proj=queries_and_gates, k_proj=kv, v_proj=kv)
        self.o_proj = builder.linear("o_proj", q, width, bias)
        self.q_norm = plus_one(builder.rms_norm("q_norm", head_dim, config.rms_norm_eps))
        self.k_norm = plus_one(builder.rms_norm("k_norm", head_dim, config.rms_norm_eps))
        self.cache = builder.kv_cache(FullSpec(len(kv) // head_dim, head_dim))
        self.widths, self.scale = [len(q)] * 2, head_dim**-0.5

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries_and_gates, keys, values = self.qkv_proj(hidden)
        queries, gates = self.ops.split(queries_and_gates, self.widths)
        self.cache.write(rotate(self.k_norm(keys)), values, batch)
        read = self.cache.attend(rotate(self.q_norm(queries)), batch, self.scale)
        return self.o_proj(read * self.ops.activate(gates, "sigmoid"))


class Qwen35(Llama[Qwen35TextConfig]):
    def __init__(
        self,
        builder: LayerBuilder,
        config: Qwen35TextConfig,
        body: str = "model",
        head: str = "lm_head",
        tied: bool | None = None,
    ) -> None:
        super().__init__(builder, config, body, head, tied)
        self.norm = plus_one(self.norm)
        for prefix in ("mtp.", "model.mtp."):  # the block that guesses further tokens
            builder.weights.ignore(prefix=prefix)

    def make_rope(self, config: Qwen35TextConfig) -> Rope:
        """On text, the three axes of position are one."""
        rotary_dim = int(config.head_dim * config.rope_parameters.partial_rotary_factor)
        frequencies, _ = rope_frequencies(config.rope_parameters, rotary_dim)
        return Rope(self.ops, np.pad(np.tile(frequencies, 2), (0, config.head_dim - rotary_dim))[None], rotary_dim // 2)

    def make_layer(self, builder: LayerBuilder, config: Qwen35TextConfig, index: int) -> DecoderLayer:
        mixer: Mixer
        if config.layer_types[index] == "linear_attention":
            mixer = GatedDeltaNet(builder / "linear_attn", config)
        else:
            mixer = GatedAttention(builder / "self_attn", config)
        layer = DecoderLayer(builder, config, mixer, self.make_mlp(builder / "mlp", config, index))
        layer.input_layernorm = plus_one(layer.input_layernorm)
        layer.post_attention_layernorm = plus_one(layer.post_attention_layernorm)
        return layer
