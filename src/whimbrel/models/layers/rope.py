"""Rotary positions, and the ways in which models stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whimbrel.checkpoints.configs.rope import RopeConfig
from whimbrel.ops.interface import Ops, Tensor


@dataclass(frozen=True)
class Rotation:
    """The angles of one step's tokens, which all layers share."""

    ops: Ops
    table: Tensor
    pair_distance: int
    head_dim: int = 0  # if only a part of each head turns

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rotate(x, self.table, self.pair_distance, self.head_dim)


class NoRotation(Rotation):
    """For a layer that has no positions."""

    def __init__(self, ops: Ops) -> None:
        super().__init__(ops, None, 0)

    def __call__(self, x: Tensor) -> Tensor:
        return x


class Rope:
    def __init__(
        self, ops: Ops, frequencies: np.ndarray, pair_distance: int, scale: float = 1.0, head_dim: int = 0
    ) -> None:
        """`frequencies` is [position axes, elements]: how fast each element turns with each axis.

        `head_dim` is for heads that have more elements, which stand still.
        """
        self.ops, self.pair_distance, self.scale, self.head_dim = ops, pair_distance, scale, head_dim
        self.host_frequencies = frequencies.astype(np.float32)
        self.frequencies = ops.upload(self.host_frequencies)

    @classmethod
    def from_config(cls, ops: Ops, rope: RopeConfig, head_dim: int) -> "Rope":
        """One position a token, and element i turns with the one half of the turning part further on."""
        frequencies, scale = rope_frequencies(rope, head_dim)
        return cls(ops, np.tile(frequencies, 2)[None], len(frequencies), scale, head_dim)

    def __call__(self, positions: Tensor) -> Rotation:
        table = self.ops.rotation(positions, self.frequencies, self.scale)
        return Rotation(self.ops, table, self.pair_distance, self.head_dim)


def rope_frequencies(rope: RopeConfig, head_dim: int) -> tuple[np.ndarray, float]:
    """A frequency for each pair that turns, and the factor on cosines and sines."""
    return _STRETCHES[rope.rope_type](plain_frequencies(rope.rope_theta, rope.rotary_dim(head_dim)), rope)


def plain_frequencies(theta: float, head_dim: int) -> np.ndarray:
    # Rounded where transformers rounds: at position 100,000 the last bit of a frequency shows.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return 1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)


def stretched_positions(rope: RopeConfig, max_positions: int) -> int:
    if rope.rope_type == "yarn":
        # Users turn YaRN on by adding it to config.json, and seldom raise max_position_embeddings to match.
        return max(max_positions, int(min(rope.factor * rope.original_max_position_embeddings, 2**31 - 1)))
    if rope.rope_type == "longrope" and rope.long_factor != rope.short_factor:
        # The short factors hold only so far. `RopeConfig.for_context` puts the long ones in their place.
        return min(max_positions, rope.original_max_position_embeddings)
    return max_positions


def _slowed(frequencies: np.ndarray, factor: float, blend: np.ndarray) -> np.ndarray:
    blend = blend.clip(0, 1)
    return frequencies * (1 - blend) + frequencies / factor * blend


def _llama3(frequencies: np.ndarray, rope: RopeConfig) -> tuple[np.ndarray, float]:
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = rope.low_freq_factor, rope.high_freq_factor
    blend = (high - turns) / (high - low) if high != low else (turns < low).astype(np.float32)
    return _slowed(frequencies, rope.factor, blend), 1.0


def _yarn(frequencies: np.ndarray, rope: RopeConfig) -> tuple[np.ndarray, float]:
    def index_with(turns: float) -> float:
        wavelengths = rope.original_max_position_embeddings / (2 * math.pi * turns)
        return len(frequencies) * math.log(wavelengths, rope.rope_theta)

    def warmth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope.factor, 1))

    fast, slow = index_with(rope.beta_fast or 32), index_with(rope.beta_slow or 1)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(frequencies) - 1)
    blend = (np.arange(len(frequencies), dtype=np.float32) - fast) / (slow - fast or 0.001)
    scale = warmth(rope.mscale) / warmth(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else warmth(1)
    return _slowed(frequencies, rope.factor, blend), rope.attention_factor or scale


def _longrope(frequencies: np.ndarray, rope: RopeConfig) -> tuple[np.ndarray, float]:
    scale = math.sqrt(1 + math.log(max(1, rope.factor), max(2, rope.original_max_position_embeddings)))
    return frequencies / np.array(rope.short_factor, np.float32), rope.attention_factor or scale


def _proportional(frequencies: np.ndarray, rope: RopeConfig) -> tuple[np.ndarray, float]:
    frequencies = frequencies / rope.factor
    frequencies[int(min(1, rope.partial_rotary_factor) * len(frequencies)) :] = 0  # the slow pairs stand still
    return frequencies, 1.0


_STRETCHES: dict[str, Callable[[np.ndarray, RopeConfig], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, rope: (frequencies / rope.factor, 1.0),
    "divisors": lambda frequencies, rope: (frequencies / np.array(rope.divisors, np.float32), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
