"""Gemma 2, and Gemma 3's decoder."""

from typing import TypeVar

from whimbrel.checkpoints.configs.gemma import Gemma2Config, Gemma3TextConfig, GemmaConfig
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, Mixer, SelfAttention
from whimbrel.models.layers.rope import Rope, Rotation
from whimbrel.ops.interface import Tensor

GemmaT = TypeVar("GemmaT", bound=GemmaConfig)


class GemmaLayer(DecoderLayer):
    """Each block has a norm before it and one after it."""

    def __init__(self, builder: LayerBuilder, config: GemmaConfig, self_attn: Mixer, mlp: FeedForward) -> None:
        super().__init__(builder, config, self_attn, mlp)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.pre_feedforward_layernorm = builder.rms_norm("pre_feedforward_layernorm", width, eps)
        self.post_feedforward_layernorm = builder.rms_norm("post_feedforward_layernorm", width, eps)

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        return hidden + self.post_attention_layernorm(self.self_attn(self.input_layernorm(hidden), rotate, batch))

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(hidden)))


class Gemma(Llama[GemmaT]):
    norm_offset = 1.0

    def __init__(
        self,
        builder: LayerBuilder,
        config: GemmaT,
        body: str = "model",
        head: str = "lm_head",
        tied: bool | None = None,
    ) -> None:
        super().__init__(builder, config, body, head, tied)
        self.config = config

    def make_layer(self, builder: LayerBuilder, config: GemmaT, index: int) -> DecoderLayer:
        attention = self.make_attention(builder / "self_attn", config, index)
        mlp = GatedMLP(builder / "mlp", config.hidden_size, config.intermediate_size, config.hidden_activation)
        return GemmaLayer(builder, config, attention, mlp)

    def embed(self, batch: Batch) -> Tensor:
        tokens = self.embed_tokens(batch.token_ids) * self.hidden_size**0.5
        return self.ops.put_rows(tokens, batch.media_targets, batch.media_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        return self.ops.activate(logits * (1 / cap), "tanh") * cap if cap else logits


class Gemma2(Gemma[Gemma2Config]):
    def make_attention(self, builder: LayerBuilder, config: Gemma2Config, index: int) -> SelfAttention:
        return SelfAttention(
            builder,
            config,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=False,
            window=config.window(index),
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping or 0.0,
        )


class Gemma3(Gemma[Gemma3TextConfig]):
    def make_rope(self, config: Gemma3TextConfig) -> Rope:
        self.sliding_rope = Rope.from_config(self.ops, config.sliding_rope, config.head_dim)
        return super().make_rope(config)

    def make_attention(self, builder: LayerBuilder, config: Gemma3TextConfig, index: int) -> SelfAttention:
        return SelfAttention(
            builder,
            config,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            window=config.window(index),
            sees_spans=self.max_span_tokens > 0,
            scale=config.query_pre_attn_scalar**-0.5,
        )

    def rotations(self, batch: Batch) -> list[Rotation]:
        by_type = {
            "full_attention": self.rope(batch.positions),
            "sliding_attention": self.sliding_rope(batch.positions),
        }
        return [by_type[kind] for kind in self.config.layer_types[: len(self.layers)]]
