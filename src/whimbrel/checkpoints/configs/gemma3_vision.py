"""Gemma 3 with its tower."""

import math

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.gemma import Gemma3TextConfig
from whimbrel.checkpoints.configs.section import Count
from whimbrel.checkpoints.configs.siglip import SiglipConfig


class Gemma3Config(MultimodalConfig, frozen=True):
    text_config: Gemma3TextConfig = Gemma3TextConfig()
    vision_config: SiglipConfig | None = None
    tie_word_embeddings: bool = True
    mm_tokens_per_image: Count = 256

    def check(self) -> None:
        if vision := self.vision_config:
            patches, tokens = vision.image_size // vision.patch_size, math.isqrt(self.mm_tokens_per_image)
            fits = tokens**2 == self.mm_tokens_per_image and patches % tokens == 0
            self.require(fits, "mm_tokens_per_image", f"must be a square whose side divides {patches} patches")
