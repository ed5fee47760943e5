"""Pixtral's tower, and the models that have it: Mistral 3 and LightOnOCR."""

from typing import Literal

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.mistral import Ministral3Config, MistralConfig
from whimbrel.checkpoints.configs.qwen import Qwen3Config
from whimbrel.checkpoints.configs.rope import WithRope
from whimbrel.checkpoints.configs.section import Activation, Count, Depth


class PixtralConfig(WithRope, frozen=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    num_hidden_layers: Depth = 24
    num_attention_heads: Count = 16
    num_channels: Count = 3
    patch_size: Count = 16
    hidden_act: Activation = "gelu"

    def check(self) -> None:
        rule = f"must split the width of {self.hidden_size} into heads of a multiple of 4"
        self.require(self.hidden_size % (4 * self.num_attention_heads) == 0, "num_attention_heads", rule)


class WithPixtralConfig(MultimodalConfig, frozen=True):
    vision_config: PixtralConfig | None = None
    tie_word_embeddings: bool = True
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = False
    spatial_merge_size: Count = 2
    vision_feature_layer: Literal[-1] = -1


class Mistral3TextConfig(MistralConfig, frozen=True):
    model_type: Literal["mistral", "ministral"] = "mistral"


class Mistral3Config(WithPixtralConfig, frozen=True):
    text_config: Mistral3TextConfig = Mistral3TextConfig()


class Ministral3WithVisionConfig(WithPixtralConfig, frozen=True):
    text_config: Ministral3Config = Ministral3Config()


class LightOnOcrTextConfig(Qwen3Config, frozen=True):
    model_type: Literal["qwen3"] = "qwen3"


class LightOnOcrConfig(WithPixtralConfig, frozen=True):
    text_config: LightOnOcrTextConfig = LightOnOcrTextConfig()
