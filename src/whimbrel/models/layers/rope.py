"""Rotary positions, and the ways in which models stretch them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from whimbrel.core.errors import StartupError
from whimbrel.models.config import Config
from whimbrel.ops.interface import Ops, Tensor


@dataclass(frozen=True)
class Rotation:
    """The angles of one step's tokens, which all layers share."""

    ops: Ops
    table: Tensor
    pair_distance: int

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rotate(x, self.table, self.pair_distance)


class Rope:
    def __init__(self, ops: Ops, frequencies: np.ndarray, pair_distance: int, scale: float = 1.0) -> None:
        """`frequencies` is [position axes, head_dim]: how fast each element turns with each axis."""
        self.ops, self.pair_distance, self.scale = ops, pair_distance, scale
        self.frequencies = ops.upload(frequencies.astype(np.float32))

    @classmethod
    def from_config(cls, ops: Ops, parameters: Config, head_dim: int) -> "Rope":
        """One position a token, and element i turns with i + head_dim / 2."""
        frequencies, scale = rope_frequencies(parameters, head_dim)
        return cls(ops, np.tile(frequencies, 2)[None], head_dim // 2, scale)

    def __call__(self, positions: Tensor) -> Rotation:
        return Rotation(self.ops, self.ops.rotation(positions, self.frequencies, self.scale), self.pair_distance)


def rope_frequencies(parameters: Config, head_dim: int) -> tuple[np.ndarray, float]:
    """The head_dim / 2 frequencies, and the factor on cosines and sines."""
    kind = parameters.get("rope_type", "default")
    if kind not in _STRETCHES or parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError(f"The RoPE {parameters.values} is not supported; its types are {', '.join(_STRETCHES)}.")
    return _STRETCHES[kind](plain_frequencies(parameters.rope_theta, head_dim), parameters)


def plain_frequencies(theta: float, head_dim: int) -> np.ndarray:
    # Rounded where transformers rounds: at position 100,000 the last bit of a frequency shows.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return 1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)


def stretched_positions(parameters: Config, max_positions: int) -> int:
    """Users turn YaRN on by adding it to config.json, and seldom raise max_position_embeddings to match."""
    if parameters.get("rope_type") != "yarn":
        return max_positions
    return max(max_positions, int(parameters.factor * parameters.original_max_position_embeddings))


def _slowed(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    share = share.clip(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(frequencies: np.ndarray, parameters: Config) -> tuple[np.ndarray, float]:
    turns = parameters.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = parameters.low_freq_factor, parameters.high_freq_factor
    share = (high - turns) / (high - low) if high != low else (turns < low).astype(np.float32)
    return _slowed(frequencies, parameters.factor, share), 1.0


def _yarn(frequencies: np.ndarray, parameters: Config) -> tuple[np.ndarray, float]:
    def index_with(turns: float) -> float:
        wavelengths = parameters.original_max_position_embeddings / (2 * math.pi * turns)
        return len(frequencies) * math.log(wavelengths, parameters.rope_theta)

    def warmth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(parameters.factor, 1))

    fast, slow = index_with(parameters.get("beta_fast") or 32), index_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(frequencies) - 1)
    share = (np.arange(len(frequencies), dtype=np.float32) - fast) / (slow - fast or 0.001)
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    scale = parameters.get("attention_factor", warmth(above) / warmth(below) if above and below else warmth(1))
    return _slowed(frequencies, parameters.factor, share), scale


_STRETCHES: dict[str, Callable[[np.ndarray, Config], tuple[np.ndarray, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": lambda frequencies, parameters: (frequencies / parameters.factor, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
