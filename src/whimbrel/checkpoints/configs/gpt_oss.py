"""gpt-oss."""

from typing import Any

from whimbrel.checkpoints.configs.llama import WindowedConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import Count, Depth, Index, NotNegative, Positive, Values

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_ALPHA = 1.702  # which makes the gate's activation quick_gelu


class GptOssConfig(WindowedConfig, frozen=True):
    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Depth = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count = 8
    head_dim: Count = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: NotNegative = 1e-5
    attention_bias: bool = True
    eos_token_id: Any = None
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1.5e5)
    sliding_window: Index | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = _ALPHA
    swiglu_limit: Positive = 7.0

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(values | {"rope_parameters": values.get("rope_parameters") or _ROPE})

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def check(self) -> None:
        super().check()
        self.require_at_most("num_experts_per_tok", "num_local_experts")
        self.require(self.swiglu_alpha == _ALPHA, "swiglu_alpha", f"is not supported; it must be {_ALPHA}")
