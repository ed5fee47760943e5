"""Gemma 3 with its tower: SigLIP on a square, pooled to a few tokens that see each other in every layer."""

import math
from functools import reduce
from operator import add

import numpy as np

from whimbrel.checkpoints.configs.gemma3_vision import Gemma3Config
from whimbrel.checkpoints.configs.siglip import SiglipConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.gemma import Gemma3
from whimbrel.models.families.siglip import Siglip, find_siglip
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import leveled, pixel_shuffle
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor


class SquareSiglip(Siglip):
    def _buckets(self, count: int) -> np.ndarray:
        """Every picture has the learned size."""
        return np.arange(count)


class Projector:
    def __init__(self, builder: LayerBuilder, vision: SiglipConfig, num_tokens: int, out_width: int) -> None:
        self.ops, self.width = builder.ops, vision.hidden_size
        side = vision.image_size // vision.patch_size
        self.pool_size = side // math.isqrt(num_tokens)
        self.squares = self.ops.upload(pixel_shuffle(side, self.pool_size))
        self.norm = builder.rms_norm("mm_soft_emb_norm", self.width, vision.layer_norm_eps, offset=1.0)
        inputs_first = builder.matrix("mm_input_projection_weight", self.width, out_width)
        self.projection = builder.linear_of(inputs_first.transposed())

    def __call__(self, patches: Tensor) -> Tensor:
        count = self.pool_size**2
        parts = self.ops.split(self.ops.take_rows(patches, self.squares), [self.width] * count)
        return self.projection(self.norm(reduce(add, (each * (1 / count) for each in parts))))


class Gemma3WithVision(Gemma3):
    def __init__(self, builder: LayerBuilder, config: Gemma3Config) -> None:
        vision = config.vision_config
        self.max_span_tokens = config.mm_tokens_per_image if vision else 0
        super().__init__(builder, config.text_config, "language_model.model", tied=config.is_tied)
        if vision:
            tower = builder.for_tower()
            self.vision_tower = SquareSiglip(find_siglip(tower), vision)
            projector = find_module(tower, "mm_soft_emb_norm.weight", "multi_modal_projector")
            self.projector = Projector(projector, vision, config.mm_tokens_per_image, self.hidden_size)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        rows = []
        for view in tensors["views"]:
            patches = yield from self.vision_tower.encode(leveled(view, tensors["levels"]))
            rows.append(self.ops.download(self.projector(patches)))
        return np.concatenate(rows)
