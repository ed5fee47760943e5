"""Granite and Granite MoE."""

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.section import Count, Index, Positive


class GraniteConfig(LlamaConfig, frozen=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class GraniteMoeConfig(GraniteConfig, frozen=True):
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Index = 0

    def check(self) -> None:
        super().check()
        self.require_at_most("num_experts_per_tok", "num_local_experts")
