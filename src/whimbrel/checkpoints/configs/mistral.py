"""Mistral, Ministral, Ministral 3 and Mixtral."""

from whimbrel.checkpoints.configs.llama import WindowedConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import Count, Depth, Index, NotNegative, Values, renamed

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class MistralConfig(WindowedConfig, frozen=True):
    """Ministral's too, which has `layer_types`."""

    intermediate_size: Count = 14336
    num_key_value_heads: Count = 8
    max_position_embeddings: Count = 131072


class Ministral3Config(MistralConfig, frozen=True):
    vocab_size: Count = 131072
    num_hidden_layers: Depth = 34
    head_dim: Count = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: NotNegative = 1e-5
    sliding_window: Index | None = None

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(values | {"rope_parameters": values.get("rope_parameters") or _MINISTRAL3_ROPE})


class MixtralConfig(MistralConfig, frozen=True):
    rms_norm_eps: NotNegative = 1e-5
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e6)
    sliding_window: Index | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        return super().upgraded(renamed(values, num_local_experts="num_experts"))

    def check(self) -> None:
        super().check()
        self.require_at_most("num_experts_per_tok", "num_local_experts")
