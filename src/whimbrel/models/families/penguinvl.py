"""PenguinVL: a Qwen3 that reads the patches of a second, bidirectional Qwen3 with two-dimensional RoPE."""

from collections.abc import Generator

import numpy as np

from whimbrel.checkpoints.configs.penguinvl import PenguinEncoderConfig, PenguinVLConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.families.qwen import Qwen3
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import GatedMLP
from whimbrel.models.layers.encoder import convolution, seeing_all
from whimbrel.models.layers.pixels import leveled, patchify
from whimbrel.models.layers.rope import Rope, Rotation, rope_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor

# A picture may have 16,384 patches that all see each other, so even one layer is too long for one turn.
_ROWS_A_TURN = 1024


class VisionLayer:
    """In two halves, so that the queries can come in pieces once all keys and values are known."""

    def __init__(self, builder: LayerBuilder, config: PenguinEncoderConfig) -> None:
        width, inner_width, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.ops, self.head_dim = builder.ops, config.head_dim
        q_width, self.kv_width = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        attention, bias = builder / "self_attn", config.attention_bias
        self.input_layernorm = builder.rms_norm("input_layernorm", width, eps)
        self.q_proj = attention.linear("q_proj", width, q_width, bias)
        self.kv_proj = attention.fused_linear(width, bias, k_proj=self.kv_width, v_proj=self.kv_width)
        self.q_norm = attention.rms_norm("q_norm", self.head_dim, eps)
        self.k_norm = attention.rms_norm("k_norm", self.head_dim, eps)
        self.o_proj = attention.linear("o_proj", q_width, width, bias)
        self.post_attention_layernorm = builder.rms_norm("post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(builder / "mlp", width, inner_width, config.hidden_act)

    def keys_and_values(self, hidden: Tensor, angles: Tensor) -> Tensor:
        keys, values = self.kv_proj(self.input_layernorm(hidden))
        return self.ops.join([self._rotation(angles)(self.k_norm(keys)), values])

    def advance(self, hidden: Tensor, angles: Tensor, keys_and_values: Tensor, ranges: Tensor) -> Tensor:
        queries = self._rotation(angles)(self.q_norm(self.q_proj(self.input_layernorm(hidden))))
        keys, values = self.ops.split(keys_and_values, [self.kv_width] * 2)
        mixed = self.ops.attention(queries, keys, values, ranges, self.head_dim, self.head_dim**-0.5)
        hidden = hidden + self.o_proj(mixed)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def _rotation(self, angles: Tensor) -> Rotation:
        return Rotation(self.ops, angles, self.head_dim // 2)


class Encoder:
    def __init__(self, builder: LayerBuilder, config: PenguinEncoderConfig) -> None:
        self.ops, self.width, self.patch_size = builder.ops, config.hidden_size, config.patch_size
        kernel = (config.num_channels, self.patch_size, self.patch_size)
        self.patch_embedding = convolution(builder / "embeddings.patch_embedding", self.width, *kernel, bias=True)
        # A head's first half turns with the row and its second with the column, even within one pair.
        frequencies, scale = rope_frequencies(config.rope_parameters, config.head_dim)
        self.rope = Rope(self.ops, np.kron(np.eye(2), frequencies), config.head_dim // 2, scale)
        layers = [VisionLayer(builder / "encoder.layers" / i, config) for i in range(config.num_hidden_layers)]
        self.layers = [(self.ops.record(layer.keys_and_values), self.ops.record(layer.advance)) for layer in layers]
        self.norm = builder.rms_norm("encoder.norm", self.width, config.rms_norm_eps)

    def encode(self, pixels: np.ndarray) -> Generator[int, None, np.ndarray]:
        """From [channels, height, width] to [patch rows, patch columns, width]."""
        upload, download = self.ops.upload, self.ops.download
        grid = patchify(pixels, self.patch_size)
        patches = grid.reshape(-1, grid.shape[2])
        positions = np.stack(np.divmod(np.arange(len(patches), dtype=np.int32), grid.shape[1]), axis=1)
        pieces = [slice(start, start + _ROWS_A_TURN) for start in range(0, len(patches), _ROWS_A_TURN)]
        hidden = [self.patch_embedding(upload(patches[piece])) for piece in pieces]
        angles = [self.rope(upload(positions[piece])).table for piece in pieces]
        ranges = seeing_all(len(patches), len(patches))
        for keys_and_values, advance in self.layers:
            found = []
            for at, piece in enumerate(pieces):
                found.append(keys_and_values(hidden[at], angles[at]))
                yield len(patches[piece]) // 4  # about their share of a layer's products
            seen = found[0] if len(found) == 1 else upload(np.concatenate([download(x) for x in found]))
            for at, piece in enumerate(pieces):
                hidden[at] = advance(hidden[at], angles[at], seen, ranges[piece])
                yield len(patches[piece])
        return np.concatenate([download(self.norm(x)) for x in hidden]).reshape(*grid.shape[:2], -1)


class PenguinVL(Qwen3[PenguinVLConfig]):
    def __init__(self, builder: LayerBuilder, config: PenguinVLConfig) -> None:
        super().__init__(builder, config)
        tower = (builder / "model").for_tower()
        # The authors' trainer keeps the encoder one level deeper than their published checkpoints do.
        is_wrapped = tower.has("vision_encoder.vision_encoder.encoder.norm.weight")
        name = "vision_encoder.vision_encoder" if is_wrapped else "vision_encoder"
        self.vision_encoder = Encoder(tower / name, config.vision_encoder_config)
        readout, width = tower / "vision_projector.readout", self.hidden_size
        self.readout_in = readout.linear("0", self.vision_encoder.width, width, bias=True, activation="gelu")
        self.readout_out = readout.linear("2", width, width, bias=True)
        # The authors' own server passes over these too.
        builder.weights.ignore(prefix="model.audio_encoder.")
        builder.weights.ignore(prefix="model.audio_projector.")

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        frames = {True: iter(tensors["key_frames"]), False: iter(tensors.get("other_frames", ()))}
        rows: list[np.ndarray] = []
        for is_key in tensors["is_key"]:
            pixels = leveled(next(frames[bool(is_key)]), tensors["levels"])
            grid = yield from self.vision_encoder.encode(pixels)
            merged = _merged(grid, int(tensors["merge_size"][0]))
            rows.append(self.ops.download(self.readout_out(self.readout_in(self.ops.upload(merged)))))
        return np.concatenate(rows)


def _merged(grid: np.ndarray, size: int) -> np.ndarray:
    """One row for each square of size x size patches. Shrinking bilinearly reads only a square's middle."""
    middle = slice((size - 1) // 2, size // 2 + 1)
    squares = grid.reshape(grid.shape[0] // size, size, grid.shape[1] // size, size, -1)
    return squares[:, middle, :, middle].mean(axis=(1, 3)).reshape(-1, grid.shape[2])
