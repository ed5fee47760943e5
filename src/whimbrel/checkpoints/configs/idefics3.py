"""Idefics3, SmolVLM and SmolVLM2."""

from typing import Literal

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.section import Count
from whimbrel.checkpoints.configs.siglip import SiglipConfig


class Idefics3TextConfig(LlamaConfig, frozen=True):
    model_type: Literal["llama"] = "llama"


class Idefics3VisionConfig(SiglipConfig, frozen=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: Count = 32


class Idefics3Config(MultimodalConfig, frozen=True):
    text_config: Idefics3TextConfig = Idefics3TextConfig()
    vision_config: Idefics3VisionConfig | None = None
    scale_factor: Count = 2

    def check(self) -> None:
        if vision := self.vision_config:
            side = vision.image_size // vision.patch_size
            self.require(side % self.scale_factor == 0, "scale_factor", f"must divide a tile's side of {side} patches")
