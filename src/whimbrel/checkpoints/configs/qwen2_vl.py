"""Qwen2-VL and Qwen2.5-VL."""

from typing import Any

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.qwen import Qwen2Config
from whimbrel.checkpoints.configs.rope import RopeConfig, WithRope
from whimbrel.checkpoints.configs.section import Activation, Count, Depth, Index, NotNegative, Positive


class Qwen2VLTextConfig(Qwen2Config, frozen=True):
    vocab_size: Count = 152064
    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: Depth = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count = 8
    rms_norm_eps: NotNegative = 1e-5
    max_window_layers: Index = 80
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e6)
    eos_token_id: Any = 151645

    def check(self) -> None:
        super().check()
        rope, num_frequencies = self.rope_parameters, self.head_dim // 2
        rope.require(sum(rope.mrope_section) == num_frequencies, "mrope_section", f"must add up to {num_frequencies}")


class Qwen2VLVisionConfig(WithRope, frozen=True):
    depth: Depth = 32
    embed_dim: Count = 1280
    hidden_act: Activation = "quick_gelu"
    mlp_ratio: Positive = 4.0
    num_heads: Count = 16
    in_channels: Count = 3
    patch_size: Count = 14
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2

    @property
    def width(self) -> int:
        return self.embed_dim

    def check(self) -> None:
        rule = f"must split the width of {self.width} into heads of a multiple of 4"
        self.require(self.width % (4 * self.num_heads) == 0, "num_heads", rule)


class Qwen25VLVisionConfig(Qwen2VLVisionConfig, frozen=True):
    hidden_size: Count = 3584
    hidden_act: Activation = "silu"
    intermediate_size: Count = 3420
    tokens_per_second: Positive = 4
    window_size: Count = 112
    fullatt_block_indexes: tuple[Index, ...] = (7, 15, 23, 31)

    @property
    def width(self) -> int:
        return self.hidden_size

    def check(self) -> None:
        super().check()
        side = self.spatial_merge_size * self.patch_size
        self.require(self.window_size >= side, "window_size", f"is less than the {side} pixels of a token")


class QwenVLConfig(MultimodalConfig, frozen=True):
    """Any decoder under this tower or one of its successors."""

    vision_config: Qwen2VLVisionConfig | None = None


class Qwen2VLConfig(QwenVLConfig, frozen=True):
    text_config: Qwen2VLTextConfig = Qwen2VLTextConfig()


class Qwen25VLConfig(Qwen2VLConfig, frozen=True):
    vision_config: Qwen25VLVisionConfig | None = None
