"""Pixtral's tower, for pictures of any shape. A Mistral reads it in Mistral 3, and a Qwen3 in LightOnOCR."""

from collections.abc import Generator
from typing import Any

import numpy as np

from whimbrel.checkpoints.configs.pixtral import PixtralConfig, WithPixtralConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.llama import Llama
from whimbrel.models.families.mistral import Mistral
from whimbrel.models.families.qwen import Qwen3
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import GatedMLP
from whimbrel.models.layers.encoder import EncoderLayer, convolution, seeing_all
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import leveled, patchify
from whimbrel.models.layers.rope import Rope, plain_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor

_EPS = 1e-5


class Pixtral:
    def __init__(self, builder: LayerBuilder, config: PixtralConfig) -> None:
        self.ops, self.patch_size, width = builder.ops, config.patch_size, config.hidden_size
        self.head_dim = width // config.num_attention_heads
        kernel = (config.num_channels, self.patch_size, self.patch_size)
        self.patch_conv = convolution(builder / "patch_conv", width, *kernel, bias=False)
        self.ln_pre = builder.rms_norm("ln_pre", width, _EPS)
        # In each half of a head, the even frequencies come first and turn with the row, and the odd with the column.
        frequencies = plain_frequencies(config.rope_parameters.rope_theta, self.head_dim).reshape(-1, 2).T.ravel()
        by_axis = np.eye(2).repeat(self.head_dim // 4, axis=1) * frequencies
        self.rope = Rope(self.ops, np.tile(by_axis, 2), self.head_dim // 2)
        self.layers = [
            self.ops.record(self._layer(builder / "transformer.layers" / i, config))
            for i in range(config.num_hidden_layers)
        ]

    def _layer(self, builder: LayerBuilder, config: PixtralConfig) -> EncoderLayer:
        width = config.hidden_size
        return EncoderLayer(
            self.ops,
            self.head_dim,
            norm1=builder.rms_norm("attention_norm", width, _EPS),
            qkv_proj=(builder / "attention").fused_linear(width, q_proj=width, k_proj=width, v_proj=width),
            out_proj=builder.linear("attention.o_proj", width, width),
            norm2=builder.rms_norm("ffn_norm", width, _EPS),
            mlp=GatedMLP(builder / "feed_forward", width, config.intermediate_size, config.hidden_act),
            rope=self.rope,
        )

    def encode(self, pixels: np.ndarray) -> Generator[int, None, Tensor]:
        """From [channels, height, width] to one row a patch, in reading order."""
        upload, patches = self.ops.upload, patchify(pixels, self.patch_size)
        places = np.indices(patches.shape[:2], np.int32).reshape(2, -1).T.copy()
        count = len(places)
        positions, ranges = upload(places), upload(seeing_all(count, count))
        hidden = self.ln_pre(self.patch_conv(upload(patches.reshape(count, -1))))
        for layer in self.layers:
            hidden = layer(hidden, ranges, positions)
            yield count
        return hidden


class Projector:
    def __init__(self, builder: LayerBuilder, config: WithPixtralConfig, width: int) -> None:
        text, has_bias = config.text_config, config.multimodal_projector_bias
        self.ops, self.merge_size = builder.ops, config.spatial_merge_size
        self.norm = builder.rms_norm("norm", width, text.rms_norm_eps)
        self.merging_layer = builder.linear("patch_merger.merging_layer", width * self.merge_size**2, width)
        self.linear_1 = builder.linear("linear_1", width, text.hidden_size, has_bias, config.projector_hidden_act)
        self.linear_2 = builder.linear("linear_2", text.hidden_size, text.hidden_size, has_bias)

    def __call__(self, patches: Tensor, num_patch_rows: int) -> Tensor:
        """A token is a square of patches, channel by channel. A last row or column that fills no square is left out."""
        normed = self.ops.download(self.norm(patches))
        planes = normed.T.reshape(normed.shape[1], num_patch_rows, -1)
        squares = patchify(planes, self.merge_size)
        tokens = self.ops.upload(np.ascontiguousarray(squares.reshape(-1, squares.shape[2])))
        return self.linear_2(self.linear_1(self.merging_layer(tokens)))


class WithPixtral(Llama[Any]):
    """A family derives from this and then from its decoder."""

    def __init__(self, builder: LayerBuilder, config: WithPixtralConfig) -> None:
        super().__init__(builder, config.text_config, tied=config.is_tied)
        if vision := config.vision_config:
            tower = builder.for_tower()
            names = "vision_tower", "vision_encoder", "vision_tower.vision_model"  # the last is mlx's
            self.vision_tower = Pixtral(find_module(tower, "ln_pre.weight", *names), vision)
            projector = find_module(tower, "norm.weight", "multi_modal_projector", "vision_projection")
            self.projector = Projector(projector, config, vision.hidden_size)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        pixels = leveled(tensors["pixels"], tensors["levels"])
        patches = yield from self.vision_tower.encode(pixels)
        return self.ops.download(self.projector(patches, pixels.shape[1] // self.vision_tower.patch_size))


class Mistral3(WithPixtral, Mistral[Any]):
    pass


class LightOnOcr(WithPixtral, Qwen3[Any]):
    pass
