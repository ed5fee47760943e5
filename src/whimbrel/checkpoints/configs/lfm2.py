"""LFM2 and LFM2.5, dense and with experts."""

from typing import Annotated, Literal

from msgspec import Meta

from whimbrel.checkpoints.configs.llama import LlamaConfig
from whimbrel.checkpoints.configs.recurrent import Taps
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import DERIVED, Count, Index, NotNegative, Positive, Values

_Multiplier = Annotated[float, Meta(gt=0, le=1000, description="a number above 0 and up to 1,000")]
# Where a file has both, the first holds.
_OTHER_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size", "norm_eps": "rms_norm_eps"}


class Lfm2Config(LlamaConfig, frozen=True):
    vocab_size: Count = 65536
    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_key_value_heads: Count = 8
    max_position_embeddings: Count = 128000
    rms_norm_eps: NotNegative = 1e-5
    tie_word_embeddings: bool = True
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e6)
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: _Multiplier | None = 1.0
    block_multiple_of: Count = 256
    full_attn_idxs: tuple[Index, ...] | None = None
    layer_types: tuple[Literal["conv", "full_attention"], ...] = DERIVED

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        moved = {ours: values[theirs] for theirs, ours in _OTHER_KEYS.items() if values.get(theirs) is not None}
        return super().upgraded(values | moved)

    def derived(self) -> Values:
        layers = range(self.num_hidden_layers)
        attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
        kinds = tuple("full_attention" if layer in attending else "conv" for layer in layers)
        return super().derived() | {"layer_types": kinds}

    def check(self) -> None:
        super().check()
        self.require_each_layer("layer_types")
        self.require(self.mlp_width > 0, "intermediate_size", "leaves the MLP no width")

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        return -(-int(self.block_ffn_dim_multiplier * width) // self.block_multiple_of) * self.block_multiple_of


class Lfm2MoeConfig(Lfm2Config, frozen=True):
    hidden_size: Count = 2048
    intermediate_size: Count = 7168
    moe_intermediate_size: Count = 1792
    num_dense_layers: Index = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def check(self) -> None:
        super().check()
        self.require_at_most("num_experts_per_tok", "num_experts")

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size
