"""The SigLIP vision transformer, in the form that takes pictures of any shape up to its own."""

from collections.abc import Generator

import numpy as np

from whimbrel.models.config import Config
from whimbrel.models.parts import Parts
from whimbrel.ops.interface import Tensor


class SiglipLayer:
    def __init__(self, parts: Parts, config: Config) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.ops, self.head_dim = parts.ops, width // config.num_attention_heads
        self.layer_norm1 = parts.layer_norm("layer_norm1", width, config.layer_norm_eps)
        self.qkv_proj = (parts / "self_attn").fused_linear(width, True, q_proj=width, k_proj=width, v_proj=width)
        self.out_proj = parts.linear("self_attn.out_proj", width, width, bias=True)
        self.layer_norm2 = parts.layer_norm("layer_norm2", width, config.layer_norm_eps)
        self.fc1 = parts.linear("mlp.fc1", width, inner_width, bias=True, activation=config.activation())
        self.fc2 = parts.linear("mlp.fc2", inner_width, width, bias=True)

    def __call__(self, hidden: Tensor, ranges: Tensor) -> Tensor:
        queries, keys, values = self.qkv_proj(self.layer_norm1(hidden))
        mixed = self.ops.attention(queries, keys, values, ranges, self.head_dim, self.head_dim**-0.5)
        hidden = hidden + self.out_proj(mixed)
        return hidden + self.fc2(self.fc1(self.layer_norm2(hidden)))


class Siglip:
    def __init__(self, parts: Parts, config: Config) -> None:
        width, self.patch_size = config.hidden_size, config.patch_size
        self.ops, self.side = parts.ops, config.image_size // self.patch_size
        embeddings = (parts / "embeddings").unquantized()
        kernel = embeddings.matrix(
            "patch_embedding.weight", width, config.num_channels, self.patch_size, self.patch_size
        )
        self.patch_embedding = embeddings.linear_of(kernel, embeddings.array("patch_embedding.bias", width))
        self.position_embedding = embeddings.embedding("position_embedding", self.side**2, width)
        self.layers = [
            self.ops.record(SiglipLayer(parts / "encoder.layers" / i, config)) for i in range(config.num_hidden_layers)
        ]
        self.post_layernorm = parts.layer_norm("post_layernorm", width, config.layer_norm_eps)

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
        ranges = upload(np.tile(np.array([0, height * width], np.int32), (ids.size, 1)))
        for layer in self.layers:
            hidden = layer(hidden, ranges)
            yield ids.size
        return self.ops.take_rows(self.post_layernorm(hidden), upload(np.argsort(order).astype(np.int32)[:, None]))

    def _buckets(self, count: int) -> np.ndarray:
        """Spread `count` patches over the learned positions, with the float32 rounding that the model was used with."""
        bounds = (np.arange(1, self.side) * (1 / self.side)).astype(np.float32)
        return np.searchsorted(bounds, np.arange(count, dtype=np.float32) * np.float32(1 / count), side="right")


def patchify(pixels: np.ndarray, patch_size: int) -> np.ndarray:
    """[channels, height, width] to [patch rows, patch columns, channels * patch_size * patch_size]."""
    channels, rows, columns = len(pixels), pixels.shape[1] // patch_size, pixels.shape[2] // patch_size
    grid = pixels[:, : rows * patch_size, : columns * patch_size].reshape(
        channels, rows, patch_size, columns, patch_size
    )
    return grid.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)
