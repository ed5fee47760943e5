"""Gemma 4: dense, with experts, the E-series with its shared KV and per-layer embeddings, and the unified 12B."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from whimbrel.checkpoints.configs.gemma4 import BaseGemma4Config, Gemma4Config, Gemma4TextConfig, Gemma4UnifiedConfig
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch
from whimbrel.models.caches import CacheSpec, FullSpec, WindowSpec
from whimbrel.models.families.gemma4.audio import AudioTower, SampleEmbedder
from whimbrel.models.families.gemma4.vision import PixelEmbedder, VisionTower
from whimbrel.models.layers.basic import KVCache, RMSNorm
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import GatedMLP
from whimbrel.models.layers.names import find_decoder, find_experts
from whimbrel.models.layers.rope import Rope, Rotation
from whimbrel.models.model import Encoding, Model
from whimbrel.ops.interface import Tensor

Tower: TypeAlias = Callable[[MediaTensors], Encoding]

_MAX_IMAGE_TOKENS = 1120


class Attention:
    """Queries, keys and values are all normed, and scores are not scaled."""

    def __init__(self, builder: LayerBuilder, config: Gemma4TextConfig, is_sliding: bool) -> None:
        width, head_dim = config.hidden_size, config.head_dim
        q, kv = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        widths = {"q_proj": q, "k_proj": kv}
        if is_sliding or not config.attention_k_eq_v:
            widths["v_proj"] = kv
        bias, eps = config.attention_bias, config.rms_norm_eps
        self.qkv_proj = builder.fused_linear(width, bias, None, **widths)
        self.o_proj = builder.linear("o_proj", q, width, bias)
        self.q_norm, self.k_norm = builder.rms_norm("q_norm", head_dim, eps), builder.rms_norm("k_norm", head_dim, eps)
        self.v_norm = builder.weightless_norm(head_dim, eps)
        spec: CacheSpec = FullSpec(len(kv) // head_dim, head_dim)
        if is_sliding:
            spec = WindowSpec(len(kv) // head_dim, head_dim, config.sliding_window, _sees_whole_images(config))
        self.cache = builder.kv_cache(spec)

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        projected = self.qkv_proj(hidden)
        queries, keys, values = projected[0], projected[1], projected[-1]  # without v_proj, k_proj makes both
        self.cache.write(rotate(self.k_norm(keys)), self.v_norm(values), batch)
        return self.o_proj(self.cache.attend(rotate(self.q_norm(queries)), batch, 1.0))


class SharedAttention:
    """Has only queries, and reads the keys and values of an earlier layer."""

    def __init__(self, builder: LayerBuilder, config: Gemma4TextConfig, cache: KVCache) -> None:
        width = config.hidden_size
        q, _ = builder.shard_heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        self.q_proj = builder.linear("q_proj", width, q, config.attention_bias)
        self.o_proj = builder.linear("o_proj", q, width, config.attention_bias)
        self.q_norm = builder.rms_norm("q_norm", config.head_dim, config.rms_norm_eps)
        self.cache = cache
        for name in ("k_proj", "v_proj", "k_norm"):  # the published files hold them, though nothing reads them
            builder.weights.ignore(prefix=f"{builder.prefix}{name}.")

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        return self.o_proj(self.cache.attend(rotate(self.q_norm(self.q_proj(hidden))), batch, 1.0))


class ExpertBlock:
    """Experts that work beside the dense MLP, not in its place."""

    def __init__(self, builder: LayerBuilder, config: Gemma4TextConfig) -> None:
        width, inner_width, count = config.hidden_size, config.moe_intermediate_size, config.num_experts
        self.ops, self.top_k, eps = builder.ops, config.top_k_experts, config.rms_norm_eps
        self.router_norm = RMSNorm(
            self.ops, self.ops.upload(builder.array("router.scale", width)[None] * width**-0.5), eps
        )
        self.router = builder.unquantized().linear("router.proj", width, count)
        self.per_expert_scale = self.ops.upload(builder.array("router.per_expert_scale", count)[:, None])
        self.experts = builder.experts(*find_experts(builder, count, width, inner_width), config.hidden_activation)
        self.post_feedforward_layernorm_1 = builder.rms_norm("post_feedforward_layernorm_1", width, eps)
        self.pre_feedforward_layernorm_2 = builder.rms_norm("pre_feedforward_layernorm_2", width, eps)
        self.post_feedforward_layernorm_2 = builder.rms_norm("post_feedforward_layernorm_2", width, eps)

    def __call__(self, hidden: Tensor, dense: Tensor) -> Tensor:
        ids, shares = self.ops.route(self.router(self.router_norm(hidden)), self.top_k, True)
        shares = shares * self.ops.take_rows(self.per_expert_scale, ids)
        sparse = self.experts(self.pre_feedforward_layernorm_2(hidden), ids, shares)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class PerLayerEmbeddings:
    """A narrow embedding of each token for each layer: [tokens, layers * width]."""

    def __init__(self, builder: LayerBuilder, config: Gemma4TextConfig, vocab_size: int) -> None:
        self.width, self.hidden_size = config.hidden_size_per_layer_input, config.hidden_size
        self.widths = [self.width] * config.num_hidden_layers
        num_stored = builder.weights.num_rows(f"{builder.prefix}embed_tokens_per_layer.weight")
        num_tokens = max(num_stored or config.vocab_size_per_layer_input, vocab_size)
        self.embed_tokens_per_layer = builder.embedding("embed_tokens_per_layer", num_tokens, sum(self.widths))
        self.per_layer_model_projection = builder.linear(
            "per_layer_model_projection", self.hidden_size, sum(self.widths)
        )
        self.per_layer_projection_norm = builder.rms_norm("per_layer_projection_norm", self.width, config.rms_norm_eps)

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        projected = self.per_layer_projection_norm(self.per_layer_model_projection(embeddings) * self.hidden_size**-0.5)
        return (projected + self.embed_tokens_per_layer(token_ids) * self.width**0.5) * 2**-0.5


class PerLayerInput:
    def __init__(self, builder: LayerBuilder, config: Gemma4TextConfig) -> None:
        width, narrow = config.hidden_size, config.hidden_size_per_layer_input
        activation = config.hidden_activation
        self.per_layer_input_gate = builder.linear("per_layer_input_gate", width, narrow, activation=activation)
        self.per_layer_projection = builder.linear("per_layer_projection", narrow, width)
        self.post_per_layer_input_norm = builder.rms_norm("post_per_layer_input_norm", width, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        return self.post_per_layer_input_norm(self.per_layer_projection(self.per_layer_input_gate(hidden) * embedding))


class Gemma4Layer:
    def __init__(
        self, builder: LayerBuilder, config: Gemma4TextConfig, layer_type: str, shared_cache: KVCache | None
    ) -> None:
        width, eps, self.layer_type = config.hidden_size, config.rms_norm_eps, layer_type
        self.input_layernorm = builder.rms_norm("input_layernorm", width, eps)
        self.self_attn = (
            SharedAttention(builder / "self_attn", config, shared_cache)
            if shared_cache
            else Attention(builder / "self_attn", config, layer_type == "sliding_attention")
        )
        self.post_attention_layernorm = builder.rms_norm("post_attention_layernorm", width, eps)
        self.pre_feedforward_layernorm = builder.rms_norm("pre_feedforward_layernorm", width, eps)
        inner_width = config.intermediate_size * (2 if shared_cache and config.use_double_wide_mlp else 1)
        self.mlp = GatedMLP(builder / "mlp", width, inner_width, config.hidden_activation)
        self.expert_block = ExpertBlock(builder, config) if config.enable_moe_block else None
        self.post_feedforward_layernorm = builder.rms_norm("post_feedforward_layernorm", width, eps)
        self.per_layer_input = PerLayerInput(builder, config) if config.hidden_size_per_layer_input else None
        self.layer_scalar = builder.row("layer_scalar", 1)

    def attend(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:  # [tokens, width]
        return hidden + self.post_attention_layernorm(self.self_attn(self.input_layernorm(hidden), rotate, batch))

    def feed_forward(self, hidden: Tensor, own_embedding: Tensor | None) -> Tensor:
        update = self.mlp(self.pre_feedforward_layernorm(hidden))
        if self.expert_block:
            update = self.expert_block(hidden, update)
        hidden = hidden + self.post_feedforward_layernorm(update)
        if self.per_layer_input:
            hidden = hidden + self.per_layer_input(hidden, own_embedding)
        return hidden * self.layer_scalar


class Gemma4Decoder(Model):
    def __init__(self, builder: LayerBuilder, config: BaseGemma4Config) -> None:
        self.ops, text = builder.ops, config.text_config
        names = find_decoder(builder, "model.language_model", "lm_head", text.vocab_size, config.is_tied)
        body, self.vocab_size, self.hidden_size = builder / names.body, names.vocab_size, text.hidden_size
        self.max_positions = text.max_position_embeddings
        self.max_span_tokens = _MAX_IMAGE_TOKENS if _sees_whole_images(text) else 0
        self.text_ids = self.ops.upload(_text_ids(config, self.vocab_size))
        self.embed_tokens = builder.embedding(names.embedding, self.vocab_size, self.hidden_size)
        self.per_layer = PerLayerEmbeddings(body, text, self.vocab_size) if text.hidden_size_per_layer_input else None
        self.num_writing_layers = text.num_hidden_layers - text.num_kv_shared_layers
        self.layers: list[Gemma4Layer] = []
        self.ropes: dict[str, Rope] = {}
        caches: dict[str, KVCache] = {}  # the latest of each type
        for index, layer_type in enumerate(text.layer_types[: text.num_hidden_layers]):
            own, is_shared = text.of_layer(index), index >= self.num_writing_layers
            layer = Gemma4Layer(body / "layers" / index, own, layer_type, caches[layer_type] if is_shared else None)
            self.layers.append(layer)
            caches[layer_type] = layer.self_attn.cache
            self.ropes[layer_type] = Rope.from_config(self.ops, text.rope_parameters[layer_type], own.head_dim)
        self.norm = body.rms_norm("norm", self.hidden_size, text.rms_norm_eps)
        self.lm_head = builder.head(names.head, self.hidden_size, self.vocab_size)
        self.logit_cap = text.final_logit_softcapping
        self.towers: dict[Modality, Tower] = {}

    def forward(self, batch: Batch) -> Tensor:
        ops = self.ops
        token_ids = ops.take_rows(self.text_ids, batch.token_ids)
        hidden = self.embed_tokens(token_ids) * self.hidden_size**0.5
        hidden = ops.put_rows(hidden, batch.media_targets, batch.media_rows)
        embeddings: list[Tensor | None] = [None] * len(self.layers)
        if self.per_layer:
            embeddings = ops.split(self.per_layer(token_ids, hidden), self.per_layer.widths)
        rotations = {name: rope(batch.positions) for name, rope in self.ropes.items()}
        for index, layer in enumerate(self.layers):
            hidden = layer.attend(hidden, rotations[layer.layer_type], batch)
            # Once the last keys are written, no token matters to another. A prompt skips 20 of E2B's 35 layers.
            if index + 1 == self.num_writing_layers:
                wanted = partial(ops.take_rows, indices=batch.wanted_rows)
                hidden = wanted(hidden)
                if self.per_layer:
                    embeddings[index:] = map(wanted, embeddings[index:])
                if layer is not self.layers[-1]:
                    rotations = {name: replace(each, table=wanted(each.table)) for name, each in rotations.items()}
                    batch = replace(
                        batch, groups=[replace(group, key_ranges=wanted(group.key_ranges)) for group in batch.groups]
                    )
            hidden = layer.feed_forward(hidden, embeddings[index])
        return self.norm(hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.logit_cap
        return self.ops.activate(logits * (1 / cap), "tanh") * cap if cap else logits

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        return self.towers[modality](tensors) if modality in self.towers else super().encode(modality, tensors)


class Gemma4(Gemma4Decoder):
    def __init__(self, builder: LayerBuilder, config: Gemma4Config) -> None:
        super().__init__(builder, config)
        tower = _towers_place(builder)
        if config.vision_config:
            self.towers["image"] = self.towers["video"] = VisionTower(tower, config.vision_config, self.hidden_size)
        if config.audio_config:
            self.towers["audio"] = AudioTower(tower, config.audio_config, self.hidden_size)


class Gemma4Unified(Gemma4Decoder):
    def __init__(self, builder: LayerBuilder, config: Gemma4UnifiedConfig) -> None:
        super().__init__(builder, config)
        tower = _towers_place(builder)
        if config.vision_config:
            self.towers["image"] = self.towers["video"] = PixelEmbedder(tower, config.vision_config, self.hidden_size)
        if config.audio_config:
            self.towers["audio"] = SampleEmbedder(tower, config.audio_config, self.hidden_size)


def _towers_place(builder: LayerBuilder) -> LayerBuilder:
    is_bare = any(builder.has(f"embed_{kind}.embedding_projection.weight") for kind in ("vision", "audio"))
    return (builder if is_bare else builder / "model").for_tower()


def _sees_whole_images(config: Gemma4TextConfig) -> bool:
    """If so, in the sliding layers only, and looking back no further than their window."""
    return config.use_bidirectional_attention == "vision"


def _text_ids(config: BaseGemma4Config, vocab_size: int) -> np.ndarray:
    """The id that each token is looked up by: a media placeholder counts as padding."""
    ids = np.arange(vocab_size, dtype=np.int32)
    placeholders = (config.image_token_id, config.audio_token_id, config.video_token_id)
    ids[np.isin(ids, [each for each in placeholders if each is not None])] = config.text_config.pad_token_id
    return ids[:, None]
