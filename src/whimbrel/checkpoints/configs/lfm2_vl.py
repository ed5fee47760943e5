"""LFM2-VL."""

import math
from typing import Literal

from whimbrel.checkpoints.configs.decoder import MultimodalConfig
from whimbrel.checkpoints.configs.lfm2 import Lfm2Config
from whimbrel.checkpoints.configs.section import Activation, Count, Values
from whimbrel.checkpoints.configs.siglip import SiglipConfig


class Lfm2VLTextConfig(Lfm2Config, frozen=True):
    model_type: Literal["lfm2"] = "lfm2"


class Siglip2Config(SiglipConfig, frozen=True):
    num_patches: Count = 256  # that have learned positions

    def check(self) -> None:
        super().check()
        self.require(math.isqrt(self.num_patches) ** 2 == self.num_patches, "num_patches", "must be a square number")


class Lfm2VLConfig(MultimodalConfig, frozen=True):
    text_config: Lfm2VLTextConfig = Lfm2VLTextConfig()
    vision_config: Siglip2Config | None = None
    tie_word_embeddings: bool = True
    downsample_factor: Count = 2
    projector_hidden_size: Count = 2560
    projector_hidden_act: Activation = "gelu"
    projector_bias: bool = True
    projector_use_layernorm: bool = True

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if "tie_embedding" in values:
            values = values | {"tie_word_embeddings": values["tie_embedding"]}
        return super().upgraded(values)
