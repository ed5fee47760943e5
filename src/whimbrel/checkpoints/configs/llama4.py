"""Llama 4."""

from typing import Literal

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.rope import RopeConfig, WithRope
from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, Index, NotNegative, Number, Positive, Values


class Llama4TextConfig(LlamaConfig, frozen=True):
    vocab_size: Count = 202048
    hidden_size: Count = 5120
    intermediate_size: Count = 8192
    intermediate_size_mlp: Count = 16384
    num_hidden_layers: Depth = 48
    num_attention_heads: Count = 40
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: NotNegative = 1e-5
    rope_parameters: RopeConfig = RopeConfig(rope_theta=5e5)
    num_local_experts: Count = 16
    num_experts_per_tok: Count = 1
    interleave_moe_layer_step: Count = 1
    moe_layers: tuple[Index, ...] = DERIVED
    use_qk_norm: bool = True
    no_rope_layer_interval: Count = 4
    no_rope_layers: tuple[bool, ...] = DERIVED  # despite its name, it marks the layers that have RoPE
    attention_chunk_size: Count | None = 8192
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] = DERIVED
    attn_temperature_tuning: bool = True
    floor_scale: Count = 8192
    attn_scale: Number = 0.1

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """Meta published an empty list for the default, and 4 for true."""
        if values.get("no_rope_layers") == []:
            values = values | {"no_rope_layers": None}
        if isinstance(tuning := values.get("attn_temperature_tuning"), int):
            values = values | {"attn_temperature_tuning": bool(tuning)}
        return super().upgraded(values)

    def derived(self) -> Values:
        layers = range(self.num_hidden_layers)
        has_rope = self.no_rope_layers or tuple((i + 1) % self.no_rope_layer_interval != 0 for i in layers)
        kinds = ("chunked_attention" if each and self.attention_chunk_size else "full_attention" for each in has_rope)
        moe_layers = tuple(i for i in layers if (i + 1) % self.interleave_moe_layer_step == 0)
        return super().derived() | {"no_rope_layers": has_rope, "layer_types": tuple(kinds), "moe_layers": moe_layers}

    def check(self) -> None:
        super().check()
        self.require_each_layer("no_rope_layers")
        self.require_each_layer("layer_types")
        self.require(self.num_experts_per_tok == 1, "num_experts_per_tok", "must be 1 in Llama 4")


class Llama4VisionConfig(WithRope, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 5632
    num_hidden_layers: Depth = 34
    num_attention_heads: Count = 16
    num_channels: Count = 3
    image_size: Count = 448
    patch_size: Count = 14
    norm_eps: NotNegative = 1e-5
    pixel_shuffle_ratio: Positive = 0.5
    projector_input_dim: Count = 4096
    projector_output_dim: Count = 4096
    vision_output_dim: Count = 7680

    def check(self) -> None:
        rule = f"must split hidden_size ({self.hidden_size}) into heads of a multiple of 4"
        self.require(self.hidden_size % (4 * self.num_attention_heads) == 0, "num_attention_heads", rule)
        self.require_multiple("image_size", of="patch_size")
        side, ratio = self.image_size // self.patch_size, self.pixel_shuffle_ratio
        fits = 1 / side <= ratio <= 1 and side % round(1 / ratio) == 0
        self.require(fits, "pixel_shuffle_ratio", f"must shrink the {side} patches of a tile's side by a whole factor")


class Llama4Config(MultimodalConfig, frozen=True):
    text_config: Llama4TextConfig = Llama4TextConfig()
    vision_config: Llama4VisionConfig | None = None
