"""Pixels travel as bytes, beside a table of the value that the tower sees for each byte."""

from typing import Any

import numpy as np


def levels_of(images: Any) -> np.ndarray:
    """float32 [3, 256]: what transformers' image processor makes of each byte, with its own rounding."""
    import torch

    ramp = torch.arange(256, dtype=torch.uint8).repeat(1, 3, 1, 1)
    mean, deviation = tuple(images.image_mean), tuple(images.image_std)
    levels = images.rescale_and_normalize(
        ramp, images.do_rescale, images.rescale_factor, images.do_normalize, mean, deviation
    )
    return levels.float().numpy().reshape(3, 256)
