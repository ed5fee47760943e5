"""Llama 4: layers that see their chunk between layers without positions, top-1 experts, and a tiled tower."""

from collections.abc import Callable, Generator
from functools import lru_cache

import numpy as np

from whimbrel.core.errors import StartupError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch, CacheKind
from whimbrel.models.blocks import DecoderLayer, FeedForward, GatedMLP, SelfAttention, head_dim_of
from whimbrel.models.config import Config
from whimbrel.models.levels import leveled
from whimbrel.models.llama import Llama
from whimbrel.models.model import Encoding
from whimbrel.models.parts import Parts
from whimbrel.models.rope import Rope, Rotation, plain_frequencies, rope_frequencies
from whimbrel.models.siglip import patchify
from whimbrel.ops.interface import Matrix, Tensor


class Llama4(Llama):
    def __init__(self, parts: Parts, config: Config) -> None:
        text = config.text_config
        self.query_scales = _query_scales(parts, text) if text.attn_temperature_tuning else None
        self.expert_reader = ExpertReader()
        super().__init__(parts, text, "language_model.model", "language_model.lm_head")
        del self.expert_reader  # so that what it holds is freed when loading ends
        tower, vision = parts.for_tower(), config.vision_config
        self.vision_model = Llama4Vision(tower / "vision_model", vision)
        self.projector = tower.linear("multi_modal_projector.linear_1", vision.vision_output_dim, self.hidden_size)

    def make_rope(self, config: Config) -> Rope:
        frequencies, scale = rope_frequencies(config.rope_parameters, head_dim_of(config))
        return Rope(self.ops, frequencies.repeat(2)[None], 1, scale)

    def make_layer(self, parts: Parts, config: Config, index: int) -> DecoderLayer:
        attention = Llama4Attention(parts / "self_attn", config, index, self.query_scales)
        return DecoderLayer(parts, config, attention, self.make_mlp(parts / "feed_forward", config, index))

    def make_mlp(self, parts: Parts, config: Config, index: int) -> FeedForward:
        if index in config.moe_layers:
            return MixtureOfExperts(parts, config, self.expert_reader)
        return GatedMLP(parts, config.hidden_size, config.intermediate_size_mlp, config.activation())

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        rows = []
        for tile in tensors["tiles"]:
            features = yield from self.vision_model.encode(leveled(tile, tensors["levels"]))
            rows.append(self.ops.download(self.projector(features)))
        return np.concatenate(rows)


def _query_scales(parts: Parts, config: Config) -> Tensor:
    """[positions, 1]: queries of the layers without RoPE grow in steps, so that long contexts stay in focus."""
    count = min(config.max_position_embeddings, parts.settings.max_model_len or 2**31)
    steps = np.arange(1, count + 1, dtype=np.float32) // config.floor_scale
    return parts.ops.upload((1 + config.attn_scale * np.log1p(steps))[:, None])


