"""Gemma 4, and the unified model that has no encoders."""

from typing import Any, Literal

from msgspec.structs import asdict, replace

from whimbrel.checkpoints.configs.decoder import DecoderConfig, MultimodalConfig
from whimbrel.checkpoints.configs.rope import RopeConfig, WithRope
from whimbrel.checkpoints.configs.section import (
    DERIVED,
    Activation,
    Count,
    Depth,
    Index,
    NotNegative,
    Number,
    Positive,
    Section,
    Values,
    renamed,
)

_ROPES = {
    "sliding_attention": RopeConfig(factor=1.0),
    "full_attention": RopeConfig(rope_type="proportional", rope_theta=1e6, factor=1.0, partial_rotary_factor=0.25),
}


class LayerOverrides(Section, frozen=True):
    head_dim: Count | None = None
    num_attention_heads: Count | None = None
    num_key_value_heads: Count | None = None
    intermediate_size: Count | None = None
    sliding_window: Count | None = None


class Gemma4TextConfig(DecoderConfig, frozen=True):
    vocab_size: Count = 262144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Depth = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    hidden_activation: Activation = "gelu_tanh"
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    eos_token_id: Any = 1
    pad_token_id: Index = 0
    final_logit_softcapping: NotNegative | None = None
    # Attention
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = DERIVED
    rope_parameters: dict[str, RopeConfig] = DERIVED  # by layer type
    sliding_window: Count = 512
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    attention_k_eq_v: bool = False
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, LayerOverrides] | None = None  # newer files have it in place of the two above
    # The E-series
    num_kv_shared_layers: Index = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Index = 262144
    hidden_size_per_layer_input: Index = 256
    # Experts
    enable_moe_block: bool = False
    num_experts: Index = 0
    top_k_experts: Index = 0
    moe_intermediate_size: Index = 0

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """As in transformers, the last layer sees everything whatever the file says."""
        if (kinds := values.get("layer_types")) and isinstance(kinds, list):
            values = values | {"layer_types": [*kinds[:-1], "full_attention"]}
        return super().upgraded(values)

    def derived(self) -> Values:
        count = self.num_hidden_layers
        kinds = ("sliding_attention" if n % 6 and n < count else "full_attention" for n in range(1, count + 1))
        return super().derived() | {"layer_types": tuple(kinds), "rope_parameters": _ROPES}

    def check(self) -> None:
        self.require_each_layer("layer_types")
        mode = "use_bidirectional_attention"
        self.require(self.use_bidirectional_attention != "all", mode, "means that this model cannot generate text")
        self.require(self.pad_token_id < self.vocab_size, "pad_token_id", "is outside the vocabulary")
        self.require(
            all(map(str.isdecimal, self.per_layer_config or {})), "per_layer_config", "must be by layer number"
        )
        writing = self.layer_types[: max(0, self.num_hidden_layers - self.num_kv_shared_layers)]
        for index, kind in enumerate(self.layer_types[: self.num_hidden_layers]):
            rule = f"shares the KV of {kind} layers, but none of them has its own"
            self.require(kind in writing, "num_kv_shared_layers", rule)
            self.require(kind in self.rope_parameters, "rope_parameters", f"must have an entry for {kind}")
            layer = self.of_layer(index)
            DecoderConfig.check(layer)
            self.rope_parameters[kind].check_fits(layer.head_dim)
        if self.enable_moe_block:
            for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
                self.require(getattr(self, key), key, "must be 1 or more with enable_moe_block")
            self.require(self.top_k_experts <= self.num_experts, "top_k_experts", "is more than num_experts")

    def of_layer(self, index: int) -> "Gemma4TextConfig":
        """Full-attention layers have larger and fewer heads."""
        overrides = LayerOverrides()
        if self.per_layer_config is not None:
            overrides = {int(key): each for key, each in self.per_layer_config.items()}.get(index, overrides)
        elif self.layer_types[index] == "full_attention":
            num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            overrides = LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=num_kv_heads)
        return replace(self, **{key: value for key, value in asdict(overrides).items() if value is not None})


class Gemma4VisionConfig(WithRope, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Depth = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Activation = "gelu_tanh"
    rms_norm_eps: NotNegative = 1e-6
    rope_parameters: RopeConfig = RopeConfig(rope_theta=100.0)
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def check(self) -> None:
        self.require_multiple("num_attention_heads", of="num_key_value_heads")
        self.require(self.head_dim % 4 == 0, "head_dim", "must be a multiple of 4")


class Gemma4AudioConfig(Section, frozen=True):
    hidden_size: Count = 1024
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 8
    hidden_act: Activation = "silu"
    rms_norm_eps: NotNegative = 1e-6
    subsampling_conv_channels: tuple[Count, ...] = (128, 32)
    conv_kernel_size: Count = 5
    residual_weight: Number = 0.5
    attention_chunk_size: Count = 12
    attention_context_left: Count = 13
    attention_context_right: Index = 0
    attention_logit_cap: Positive = 50.0
    use_clipped_linears: bool = True
    gradient_clipping: Positive = 1e10
    output_proj_dims: Count = 1536

    def check(self) -> None:
        self.require_multiple("hidden_size", of="num_attention_heads")
        self.require(len(self.subsampling_conv_channels) == 2, "subsampling_conv_channels", "must be two numbers")
        self.require(self.attention_context_right == 0, "attention_context_right", "must be 0")
        is_one_chunk = self.attention_context_left == self.attention_chunk_size + 1
        self.require(is_one_chunk, "attention_context_left", "must be one more than attention_chunk_size")


class BaseGemma4Config(MultimodalConfig, frozen=True):
    text_config: Gemma4TextConfig = Gemma4TextConfig()
    tie_word_embeddings: bool = True
    image_token_id: Index | None = 258880
    audio_token_id: Index | None = 258881
    video_token_id: Index | None = 258884

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if values.get("text_config") is None:  # the decoder alone knows of no placeholders
            values = dict.fromkeys(("image_token_id", "audio_token_id", "video_token_id")) | values
        return super().upgraded(values)


class Gemma4Config(BaseGemma4Config, frozen=True):
    vision_config: Gemma4VisionConfig | None = None
    audio_config: Gemma4AudioConfig | None = None


class Gemma4UnifiedTextConfig(Gemma4TextConfig, frozen=True):
    max_position_embeddings: Count = 262144
    sliding_window: Count = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"
    hidden_size_per_layer_input: Index = 0


class Gemma4UnifiedVisionConfig(Section, frozen=True):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120
    rms_norm_eps: NotNegative = 1e-6


class Gemma4UnifiedAudioConfig(Section, frozen=True):
    audio_embed_dim: Count = 640
    rms_norm_eps: NotNegative = 1e-6

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return renamed(values, audio_embed_dim="hidden_size")


class Gemma4UnifiedConfig(BaseGemma4Config, frozen=True):
    text_config: Gemma4UnifiedTextConfig = Gemma4UnifiedTextConfig()
    vision_config: Gemma4UnifiedVisionConfig | None = None
    audio_config: Gemma4UnifiedAudioConfig | None = None
