"""From the bytes that a processor sends to the values that a tower sees."""

import numpy as np


def leveled(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """`pixels` is uint8 [..., channels, height, width], and `levels` is float32 [channels, 256]."""
    return levels[np.arange(len(levels))[:, None, None], pixels]
