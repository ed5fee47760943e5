"""MiniCPM-o's ears: a Whisper encoder in which a second of sound hears only itself and the past."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whimbrel.checkpoints.configs.minicpm import MiniCPMConfig
from whimbrel.models.families.whisper import encoder_layer
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import convolution
from whimbrel.models.model import Encoding

_ROWS_A_SECOND = 50
_EPS = 1e-5


class AudioTower:
    def __init__(self, builder: LayerBuilder, config: MiniCPMConfig) -> None:
        assert config.audio_config and config.audio_pool_step
        audio = config.audio_config
        apm, width, text_width = builder / "apm", audio.d_model, config.hidden_size
        self.ops, self.pool_step = builder.ops, config.audio_pool_step
        seconds = config.audio_chunk_length
        self.chunk_rows = int(seconds * _ROWS_A_SECOND) if seconds > 0 else audio.max_source_positions
        self.conv1 = convolution(apm / "conv1", width, audio.num_mel_bins, 3, bias=True, activation="gelu")
        self.conv2 = convolution(apm / "conv2", width, width, 3, bias=True, activation="gelu")
        self.embed_positions = apm.embedding("embed_positions", audio.max_source_positions, width)
        shape = width, audio.encoder_attention_heads, audio.encoder_ffn_dim, audio.activation_function
        self.layers = [self.ops.record(encoder_layer(apm / "layers" / i, *shape)) for i in range(audio.encoder_layers)]
        self.layer_norm = apm.layer_norm("layer_norm", width, _EPS)
        projection = builder / "audio_projection_layer"
        self.linear1 = projection.linear("linear1", width, text_width, bias=True, activation="relu")
        self.linear2 = projection.linear("linear2", text_width, text_width, bias=True)

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> Encoding:
        """`features` is [pieces, frames, mel bins], with zeros past each piece's length. No piece hears another."""
        rows = []
        for piece, length in zip(features, lengths.tolist(), strict=True):
            rows.append((yield from self._encode_piece(piece, length)))
        return np.concatenate(rows)

    def _encode_piece(self, features: np.ndarray, length: int) -> Encoding:
        upload, download = self.ops.upload, self.ops.download
        num_real_rows = (length + 1) // 2
        # The authors mask rows by the length in frames, which is twice too long. So the last second of a short
        # piece hears the padding that fills it up, and those rows are computed as well.
        num_rows = min((len(features) + 1) // 2, length, -(-num_real_rows // self.chunk_rows) * self.chunk_rows)
        hidden = self.conv1(upload(_windows(features, stride=1)))
        hidden = self.conv2(upload(_windows(download(hidden), stride=2)[:num_rows]))
        positions = np.arange(num_rows, dtype=np.int32)[:, None]
        hidden = hidden + self.embed_positions(upload(positions))
        ends = np.minimum((positions // self.chunk_rows + 1) * self.chunk_rows, num_rows)
        ranges = upload(np.hstack([np.zeros_like(ends), ends]))
        for layer in self.layers:
            hidden = layer(hidden, ranges)
            yield num_rows
        rows = download(self.linear2(self.linear1(self.layer_norm(hidden))))
        num_tokens = num_real_rows // self.pool_step
        return rows[: num_tokens * self.pool_step].reshape(num_tokens, self.pool_step, rows.shape[1]).mean(axis=1)


def _windows(frames: np.ndarray, stride: int) -> np.ndarray:
    """What a convolution of three frames sees at each step, in the order of its weights."""
    windows = sliding_window_view(np.pad(frames, ((1, 1), (0, 0))), 3, axis=0)[::stride]
    return np.ascontiguousarray(windows).reshape(len(windows), -1)
