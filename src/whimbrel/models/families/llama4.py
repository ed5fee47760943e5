"""Llama 4: layers that see their chunk between layers without positions, top-1 experts, and a tiled tower."""

from collections.abc import Generator

import numpy as np

from whimbrel.checkpoints.configs.llama4 import Llama4Config, Llama4TextConfig, Llama4VisionConfig
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP, SelfAttention
from whimbrel.models.layers.encoder import MLP, EncoderLayer, seeing_all
from whimbrel.models.layers.names import ExpertMatrices, TransposedExperts, find_experts, find_module
from whimbrel.models.layers.pixels import leveled, patchify, pixel_shuffle
from whimbrel.models.layers.rope import Rope, Rotation, plain_frequencies, rope_frequencies
from whimbrel.models.model import Encoding
from whimbrel.ops.interface import Tensor


class Llama4(Llama[Llama4TextConfig]):
    def __init__(self, builder: LayerBuilder, config: Llama4Config) -> None:
        text = config.text_config
        self.query_scales = _query_scales(builder, text) if text.attn_temperature_tuning else None
        self.expert_reader = TransposedExperts()
        super().__init__(builder, text, "language_model.model", "language_model.lm_head", config.is_tied)
        del self.expert_reader  # so that what it holds is freed when loading ends
        if vision := config.vision_config:
            tower, width = builder.for_tower(), vision.vision_output_dim
            self.vision_model = Llama4Vision(find_module(tower, "class_embedding", "vision_model"), vision)
            projector = find_module(tower, "linear_1.weight", "multi_modal_projector")
            self.projector = projector.linear("linear_1", width, self.hidden_size)

    def make_rope(self, config: Llama4TextConfig) -> Rope:
        frequencies, scale = rope_frequencies(config.rope_parameters, config.head_dim)
        return Rope(self.ops, frequencies.repeat(2)[None], 1, scale)

    def make_layer(self, builder: LayerBuilder, config: Llama4TextConfig, index: int) -> DecoderLayer:
        attention = Llama4Attention(builder / "self_attn", config, index, self.query_scales)
        return DecoderLayer(builder, config, attention, self.make_mlp(builder / "feed_forward", config, index))

    def make_mlp(self, builder: LayerBuilder, config: Llama4TextConfig, index: int) -> FeedForward:
        if index in config.moe_layers:
            return MixtureOfExperts(builder, config, self.expert_reader)
        return GatedMLP(builder, config.hidden_size, config.intermediate_size_mlp, config.hidden_act)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        rows = []
        for tile in tensors["tiles"]:
            features = yield from self.vision_model.encode(leveled(tile, tensors["levels"]))
            rows.append(self.ops.download(self.projector(features)))
        return np.concatenate(rows)


def _query_scales(builder: LayerBuilder, config: Llama4TextConfig) -> Tensor:
    """[positions, 1]: queries of the layers without RoPE grow in steps, so that long contexts stay in focus."""
    count = min(config.max_position_embeddings, builder.settings.max_model_len or 2**31)
    steps = np.arange(1, count + 1, dtype=np.float32) // config.floor_scale
    return builder.ops.upload((1 + config.attn_scale * np.log1p(steps))[:, None])


class Llama4Attention(SelfAttention):
    def __init__(
        self, builder: LayerBuilder, config: Llama4TextConfig, index: int, query_scales: Tensor | None
    ) -> None:
        chunk = config.attention_chunk_size if config.layer_types[index] == "chunked_attention" else None
        bias = config.attention_bias
        super().__init__(builder, config, qkv_bias=bias, out_bias=bias, qk_norm=False, chunk=chunk)
        self.ops, self.query_scales = builder.ops, query_scales
        self.uses_rope = config.no_rope_layers[index]
        self.qk_norm = builder.weightless_norm(config.head_dim, config.rms_norm_eps) if config.use_qk_norm else None

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv_proj(hidden)
        if self.uses_rope:
            queries, keys = rotate(queries), rotate(keys)
            if self.qk_norm:
                queries, keys = self.qk_norm(queries), self.qk_norm(keys)
        elif self.query_scales is not None:
            queries = queries * self.ops.take_rows(self.query_scales, batch.positions)
        self.cache.write(keys, values, batch)
        return self.o_proj(self.cache.attend(queries, batch, self.scale))


def _find_experts(builder: LayerBuilder, config: Llama4TextConfig, reader: TransposedExperts) -> ExpertMatrices:
    count, width, inner_width = config.num_local_experts, config.hidden_size, config.intermediate_size
    if builder.has("experts.0.gate_proj.weight") or builder.has("experts.gate_proj.weight"):
        return find_experts(builder, count, width, inner_width)  # as quantizers leave them
    return reader.matrices(builder, count, width, range(inner_width), range(inner_width, 2 * inner_width))


