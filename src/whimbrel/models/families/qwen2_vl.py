"""Qwen2-VL and Qwen2.5-VL: a vision transformer for pictures of any size, read by a Qwen2 with M-RoPE."""

from functools import partial

import numpy as np

from whimbrel.checkpoints.configs.qwen2_vl import (
    Qwen2VLConfig,
    Qwen2VLTextConfig,
    Qwen2VLVisionConfig,
    Qwen25VLVisionConfig,
)
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.qwen import Qwen2
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import MLP, EncoderLayer, Step, convolution
from whimbrel.models.layers.mrope import in_sections
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.pixels import leveled
from whimbrel.models.layers.rope import Rope, plain_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor

_EPS = 1e-6


class Qwen2Vision:
    """Patches see their whole frame. A frame here is `temporal_patch_size` frames of a clip, or one image repeated."""

    has_patch_bias = False

    def __init__(self, builder: LayerBuilder, config: Qwen2VLVisionConfig, out_width: int) -> None:
        self.ops, self.config, self.width = builder.ops, config, config.width
        self.patch_size, self.merge_size = config.patch_size, config.spatial_merge_size
        self.frames_per_step = config.temporal_patch_size
        self.head_dim = self.width // config.num_heads
        kernel = (config.in_channels, self.frames_per_step, self.patch_size, self.patch_size)
        self.patch_embed = convolution(builder / "patch_embed.proj", self.width, *kernel, bias=self.has_patch_bias)
        # Of each half of a head, the first half turns with the row and the second with the column.
        frequencies = plain_frequencies(config.rope_parameters.rope_theta, self.head_dim // 2)
        self.rope = Rope(self.ops, np.tile(np.kron(np.eye(2), frequencies), 2), self.head_dim // 2)
        self.blocks = [self.ops.record(self.make_block(builder / "blocks" / i)) for i in range(config.depth)]
        self.merged_width = self.width * self.merge_size**2
        self.merger = self.make_merger(builder / "merger", out_width)
        self.deepstack_mergers: dict[int, Step] = {}  # by the block whose output each takes

    def make_block(self, builder: LayerBuilder) -> EncoderLayer:
        qkv = builder.linear("attn.qkv", self.width, 3 * self.width, bias=True)
        return EncoderLayer(
            self.ops,
            self.head_dim,
            norm1=self.make_norm(builder, "norm1", self.width),
            qkv_proj=lambda hidden: self.ops.split(qkv(hidden), [self.width] * 3),
            out_proj=builder.linear("attn.proj", self.width, self.width, bias=True),
            norm2=self.make_norm(builder, "norm2", self.width),
            mlp=self.make_mlp(builder / "mlp"),
            rope=self.rope,
        )

    def make_norm(self, builder: LayerBuilder, name: str, width: int) -> Step:
        return builder.layer_norm(name, width, _EPS)

    def make_mlp(self, builder: LayerBuilder) -> Step:
        return MLP(builder, self.width, int(self.width * self.config.mlp_ratio), self.config.hidden_act)

    def make_merger(self, builder: LayerBuilder, out_width: int) -> Step:
        ln_q = self.make_norm(builder, "ln_q", self.width)
        fc1 = builder.linear("mlp.0", self.merged_width, self.merged_width, bias=True, activation="gelu")
        fc2 = builder.linear("mlp.2", self.merged_width, out_width, bias=True)
        return lambda hidden: fc2(fc1(self.ops.reshape(ln_q(hidden), self.merged_width)))

    def embed(self, patches: Tensor, places: np.ndarray) -> Tensor:
        """`places` has each patch's row and column."""
        return self.patch_embed(patches)

    def windows(self, rows: int, columns: int) -> np.ndarray:
        """For each token of a grid, in reading order, the number of its window."""
        return np.zeros(rows * columns, np.int32)

    def sees_everything(self, block: int) -> bool:
        return True

    def encode_frames(self, frames: np.ndarray, levels: np.ndarray) -> Encoding:
        count, rows = self.frames_per_step, []
        for start in range(0, len(frames), count):
            step = frames.take(range(start, start + count), axis=0, mode="clip")  # the last frame fills a short step
            rows.append((yield from self.encode(leveled(step, levels))))
        return np.concatenate(rows)

    def encode(self, pixels: np.ndarray) -> Encoding:
        """From [frames_per_step, channels, height, width] to one row a token, in reading order.

        A row has the merger's output, and beside it that of each of the `deepstack_mergers`.
        """
        ops, merge, size = self.ops, self.merge_size, self.patch_size
        rows, columns = (length // (merge * size) for length in pixels.shape[2:])
        # Patches go window by window, and token by token inside a window, so that both are ranges of rows.
        windows = self.windows(rows, columns)
        order = np.argsort(windows, kind="stable")
        grid = pixels.reshape(*pixels.shape[:2], rows, merge, size, columns, merge, size)
        patches = grid.transpose(2, 5, 3, 6, 1, 0, 4, 7)[order // columns, order % columns]
        places = np.indices((rows * merge, columns * merge), np.int32).reshape(2, rows, merge, columns, merge)
        places = places.transpose(1, 3, 2, 4, 0)[order // columns, order % columns].reshape(-1, 2)
        positions = ops.upload(places)
        window_of_patch = windows[order].repeat(merge**2)
        own_window, everything = (ops.upload(_runs(ids)) for ids in (window_of_patch, 0 * window_of_patch))
        hidden = self.embed(ops.upload(patches.reshape(len(window_of_patch), -1)), places)
        deepstack = []
        for index, block in enumerate(self.blocks):
            hidden = block(hidden, everything if self.sees_everything(index) else own_window, positions)
            if merger := self.deepstack_mergers.get(index):
                deepstack.append(merger(hidden))
            yield len(window_of_patch)
        return ops.download(ops.join([self.merger(hidden), *deepstack]))[np.argsort(order)]


class Qwen25Vision(Qwen2Vision):
    """In most blocks, patches see only their window."""

    config: Qwen25VLVisionConfig

    def make_norm(self, builder: LayerBuilder, name: str, width: int) -> Step:
        return builder.rms_norm(name, width, _EPS)

    def make_mlp(self, builder: LayerBuilder) -> Step:
        inner_width = self.config.intermediate_size
        gate_proj = builder.linear("gate_proj", self.width, inner_width, bias=True, activation=self.config.hidden_act)
        up_proj = builder.linear("up_proj", self.width, inner_width, bias=True)
        down_proj = builder.linear("down_proj", inner_width, self.width, bias=True)
        return lambda hidden: down_proj(gate_proj(hidden) * up_proj(hidden))

    def windows(self, rows: int, columns: int) -> np.ndarray:
        side = self.config.window_size // (self.merge_size * self.patch_size)
        return (np.arange(rows)[:, None] // side * columns + np.arange(columns) // side).ravel()

    def sees_everything(self, block: int) -> bool:
        return block in self.config.fullatt_block_indexes


class Qwen2VL(Qwen2[Qwen2VLTextConfig]):
    num_position_axes = 3  # time, row, column
    tower_class = Qwen2Vision

    def __init__(self, builder: LayerBuilder, config: Qwen2VLConfig) -> None:
        super().__init__(builder, config.text_config, tied=config.is_tied)
        if config.vision_config:
            self.visual = self.tower_class(find_tower(builder), config.vision_config, self.hidden_size)

    def make_rope(self, config: Qwen2VLTextConfig) -> Rope:
        return in_sections(super().make_rope(config), config.rope_parameters.mrope_section)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        return self.visual.encode_frames(tensors["frames"], tensors["levels"])


class Qwen25VL(Qwen2VL):
    tower_class = Qwen25Vision


def find_tower(builder: LayerBuilder) -> LayerBuilder:
    names = "visual", "vision_tower", "model.language_model.visual"
    return find_module(builder, "blocks.0.norm1.weight", *names).for_tower()


def _runs(ids: np.ndarray) -> np.ndarray:
    """For each of these ascending ids, the [first, end) of its equals."""
    find = partial(np.searchsorted, ids, ids)
    return np.stack([find(side="left"), find(side="right")], axis=1).astype(np.int32)
