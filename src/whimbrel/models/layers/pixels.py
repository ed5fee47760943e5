"""From the bytes that a processor sends to the rows that a tower sees."""

import numpy as np


def leveled(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """`pixels` is uint8 [..., channels, height, width], and `levels` is float32 [channels, 256]."""
    values = np.empty(pixels.shape, np.float32)
    for channel, table in enumerate(levels):
        table.take(pixels[..., channel, :, :], out=values[..., channel, :, :], mode="wrap")  # unbuffered
    return values


def patchify(pixels: np.ndarray, patch_size: int) -> np.ndarray:
    """[channels, height, width] to [patch rows, patch columns, channels * patch_size * patch_size]."""
    channels, rows, columns = len(pixels), pixels.shape[1] // patch_size, pixels.shape[2] // patch_size
    grid = pixels[:, : rows * patch_size, : columns * patch_size].reshape(
        channels, rows, patch_size, columns, patch_size
    )
    return grid.transpose(1, 3, 0, 2, 4).reshape(rows, columns, -1)


def pixel_shuffle(side: int, factor: int, height: int | None = None) -> np.ndarray:
    """For each token, the square of patches that it is made of, as `Ops.take_rows` takes them.

    The picture is `side` patches wide and, unless it has a `height` of its own, as high.
    """
    grid = np.arange((height or side) * side, dtype=np.int32).reshape(-1, factor, side // factor, factor)
    return grid.transpose(0, 2, 1, 3).reshape(-1, factor * factor)
