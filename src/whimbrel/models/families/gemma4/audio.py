"""Gemma 4's two ways to hear: a conformer over log-mel frames, and the unified model's bare projection of samples."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from whimbrel.checkpoints.configs.gemma4 import Gemma4AudioConfig, Gemma4UnifiedAudioConfig
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.request import MediaTensors
from whimbrel.models.families.gemma4.blocks import ClippedLinear, MediaEmbedder, sum_of_runs
from whimbrel.models.layers.basic import LayerNorm
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor

_EPS = 1e-6  # of the norms that the config has no say in


class HalvingConvolution:
    """3x3 with a stride of 2, over rows that are the cells of a [time, frequency] grid."""

    def __init__(self, builder: LayerBuilder, num_inputs: int, num_outputs: int, eps: float) -> None:
        self.ops, kernel = builder.ops, builder.matrix("conv.weight", num_outputs, num_inputs, 3, 3)
        by_cell = kernel.read(0, num_outputs).reshape(-1, num_inputs, 9).swapaxes(1, 2).reshape(num_outputs, -1)
        self.conv = builder.linear_of(Matrix.of_array(f"{kernel.name} by cell", by_cell))
        no_bias = self.ops.upload(np.zeros((1, num_outputs), np.float32))
        self.norm = LayerNorm(self.ops, builder.row("norm.weight", num_outputs), no_bias, eps)

    def __call__(self, cells: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
        grid = np.pad(np.arange(math.prod(shape), dtype=np.int32).reshape(shape), 1, constant_values=-1)
        squares = sliding_window_view(grid, (3, 3))[::2, ::2]
        gathered = self.ops.take_rows(cells, self.ops.upload(np.array(squares).reshape(-1, 9)))
        return self.ops.activate(self.norm(self.conv(gathered)), "relu"), squares.shape[:2]


class ClampedNorm:
    def __init__(self, builder: LayerBuilder, name: str, config: Gemma4AudioConfig, eps: float = _EPS) -> None:
        self.ops, self.limit = builder.ops, config.gradient_clipping  # it holds in inference too, despite its name
        self.norm = builder.rms_norm(name, config.hidden_size, eps)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.ops.clamp(x, -self.limit, self.limit))


class AudioFeedForward:
    def __init__(self, builder: LayerBuilder, config: Gemma4AudioConfig) -> None:
        width, is_clipped = config.hidden_size, config.use_clipped_linears
        self.ops, self.activation, self.residual_weight = builder.ops, config.hidden_act, config.residual_weight
        self.pre_layer_norm = ClampedNorm(builder, "pre_layer_norm", config)
        self.ffw_layer_1 = ClippedLinear(builder / "ffw_layer_1", width, 4 * width, is_clipped)
        self.ffw_layer_2 = ClippedLinear(builder / "ffw_layer_2", 4 * width, width, is_clipped)
        self.post_layer_norm = ClampedNorm(builder, "post_layer_norm", config)

    def __call__(self, hidden: Tensor) -> Tensor:
        x = self.ops.activate(self.ffw_layer_1(self.pre_layer_norm(hidden)), self.activation)
        return hidden + self.post_layer_norm(self.ffw_layer_2(x)) * self.residual_weight


class LocalAttention:
    """A frame sees itself and a few before it, each key shifted by an embedding of its distance."""

    def __init__(self, builder: LayerBuilder, config: Gemma4AudioConfig) -> None:
        width, self.num_heads = config.hidden_size, config.num_attention_heads
        self.ops, self.window, self.cap = builder.ops, config.attention_context_left - 1, config.attention_logit_cap
        self.q_proj, self.k_proj, self.v_proj, self.post = (
            ClippedLinear(builder / name, width, width, config.use_clipped_linears)
            for name in ("q_proj", "k_proj", "v_proj", "post")
        )
        head_dim = width // self.num_heads
        softplus = np.logaddexp(0, builder.array("per_dim_scale", head_dim))
        self.query_scale = self.ops.upload(np.tile(softplus * (head_dim**-0.5 / math.log(2)), (1, self.num_heads)))
        self.key_scale = math.log2(1 + math.e)
        angles = np.arange(self.window)[::-1, None] * np.geomspace(1, 1e-4, width // 2)
        waves = np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
        shifts = np.einsum("oi,wi->ow", builder.array("relative_k_proj.weight", width, width), waves)
        self.key_shifts = shifts.reshape(self.num_heads, head_dim, self.window)

    def project(self, x: Tensor) -> Tensor:
        return self.ops.join([self.q_proj(x) * self.query_scale, self.k_proj(x) * self.key_scale, self.v_proj(x)])

    def mix(self, projected: Tensor) -> Tensor:
        """On the host: a thousandth of the layer's arithmetic. einsum, unlike `@`, adds in one order on any threads."""
        rows = self.ops.download(projected)
        queries, keys, values = rows.reshape(len(rows), 3, self.num_heads, -1).swapaxes(0, 1)
        keys, values = (  # [frames, heads, head_dim, window], oldest first
            sliding_window_view(np.pad(x, [(self.window - 1, 0), (0, 0), (0, 0)]), self.window, axis=0)
            for x in (keys, values)
        )
        scores = np.einsum("thd,thdw->thw", queries, keys) + np.einsum("thd,hdw->thw", queries, self.key_shifts)
        exists = _latest_rows(len(rows), self.window)[:, None] >= 0
        scores = np.where(exists, self.cap * np.tanh(scores / self.cap), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("thw,thdw->thd", shares / shares.sum(-1, keepdims=True), values)
        return self.ops.upload(mixed.reshape(len(rows), -1))


class LightConvolution:
    def __init__(self, builder: LayerBuilder, config: Gemma4AudioConfig) -> None:
        self.ops, self.activation = builder.ops, config.hidden_act
        width, size = self.width, self.size = config.hidden_size, config.conv_kernel_size
        self.pre_layer_norm = builder.rms_norm("pre_layer_norm", width, config.rms_norm_eps)
        self.linear_start = ClippedLinear(builder / "linear_start", width, 2 * width, config.use_clipped_linears)
        self.kernel = self.ops.upload(builder.array("depthwise_conv1d.weight", width, 1, size).T.reshape(1, -1))
        self.conv_norm = ClampedNorm(builder, "conv_norm", config, config.rms_norm_eps)
        self.linear_end = ClippedLinear(builder / "linear_end", width, width, config.use_clipped_linears)

    def __call__(self, hidden: Tensor, taps: Tensor) -> Tensor:
        x, gate = self.ops.split(self.linear_start(self.pre_layer_norm(hidden)), [self.width] * 2)
        x = self.ops.take_rows(x * self.ops.activate(gate, "sigmoid"), taps) * self.kernel
        x = self.conv_norm(sum_of_runs(self.ops, x, self.size, self.width))
        return hidden + self.linear_end(self.ops.activate(x, self.activation))


class ConformerLayer:
    def __init__(self, builder: LayerBuilder, config: Gemma4AudioConfig) -> None:
        self.feed_forward1 = builder.ops.record(AudioFeedForward(builder / "feed_forward1", config))
        self.norm_pre_attn = ClampedNorm(builder, "norm_pre_attn", config)
        self.self_attn = LocalAttention(builder / "self_attn", config)
        self.norm_post_attn = ClampedNorm(builder, "norm_post_attn", config)
        self.lconv1d = LightConvolution(builder / "lconv1d", config)
        self.feed_forward2 = AudioFeedForward(builder / "feed_forward2", config)
        self.norm_out = ClampedNorm(builder, "norm_out", config)
        self.before_mixing = builder.ops.record(self._before_mixing)
        self.after_mixing = builder.ops.record(self._after_mixing)

    def __call__(self, hidden: Tensor, taps: Tensor) -> Tensor:
        hidden = self.feed_forward1(hidden)
        return self.after_mixing(hidden, self.self_attn.mix(self.before_mixing(hidden)), taps)

    def _before_mixing(self, hidden: Tensor) -> Tensor:
        return self.self_attn.project(self.norm_pre_attn(hidden))

    def _after_mixing(self, hidden: Tensor, mixed: Tensor, taps: Tensor) -> Tensor:
        hidden = hidden + self.norm_post_attn(self.self_attn.post(mixed))
        return self.norm_out(self.feed_forward2(self.lconv1d(hidden, taps)))


class AudioTower:
    """Four log-mel frames become one token."""

    def __init__(self, builder: LayerBuilder, config: Gemma4AudioConfig, text_width: int) -> None:
        tower, self.ops, self.num_taps = builder / "audio_tower", builder.ops, config.conv_kernel_size
        width, eps, (first, second) = config.hidden_size, config.rms_norm_eps, config.subsampling_conv_channels
        subsample = (tower / "subsample_conv_projection").unquantized()
        self.convolutions = [
            HalvingConvolution(subsample / "layer0", 1, first, eps),
            HalvingConvolution(subsample / "layer1", first, second, eps),
        ]
        self.frame_width = first // 4 * second  # there are as many mel bands as first channels
        self.input_proj_linear = subsample.linear("input_proj_linear", self.frame_width, width)
        self.layers = [ConformerLayer(tower / "layers" / i, config) for i in range(config.num_hidden_layers)]
        self.output_proj = tower.linear("output_proj", width, config.output_proj_dims, bias=True)
        self.embed_audio = MediaEmbedder(builder / "embed_audio", config.output_proj_dims, text_width, eps)

    def __call__(self, tensors: MediaTensors) -> Encoding:
        cells, shape = self.ops.upload(tensors["features"].reshape(-1, 1)), tensors["features"].shape
        for convolution in self.convolutions:
            cells, shape = convolution(cells, shape)
        hidden = self.input_proj_linear(self.ops.reshape(cells, self.frame_width))
        taps = self.ops.upload(_latest_rows(shape[0], self.num_taps))
        for layer in self.layers:
            hidden = layer(hidden, taps)
            yield shape[0]
        return self.ops.download(self.embed_audio(self.output_proj(hidden)))


class SampleEmbedder:
    """The unified model has no encoder: a run of raw samples becomes one token."""

    def __init__(self, builder: LayerBuilder, config: Gemma4UnifiedAudioConfig, text_width: int) -> None:
        self.ops = builder.ops
        self.embed_audio = MediaEmbedder(
            builder / "embed_audio", config.audio_embed_dim, text_width, config.rms_norm_eps
        )

    def __call__(self, tensors: MediaTensors) -> Encoding:
        rows = self.embed_audio(self.ops.upload(tensors["features"]))
        yield len(tensors["features"])
        return self.ops.download(rows)


def _latest_rows(num_rows: int, count: int) -> np.ndarray:
    """For each row, the `count` rows that end with it; -1 before the first."""
    return (np.arange(num_rows, dtype=np.int32)[:, None] + np.arange(1 - count, 1, dtype=np.int32)).clip(min=-1)
