"""Qwen3-VL, and Qwen3.5 with its tower: that of Qwen2-VL, with learned positions.

In Qwen3-VL some of the tower's inner layers also feed the decoder's first layers (DeepStack).
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from whimbrel.checkpoints.configs.qwen3_vl import Qwen3VLVisionConfig, WithQwen3VisionConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.families.qwen import Qwen3, Qwen3Moe
from whimbrel.models.families.qwen2_vl import Qwen2Vision, find_tower
from whimbrel.models.families.qwen3_5 import Qwen35
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer
from whimbrel.models.layers.encoder import Step
from whimbrel.models.layers.mrope import interleaved
from whimbrel.models.layers.position_grid import PositionGrid
from whimbrel.models.layers.rope import Rope, Rotation
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Activation, Tensor


class Qwen3Vision(Qwen2Vision):
    config: Qwen3VLVisionConfig
    has_patch_bias = True

    def __init__(self, builder: LayerBuilder, config: Qwen3VLVisionConfig, out_width: int) -> None:
        super().__init__(builder, config, out_width)
        side = math.isqrt(config.num_position_embeddings)
        self.pos_embed = PositionGrid(builder, "pos_embed", side, self.width, align_corners=True)
        self.deepstack_mergers = {
            block: self._merger(builder / "deepstack_merger_list" / i, self.merged_width, out_width)
            for i, block in enumerate(config.deepstack_visual_indexes)
        }

    def make_mlp(self, builder: LayerBuilder) -> Step:
        return _mlp(builder, self.width, self.config.intermediate_size, self.width, self.config.hidden_act)

    def make_merger(self, builder: LayerBuilder, out_width: int) -> Step:
        return self._merger(builder, self.width, out_width)

    def embed(self, patches: Tensor, places: np.ndarray) -> Tensor:
        return self.patch_embed(patches) + self.pos_embed(places)

    def _merger(self, builder: LayerBuilder, norm_width: int, out_width: int) -> Step:
        """The last one norms each patch, and the others each token."""
        norm, reshape = self.make_norm(builder, "norm", norm_width), self.ops.reshape
        mlp = _mlp(builder, self.merged_width, self.merged_width, out_width, "gelu")
        return lambda hidden: mlp(reshape(norm(reshape(hidden, norm_width)), self.merged_width))


def _mlp(builder: LayerBuilder, width: int, inner_width: int, out_width: int, activation: Activation) -> Step:
    linear_fc1 = builder.linear("linear_fc1", width, inner_width, bias=True, activation=activation)
    linear_fc2 = builder.linear("linear_fc2", inner_width, out_width, bias=True)
    return lambda hidden: linear_fc2(linear_fc1(hidden))


class WithQwen3Vision(Llama[Any]):
    """A family derives from this and then from its decoder."""

    num_position_axes = 3  # time, row, column

    def __init__(self, builder: LayerBuilder, config: WithQwen3VisionConfig) -> None:
        super().__init__(builder, config.text_config, tied=config.is_tied)
        if config.vision_config:
            self.visual = Qwen3Vision(find_tower(builder), config.vision_config, self.hidden_size)

    def make_rope(self, config: Any) -> Rope:
        return interleaved(super().make_rope(config), config.rope_parameters.mrope_section)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        return self.visual.encode_frames(tensors["frames"], tensors["levels"])


class DeepStackLayer(DecoderLayer):
    """Before it, the tokens of pictures are given one more of the tower's outputs."""

    model: "Qwen3VL"
    level: int

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        ops, targets = self.model.ops, batch.media_targets
        enriched = ops.take_rows(hidden, targets) + self.model.media_level(batch, self.level)
        return super().attend(ops.put_rows(hidden, targets, enriched), rotate, batch)


class Qwen3VL(WithQwen3Vision, Qwen3[Any]):
    """A tower's row has `num_levels` parts, and the layer of each number takes one. The first replaces embeddings."""

    def __init__(self, builder: LayerBuilder, config: WithQwen3VisionConfig) -> None:
        vision = config.vision_config
        self.num_levels = 1 + len(vision.deepstack_visual_indexes if vision else ())
        super().__init__(builder, config)

    @property
    def media_width(self) -> int:
        return self.num_levels * self.hidden_size

    def make_layer(self, builder: LayerBuilder, config: Any, index: int) -> DecoderLayer:
        if not 0 < index < self.num_levels:
            return super().make_layer(builder, config, index)
        attention = self.make_attention(builder / "self_attn", config, index)
        layer = DeepStackLayer(builder, config, attention, self.make_mlp(builder / "mlp", config, index))
        layer.model, layer.level = self, index
        return layer

    def media_level(self, batch: Batch, level: int) -> Tensor:
        return self.ops.split(batch.media_rows, [self.hidden_size] * self.num_levels)[level]

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(replace(batch, media_rows=self.media_level(batch, 0)))


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    pass


class Qwen35VL(WithQwen3Vision, Qwen35):
    pass