class Llama4Attention(SelfAttention):
    def __init__(self, parts: Parts, config: Config, index: int, query_scales: Tensor | None) -> None:
        width, head_dim, bias = config.hidden_size, head_dim_of(config), config.attention_bias
        q, kv = parts.share_of_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        self.ops, self.scale, self.eps = parts.ops, head_dim**-0.5, config.rms_norm_eps
        self.qkv_proj = parts.fused_linear(width, bias, q_proj=q, k_proj=kv, v_proj=kv)
        self.o_proj = parts.linear("o_proj", q, width, bias)
        self.uses_rope = config.no_rope_layers[index]  # despite its name, the list marks the layers that have RoPE
        self.query_scales = query_scales
        self.norm_weight = self.ops.upload(np.ones((1, head_dim), np.float32)) if config.use_qk_norm else None
        if config.layer_types[index] == "chunked_attention":
            self.cache = parts.kv_cache(CacheKind(len(kv) // head_dim, head_dim, "chunk", config.attention_chunk_size))
        else:
            self.cache = parts.kv_cache(CacheKind(len(kv) // head_dim, head_dim))

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        queries, keys, values = self.qkv_proj(hidden)
        if self.uses_rope:
            queries, keys = rotate(queries), rotate(keys)
            if self.norm_weight is not None:
                queries, keys = (self.ops.rms_norm(x, self.norm_weight, self.eps) for x in (queries, keys))
        elif self.query_scales is not None:
            queries = queries * self.ops.take_rows(self.query_scales, batch.positions)
        self.cache.write(keys, values, batch)
        return self.o_proj(self.cache.attend(queries, batch, self.scale))


class ExpertReader:
    """The checkpoint has a layer's experts in one tensor, [experts, inputs, outputs].

    An output's weights are thus spread over its whole expert, so the expert that is being read stays in memory.
    """

    def __init__(self) -> None:
        self.block = lru_cache(maxsize=1)(lambda tensor, expert: tensor.read(expert, expert + 1))

    def matrices(self, tensor: Matrix, num_inputs: int, outputs: range) -> list[Matrix]:
        def reader(expert: int) -> Callable[[int, int], np.ndarray]:
            def read(start: int, end: int) -> np.ndarray:
                block = self.block(tensor, expert).reshape(num_inputs, -1)
                return np.ascontiguousarray(block[:, outputs.start + start : outputs.start + end].T)

            return read

        return [
            Matrix(f"{tensor.name}[{expert},{outputs.start}:{outputs.stop}]", len(outputs), num_inputs, reader(expert))
            for expert in range(tensor.num_outputs)
        ]


class MixtureOfExperts:
    """A shared expert, plus the best other one, whose input is scaled by the sigmoid of its logit."""

    def __init__(self, parts: Parts, config: Config, reader: ExpertReader) -> None:
        if (top_k := config.num_experts_per_tok) != 1:
            raise StartupError(f"config.json has num_experts_per_tok {top_k}; for Llama 4 only 1 is supported.")
        width, inner_width, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        gate_up = parts.matrix("experts.gate_up_proj", count, width, 2 * inner_width)
        down = parts.matrix("experts.down_proj", count, inner_width, width)
        self.ops = parts.ops
        self.router = parts.unquantized().linear("router", width, count)
        self.experts = parts.experts(
            reader.matrices(gate_up, width, range(inner_width)),
            reader.matrices(gate_up, width, range(inner_width, 2 * inner_width)),
            reader.matrices(down, inner_width, range(width)),
            config.activation(),
        )
        self.shared_expert = GatedMLP(parts / "shared_expert", width, inner_width, config.activation())
        # The chosen logit is the sum of a row whose other logits are zeroed.
        self.one_hot = self.ops.upload(np.eye(count, dtype=np.float32))
        ones = Matrix("ones", 1, count, lambda start, end: np.ones((end - start, count), np.float32))
        self.sigmoid_of_sum = parts.unquantized().linear_of(ones, activation="sigmoid")

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.router(hidden)
        ids, whole_shares = self.ops.route(logits, 1, renormalize=True)
        score = self.sigmoid_of_sum(logits * self.ops.take_rows(self.one_hot, ids))
        return self.experts(hidden * score, ids, whole_shares) + self.shared_expert(hidden)


class VisionLayer:
    def __init__(self, parts: Parts, config: Config, rope: Rope) -> None:
        width, inner_width = config.hidden_size, config.intermediate_size
        self.ops, self.head_dim = parts.ops, width // config.num_attention_heads
        self.input_layernorm = parts.layer_norm("input_layernorm", width, config.norm_eps)
        self.qkv_proj = (parts / "self_attn").fused_linear(width, True, q_proj=width, k_proj=width, v_proj=width)
        self.o_proj = parts.linear("self_attn.o_proj", width, width, bias=True)
        self.post_attention_layernorm = parts.layer_norm("post_attention_layernorm", width, config.norm_eps)
        self.fc1 = parts.linear("mlp.fc1", width, inner_width, bias=True, activation="gelu")
        self.fc2 = parts.linear("mlp.fc2", inner_width, width, bias=True)
        self.rope = rope

    def __call__(self, hidden: Tensor, positions: Tensor, ranges: Tensor) -> Tensor:
        rotate = self.rope(positions)
        queries, keys, values = self.qkv_proj(self.input_layernorm(hidden))
        mixed = self.ops.attention(rotate(queries), rotate(keys), values, ranges, self.head_dim, self.head_dim**-0.5)
        hidden = hidden + self.o_proj(mixed)
        return hidden + self.fc2(self.fc1(self.post_attention_layernorm(hidden)))


class Llama4Vision:
    """A tile's rows are its patches in reading order, and then the class token."""

    def __init__(self, parts: Parts, config: Config) -> None:
        self.ops, self.patch_size, width = parts.ops, config.patch_size, config.hidden_size
        side, factor = config.image_size // self.patch_size, round(1 / config.pixel_shuffle_ratio)
        self.num_rows = side**2 + 1
        self.patch_embedding = parts.unquantized().linear(
            "patch_embedding.linear", config.num_channels * self.patch_size**2, width
        )
        embedding = parts.array("positional_embedding_vlm", self.num_rows, width)
        embedding[-1] += parts.array("class_embedding", width)
        self.embedding = self.ops.upload(embedding)
        # Neighbours turn together: half of a head with the column, half with the row. The class token stays.
        frequencies = plain_frequencies(config.rope_parameters.rope_theta, width // config.num_attention_heads // 2)
        rope = Rope(self.ops, np.kron(np.eye(2), frequencies.repeat(2)), 1)
        places = 1 + np.indices((side, side), np.int32)[::-1].reshape(2, -1).T
        self.positions = self.ops.upload(np.pad(places, ((0, 1), (0, 0))))
        self.ranges = self.ops.upload(np.tile(np.array([0, self.num_rows], np.int32), (self.num_rows, 1)))
        self.layernorm_pre = parts.layer_norm("layernorm_pre", width, config.norm_eps)
        self.layers = [
            self.ops.record(VisionLayer(parts / "model.layers" / i, config, rope))
            for i in range(config.num_hidden_layers)
        ]
        self.layernorm_post = parts.layer_norm("layernorm_post", width, config.norm_eps)
        # Pixel shuffle: for each token, the square of patches that it is made of.
        grid = np.arange(side**2, dtype=np.int32).reshape(side // factor, factor, side // factor, factor)
        self.squares = self.ops.upload(grid.transpose(0, 2, 1, 3).reshape(-1, factor**2))
        adapter, inner_width = parts / "vision_adapter.mlp", config.projector_input_dim
        self.fc1 = adapter.linear("fc1", width * factor**2, inner_width, activation="gelu")
        self.fc2 = adapter.linear("fc2", inner_width, config.projector_output_dim, activation="gelu")

    def encode(self, pixels: np.ndarray) -> Generator[int, None, Tensor]:
        patches = np.pad(patchify(pixels, self.patch_size).reshape(self.num_rows - 1, -1), ((0, 1), (0, 0)))
        hidden = self.layernorm_pre(self.patch_embedding(self.ops.upload(patches)) + self.embedding)
        for layer in self.layers:
            hidden = layer(hidden, self.positions, self.ranges)
            yield self.num_rows
        return self.fc2(self.fc1(self.ops.take_rows(self.layernorm_post(hidden), self.squares)))
