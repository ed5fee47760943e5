"""Resize pixels to the very bytes that torchvision gives, and so transformers.

`Image.resize` has the same filters but rounds their weights otherwise. That moves one pixel in 200 by a level or
two, and the logprobs with them. Here the weights are torchvision's 16-bit fixed-point numbers, held in floats that
are wide enough for every sum to be exact. So BLAS can do the products, and its order of adding changes no bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL.Image import Image, Resampling

Size: TypeAlias = tuple[int, int]  # width, height

_PIXELS_AT_ONCE = 2**18  # measured on AVX2: fewer pay for more calls, and more leave the cache
_MAX_CACHED_LENGTH = 2**13


def _triangle(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance < 1, near, far)


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / 3)


# Each filter's radius, and its value within that.
_FILTERS: dict[int, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    Resampling.BILINEAR: (1, _triangle),
    Resampling.BICUBIC: (2, _cubic),
    Resampling.LANCZOS: (3, _lanczos),
}


def to_pixels(image: Image) -> np.ndarray:
    """An RGB image as uint8 [3, height, width]."""
    pixels = np.empty((3, image.height, image.width), np.uint8)
    for plane, band in zip(pixels, "RGB", strict=True):
        plane[:] = np.frombuffer(image.tobytes("raw", band), np.uint8).reshape(plane.shape)
    return pixels


def resize(pixels: np.ndarray, size: Size, resample: int) -> np.ndarray:
    """`pixels` is uint8 [channels, height, width], and `resample` is nearest, bilinear, bicubic or Lanczos."""
    width, height = size
    if resample == Resampling.NEAREST:
        rows = _nearest(pixels.shape[1], height)
        return pixels[:, rows[:, None], _nearest(pixels.shape[2], width)]
    if width != pixels.shape[2]:
        pixels = _resize_width(pixels, width, resample)
    if height != pixels.shape[1]:
        pixels = _resize_height(pixels, height, resample)
    return pixels


def _nearest(old: int, new: int) -> np.ndarray:
    return ((np.arange(new) + 0.5) * (old / new)).astype(int)


@dataclass(frozen=True)
class _Weights:
    """A banded matrix in blocks. It takes bytes less 128, whose sums need a bit less than those of bytes."""

    starts: np.ndarray  # [blocks], where each window begins
    taps: np.ndarray  # [blocks, outputs of a block, window]
    offsets: np.ndarray  # [blocks, outputs of a block], which restore the 128, and add a half so that a cast rounds


def _weights(old: int, new: int, resample: int) -> _Weights:
    is_small = max(old, new) <= _MAX_CACHED_LENGTH
    return _cached_weights(old, new, resample) if is_small else _make_weights(old, new, resample)


def _make_weights(old: int, new: int, resample: int) -> _Weights:
    radius, curve = _FILTERS[resample]
    scale = old / new
    stretch = max(scale, 1)  # shrinking widens the filter, against aliasing
    block_size = 16 if scale <= 2 else 8  # measured too: larger blocks suit BLAS, but multiply more zeros
    outputs = np.arange(new + -new % block_size).clip(max=new - 1).reshape(-1, block_size)
    centers = (outputs + 0.5) * scale
    starts = (centers[:, 0] - radius * stretch + 0.5).astype(int).clip(min=0)
    ends = (centers[:, -1] + radius * stretch + 0.5).astype(int).clip(max=old)
    window = (ends - starts).max()
    starts = starts.clip(max=old - window)

    inputs = starts[:, None, None] + np.arange(window)
    distances = np.abs((inputs - centers[:, :, None] + 0.5) * (1 / stretch))
    taps = np.zeros(distances.shape)
    is_near = distances < radius
    taps[is_near] = curve(distances[is_near])
    taps /= taps.sum(axis=2, keepdims=True)

    # As many bits of fraction as leave the largest weight within 16.
    largest = taps.max()
    bits = next((bits for bits in range(22) if int(largest * 2 ** (bits + 1) + 0.5) >= 2**15), 22)
    taps = np.trunc(taps * 2**bits + np.copysign(0.5, taps)) / 2**bits
    fits_float32 = bits <= 16 and 128 * 2**bits * np.abs(taps).sum(axis=2).max() <= 2**24
    dtype = np.float32 if fits_float32 else np.float64
    return _Weights(starts, taps.astype(dtype), (128 * taps.sum(axis=2) + 0.5).astype(dtype))


_cached_weights = lru_cache(maxsize=16)(_make_weights)


def _centered(pixels: np.ndarray) -> np.ndarray:
    return (pixels ^ 0x80).view(np.int8)


def _resize_width(pixels: np.ndarray, width: int, resample: int) -> np.ndarray:
    weights = _weights(pixels.shape[2], width, resample)
    taps = np.ascontiguousarray(weights.taps.swapaxes(1, 2))
    rows = pixels.reshape(-1, pixels.shape[2])
    resized = np.empty((len(rows), width), np.uint8)
    step = max(1, _PIXELS_AT_ONCE // max(width, pixels.shape[2]))
    for first in range(0, len(rows), step):
        windows = sliding_window_view(_centered(rows[first : first + step]), taps.shape[1], axis=1)
        inputs = windows[:, weights.starts].astype(taps.dtype)  # [rows, blocks, window]
        sums = np.empty((len(inputs), *weights.offsets.shape), taps.dtype)
        np.matmul(inputs.swapaxes(0, 1), taps, out=sums.swapaxes(0, 1))
        sums += weights.offsets
        sums.clip(0, 255, out=sums)
        resized[first : first + step] = sums.reshape(len(sums), -1)[:, :width]
    return resized.reshape(len(pixels), -1, width)


def _resize_height(pixels: np.ndarray, height: int, resample: int) -> np.ndarray:
    weights = _weights(pixels.shape[1], height, resample)
    _, block_size, window = weights.taps.shape
    resized = np.empty((len(pixels), height, pixels.shape[2]), np.uint8)
    for block, start in enumerate(weights.starts.tolist()):
        inputs = _centered(pixels[:, start : start + window]).astype(weights.taps.dtype)
        sums = weights.taps[block] @ inputs
        sums += weights.offsets[block, :, None]
        sums.clip(0, 255, out=sums)
        rows = resized[:, block * block_size : (block + 1) * block_size]
        rows[:] = sums[:, : rows.shape[1]]
    return resized
