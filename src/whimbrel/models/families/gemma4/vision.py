"""Gemma 4's two ways to see: a vision transformer, and the unified model's bare projection of pixels."""

from collections.abc import Iterator

import numpy as np

from whimbrel.checkpoints.configs.gemma4 import Gemma4UnifiedVisionConfig, Gemma4VisionConfig
from whimbrel.core.request import MediaTensors
from whimbrel.models.families.gemma4.blocks import ClippedLinear, MediaEmbedder, sum_of_runs
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import seeing_all
from whimbrel.models.layers.rope import Rope, Rotation, plain_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Ops, Tensor

_LAYER_NORM_EPS = 1e-5  # torch's default; the config has no say


class PositionTable:
    """A patch's embedding is that of its column plus that of its row."""

    def __init__(self, ops: Ops, table: np.ndarray) -> None:  # [2, positions, width]
        self.ops, self.axes = ops, [ops.upload(axis) for axis in table]

    def __call__(self, positions: np.ndarray) -> Tensor:
        x, y = (self.ops.take_rows(axis, self.ops.upload(positions[:, [i]])) for i, axis in enumerate(self.axes))
        return x + y


class VisionLayer:
    def __init__(self, builder: LayerBuilder, config: Gemma4VisionConfig) -> None:
        width, inner_width, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.ops, self.head_dim, self.activation = builder.ops, config.head_dim, config.hidden_activation
        q_width, kv_width = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim

        def linear(name: str, num_inputs: int, num_outputs: int) -> ClippedLinear:
            return ClippedLinear(builder / name, num_inputs, num_outputs, config.use_clipped_linears)

        self.input_layernorm = builder.rms_norm("input_layernorm", width, eps)
        self.q_proj = linear("self_attn.q_proj", width, q_width)
        self.k_proj = linear("self_attn.k_proj", width, kv_width)
        self.v_proj = linear("self_attn.v_proj", width, kv_width)
        self.o_proj = linear("self_attn.o_proj", q_width, width)
        self.q_norm = builder.rms_norm("self_attn.q_norm", self.head_dim, eps)
        self.k_norm = builder.rms_norm("self_attn.k_norm", self.head_dim, eps)
        self.v_norm = builder.weightless_norm(self.head_dim, eps)
        self.post_attention_layernorm = builder.rms_norm("post_attention_layernorm", width, eps)
        self.pre_feedforward_layernorm = builder.rms_norm("pre_feedforward_layernorm", width, eps)
        self.gate_proj = linear("mlp.gate_proj", width, inner_width)
        self.up_proj = linear("mlp.up_proj", width, inner_width)
        self.down_proj = linear("mlp.down_proj", inner_width, width)
        self.post_feedforward_layernorm = builder.rms_norm("post_feedforward_layernorm", width, eps)

    def __call__(self, hidden: Tensor, angles: Tensor, ranges: Tensor) -> Tensor:
        rotate, x = Rotation(self.ops, angles, self.head_dim // 4), self.input_layernorm(hidden)
        queries, keys = rotate(self.q_norm(self.q_proj(x))), rotate(self.k_norm(self.k_proj(x)))
        mixed = self.ops.attention(queries, keys, self.v_norm(self.v_proj(x)), ranges, self.head_dim, 1.0)
        hidden = hidden + self.post_attention_layernorm(self.o_proj(mixed))
        x = self.pre_feedforward_layernorm(hidden)
        x = self.down_proj(self.ops.activate(self.gate_proj(x), self.activation) * self.up_proj(x))
        return hidden + self.post_feedforward_layernorm(x)


class VisionTower:
    """Takes a picture at its own aspect ratio, and averages each square of patches into one token."""

    def __init__(self, builder: LayerBuilder, config: Gemma4VisionConfig, text_width: int) -> None:
        tower, self.ops = builder / "vision_tower", builder.ops
        self.width, self.pool_side = config.hidden_size, config.pooling_kernel_size
        embedder = (tower / "patch_embedder").unquantized()
        self.input_proj = embedder.linear("input_proj", 3 * config.patch_size**2, self.width)
        table = embedder.array("position_embedding_table", 2, config.position_embedding_size, self.width)
        self.position_table = PositionTable(self.ops, table)
        # The first half of a head turns with x, and the second with y.
        frequencies = np.tile(plain_frequencies(config.rope_parameters.rope_theta, config.head_dim // 2), 2)
        self.rope = Rope(self.ops, np.kron(np.eye(2), frequencies), config.head_dim // 4)
        self.layers = [
            self.ops.record(VisionLayer(tower / "encoder.layers" / i, config)) for i in range(config.num_hidden_layers)
        ]
        self.standard = None
        if config.standardize:
            self.standard = (
                self.ops.upload(-tower.array("std_bias", self.width)[None]),
                tower.row("std_scale", self.width),
            )
        self.embed_vision = MediaEmbedder(builder / "embed_vision", self.width, text_width, config.rms_norm_eps)

    def __call__(self, tensors: MediaTensors) -> Encoding:
        positions, upload = tensors["positions"], self.ops.upload
        angles = self.rope(upload(positions)).table
        ranges = upload(seeing_all(len(positions), len(positions)))
        rows = []
        for pixels in _frames(tensors):
            hidden = self.input_proj(upload(2 * pixels - 1)) + self.position_table(positions)
            for layer in self.layers:
                hidden = layer(hidden, angles, ranges)
                yield len(positions)
            rows.append(self.ops.download(self.embed_vision(self._pool(hidden, positions))))
        return np.concatenate(rows)

    def _pool(self, hidden: Tensor, positions: np.ndarray) -> Tensor:
        area = self.pool_side**2
        squares = np.lexsort((positions // self.pool_side).T).astype(np.int32).reshape(-1, area)
        sums = sum_of_runs(self.ops, self.ops.take_rows(hidden, self.ops.upload(squares)), area, self.width)
        pooled = sums * (self.width**0.5 / area)
        return (pooled + self.standard[0]) * self.standard[1] if self.standard else pooled


class PixelEmbedder:
    """The unified model has no encoder: one large patch becomes one token, and the decoder does the seeing."""

    def __init__(self, builder: LayerBuilder, config: Gemma4UnifiedVisionConfig, text_width: int) -> None:
        own, projection = builder / "vision_embedder", builder / "embed_vision"
        if projection.has("patch_dense.weight"):  # saved under transformers' module names
            own, projection = projection, projection / "multimodal_embedder"
        width, patch_width = config.mm_embed_dim, 3 * (config.patch_size * config.pooling_kernel_size) ** 2
        self.ops = builder.ops
        self.patch_ln1 = own.layer_norm("patch_ln1", patch_width, _LAYER_NORM_EPS)
        self.patch_dense = own.unquantized().linear("patch_dense", patch_width, width, bias=True)
        self.patch_ln2 = own.layer_norm("patch_ln2", width, _LAYER_NORM_EPS)
        self.pos_embedding = PositionTable(
            self.ops, own.array("pos_embedding", config.mm_posemb_size, 2, width).swapaxes(0, 1)
        )
        self.pos_norm = own.layer_norm("pos_norm", width, _LAYER_NORM_EPS)
        self.embed_vision = MediaEmbedder(projection, width, text_width, config.rms_norm_eps)

    def __call__(self, tensors: MediaTensors) -> Encoding:
        rows = []
        for pixels in _frames(tensors):
            hidden = self.patch_ln2(self.patch_dense(self.patch_ln1(self.ops.upload(pixels))))
            hidden = self.pos_norm(hidden + self.pos_embedding(tensors["positions"]))
            rows.append(self.ops.download(self.embed_vision(hidden)))
            yield len(pixels)
        return np.concatenate(rows)


def _frames(tensors: MediaTensors) -> Iterator[np.ndarray]:
    """Each frame's pixels as floats, [patches, pixels of a patch * 3]."""
    for patches in tensors["patches"]:
        yield tensors["levels"][np.arange(3), patches.reshape(-1, 3)].reshape(patches.shape)
