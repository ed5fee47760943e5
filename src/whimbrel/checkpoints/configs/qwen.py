"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, Index, Values, renamed


class Qwen2Config(LlamaConfig, frozen=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count = 32
    max_position_embeddings: Count = 32768
    eos_token_id: Any = None
    use_sliding_window: bool = False
    sliding_window: Index | None = 4096
    max_window_layers: Index = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = DERIVED

    def derived(self) -> Values:
        first = self.max_window_layers if self.use_sliding_window and self.sliding_window else self.num_hidden_layers
        kinds = ("sliding_attention" if i >= first else "full_attention" for i in range(self.num_hidden_layers))
        return super().derived() | {"layer_types": tuple(kinds)}

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")

    def window(self, layer: int) -> int | None:
        is_sliding = self.use_sliding_window and self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if is_sliding else None


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Count = 128


class Qwen3MoeConfig(Qwen2Config, frozen=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Depth = 24
    num_key_value_heads: Count = 4
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[Index, ...] = ()
    moe_intermediate_size: Count = 768
    num_experts: Count = 128
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        values = renamed(values, num_experts="num_local_experts")
        return super().upgraded(values) | {"max_window_layers": 0}  # a window holds in every layer

    def check(self) -> None:
        super().check()
        self.require(self.num_experts_per_tok <= self.num_experts, "num_experts_per_tok", "is more than num_experts")

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
