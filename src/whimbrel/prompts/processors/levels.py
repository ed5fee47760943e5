"""Pixels travel as bytes, beside a table of the value that the tower sees for each byte."""

from typing import Any

import numpy as np

from whimbrel.core.errors import StartupError
from whimbrel.prompts.processors.base import Processor


def image_config(processor: Processor) -> dict[str, Any]:
    """The settings of transformers' image processor, from the newer file or the older."""
    config = processor.read_config("processor_config.json").get("image_processor")
    if not (config := config or processor.read_config("preprocessor_config.json")):
        folder = processor.checkpoint.folder
        raise StartupError(f"{folder} has no preprocessor_config.json; download the checkpoint again.")
    return config


def levels_of(images: Any) -> np.ndarray:
    """float32 [3, 256]: what transformers' image processor makes of each byte, with its own rounding."""
    import torch

    ramp = torch.arange(256, dtype=torch.uint8).repeat(1, 3, 1, 1)
    mean, deviation = tuple(images.image_mean), tuple(images.image_std)
    levels = images.rescale_and_normalize(
        ramp, images.do_rescale, images.rescale_factor, images.do_normalize, mean, deviation
    )
    return levels.float().numpy().reshape(3, 256)
