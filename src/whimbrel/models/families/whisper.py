"""Whisper: an encoder for 30 seconds of sound, and a decoder that attends to it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from whimbrel.checkpoints.configs.whisper import WhisperConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch, GroupBatch
from whimbrel.models.caches import CrossSpec, FullSpec
from whimbrel.models.layers.basic import Linear
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.encoder import MLP, EncoderLayer, seeing_all
from whimbrel.models.layers.names import find_module
from whimbrel.models.layers.sharding import Shard
from whimbrel.models.model import Encoding, Model
from whimbrel.ops.interface import Activation, Tensor

_EPS = 1e-5


class Whisper(Model):
    def __init__(self, builder: LayerBuilder, config: WhisperConfig) -> None:
        self.ops, self.vocab_size, self.hidden_size = builder.ops, config.vocab_size, config.d_model
        self.max_positions = config.max_target_positions
        self.encoder = Encoder(find_module(builder.for_tower(), "conv1.weight", "model.encoder"), config)
        decoder = find_module(builder, "layer_norm.weight", "model.decoder")
        self.embed_tokens = decoder.embedding("embed_tokens", self.vocab_size, self.hidden_size)
        self.embed_positions = decoder.embedding("embed_positions", self.max_positions, self.hidden_size)
        self.layers = [DecoderLayer(decoder / "layers" / index, config) for index in range(config.decoder_layers)]
        self.layer_norm = decoder.layer_norm("layer_norm", self.hidden_size, _EPS)
        is_tied = config.tie_word_embeddings and not builder.has("proj_out.weight")
        head = f"{decoder.prefix}embed_tokens" if is_tied else "proj_out"
        self.proj_out = builder.head(head, self.hidden_size, self.vocab_size)

    def forward(self, batch: Batch) -> Tensor:
        hidden = self.embed_tokens(batch.token_ids) + self.embed_positions(batch.positions)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return self.layer_norm(self.ops.take_rows(hidden, batch.wanted_rows))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.proj_out(hidden)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        return self.encoder.encode(tensors["features"])

    def store_media(self, rows: Tensor, group: GroupBatch) -> None:
        for layer in self.layers:
            layer.store(rows, group)


class DecoderLayer:
    def __init__(self, builder: LayerBuilder, config: WhisperConfig) -> None:
        width, num_heads = config.d_model, config.decoder_attention_heads
        head_dim = width // num_heads
        heads, _ = builder.shard_heads(num_heads, num_heads, head_dim)
        self.ops, self.scale = builder.ops, head_dim**-0.5

        self.self_attn_layer_norm = builder.layer_norm("self_attn_layer_norm", width, _EPS)
        self.qkv_proj = _qkv_projection(builder / "self_attn", width, heads)
        self.out_proj = builder.linear("self_attn.out_proj", heads, width, bias=True)
        self.cache = builder.kv_cache(FullSpec(len(heads) // head_dim, head_dim))

        cross = builder / "encoder_attn"
        self.encoder_attn_layer_norm = builder.layer_norm("encoder_attn_layer_norm", width, _EPS)
        self.cross_q_proj = cross.linear("q_proj", width, heads, bias=True)
        self.cross_k_proj = cross.linear("k_proj", width, heads)
        self.cross_v_proj = cross.fused_linear(width, True, v_proj=heads)  # which knows that values need 8 bits
        self.cross_out_proj = cross.linear("out_proj", heads, width, bias=True)
        self.cross_cache = builder.kv_cache(CrossSpec(len(heads) // head_dim, head_dim, config.max_source_positions))

        inner = builder.shard(config.decoder_ffn_dim)
        self.final_layer_norm = builder.layer_norm("final_layer_norm", width, _EPS)
        self.fc1 = builder.linear("fc1", width, inner, bias=True, activation=config.activation_function)
        self.fc2 = builder.linear("fc2", inner, width, bias=True)

    def store(self, rows: Tensor, group: GroupBatch) -> None:
        (values,) = self.cross_v_proj(rows)
        self.ops.write_kv(group.pages[self.cross_cache.layer], self.cross_k_proj(rows), values, group.slots)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:  # [tokens, width]
        queries, keys, values = self.qkv_proj(self.self_attn_layer_norm(hidden))
        self.cache.write(keys, values, batch)
        hidden = hidden + self.out_proj(self.cache.attend(queries, batch, self.scale))
        queries = self.cross_q_proj(self.encoder_attn_layer_norm(hidden))
        hidden = hidden + self.cross_out_proj(self.cross_cache.attend(queries, batch, self.scale))
        return hidden + self.fc2(self.fc1(self.final_layer_norm(hidden)))


class Encoder:
    def __init__(self, builder: LayerBuilder, config: WhisperConfig) -> None:
        self.ops, self.num_rows, width = builder.ops, config.max_source_positions, config.d_model
        self.conv1 = _convolution(builder / "conv1", width, config.num_mel_bins)
        self.conv2 = _convolution(builder / "conv2", width, width)
        self.taps1 = self.ops.upload(_taps(2 * self.num_rows, stride=1))
        self.taps2 = self.ops.upload(_taps(2 * self.num_rows, stride=2))
        self.positions = self.ops.upload(builder.array("embed_positions.weight", self.num_rows, width))
        self.ranges = self.ops.upload(seeing_all(self.num_rows, self.num_rows))
        shape = width, config.encoder_attention_heads, config.encoder_ffn_dim
        self.layers = [
            self.ops.record(encoder_layer(builder / "layers" / index, *shape, config.activation_function))
            for index in range(config.encoder_layers)
        ]
        self.layer_norm = builder.layer_norm("layer_norm", width, _EPS)

    def encode(self, features: np.ndarray) -> Encoding:
        """`features` is [frames, mel bins], with two frames for each row that comes out."""
        ops = self.ops
        hidden = self.conv1(ops.take_rows(ops.upload(features), self.taps1))
        hidden = self.conv2(ops.take_rows(hidden, self.taps2)) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.ranges)
            yield self.num_rows
        return ops.download(self.layer_norm(hidden))


def encoder_layer(
    builder: LayerBuilder, width: int, num_heads: int, inner_width: int, activation: Activation
) -> EncoderLayer:
    return EncoderLayer(
        builder.ops,
        head_dim=width // num_heads,
        qkv_proj=_qkv_projection(builder / "self_attn", width, width),
        norm1=builder.layer_norm("self_attn_layer_norm", width, _EPS),
        out_proj=builder.linear("self_attn.out_proj", width, width, bias=True),
        norm2=builder.layer_norm("final_layer_norm", width, _EPS),
        mlp=MLP(builder, width, inner_width, activation),
    )


def _qkv_projection(
    builder: LayerBuilder, width: int, heads: int | Shard
) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    qv_proj = builder.fused_linear(width, True, q_proj=heads, v_proj=heads)
    k_proj = builder.linear("k_proj", width, heads)  # it alone has no bias

    def qkv_proj(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, values = qv_proj(hidden)
        return queries, k_proj(hidden), values

    return qkv_proj


def _convolution(builder: LayerBuilder, num_outputs: int, num_channels: int) -> Linear:
    """Over three frames that lie side by side. The checkpoint has the three taps of a channel together instead."""
    stored = builder.matrix("weight", num_outputs, num_channels, 3)

    def read(start: int, end: int) -> np.ndarray:
        return stored.read(start, end).reshape(-1, num_channels, 3).transpose(0, 2, 1).reshape(-1, 3 * num_channels)

    by_tap = replace(stored, name=f"{stored.name} by tap", read=read, quantized=None)
    return builder.unquantized().linear_of(by_tap, builder.array("bias", num_outputs), "gelu")


def _taps(num_frames: int, stride: int) -> np.ndarray:
    """[steps, 3]: the frames that a convolution sees at each step, and -1 past either end."""
    taps = np.arange(0, num_frames, stride, dtype=np.int32)[:, None] + np.array([-1, 0, 1], np.int32)
    taps[taps >= num_frames] = -1
    return taps
