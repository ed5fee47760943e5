"""Idefics3, SmolVLM and SmolVLM2: SigLIP tiles, shrunk by pixel shuffle, read by a Llama."""

import numpy as np

from whimbrel.checkpoints.configs.idefics3 import Idefics3Config
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.llama import Llama
from whimbrel.models.families.siglip import Siglip
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import leveled, pixel_shuffle
from whimbrel.models.model import Encoding


class Idefics3(Llama):
    def __init__(self, builder: LayerBuilder, config: Idefics3Config) -> None:
        super().__init__(builder, config.text_config, "model.text_model", tied=config.is_tied)
        self.scale_factor = config.scale_factor
        if vision := config.vision_config:
            tower, probe = builder.for_tower(), "post_layernorm.weight"
            self.vision_model = Siglip(find_module(tower, probe, "model.vision_model"), vision)
            connector = find_module(tower, "modality_projection.proj.weight", "model.connector")
            shuffled_width = vision.hidden_size * self.scale_factor**2
            self.connector = connector.linear("modality_projection.proj", shuffled_width, self.hidden_size)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        rows = []
        for tile in tensors["tiles"]:
            patches = yield from self.vision_model.encode(leveled(tile, tensors["levels"]))
            squares = pixel_shuffle(tile.shape[1] // self.vision_model.patch_size, self.scale_factor)
            rows.append(self.ops.download(self.connector(self.ops.take_rows(patches, self.ops.upload(squares)))))
        return np.concatenate(rows)
