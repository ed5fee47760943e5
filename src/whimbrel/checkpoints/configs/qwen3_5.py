"""The decoders of Qwen3.5 and its successors, and Qwen3-Next."""

from typing import Any, Literal

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.qwen3_vl import Qwen35VisionConfig, WithQwen3VisionConfig
from whimbrel.checkpoints.configs.recurrent import KeyDim, Taps
from whimbrel.checkpoints.configs.rope import PartialRopeConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Depth, Index, Positive, Values, renamed


class Qwen35Rope(PartialRopeConfig, frozen=True):
    partial_rotary_factor: Positive = 0.25
    mrope_section: tuple[Index, ...] = (11, 11, 10)


class Qwen35TextConfig(LlamaConfig, frozen=True):
    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    max_position_embeddings: Count = 32768
    eos_token_id: Any = None
    rope_parameters: Qwen35Rope = Qwen35Rope()
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"  # of the recurrent layers
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: KeyDim = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    full_attention_interval: Count = 4
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = DERIVED

    def derived(self) -> Values:
        are_recurrent = ((layer + 1) % self.full_attention_interval for layer in range(self.num_hidden_layers))
        kinds = tuple("linear_attention" if is_recurrent else "full_attention" for is_recurrent in are_recurrent)
        return super().derived() | {"layer_types": kinds}

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")
        self.require_multiple("linear_num_value_heads", of="linear_num_key_heads")
        self.require(self.hidden_act == "silu", "hidden_act", "is not supported; it must be silu")


class Qwen35MoeTextConfig(Qwen35TextConfig, frozen=True):
    hidden_size: Count = 2048
    num_hidden_layers: Depth = 40
    num_key_value_heads: Count = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[Index, ...] = ()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(renamed(values, num_experts="num_local_experts"))

    def check(self) -> None:
        super().check()
        self.require_at_most("num_experts_per_tok", "num_experts")

    def has_experts(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0


class Qwen3NextConfig(Qwen35MoeTextConfig, frozen=True):
    vocab_size: Count = 151936
    intermediate_size: Count = 5632
    num_hidden_layers: Depth = 48
    num_experts: Count = 512
    num_experts_per_tok: Count = 10


class Qwen35Config(WithQwen3VisionConfig, frozen=True):
    text_config: Qwen35TextConfig = Qwen35TextConfig()
    vision_config: Qwen35VisionConfig | None = None


class Qwen35MoeConfig(Qwen35Config, frozen=True):
    text_config: Qwen35MoeTextConfig = Qwen35MoeTextConfig()
