"""Lay pixels on a grid of square tiles. Pixels are uint8 [channels, height, width]."""

import math
from typing import TypeAlias

import numpy as np

from whimbrel.checkpoints.configs.section import Count, Section
from whimbrel.prompts.transforms.resize import Size, resize

Grid: TypeAlias = tuple[int, int]  # columns, rows


class TileSize(Section, frozen=True):
    """As a processor's config gives it."""

    height: Count
    width: Count

    def check(self) -> None:
        self.require(self.width == self.height, "width", "must equal the height")


def split_into_tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    """[tiles, channels, side, side], in reading order."""
    channels, height, width = pixels.shape
    grid = pixels.reshape(channels, height // side, side, width // side, side)
    return grid.transpose(1, 3, 0, 2, 4).reshape(-1, channels, side, side)


def best_grid(size: Size, side: int, max_tiles: int, fill: bool = False) -> Grid:
    """The grid that enlarges the picture least or, if none holds it, shrinks it least. With `fill`, the largest."""
    width, height = size
    grids = [(columns, rows) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]
    scales = {grid: min(grid[0] * side / width, grid[1] * side / height) for grid in grids}
    enlarging = [scale for scale in scales.values() if scale >= 1]
    chosen = min(enlarging) if enlarging and not fill else max(scales.values())
    return min((grid for grid in grids if scales[grid] == chosen), key=math.prod)


def fit_to_tiles(pixels: np.ndarray, grid: Grid, side: int, resample: int, fill: bool = False) -> np.ndarray:
    """The tiles of a black canvas with the picture in its upper left corner, undistorted.

    Unless it is to `fill` the canvas, the picture is enlarged to one tile at most.
    """
    channels, height, width = pixels.shape
    canvas = np.zeros((channels, grid[1] * side, grid[0] * side), np.uint8)
    max_height, max_width = canvas.shape[1:]
    if not fill:
        max_height = min(max_height, max(height, side))
        max_width = min(max_width, max(width, side))
    width, height = _largest_within((width, height), (max_width, max_height))
    canvas[:, :height, :width] = resize(pixels, (width, height), resample)
    return split_into_tiles(canvas, side)


def _largest_within(size: Size, bounds: Size) -> Size:
    (width, height), (max_width, max_height) = size, bounds
    across, down = max_width / width, max_height / height
    if across < down:
        return max_width, min(max_height, max(1, math.floor(height * across)))
    return min(max_width, max(1, math.floor(width * down))), max_height
