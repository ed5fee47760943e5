"""Phi-3, Phi-3.5 and Phi-4."""

from typing import Any

from whimbrel.checkpoints.configs.llama import WindowedConfig
from whimbrel.checkpoints.configs.rope import PartialRopeConfig
from whimbrel.checkpoints.configs.section import Count, Index, NotNegative, Values


class Phi3Rope(PartialRopeConfig, frozen=True):
    @classmethod
    def upgraded(cls, values: Values) -> Values:
        """The first releases had other names for LongRoPE."""
        values = super().upgraded(values)
        return values | {"rope_type": "longrope"} if values.get("rope_type") in ("su", "yarn") else values


class Phi3Config(WindowedConfig, frozen=True):
    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    rms_norm_eps: NotNegative = 1e-5
    eos_token_id: Any = 32000
    sliding_window: Index | None = None
    rope_parameters: Phi3Rope = Phi3Rope()

    def slides(self, layer: int) -> bool:
        """Models without a window often name one that is longer than their context."""
        return 0 < (self.sliding_window or 0) < self.max_position_embeddings
