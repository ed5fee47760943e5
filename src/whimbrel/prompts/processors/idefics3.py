"""Idefics3 and SmolVLM: an image is cut into square tiles, and followed by a view of the whole.

The tower gets "tiles" (uint8 [tiles, 3, side, side]) and "levels". No tile is padded.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.idefics3 import Idefics3Config
from whimbrel.checkpoints.configs.section import Count, Section
from whimbrel.core.request import Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample
from whimbrel.prompts.transforms.resize import Size, resize, to_pixels
from whimbrel.prompts.transforms.tiles import Grid, split_into_tiles

IMAGE = "<image>"
BORDER = "<fake_token_around_image>"
_MAX_EDGE = 4096


class Edge(Section, frozen=True):
    longest_edge: Count = 4 * 364


class TileEdge(Section, frozen=True):
    longest_edge: Count = 364


class Idefics3ImageConfig(PixelConfig, frozen=True):
    resample: Resample = 1
    size: Edge = Edge()
    max_image_size: TileEdge = TileEdge()
    do_image_splitting: bool = True


def longest_edge(value: Any) -> int:
    """Of the option `size`."""
    try:
        return whole_number(1, _MAX_EDGE)(value["longest_edge"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'must be {{"longest_edge": N}} with N from 1 to {_MAX_EDGE}') from None


class Idefics3Processor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE}
    reserved = (BORDER, "<end_of_utterance>")
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"do_image_splitting": switch, "size": longest_edge}
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self.config = self.config_for("image", Idefics3ImageConfig)
        self._levels = self.config.levels()
        self.side = self.config.max_image_size.longest_edge
        model = checkpoint.config_as(Idefics3Config)
        assert model.vision_config
        patches = self.side // model.vision_config.patch_size
        self.rows_per_tile = patches**2 // model.scale_factor**2
        self.image_id = text.token_id(IMAGE)
        self.whole_view = f"{BORDER}<global-img>{IMAGE * self.rows_per_tile}{BORDER}"

    def image(self, image: Image, options: Options) -> ProcessedItem:
        edge = options.get("size", self.config.size.longest_edge)
        is_split = options.get("do_image_splitting", self.config.do_image_splitting) and "detail" not in options
        if most := max_image_tokens(options, self.rows_per_tile):
            while is_split and self._count_tiles(image, edge) * self.rows_per_tile > most:
                edge = (edge - 1) // self.side * self.side
        size = with_longest_edge(image.size, edge)
        columns, rows = self._grid(size) if is_split else (1, 1)
        # Each of these steps blurs a little, and the model was trained on the result.
        pixels = resize(to_pixels(image), size, self.config.resample)
        pixels = resize(pixels, (columns * self.side, rows * self.side), self.config.resample)
        tiles = resize(pixels, (self.side, self.side), self.config.resample)[None]
        text = self.whole_view
        if columns * rows > 1:
            tiles = np.concatenate([split_into_tiles(pixels, self.side), tiles])
            text = "".join(self._row_text(row, columns) for row in range(rows)) + "\n" + text
        tensors = {"tiles": tiles, "levels": self._levels}
        return ProcessedItem(self.text.encode(text), tensors, self.image_id, len(tiles) * self.rows_per_tile)

    def fewest_image_tokens(self, options: Options) -> int:
        return self.rows_per_tile

    def _row_text(self, row: int, num_columns: int) -> str:
        slots = IMAGE * self.rows_per_tile
        return "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{slots}" for column in range(num_columns)) + "\n"

    def _count_tiles(self, image: Image, edge: int) -> int:
        count = math.prod(self._grid(with_longest_edge(image.size, edge)))
        return count + 1 if count > 1 else 1

    def _grid(self, size: Size) -> Grid:
        """The longer side grows to whole tiles, and then the shorter."""
        width, height = size
        aspect_ratio = width / height
        if width >= height:
            columns = math.ceil(width / self.side)
            rows = math.ceil(int(columns * self.side / aspect_ratio) / self.side)
        else:
            rows = math.ceil(height / self.side)
            columns = math.ceil(int(rows * self.side * aspect_ratio) / self.side)
        return max(1, columns), max(1, rows)


def with_longest_edge(size: Size, edge: int) -> Size:
    """The shorter side is rounded up to an even length."""
    width, height = size
    edge = min(edge, _MAX_EDGE)
    aspect_ratio = width / height
    shorter = int(edge / aspect_ratio) if width >= height else int(edge * aspect_ratio)
    shorter = max(1, shorter + shorter % 2)
    return (edge, shorter) if width >= height else (shorter, edge)
