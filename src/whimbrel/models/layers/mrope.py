"""M-RoPE: a token has a time, a row and a column, and each frequency turns with one of them.

Both functions take a head's frequencies, and give [3 axes, frequencies] with zeros for the other two axes.
"""

from collections.abc import Sequence

import numpy as np


def in_sections(frequencies: np.ndarray, sections: Sequence[int]) -> np.ndarray:
    """Qwen2-VL's: each axis has one run of neighbouring frequencies."""
    axis_of_frequency = np.repeat(np.arange(len(sections)) % 3, sections)
    return np.eye(3)[:, axis_of_frequency] * frequencies


def interleaved(frequencies: np.ndarray, sections: Sequence[int]) -> np.ndarray:
    """Qwen3-VL's: the axes take turns until rows and columns have had their shares, and time has the rest."""
    axis_of_frequency = np.zeros(len(frequencies), int)
    for axis in (1, 2):
        axis_of_frequency[axis : 3 * sections[axis] : 3] = axis
    return np.eye(3)[:, axis_of_frequency] * frequencies
