"""M-RoPE: a token has a time, a row and a column, and each frequency turns with one of them.

Both functions take the rotation that the decoder has on text, where the three are equal.
"""

from collections.abc import Sequence

import numpy as np

from whimbrel.models.layers.rope import Rope


def in_sections(rope: Rope, sections: Sequence[int]) -> Rope:
    """Qwen2-VL's: each axis has one run of neighbouring frequencies."""
    return _on_three_axes(rope, np.repeat(np.arange(len(sections)) % 3, sections))


def interleaved(rope: Rope, sections: Sequence[int]) -> Rope:
    """Qwen3-VL's: the axes take turns until rows and columns have had their shares, and time has the rest."""
    axis_of_frequency = np.zeros(rope.pair_distance, int)
    for axis, share in enumerate(sections[1:3], 1):
        axis_of_frequency[axis : 3 * share : 3] = axis
    return _on_three_axes(rope, axis_of_frequency)


def _on_three_axes(rope: Rope, axis_of_frequency: np.ndarray) -> Rope:
    (frequencies,) = rope.host_frequencies
    by_axis = np.eye(3).take(np.resize(axis_of_frequency, len(frequencies)), axis=1) * frequencies
    return Rope(rope.ops, by_axis, rope.pair_distance, rope.scale, rope.head_dim)