class MixtureOfExperts:
    """A shared expert, plus the best other one, whose input is scaled by the sigmoid of its logit."""

    def __init__(self, builder: LayerBuilder, config: Llama4TextConfig, reader: TransposedExperts) -> None:
        width, inner_width, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        self.ops = builder.ops
        self.router = builder.unquantized().linear("router", width, count)
        self.experts = builder.experts(*_find_experts(builder, config, reader), config.hidden_act)
        self.shared_expert = GatedMLP(builder / "shared_expert", width, inner_width, config.hidden_act)
        # The chosen logit is the sum of a row whose other logits are zeroed.
        self.one_hot = self.ops.upload(np.eye(count, dtype=np.float32))
        ones = Matrix.of_array("ones", np.ones((1, count), np.float32))
        self.sigmoid_of_sum = builder.unquantized().linear_of(ones, activation="sigmoid")

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.router(hidden)
        ids, whole_shares = self.ops.route(logits, 1, renormalize=True)
        score = self.sigmoid_of_sum(logits * self.ops.take_rows(self.one_hot, ids))
        return self.experts(hidden * score, ids, whole_shares) + self.shared_expert(hidden)


def _vision_layer(builder: LayerBuilder, config: Llama4VisionConfig, rope: Rope) -> EncoderLayer:
    width = config.hidden_size
    return EncoderLayer(
        builder.ops,
        head_dim=width // config.num_attention_heads,
        norm1=builder.layer_norm("input_layernorm", width, config.norm_eps),
        qkv_proj=(builder / "self_attn").fused_linear(width, True, q_proj=width, k_proj=width, v_proj=width),
        out_proj=builder.linear("self_attn.o_proj", width, width, bias=True),
        norm2=builder.layer_norm("post_attention_layernorm", width, config.norm_eps),
        mlp=MLP(builder / "mlp", width, config.intermediate_size, "gelu"),
        rope=rope,
    )


class Llama4Vision:
    """A tile's rows are its patches in reading order, and then the class token."""

    def __init__(self, builder: LayerBuilder, config: Llama4VisionConfig) -> None:
        self.ops, self.patch_size, width = builder.ops, config.patch_size, config.hidden_size
        side, factor = config.image_size // self.patch_size, round(1 / config.pixel_shuffle_ratio)
        self.num_rows = side**2 + 1
        self.patch_embedding = builder.unquantized().linear(
            "patch_embedding.linear", config.num_channels * self.patch_size**2, width
        )
        embedding = builder.array("positional_embedding_vlm", self.num_rows, width)
        embedding[-1] += builder.array("class_embedding", width)
        self.embedding = self.ops.upload(embedding)
        # Neighbours turn together: half of a head with the column, half with the row. The class token stays.
        frequencies = plain_frequencies(config.rope_parameters.rope_theta, width // config.num_attention_heads // 2)
        rope = Rope(self.ops, np.kron(np.eye(2), frequencies.repeat(2)), 1)
        places = 1 + np.indices((side, side), np.int32)[::-1].reshape(2, -1).T
        self.positions = self.ops.upload(np.pad(places, ((0, 1), (0, 0))))
        self.ranges = self.ops.upload(seeing_all(self.num_rows, self.num_rows))
        self.layernorm_pre = builder.layer_norm("layernorm_pre", width, config.norm_eps)
        self.layers = [
            self.ops.record(_vision_layer(builder / "model.layers" / i, config, rope))
            for i in range(config.num_hidden_layers)
        ]
        self.layernorm_post = builder.layer_norm("layernorm_post", width, config.norm_eps)
        self.squares = self.ops.upload(pixel_shuffle(side, factor))
        adapter, inner_width = builder / "vision_adapter.mlp", config.projector_input_dim
        self.fc1 = adapter.linear("fc1", width * factor**2, inner_width, activation="gelu")
        self.fc2 = adapter.linear("fc2", inner_width, config.projector_output_dim, activation="gelu")

    def encode(self, pixels: np.ndarray) -> Generator[int, None, Tensor]:
        patches = np.pad(patchify(pixels, self.patch_size).reshape(self.num_rows - 1, -1), ((0, 1), (0, 0)))
        hidden = self.layernorm_pre(self.patch_embedding(self.ops.upload(patches)) + self.embedding)
        for layer in self.layers:
            hidden = layer(hidden, self.ranges, self.positions)
            yield self.num_rows
        return self.fc2(self.fc1(self.ops.take_rows(self.layernorm_post(hidden), self.squares)))
