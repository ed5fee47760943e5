"""LFM2-VL: SigLIP 2 for pictures of any shape, shrunk by pixel shuffle, read by an LFM2."""

import math
from collections.abc import Generator

import numpy as np

from whimbrel.checkpoints.configs.lfm2_vl import Lfm2VLConfig, Siglip2Config
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.lfm2 import Lfm2
from whimbrel.models.families.siglip import find_siglip, siglip_layers
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import Step, seeing_all
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import leveled, patchify, pixel_shuffle
from whimbrel.models.layers.position_grid import PositionGrid
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor


class Siglip2:
    def __init__(self, builder: LayerBuilder, config: Siglip2Config) -> None:
        self.ops, self.patch_size, width = builder.ops, config.patch_size, config.hidden_size
        embeddings, patch_width = builder / "embeddings", config.num_channels * self.patch_size**2
        self.patch_embedding = embeddings.unquantized().linear("patch_embedding", patch_width, width, bias=True)
        side = math.isqrt(config.num_patches)
        self.position_embedding = PositionGrid(embeddings, "position_embedding", side, width, align_corners=False)
        self.layers = siglip_layers(builder, config)
        self.post_layernorm = builder.layer_norm("post_layernorm", width, config.layer_norm_eps)

    def encode(self, pixels: np.ndarray) -> Generator[int, None, Tensor]:
        """From [channels, height, width] to one row a patch, in reading order."""
        grid = patchify(pixels, self.patch_size)
        places = np.indices(grid.shape[:2]).reshape(2, -1).T
        count = len(places)
        channels_last = grid.reshape(count, len(pixels), -1).swapaxes(1, 2).reshape(count, -1)
        hidden = self.patch_embedding(self.ops.upload(channels_last)) + self.position_embedding(places)
        ranges = self.ops.upload(seeing_all(count, count))
        for layer in self.layers:
            hidden = layer(hidden, ranges)
            yield count
        return self.post_layernorm(hidden)


def _projector(builder: LayerBuilder, config: Lfm2VLConfig, width: int) -> Step:
    inner_width, has_bias = config.projector_hidden_size, config.projector_bias
    layer_norm = builder.layer_norm("layer_norm", width, 1e-5) if config.projector_use_layernorm else None
    linear_1 = builder.linear("linear_1", width, inner_width, has_bias, config.projector_hidden_act)
    linear_2 = builder.linear("linear_2", inner_width, config.text_config.hidden_size, has_bias)
    return lambda tokens: linear_2(linear_1(layer_norm(tokens) if layer_norm else tokens))


class Lfm2VL(Lfm2):
    def __init__(self, builder: LayerBuilder, config: Lfm2VLConfig) -> None:
        super().__init__(builder, config.text_config, "model.language_model", tied=config.is_tied)
        self.downsample_factor = config.downsample_factor
        if vision := config.vision_config:
            tower = builder.for_tower()
            self.vision_tower = Siglip2(find_siglip(tower), vision)
            projector = find_module(tower, "linear_1.weight", "multi_modal_projector")
            self.projector = _projector(projector, config, vision.hidden_size * self.downsample_factor**2)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        views, rows = list(tensors.get("tiles", ())), []
        if "whole" in tensors:
            views.append(tensors["whole"])
        for view in views:
            patches = yield from self.vision_tower.encode(leveled(view, tensors["levels"]))
            height, width = (length // self.vision_tower.patch_size for length in view.shape[1:])
            squares = self.ops.upload(pixel_shuffle(width, self.downsample_factor, height))
            rows.append(self.ops.download(self.projector(self.ops.take_rows(patches, squares))))
        return np.concatenate(rows)
