"""Choose how many square tokens a picture is cut into, for towers that keep its shape."""

import math

from whimbrel.prompts.transforms.resize import Size
from whimbrel.prompts.transforms.tiles import Grid


def grid_within(size: Size, side: int, min_area: float, max_area: float, num_frames: int = 1, fewest: int = 0) -> Grid:
    """The grid nearest to the picture's size whose area, in pixels of all frames, is within the bounds.

    `fewest` is what a side is rounded to at the least, before its area is judged.
    """
    width, height = size
    columns, rows = (max(fewest, round(length / side)) for length in size)
    area = num_frames * columns * rows * side**2
    if area > max_area:
        excess = math.sqrt(num_frames * height * width / max_area)
        return max(1, math.floor(width / excess / side)), max(1, math.floor(height / excess / side))
    if area < min_area:
        growth = math.sqrt(min_area / (num_frames * height * width))
        return math.ceil(width * growth / side), math.ceil(height * growth / side)
    return columns, rows


def capped(grid: Grid, most_tokens: float) -> Grid:
    """Rounding up, above all of a thin picture, can pass a cap."""
    columns, rows = grid
    while rows * columns > most_tokens:
        if rows > columns:
            rows -= 1
        else:
            columns -= 1
    return columns, rows
