"""Idefics3, SmolVLM and SmolVLM2: SigLIP tiles, shrunk by pixel shuffle, read by a Llama."""

import numpy as np

from whimbrel.checkpoints.configs.idefics3 import Idefics3Config
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.llama import Llama
from whimbrel.models.families.siglip import Siglip
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.pixels import leveled, pixel_shuffle
from whimbrel.models.model import Encoding


class Idefics3(Llama):
    def __init__(self, builder: LayerBuilder, config: Idefics3Config) -> None:
        super().__init__(builder, config.text_config, "model.text_model", tied=config.tie_word_embeddings)
        tower = (builder / "model").for_tower()
        self.scale_factor = config.scale_factor
        self.vision_model = Siglip(tower / "vision_model", config.vision_config)
        shuffled_width = config.vision_config.hidden_size * self.scale_factor**2
        self.connector = tower.linear("connector.modality_projection.proj", shuffled_width, self.hidden_size)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        rows = []
        for tile in tensors["tiles"]:
            patches = yield from self.vision_model.encode(leveled(tile, tensors["levels"]))
            squares = pixel_shuffle(tile.shape[1] // self.vision_model.patch_size, self.scale_factor)
            rows.append(self.ops.download(self.connector(self.ops.take_rows(patches, self.ops.upload(squares)))))
        return np.concatenate(rows)
