"""The order of Qwen3.5's value heads. A checkpoint has those of one key head together; in a GGUF they take turns."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ValueHeads:
    """Each order gives, for every output of the checkpoint, its place in the GGUF."""

    num_heads: int
    head_dim: int
    num_key_heads: int
    key_dim: int

    @staticmethod
    def of_config(config: dict[str, Any]) -> "ValueHeads | None":
        """None for a model that has no such layers."""
        keys = "linear_num_value_heads", "linear_value_head_dim", "linear_num_key_heads", "linear_key_head_dim"
        return ValueHeads(*(config[key] for key in keys)) if config.keys() >= set(keys) else None

    @property
    def width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def heads(self) -> np.ndarray:
        return np.arange(self.num_heads).reshape(-1, self.num_key_heads).T.ravel()

    @property
    def values(self) -> np.ndarray:
        return (self.heads[:, None] * self.head_dim + np.arange(self.head_dim)).ravel()

    @property
    def channels(self) -> np.ndarray:
        """Queries, keys and values."""
        return np.concatenate([np.arange(2 * self.key_width), 2 * self.key_width + self.values])
