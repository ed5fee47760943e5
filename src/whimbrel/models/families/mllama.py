"""Mllama (Llama 3.2 Vision): a Llama with gated layers of cross-attention, whose keys come from a tiled tower."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import numpy as np

from whimbrel.checkpoints.configs.mllama import MllamaConfig, MllamaTextConfig, MllamaVisionConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch, GroupBatch
from whimbrel.models.caches import CrossSpec
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, GatedMLP, SelfAttention
from whimbrel.models.layers.encoder import MLP, EncoderLayer, convolution
from whimbrel.models.layers.names import find_decoder, find_module
from whimbrel.models.layers.pixels import leveled, patchify
from whimbrel.models.layers.rope import Rope
from whimbrel.models.model import Encoding, Model
from whimbrel.ops.interface import Tensor

_MAX_IMAGES_IN_A_ROW = 8  # the processor refuses more
_INPUT_ONLY_TOKENS = 8  # <|image|> is the first: they have embeddings, but no rows in the head


class Mllama(Model):
    def __init__(self, builder: LayerBuilder, config: MllamaConfig) -> None:
        text, vision = config.text_config, config.vision_config
        names = find_decoder(builder, "language_model.model", "language_model.lm_head", text.vocab_size, is_tied=False)
        body = builder / names.body
        self.ops, self.hidden_size, self.max_positions = builder.ops, text.hidden_size, text.max_position_embeddings
        # A tool that resizes the vocabulary gives the head as many rows as the embedding.
        num_embedded = builder.weights.num_rows(f"{names.embedding}.weight")
        self.num_input_only = 0 if num_embedded == names.vocab_size else _INPUT_ONLY_TOKENS
        self.vocab_size = names.vocab_size + self.num_input_only
        self.embed_tokens = builder.embedding(names.embedding, self.vocab_size, self.hidden_size)
        self.rope = Rope.from_config(self.ops, text.rope_parameters, text.head_dim)
        if vision:
            tower = find_module(builder.for_tower(), "class_embedding", "vision_model", "vision_tower")
            self.vision_model = MllamaVision(tower, vision)
            projector = find_module(builder.for_tower(), "bias", "multi_modal_projector").prefix.removesuffix(".")
            self.projector = builder.for_tower().linear(projector, vision.vision_output_dim, self.hidden_size, True)
        self.layers: list[DecoderLayer | CrossAttentionLayer] = []
        for index in range(text.num_hidden_layers):
            layer = body / "layers" / index
            if index not in text.cross_attention_layers:
                self.layers.append(_self_attention_layer(layer, text))
            elif vision:
                max_rows = _MAX_IMAGES_IN_A_ROW * vision.max_num_tiles * self.vision_model.rows_per_tile
                self.layers.append(CrossAttentionLayer(layer, text, max_rows))
            else:  # with no image to see, it changes nothing
                builder.weights.ignore(prefix=layer.prefix)
        self.norm = body.rms_norm("norm", self.hidden_size, text.rms_norm_eps)
        self.lm_head = builder.head(names.head, self.hidden_size, names.vocab_size)
        self.adapters = builder.adapters
        self.images_at_work: WeakValueDictionary[object, SharedEncoding] = WeakValueDictionary()

    def forward(self, batch: Batch) -> Tensor:
        hidden, rotate = self.embed_tokens(batch.token_ids), self.rope(batch.positions)
        for layer in self.layers:
            if isinstance(layer, CrossAttentionLayer):
                hidden = layer(hidden, batch)
            else:
                hidden = layer.feed_forward(layer.attend(hidden, rotate, batch))
        return self.norm(self.ops.take_rows(hidden, batch.wanted_rows))

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.num_input_only:
            return self.lm_head(hidden)
        filler, _ = self.ops.split(hidden, [_INPUT_ONLY_TOKENS, self.hidden_size - _INPUT_ONLY_TOKENS])
        return self.ops.join([self.lm_head(hidden), filler + -np.inf])

    def store_media(self, rows: Tensor, group: GroupBatch) -> None:
        for layer in self.layers:
            if isinstance(layer, CrossAttentionLayer):
                layer.store(rows, group)

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        """An item is a run of images. The items of one run start alike, and share the work on each image."""
        images = []
        for index in range(sum(key.startswith("name.") for key in tensors)):
            steps = self._encode_image(tensors[f"tiles.{index}"], tensors["levels"], int(tensors[f"shape.{index}"][0]))
            key = tensors[f"name.{index}"].tobytes(), self.adapters.tower_uses
            images.append(self.images_at_work.setdefault(key, SharedEncoding(steps)))
        rows = []
        for image in images:
            rows.append((yield from image.finish()))
        return np.concatenate(rows)

    def _encode_image(self, tiles: np.ndarray, levels: np.ndarray, shape_id: int) -> Encoding:
        features = yield from self.vision_model.encode(leveled(tiles, levels), shape_id)
        return self.ops.download(self.projector(features))


@dataclass
class SharedEncoding:
    """An encoding that several others advance in turns."""

    steps: Encoding
    rows: np.ndarray | None = None

    def finish(self) -> Encoding:
        while self.rows is None:
            try:
                yield next(self.steps)
            except StopIteration as done:
                if done.value is None:
                    raise ValueError("the tower has just failed on the same image") from None
                self.rows = done.value
        return self.rows


def _self_attention_layer(builder: LayerBuilder, config: MllamaTextConfig) -> DecoderLayer:
    attention = SelfAttention(builder / "self_attn", config, qkv_bias=False, out_bias=False, qk_norm=False)
    mlp = GatedMLP(builder / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)
    return DecoderLayer(builder, config, attention, mlp)


def _gate(builder: LayerBuilder, name: str) -> float:
    return float(np.tanh(builder.array(name, 1)[0]))


class CrossAttentionLayer:
    """It leaves a token unchanged that has no image before it."""

    def __init__(self, builder: LayerBuilder, config: MllamaTextConfig, max_rows: int) -> None:
        width, head_dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        attention = builder / "cross_attn"
        q, kv = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        self.ops, self.scale = builder.ops, head_dim**-0.5
        self.input_layernorm = builder.rms_norm("input_layernorm", width, eps)
        self.q_proj = attention.linear("q_proj", width, q)
        self.kv_proj = attention.fused_linear(width, k_proj=kv, v_proj=kv)
        self.o_proj = attention.linear("o_proj", q, width)
        self.q_norm = attention.rms_norm("q_norm", head_dim, eps)
        self.k_norm = attention.rms_norm("k_norm", head_dim, eps)
        self.cache = builder.kv_cache(CrossSpec(len(kv) // head_dim, head_dim, max_rows))
        self.attention_gate = _gate(builder, "cross_attn_attn_gate")
        self.post_attention_layernorm = builder.rms_norm("post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(builder / "mlp", width, config.intermediate_size, config.hidden_act)
        gates = np.full((max_rows + 1, 1), _gate(builder, "cross_attn_mlp_gate"), np.float32)
        gates[0] = 0
        self.mlp_gate_by_rows_seen = self.ops.upload(gates)

    def store(self, rows: Tensor, group: GroupBatch) -> None:
        keys, values = self.kv_proj(rows)
        self.ops.write_kv(group.pages[self.cache.layer], self.k_norm(keys), values, group.slots)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        queries = self.q_norm(self.q_proj(self.input_layernorm(hidden)))
        hidden = hidden + self.o_proj(self.cache.attend(queries, batch, self.scale)) * self.attention_gate
        _, num_rows_seen = self.ops.split(batch.groups[self.cache.group].key_ranges, [2, 1])
        gate = self.ops.take_rows(self.mlp_gate_by_rows_seen, num_rows_seen)
        return hidden + self.mlp(self.post_attention_layernorm(hidden)) * gate


def _vision_layer(builder: LayerBuilder, config: MllamaVisionConfig) -> EncoderLayer:
    width = config.hidden_size
    return EncoderLayer(
        builder.ops,
        head_dim=width // config.attention_heads,
        norm1=builder.layer_norm("input_layernorm", width, config.norm_eps),
        qkv_proj=(builder / "self_attn").fused_linear(width, q_proj=width, k_proj=width, v_proj=width),
        out_proj=builder.linear("self_attn.o_proj", width, width),
        norm2=builder.layer_norm("post_attention_layernorm", width, config.norm_eps),
        mlp=MLP(builder / "mlp", width, config.intermediate_size, config.hidden_act),
    )


def _gated_vision_layer(builder: LayerBuilder, config: MllamaVisionConfig) -> EncoderLayer:
    layer, gate_attn, gate_ffn = _vision_layer(builder, config), _gate(builder, "gate_attn"), _gate(builder, "gate_ffn")
    return replace(layer, out_proj=lambda x: layer.out_proj(x) * gate_attn, mlp=lambda x: layer.mlp(x) * gate_ffn)


class ShapeEmbedding:
    """For each arrangement of tiles, `num_rows` rows, behind a gate."""

    def __init__(self, builder: LayerBuilder, name: str, config: MllamaVisionConfig, num_rows: int) -> None:
        self.ops, self.width, self.gate = builder.ops, config.hidden_size, _gate(builder, "gate")
        self.table = builder.embedding(name, len(config.supported_aspect_ratios) + 1, num_rows * self.width)

    def __call__(self, shape_id: int, rows: np.ndarray) -> Tensor:
        """Row -1 is zeros."""
        table = self.ops.reshape(self.table(self.ops.upload(np.array([[shape_id]], np.int32))), self.width)
        return self.ops.take_rows(table, self.ops.upload(rows.astype(np.int32)[:, None])) * self.gate


class MllamaVision:
    """All tiles of an image see each other. A tile's rows are a class token and its patches.

    Every image is filled up with blank tiles, and every tile with blank rows to a multiple of 8. The model was
    trained with a mask that hides this padding only from itself, so it has to be computed.
    """

    def __init__(self, builder: LayerBuilder, config: MllamaVisionConfig) -> None:
        self.ops, self.patch_size, width = builder.ops, config.patch_size, config.hidden_size
        self.max_tiles, self.rows_per_tile = config.max_num_tiles, (config.image_size // self.patch_size) ** 2 + 1
        kernel = (config.num_channels, self.patch_size, self.patch_size)
        self.patch_embedding = convolution(builder / "patch_embedding", width, *kernel, bias=False)
        self.pre_tile, self.post_tile = (
            ShapeEmbedding(builder / f"{when}_tile_positional_embedding", "embedding", config, self.max_tiles)
            for when in ("pre", "post")
        )
        positional = builder / "gated_positional_embedding"
        self.tile_positions = ShapeEmbedding(positional, "tile_embedding", config, self.max_tiles * self.rows_per_tile)
        positions = (1 - self.tile_positions.gate) * positional.array("embedding", self.rows_per_tile, width)
        positions[0] += builder.array("class_embedding", width)
        self.positions = self.ops.upload(np.tile(positions, (self.max_tiles, 1)))
        self.layernorm_pre = builder.layer_norm("layernorm_pre", width, config.norm_eps)
        self.layernorm_post = builder.layer_norm("layernorm_post", width, config.norm_eps)
        self.layers = [
            self.ops.record(_vision_layer(builder / "transformer.layers" / i, config))
            for i in range(config.num_hidden_layers)
        ]
        self.global_layers = [
            self.ops.record(_gated_vision_layer(builder / "global_transformer.layers" / i, config))
            for i in range(config.num_global_layers)
        ]
        self.kept_layers = config.intermediate_layers_indices

    def encode(self, tiles: np.ndarray, shape_id: int) -> Generator[int, None, Tensor]:
        """From [tiles, channels, side, side] to the features of their rows."""
        ops, num_real = self.ops, len(tiles) * self.rows_per_tile
        # The blank rows of all tiles go last, so that the real rows are one range.
        rows = np.arange(self.max_tiles * self.rows_per_tile, dtype=np.int32)
        tile_of_blank = np.arange(self.max_tiles).repeat(-self.rows_per_tile % 8)
        sources = np.pad(rows, (0, len(tile_of_blank)), constant_values=-1)
        hidden = ops.take_rows(self._embed(tiles, shape_id, rows), ops.upload(sources[:, None]))
        seen = np.zeros((len(sources), 2), np.int32)
        seen[:num_real, 1], seen[num_real:, 1] = len(sources), num_real
        ranges, kept = ops.upload(seen), {}
        for index, layer in enumerate(self.layers):
            if index in self.kept_layers:  # its input, as in Meta's code; transformers 5 keeps its output
                kept[index] = ops.download(hidden)[:num_real].copy()
            hidden = layer(hidden, ranges)
            yield len(sources)
        tile_of_row = np.concatenate([rows // self.rows_per_tile, tile_of_blank])
        hidden = self.layernorm_post(hidden) + self.post_tile(shape_id, tile_of_row)
        for layer in self.global_layers:
            hidden = layer(hidden, ranges)
            yield len(sources)
        earlier = np.stack([kept[index] for index in self.kept_layers], axis=-1).reshape(num_real, -1)
        return ops.upload(np.concatenate([ops.download(hidden)[:num_real], earlier], axis=1))

    def _embed(self, tiles: np.ndarray, shape_id: int, rows: np.ndarray) -> Tensor:
        patches = np.stack([patchify(tile, self.patch_size).reshape(self.rows_per_tile - 1, -1) for tile in tiles])
        patches = np.pad(patches, ((0, self.max_tiles - len(tiles)), (1, 0), (0, 0)))
        tile_of_patch = np.where(rows % self.rows_per_tile, rows // self.rows_per_tile, -1)
        hidden = self.patch_embedding(self.ops.upload(patches.reshape(len(rows), -1)))
        hidden = hidden + self.pre_tile(shape_id, tile_of_patch) + self.positions + self.tile_positions(shape_id, rows)
        return self.layernorm_pre(hidden)
