"""Pixels travel as bytes, beside a table of `levels`: the value that the tower sees for each byte of each channel."""

from typing import Literal, TypeAlias

import numpy as np

from whimbrel.checkpoints.configs.section import Number, Positive, Section, Values

# One number for each channel, or one for all.
Mean: TypeAlias = tuple[Number, ...]
Deviation: TypeAlias = tuple[Positive, ...]
Resample: TypeAlias = Literal[0, 1, 2, 3]  # as Pillow numbers them: nearest, Lanczos, bilinear, bicubic

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class PixelConfig(Section, frozen=True):
    """The keys that all of transformers' image and video processors have. A family's subclass gives its defaults."""

    resample: Resample = 3
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Mean = (0.5,)
    image_std: Deviation = (0.5,)

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        bare = [key for key in ("image_mean", "image_std") if isinstance(values.get(key), int | float)]
        return values | {key: [values[key]] for key in bare}

    def check(self) -> None:
        for key in ("image_mean", "image_std"):
            self.require(len(getattr(self, key)) in (1, 3), key, "must have a number for each of 3 channels")

    def levels(self) -> np.ndarray:
        """float32 [3, 256], rounded as transformers rounds."""
        factor = self.rescale_factor if self.do_rescale else 1
        if not self.do_normalize:
            return all_bytes() * np.float32(factor)
        mean = per_channel(self.image_mean) * np.float32(1 / factor)
        deviation = per_channel(self.image_std) * np.float32(1 / factor)
        return (all_bytes() - mean) / deviation


def all_bytes() -> np.ndarray:
    """float32 [3, 256]"""
    return np.tile(np.arange(256, dtype=np.float32), (3, 1))


def per_channel(values: Mean) -> np.ndarray:
    """float32 [3, 1], or [1, 1] if the channels are alike."""
    return np.array(values, np.float32).reshape(-1, 1)
