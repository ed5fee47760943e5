"""Mistral 3 and LightOnOCR: a picture keeps its shape within a longest edge, and each square of patches is a token.

The tower gets "pixels" (uint8 [3, height, width]) and "levels".
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.pixtral import WithPixtralConfig
from whimbrel.checkpoints.configs.section import Count, Section, Values
from whimbrel.core.request import Modality
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.processors.idefics3 import longest_edge
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.areas import capped, grid_within
from whimbrel.prompts.transforms.normalize import CLIP_MEAN, CLIP_STD, Deviation, Mean, PixelConfig
from whimbrel.prompts.transforms.resize import Size, resize, to_pixels

_LOW_DETAIL_TOKENS = 256


class Edge(Section, frozen=True):
    longest_edge: Count = 1024


class PixtralImageConfig(PixelConfig, frozen=True):
    image_mean: Mean = CLIP_MEAN
    image_std: Deviation = CLIP_STD
    size: Edge = Edge()
    patch_size: Count = 16

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        if isinstance(patch := values.get("patch_size"), dict):
            values = values | {"patch_size": patch.get("height")}
        return super().upgraded(values)


class PixtralProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": "[IMG]"}
    reserved: tuple[str, ...] = ("[IMG_BREAK]", "[IMG_END]")  # after each row of tokens, and after the last
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {"image": {"size": longest_edge}}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self.config = self.config_for("image", PixtralImageConfig)
        self._levels = self.config.levels()
        model = checkpoint.config_as(WithPixtralConfig)
        assert model.vision_config
        self.side = model.vision_config.patch_size * model.spatial_merge_size  # of a token, in pixels
        self.image_id = text.token_id(self.placeholders["image"])
        self.row_end_ids = [text.token_id(mark) for mark in self.reserved]

    def image(self, image: Image, options: Options) -> ProcessedItem:
        width, height = self._size(image.size, options)
        columns, rows = width // self.side, height // self.side
        tensors = {"pixels": resize(to_pixels(image), (width, height), self.config.resample), "levels": self._levels}
        return ProcessedItem(self.token_ids(columns, rows), tensors, self.image_id, columns * rows)

    @property
    def size_step(self) -> int:
        """A picture's sides are rounded up to a multiple of this."""
        return self.side

    def token_ids(self, columns: int, rows: int) -> list[int]:
        row, (break_id, end_id) = [self.image_id] * columns, self.row_end_ids
        return [*row, break_id] * (rows - 1) + [*row, end_id]

    def _size(self, size: Size, options: Options) -> Size:
        side, step = self.side, self.size_step
        excess = max(1, max(size) / options.get("size", self.config.size.longest_edge))
        width, height = (max(side, math.ceil(math.floor(length / excess) / step) * step) for length in size)
        most = options.get("max_image_tokens", math.inf)
        if "detail" in options:
            most = min(most, _LOW_DETAIL_TOKENS)
        if (width // side) * (height // side) <= most:
            return width, height
        columns, rows = capped(grid_within((width, height), side, 0, most * side**2, fewest=1), most)
        return columns * side, rows * side


class LightOnOcrProcessor(PixtralProcessor):
    placeholders: Mapping[Modality, str] = {"image": "<|image_pad|>"}
    reserved = ()

    @property
    def size_step(self) -> int:
        return self.config.patch_size

    def token_ids(self, columns: int, rows: int) -> list[int]:
        return [self.image_id] * (columns * rows)
