"""The blocks that most decoders are made of."""

from collections.abc import Callable
from typing import TypeAlias

from whimbrel.checkpoints.configs.decoder import DecoderConfig
from whimbrel.models.batch import Batch
from whimbrel.models.caches import CacheSpec, ChunkSpec, FullSpec, WindowSpec
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.rope import Rotation
from whimbrel.ops.interface import Activation, Tensor

FeedForward: TypeAlias = Callable[[Tensor], Tensor]
Mixer: TypeAlias = Callable[[Tensor, Rotation, Batch], Tensor]
"""What lets a token learn of earlier ones: attention, or a recurrent layer."""


class SelfAttention:
    """Causal grouped-query attention with rotary positions. A token sees all before it, its window, or its chunk."""

    def __init__(
        self,
        builder: LayerBuilder,
        config: DecoderConfig,
        *,
        qkv_bias: bool,
        out_bias: bool,
        qk_norm: bool,
        window: int | None = None,
        chunk: int | None = None,
        sees_spans: bool = False,
        scale: float | None = None,
        soft_cap: float = 0.0,
        has_sinks: bool = False,
        qkv_module: str | None = None,
        names: tuple[str, str, str] = ("o_proj", "q_norm", "k_norm"),
    ) -> None:
        """`qkv_module` is the name of the three projections, if the checkpoint has them as one."""
        width, head_dim = config.hidden_size, config.head_dim
        q, kv = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        self.qkv_proj = builder.fused_linear(width, qkv_bias, qkv_module, q_proj=q, k_proj=kv, v_proj=kv)
        o_proj, q_norm, k_norm = names
        self.o_proj = builder.linear(o_proj, q, width, out_bias)
        self.q_norm = builder.rms_norm(q_norm, head_dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = builder.rms_norm(k_norm, head_dim, config.rms_norm_eps) if qk_norm else None
        num_kv_heads = len(kv) // head_dim
        spec: CacheSpec = FullSpec(num_kv_heads, head_dim, sees_spans)
        if window:
            spec = WindowSpec(num_kv_heads, head_dim, window, sees_spans)
        elif chunk:
            spec = ChunkSpec(num_kv_heads, head_dim, chunk)
        self.cache = builder.kv_cache(spec)
        self.scale, self.soft_cap = scale or head_dim**-0.5, soft_cap
        self.sinks = None
        if has_sinks:
            sinks = builder.array("sinks", config.num_attention_heads)
            self.sinks = builder.ops.upload(sinks[None, q.start // head_dim : q.end // head_dim])

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv_proj(hidden)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        self.cache.write(rotate(keys), values, batch)
        return self.o_proj(self.cache.attend(rotate(queries), batch, self.scale, self.sinks, self.soft_cap))


class GatedMLP:
    def __init__(
        self,
        builder: LayerBuilder,
        width: int,
        inner_width: int,
        activation: Activation,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """The gate and up may have one name, where the checkpoint has them as one."""
        gate, up, down = names
        inner = builder.shard(inner_width)
        self.gate_up_proj = builder.gated_linear(gate, up, width, inner, activation)
        self.down_proj = builder.linear(down, inner, width)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(hidden))


class DecoderLayer:
    def __init__(
        self,
        builder: LayerBuilder,
        config: DecoderConfig,
        self_attn: Mixer,
        mlp: FeedForward,
        norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm"),
    ) -> None:
        self.self_attn, self.mlp = self_attn, mlp
        self.input_layernorm = builder.rms_norm(norms[0], config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = builder.rms_norm(norms[1], config.hidden_size, config.rms_norm_eps)

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:  # [tokens, width]
        return hidden + self.self_attn(self.input_layernorm(hidden), rotate, batch)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
