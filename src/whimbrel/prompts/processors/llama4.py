"""Llama 4: an image is laid on the grid of tiles that fits it best, and followed by a view of the whole.

The tower gets "tiles" (uint8 [tiles, 3, side, side]) and "levels".
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.llama4 import Llama4Config
from whimbrel.checkpoints.configs.section import Count
from whimbrel.core.request import Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample, all_bytes, per_channel
from whimbrel.prompts.transforms.resize import resize, to_pixels
from whimbrel.prompts.transforms.tiles import TileSize, best_grid, fit_to_tiles

IMAGE, PATCH = "<|image|>", "<|patch|>"
START, END = "<|image_start|>", "<|image_end|>"
NEXT_COLUMN, NEXT_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"


class Llama4ImageConfig(PixelConfig, frozen=True):
    resample: Resample = 2
    size: TileSize | None = None  # the tower's, unless given
    max_patches: Count = 16
    resize_to_max_canvas: bool = False

    def levels(self) -> np.ndarray:
        """Meta computes them in bfloat16."""
        if not (self.do_rescale and self.do_normalize):
            return super().levels()
        scaled = (all_bytes() * np.float32(self.rescale_factor)).astype(ml_dtypes.bfloat16)
        mean = per_channel(self.image_mean).astype(ml_dtypes.bfloat16)
        deviation = per_channel(self.image_std).astype(ml_dtypes.bfloat16)
        return ((scaled - mean) / deviation).astype(np.float32)


class Llama4Processor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE}
    reserved = (PATCH, START, END, NEXT_COLUMN, NEXT_ROW)
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"max_patches": whole_number(1, 64), "resize_to_max_canvas": switch}
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        vision = checkpoint.config_as(Llama4Config).vision_config
        if vision is None:
            self.placeholders = {}
            return
        self.config = self.config_for("image", Llama4ImageConfig)
        self._levels = self.config.levels()
        self.side = self.config.size.height if self.config.size else vision.image_size
        self.rows_per_tile = round(vision.image_size // vision.patch_size * vision.pixel_shuffle_ratio) ** 2
        self.patch_id = text.token_id(PATCH)

    def image(self, image: Image, options: Options) -> ProcessedItem:
        max_tiles = 1 if "detail" in options else options.get("max_patches", self.config.max_patches)
        if most := max_image_tokens(options, self.rows_per_tile):
            max_tiles = min(max_tiles, max(1, most // self.rows_per_tile - 1))  # several tiles bring a whole view
        side, resample = self.side, self.config.resample
        fill = options.get("resize_to_max_canvas", self.config.resize_to_max_canvas)
        num_columns, num_rows = best_grid(image.size, side, max_tiles, fill)
        pixels = to_pixels(image)
        tiles = fit_to_tiles(pixels, (num_columns, num_rows), side, resample, fill)
        if len(tiles) > 1:
            tiles = np.concatenate([tiles, resize(pixels, (side, side), resample)[None]])
        tile = PATCH * self.rows_per_tile
        grid = (NEXT_COLUMN.join([tile] * num_columns) + NEXT_ROW) * num_rows if len(tiles) > 1 else ""
        return ProcessedItem(
            self.text.encode(START + grid + IMAGE + tile + END),
            {"tiles": tiles, "levels": self._levels},
            self.patch_id,
            len(tiles) * self.rows_per_tile,
        )

    def fewest_image_tokens(self, options: Options) -> int:
        return self.rows_per_tile
