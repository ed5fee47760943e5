"""GLM-4.7-Flash: multi-head latent attention, and experts that are chosen by sigmoid."""

import math

from whimbrel.checkpoints.configs.glm4_moe_lite import Glm4MoeLiteConfig
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.models.batch import Batch
from whimbrel.models.caches import LatentSpec
from whimbrel.models.families.llama import Llama
from whimbrel.models.layers.basic import Linear, LinearByHead, RMSNorm
from whimbrel.models.layers.builder import LayerBuilder
from whimbrel.models.layers.decoder import DecoderLayer, FeedForward, GatedMLP
from whimbrel.models.layers.moe import SigmoidRouter, SparseMLP
from whimbrel.models.layers.names import find_experts
from whimbrel.models.layers.rope import Rope, Rotation, rope_frequencies
from whimbrel.models.layers.sharding import Shard
from whimbrel.ops.interface import SigmoidRouting, Tensor

_LATENT_EPS = 1e-6  # transformers gives the latents' norms this, whatever the config says


class Glm4MoeLite(Llama[Glm4MoeLiteConfig]):
    def __init__(self, builder: LayerBuilder, config: Glm4MoeLiteConfig) -> None:
        super().__init__(builder, config)
        builder.weights.ignore(prefix=f"model.layers.{config.num_hidden_layers}.")  # it predicts a second token

    def make_rope(self, config: Glm4MoeLiteConfig) -> Rope:
        if not config.rope_interleave:
            return super().make_rope(config)
        frequencies, scale = rope_frequencies(config.rope_parameters, config.head_dim)
        return Rope(self.ops, frequencies.repeat(2)[None], 1, scale)

    def make_layer(self, builder: LayerBuilder, config: Glm4MoeLiteConfig, index: int) -> DecoderLayer:
        attention = LatentAttention(builder / "self_attn", config)
        return DecoderLayer(builder, config, attention, self.make_mlp(builder / "mlp", config, index))

    def make_mlp(self, builder: LayerBuilder, config: Glm4MoeLiteConfig, index: int) -> FeedForward:
        if config.mlp_layer_types[index] == "dense":
            return super().make_mlp(builder, config, index)
        width, count, inner_width = config.hidden_size, config.n_routed_experts, config.moe_intermediate_size
        routing = SigmoidRouting(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            config.routed_scaling_factor,
            config.n_group,
            config.topk_group,
        )
        router = SigmoidRouter(
            builder, "gate", width, count, routing, builder.row("gate.e_score_correction_bias", count)
        )
        experts = builder.experts(*find_experts(builder, count, width, inner_width), config.hidden_act)
        if not config.n_shared_experts:
            return SparseMLP(router, experts)
        shared = GatedMLP(builder / "shared_experts", width, config.n_shared_experts * inner_width, config.hidden_act)
        return SparseMLP(router, experts, shared)


