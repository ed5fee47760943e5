"""What the engine asks of a family."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TypeAlias

import numpy as np

from whimbrel.core.request import MediaTensors, Modality
from whimbrel.models.batch import Batch, GroupBatch
from whimbrel.ops.interface import Tensor

Encoding: TypeAlias = Generator[int, None, np.ndarray]
"""A tower at work. After each layer it yields the rows that went through, and other requests get a turn.

It returns the item's rows, float32 [num_rows, width].
"""


class Model(ABC):
    """Built as `Family(builder, config)`, which names every weight that it will use."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    num_position_axes = 1
    max_span_tokens = 0  # the longest of a prompt's spans

    @property
    def media_width(self) -> int:
        """Of a tower's rows. They are wider than the model where they also feed later layers."""
        return self.hidden_size

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The final hidden states of `batch.wanted_rows`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def encode(self, modality: Modality, tensors: MediaTensors) -> Encoding:
        raise ValueError(f"this model has no tower for {modality}")

    def store_media(self, rows: Tensor, group: GroupBatch) -> None:
        """For a cache that keeps "media": write one item's keys and values to `group.slots`, in every layer."""
        raise ValueError("this model has no cross-attention")
