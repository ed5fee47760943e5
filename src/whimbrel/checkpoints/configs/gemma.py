"""Gemma 2, and Gemma 3's decoder."""

from typing import Any

from whimbrel.checkpoints.configs.llama import WindowedConfig
from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.checkpoints.configs.section import Activation, Count, Depth, NotNegative, Positive, Values


class GemmaConfig(WindowedConfig, frozen=True):
    """What both have."""

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    hidden_activation: Activation = "gelu_tanh"
    tie_word_embeddings: bool = True
    eos_token_id: Any = 1
    query_pre_attn_scalar: Positive = 256
    final_logit_softcapping: NotNegative | None = None
    use_bidirectional_attention: bool = False

    def check(self) -> None:
        super().check()
        mode = "use_bidirectional_attention"
        self.require(not self.use_bidirectional_attention, mode, "means that this model cannot generate text")


class Gemma2Config(GemmaConfig, frozen=True):
    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    final_logit_softcapping: NotNegative | None = 30.0
    attn_logit_softcapping: NotNegative | None = 50.0

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0


class Gemma3TextConfig(GemmaConfig, frozen=True):
    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    sliding_window_pattern: Count = 6
    rope_parameters: RopeConfig = RopeConfig(rope_theta=1e6)  # of the layers that see everything
    sliding_rope: RopeConfig = RopeConfig()

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """transformers 5 has `rope_parameters` by layer type. Older files have a second theta."""
        sliding = {"rope_theta": values.get("rope_local_base_freq")}
        by_type = values.get("rope_parameters")
        if isinstance(by_type, dict) and by_type.keys() & {"full_attention", "sliding_attention"}:
            sliding = by_type.get("sliding_attention") or sliding
            values = values | {"rope_parameters": by_type.get("full_attention")}
        return super().upgraded(values | {"sliding_rope": sliding})

    def check(self) -> None:
        super().check()
        self.sliding_rope.check_fits(self.head_dim)

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0
