"""LFM2-VL: a small picture keeps its shape. A large one is cut into tiles, and a thumbnail of the whole follows.

The tower gets "levels", and "tiles" (uint8 [tiles, 3, side, side]) or "whole" (uint8 [3, height, width]) or both.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from msgspec import structs
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.lfm2_vl import Lfm2VLConfig
from whimbrel.checkpoints.configs.section import Count, Positive, Section, read_section
from whimbrel.core.errors import StartupError
from whimbrel.core.request import Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.areas import capped, grid_within
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample
from whimbrel.prompts.transforms.resize import Size, resize, to_pixels
from whimbrel.prompts.transforms.tiles import Grid, split_into_tiles

_IMAGE, _START, _THUMBNAIL, _END = "<image>", "<|image_start|>", "<|img_thumbnail|>", "<|image_end|>"
_MAX_TILES = 10  # the vocabulary numbers rows and columns up to here
_KWARGS: dict[str, Callable[[Any], Any]] = {
    "do_image_splitting": switch,
    "use_thumbnail": switch,
    "min_tiles": whole_number(1, _MAX_TILES),
    "max_tiles": whole_number(1, _MAX_TILES),
    "min_image_tokens": whole_number(1),
}


class Lfm2VLImageConfig(PixelConfig, frozen=True):
    resample: Resample = 2
    do_image_splitting: bool = True
    use_thumbnail: bool = True
    min_tiles: Count = 2
    max_tiles: Count = 10
    tile_size: Count = 512
    # Of a picture that is not cut, and of a thumbnail.
    min_image_tokens: Count = 64
    max_image_tokens: Count = 256
    max_pixels_tolerance: Positive = 2.0  # a picture is cut once it is this many times too large

    def check(self) -> None:
        super().check()
        self.require(self.max_tiles <= 100, "max_tiles", "is more than 100")


class Marks(Section, frozen=True):
    use_image_special_tokens: bool = True


class Lfm2VLProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": _IMAGE}
    reserved = (_START, _THUMBNAIL, _END)
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {"image": _KWARGS}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self.config = self.config_for("image", Lfm2VLImageConfig)
        self._levels = self.config.levels()
        file = "processor_config.json"
        self.has_marks = read_section(Marks, checkpoint.read(file), checkpoint.path_of(file)).use_image_special_tokens
        model = checkpoint.config_as(Lfm2VLConfig)
        assert model.vision_config
        self.patch_size = model.vision_config.patch_size
        self.side = self.patch_size * model.downsample_factor  # of a token, in pixels
        if self.config.tile_size % self.side:
            raise StartupError(f"The tile_size of {checkpoint.folder} must be a multiple of {self.side} pixels.")
        self.rows_per_tile = (self.config.tile_size // self.side) ** 2
        self.image_id = text.token_id(_IMAGE)

    def image(self, image: Image, options: Options) -> ProcessedItem:
        config = structs.replace(self.config, **{key: options[key] for key in _KWARGS if key in options})
        most = options.get("max_image_tokens", math.inf)
        if "detail" in options:
            most = min(most, config.min_image_tokens, config.max_image_tokens)
        columns, rows = self._whole_grid(image.size, config, most)
        num_thumbnail_rows = columns * rows if config.use_thumbnail else 0
        tiles = self._tile_grid(image.size, config, most - num_thumbnail_rows)
        pixels, tensors, token_ids = to_pixels(image), {"levels": self._levels}, self._mark(_START)
        if tiles:
            size = tiles[0] * config.tile_size, tiles[1] * config.tile_size
            tensors["tiles"] = split_into_tiles(resize(pixels, size, config.resample), config.tile_size)
            for index in range(len(tensors["tiles"])):
                row, column = divmod(index, tiles[0])
                token_ids += self._mark(f"<|img_row_{row + 1}_col_{column + 1}|>")
                token_ids += [self.image_id] * self.rows_per_tile
        if config.use_thumbnail or not tiles:
            tensors["whole"] = resize(pixels, (columns * self.side, rows * self.side), config.resample)
            token_ids += self._mark(_THUMBNAIL) if tiles else []
            token_ids += [self.image_id] * (columns * rows)
        token_ids += self._mark(_END)
        return ProcessedItem(token_ids, tensors, self.image_id, token_ids.count(self.image_id))

    def _mark(self, text: str) -> list[int]:
        return self.text.encode(text) if self.has_marks else []

    def _whole_grid(self, size: Size, config: Lfm2VLImageConfig, cap: float) -> Grid:
        """Columns and rows of tokens."""
        most = min(config.max_image_tokens, cap)
        least = min(config.min_image_tokens, most)
        grid = grid_within(size, self.side, least * self.side**2, most * self.side**2, fewest=1)
        return capped(grid, min(cap, max(config.max_image_tokens, self.rows_per_tile)))

    def _tile_grid(self, size: Size, config: Lfm2VLImageConfig, most_tokens: float) -> Grid | None:
        """Columns and rows of tiles, nearest to the picture's shape. None if it is not to be cut."""
        area = math.prod(max(self.patch_size, round(length / self.side) * self.side) for length in size)
        is_large = area > config.max_image_tokens * self.side**2 * config.max_pixels_tolerance
        max_tiles = int(min(config.max_tiles, most_tokens / self.rows_per_tile))
        if not (config.do_image_splitting and is_large and max_tiles > 1):
            return None
        counts = range(min(config.min_tiles, max_tiles), max_tiles + 1)
        grids = [
            (columns, count // columns) for count in counts for columns in range(1, count + 1) if count % columns == 0
        ]
        misfits = {grid: abs(size[0] / size[1] - grid[0] / grid[1]) for grid in grids}
        least_misfit = min(misfits.values())
        smallest, *larger = (grid for grid in grids if misfits[grid] == least_misfit)
        half_filled = [grid for grid in larger if math.prod(size) > 0.5 * config.tile_size**2 * math.prod(grid)]
        grid = [smallest, *half_filled][-1]
        return grid if grid != (1, 1) else None