class LatentAttention:
    """A token's keys and values all follow from one latent, and share one rotary part. Only those two are cached.

    `kv_b_proj`, which would expand a latent, is moved to the other side: its part for keys takes each query into the
    latents' space, and its part for values is applied to the mixed latents. So all heads read the same cached row.
    """

    def __init__(self, builder: LayerBuilder, config: Glm4MoeLiteConfig) -> None:
        self.ops, width, bias = builder.ops, config.hidden_size, config.attention_bias
        self.plain_dim, self.rotary_dim = config.qk_nope_head_dim, config.qk_rope_head_dim
        self.latent_dim, head_dim = config.kv_lora_rank, self.plain_dim + self.rotary_dim
        heads, _ = builder.shard_heads(config.num_attention_heads, config.num_attention_heads, 1)
        self.num_heads = len(heads)
        self.to_queries: list[Linear | RMSNorm]
        if rank := config.q_lora_rank:
            self.to_queries = [
                builder.linear("q_a_proj", width, rank, bias),
                builder.rms_norm("q_a_layernorm", rank, _LATENT_EPS),
                builder.linear("q_b_proj", rank, heads.times(head_dim)),
            ]
        else:
            self.to_queries = [builder.linear("q_proj", width, heads.times(head_dim))]
        self.kv_a_proj = builder.for_values().linear(
            "kv_a_proj_with_mqa", width, self.latent_dim + self.rotary_dim, bias
        )
        self.kv_a_layernorm = builder.rms_norm("kv_a_layernorm", self.latent_dim, _LATENT_EPS)
        self.k_b_proj, self.v_b_proj = _expansions(builder.for_values(), config, heads)
        self.o_proj = builder.linear("o_proj", heads.times(config.v_head_dim), width, bias)
        self.cache = builder.kv_cache(LatentSpec(1, self.latent_dim + self.rotary_dim, latent_dim=self.latent_dim))
        self.scale, rope = head_dim**-0.5, config.rope_parameters
        if rope.rope_type != "default":
            self.scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2

    def __call__(self, hidden: Tensor, rotate: Rotation, batch: Batch) -> Tensor:
        latents, rotary_keys = self.ops.split(self.kv_a_proj(hidden), [self.latent_dim, self.rotary_dim])
        self.cache.write(self.ops.join([self.kv_a_layernorm(latents), rotate(rotary_keys)]), None, batch)
        mixed = self.cache.attend(self.latent_queries(hidden, rotate), batch, self.scale)
        return self.o_proj(self.v_b_proj(mixed))

    def latent_queries(self, hidden: Tensor, rotate: Rotation) -> Tensor:  # [tokens, heads * (latent + rotary)]
        ops, count = self.ops, self.num_heads
        for layer in self.to_queries:
            hidden = layer(hidden)
        heads = ops.reshape(hidden, self.plain_dim + self.rotary_dim)  # a row for each head
        plain, rotary = ops.split(heads, [self.plain_dim, self.rotary_dim])
        latent = self.k_b_proj(ops.reshape(plain, count * self.plain_dim))
        rotary = rotate(ops.reshape(rotary, count * self.rotary_dim))
        heads = ops.join([ops.reshape(latent, self.latent_dim), ops.reshape(rotary, self.rotary_dim)])
        return ops.reshape(heads, count * (self.latent_dim + self.rotary_dim))


def _expansions(builder: LayerBuilder, config: Glm4MoeLiteConfig, heads: Shard) -> tuple[LinearByHead, LinearByHead]:
    """The two parts of `kv_b_proj`, in which each head has the rows for its key and then those for its value."""
    key_dim, value_dim, latent_dim = config.qk_nope_head_dim, config.v_head_dim, config.kv_lora_rank
    own = slice(heads.start, heads.end)

    def key_parts(matrix: Matrix) -> list[Matrix]:
        return [head.rows(0, key_dim).transposed() for head in matrix.split_rows(heads.total)[own]]

    def value_parts(matrix: Matrix) -> list[Matrix]:
        return [head.rows(key_dim, key_dim + value_dim) for head in matrix.split_rows(heads.total)[own]]

    keys: list[Matrix] = []
    values: list[Matrix] = []
    if builder.has("k_b_proj.weight"):  # a GGUF has them cut, and they stay as it quantized them
        keys = builder.expert_matrices("k_b_proj.weight", heads.total, latent_dim, key_dim)
        values = builder.expert_matrices("v_b_proj.weight", heads.total, value_dim, latent_dim)
        whole = Matrix.stack([part for k, v in zip(keys, values, strict=True) for part in (k.transposed(), v)])
    else:
        whole = builder.matrix("kv_b_proj.weight", heads.total * (key_dim + value_dim), latent_dim)
    return (
        builder.linear_by_head("kv_b_proj", whole, key_parts, keys[own]),
        builder.linear_by_head("kv_b_proj", whole, value_parts, values[own]),
    )
