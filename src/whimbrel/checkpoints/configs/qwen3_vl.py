"""Qwen3-VL, dense and with experts, and the tower that Qwen3.5 has from it."""

import math

from whimbrel.checkpoints.configs.qwen import Qwen3Config, Qwen3MoeConfig
from whimbrel.checkpoints.configs.qwen2_vl import Qwen2VLVisionConfig, QwenVLConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import Activation, Count, Depth, Index, Values


class InterleavedRopeConfig(RopeConfig, frozen=True):
    mrope_section: tuple[Count, ...] = (24, 20, 20)

    def check(self) -> None:
        super().check()
        self.require(len(self.mrope_section) == 3, "mrope_section", "must have 3 numbers")


class Qwen3VLTextConfig(Qwen3Config, frozen=True):
    max_position_embeddings: Count = 128000
    rope_parameters: InterleavedRopeConfig = InterleavedRopeConfig(rope_theta=5e5)


class Qwen3VLMoeTextConfig(Qwen3MoeConfig, frozen=True):
    intermediate_size: Count = 5632
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 16
    max_position_embeddings: Count = 128000
    rope_parameters: InterleavedRopeConfig = InterleavedRopeConfig(rope_theta=5e5)
    moe_intermediate_size: Count = 1408
    num_experts: Count = 60
    num_experts_per_tok: Count = 4
    tie_word_embeddings: bool = True

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(values) | {"norm_topk_prob": True}  # transformers does not ask


class Qwen3VLVisionConfig(Qwen2VLVisionConfig, frozen=True):
    depth: Depth = 27
    hidden_size: Count = 1152
    hidden_act: Activation = "gelu_tanh"
    intermediate_size: Count = 4304
    patch_size: Count = 16
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[Index, ...] = (8, 16, 24)

    @property
    def width(self) -> int:
        return self.hidden_size

    def check(self) -> None:
        super().check()
        count, blocks = self.num_position_embeddings, list(self.deepstack_visual_indexes)
        self.require(math.isqrt(count) ** 2 == count, "num_position_embeddings", "must be a square number")
        are_in_order = blocks == sorted(set(blocks)) and all(block < self.depth for block in blocks)
        self.require(are_in_order, "deepstack_visual_indexes", f"must ascend, and stay below {self.depth}")


class Qwen35VisionConfig(Qwen3VLVisionConfig, frozen=True):
    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(values) | {"deepstack_visual_indexes": []}


class WithQwen3VisionConfig(QwenVLConfig, frozen=True):
    vision_config: Qwen3VLVisionConfig | None = None

    def check(self) -> None:
        if vision := self.vision_config:
            count = self.text_config.num_hidden_layers
            rule = f"must have fewer entries than the decoder's {count} layers"
            vision.require(len(vision.deepstack_visual_indexes) < count, "deepstack_visual_indexes", rule)


class Qwen3VLConfig(WithQwen3VisionConfig, frozen=True):
    text_config: Qwen3VLTextConfig = Qwen3VLTextConfig()


class Qwen3VLMoeConfig(WithQwen3VisionConfig, frozen=True):
    text_config: Qwen3VLMoeTextConfig = Qwen3VLMoeTextConfig()

    @property
    def is_tied(self) -> bool:
        """The decoder's own key is true by default, and no published model means it."""
        return self.tie_word_embeddings
