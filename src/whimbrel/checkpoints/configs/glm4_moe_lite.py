"""GLM-4.7-Flash."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, Index, NotNegative, Positive, Values


class Glm4MoeLiteConfig(LlamaConfig, frozen=True):
    """As in transformers, `head_dim` is the part of a head that turns."""

    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Depth = 47
    max_position_embeddings: Count = 202752
    rms_norm_eps: NotNegative = 1e-5
    eos_token_id: Any = 1
    # Attention
    num_attention_heads: Count = 20
    q_lora_rank: Count | None = 768
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 192
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 256
    rope_interleave: bool = True
    # Experts
    first_k_dense_replace: Index = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = DERIVED
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    n_shared_experts: Index = 1
    num_experts_per_tok: Count = 4
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.8

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(values | {"head_dim": None})

    def derived(self) -> Values:
        kinds = ("dense" if i < self.first_k_dense_replace else "sparse" for i in range(self.num_hidden_layers))
        return {
            "head_dim": self.qk_rope_head_dim,
            "num_key_value_heads": self.num_attention_heads,
            "mlp_layer_types": tuple(kinds),
        }

    def check(self) -> None:
        self.require(self.qk_rope_head_dim % 2 == 0, "qk_rope_head_dim", "must be even")
        super().check()
        self.require_each_layer("mlp_layer_types")
        self.require_multiple("n_routed_experts", of="n_group")
        self.require_at_most("topk_group", "n_group")
        num_choices = self.n_routed_experts // self.n_group * self.topk_group
        self.require(self.num_experts_per_tok <= num_choices, "num_experts_per_tok", f"must be {num_choices} at most")
