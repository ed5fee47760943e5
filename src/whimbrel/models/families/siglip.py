"""The SigLIP vision transformer, in the form that takes pictures of any shape up to its own."""

from collections.abc import Callable, Generator

import numpy as np

from whimbrel.checkpoints.configs.siglip import SiglipConfig
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import MLP, EncoderLayer, convolution, seeing_all
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import patchify
from whimbrel.ops.interface import Tensor


def siglip_layer(builder: LayerBuilder, config: SiglipConfig) -> EncoderLayer:
    width, eps = config.hidden_size, config.layer_norm_eps
    return EncoderLayer(
        builder.ops,
        head_dim=width // config.num_attention_heads,
        norm1=builder.layer_norm("layer_norm1", width, eps),
        qkv_proj=(builder / "self_attn").fused_linear(width, True, q_proj=width, k_proj=width, v_proj=width),
        out_proj=builder.linear("self_attn.out_proj", width, width, bias=True),
        norm2=builder.layer_norm("layer_norm2", width, eps),
        mlp=MLP(builder / "mlp", width, config.intermediate_size, config.hidden_act),
    )


def siglip_layers(builder: LayerBuilder, config: SiglipConfig) -> list[Callable[..., Tensor]]:
    layers = (siglip_layer(builder / "encoder.layers" / i, config) for i in range(config.num_hidden_layers))
    return [builder.ops.record(layer) for layer in layers]


def find_siglip(builder: LayerBuilder) -> LayerBuilder:
    """transformers 4 saved it a level further down. Its pooling head, if it was saved too, has no use."""
    tower = find_module(builder, "post_layernorm.weight", "vision_tower.vision_model", "vision_tower")
    tower.weights.ignore(prefix=f"{tower.prefix}head.")
    return tower


class Siglip:
    def __init__(self, builder: LayerBuilder, config: SiglipConfig) -> None:
        width, self.patch_size = config.hidden_size, config.patch_size
        self.ops, self.side = builder.ops, config.image_size // self.patch_size
        embeddings, kernel = builder / "embeddings", (config.num_channels, self.patch_size, self.patch_size)
        self.patch_embedding = convolution(embeddings / "patch_embedding", width, *kernel, bias=True)
        self.position_embedding = embeddings.embedding("position_embedding", self.side**2, width)
        self.layers = siglip_layers(builder, config)
        self.post_layernorm = builder.layer_norm("post_layernorm", width, config.layer_norm_eps)

    def encode(self, pixels: np.ndarray, size: tuple[int, int] | None = None) -> Generator[int, None, Tensor]:
        """From [channels, height, width] to one row a patch, in reading order. Outside `size` lies padding."""
        patches = patchify(pixels, self.patch_size)
        height, width = (-(-length // self.patch_size) for length in size or pixels.shape[1:])
        ids = np.zeros(patches.shape[:2], np.int32)
        ids[:height, :width] = self._buckets(height)[:, None] * self.side + self._buckets(width)
        is_padding = np.ones(patches.shape[:2], bool)
        is_padding[:height, :width] = False
        # Padding is computed too, but nothing sees it; with the real patches first, they are one range.
        order = np.argsort(is_padding.ravel(), kind="stable").astype(np.int32)
        upload = self.ops.upload
        hidden = self.patch_embedding(upload(patches.reshape(ids.size, -1)[order]))
        hidden = hidden + self.position_embedding(upload(ids.reshape(-1, 1)[order]))
        ranges = upload(seeing_all(ids.size, height * width))
        for layer in self.layers:
            hidden = layer(hidden, ranges)
            yield ids.size
        return self.ops.take_rows(self.post_layernorm(hidden), upload(np.argsort(order).astype(np.int32)[:, None]))

    def _buckets(self, count: int) -> np.ndarray:
        """Spread `count` patches over the learned positions, with the float32 rounding that the model was used with."""
        bounds = (np.arange(1, self.side) * (1 / self.side)).astype(np.float32)
        return np.searchsorted(bounds, np.arange(count, dtype=np.float32) * np.float32(1 / count), side="right")
