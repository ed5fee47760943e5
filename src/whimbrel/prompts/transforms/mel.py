"""Mel spectrograms."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WHISPER_SAMPLE_RATE = 16000
WHISPER_HOP = 160
WHISPER_SECONDS = 30
_WHISPER_FRAME = 400
_FRAMES_AT_ONCE = 128  # so that their transforms stay in the processor's cache

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS = 1000, 15
_MELS_PER_NEPER = 27 / np.log(6.4)


def frames_of(samples: np.ndarray, length: int, hop: int) -> np.ndarray:
    """[frames, length]: all that are whole."""
    return sliding_window_view(samples, length)[::hop]


def magnitudes(frames: np.ndarray, fft_length: int) -> np.ndarray:
    """[frames, fft_length // 2 + 1], under a periodic Hann window."""
    window = np.hanning(frames.shape[1] + 1)[:-1].astype(np.float32)
    return np.abs(np.fft.rfft(frames * window, fft_length))


def mel_filters(
    num_mels: int, fft_length: int, sample_rate: int, hertz: tuple[float, float], scale: Literal["htk", "slaney"]
) -> np.ndarray:
    """[fft_length // 2 + 1, num_mels]: triangles over this range. HTK's have one height, and Slaney's one area."""
    corners = _htk_corners(hertz, num_mels + 2) if scale == "htk" else _slaney_corners(hertz, num_mels + 2)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.linspace(0, sample_rate // 2, fft_length // 2 + 1)[:, None]
    triangles = np.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clip(min=0)
    return triangles if scale == "htk" else triangles * 2 / (right - left)


def whisper_log_mel(samples: np.ndarray, num_mels: int) -> np.ndarray:
    """float32 [3000, num_mels], of at most 30 seconds at 16 kHz, which silence fills up."""
    filled = np.pad(samples, (0, WHISPER_SECONDS * WHISPER_SAMPLE_RATE - len(samples)))
    frames = frames_of(np.pad(filled, _WHISPER_FRAME // 2, mode="reflect"), _WHISPER_FRAME, WHISPER_HOP)[:-1]
    num_heard = min((len(samples) + _WHISPER_FRAME) // WHISPER_HOP + 1, len(frames))  # the rest are zeros
    power = np.empty((_WHISPER_FRAME // 2 + 1, num_heard), np.float32)
    for start in range(0, num_heard, _FRAMES_AT_ONCE):
        end = min(start + _FRAMES_AT_ONCE, num_heard)
        power[:, start:end] = np.square(magnitudes(frames[start:end], _WHISPER_FRAME)).T
    # Not a product of matrices: nearly all weights are 0, and BLAS's threads would spin on the workers' cores.
    mels = np.zeros((num_mels, len(frames)), np.float32)
    for mel, (bins, weights) in zip(mels, _whisper_triangles(num_mels), strict=True):
        mel[:num_heard] = (power[bins] * weights).sum(axis=0)
    bels = np.log10(mels.clip(min=1e-10))
    bels = bels.clip(min=bels.max() - 8)
    return np.ascontiguousarray(((bels + 4) / 4).T)


@cache
def _whisper_triangles(num_mels: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each mel, its frequency bins and a column of their weights."""
    filters = mel_filters(num_mels, _WHISPER_FRAME, WHISPER_SAMPLE_RATE, (0, 8000), "slaney").astype(np.float32)
    return [(np.flatnonzero(weights), weights[weights > 0, None]) for weights in filters.T]


def _htk_corners(hertz: tuple[float, float], count: int) -> np.ndarray:
    return np.geomspace(700 + hertz[0], 700 + hertz[1], count) - 700


def _slaney_corners(hertz: tuple[float, float], count: int) -> np.ndarray:
    def to_mels(frequency: float) -> float:
        if frequency < _KNEE_HERTZ:
            return frequency * _KNEE_MELS / _KNEE_HERTZ
        return _KNEE_MELS + np.log(frequency / _KNEE_HERTZ) * _MELS_PER_NEPER

    mels = np.linspace(to_mels(hertz[0]), to_mels(hertz[1]), count)
    above = _KNEE_HERTZ * np.exp((mels - _KNEE_MELS) / _MELS_PER_NEPER)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HERTZ / _KNEE_MELS, above)
