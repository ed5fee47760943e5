"""Decode a recording into mono float samples at the model's rate."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from numbers import Real
from typing import Any

import av
import numpy as np

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.containers import decode, open_stream, packets
from whimbrel.prompts.media.sources import as_array, check_seconds, is_encoded

_RATES = range(100, 1_536_001)  # beyond these, the resampler's filter alone fills the memory
_BLOCK_SAMPLES = 2**15  # a codec's own frames are too short to be worth several calls each
_CANCELLED = 0.01  # of the first channel's energy; a sum with less has lost the sound to a channel of opposite sign


def decode_audio(content: Any, sample_rate: int, max_seconds: float, check: Check) -> np.ndarray:
    """`content` is encoded, or an array at `sample_rate`, or (array, rate). The result is float32 [n], n >= 1."""

    def gather(pieces: Iterable[tuple[np.ndarray, int]]) -> np.ndarray:
        output = bytearray()  # not a list of arrays, as a file may have a packet for every sample
        for data in resampled(pieces, sample_rate, lambda seconds: check_seconds(seconds, max_seconds)):
            output += data
        return np.frombuffer(output, np.float32)

    mixer = Mixer()
    samples = gather((mixer.mean(block), rate) for block, rate in audio_blocks(content, sample_rate, check))
    if mixer.has_cancelled:
        return gather((block[:, 0], rate) for block, rate in audio_blocks(content, sample_rate, check))
    return samples


def audio_blocks(content: Any, default_rate: int, check: Check) -> Iterator[tuple[np.ndarray, int]]:
    """float32 [samples, channels], and their rate."""
    if is_encoded(content):
        with open_stream(content, "audio", max_pixels=0) as stream:
            yield from _decoded_blocks(stream, check)
    else:
        yield _from_array(content, default_rate)


class Mixer:
    """A microphone that is wired the wrong way round gives two channels whose mean is silence."""

    def __init__(self) -> None:
        self._first_energy = 0.0
        self._sum_energy = 0.0

    def mean(self, block: np.ndarray) -> np.ndarray:
        mean = block.mean(axis=1)
        self._first_energy += np.square(block[:, 0], dtype=float).sum()
        self._sum_energy += np.square(mean, dtype=float).sum() * block.shape[1] ** 2
        return mean

    @property
    def has_cancelled(self) -> bool:
        return self._sum_energy < _CANCELLED * self._first_energy


def _from_array(content: Any, default_rate: int) -> tuple[np.ndarray, int]:
    has_rate = isinstance(content, list | tuple) and len(content) == 2 and not isinstance(content[0], Real)
    samples, rate = content if has_rate and isinstance(content[1], Real) else (content, default_rate)
    array = as_array(samples)
    if array.ndim > 2 or array.dtype.kind == "b" or (array.dtype.kind in "iu" and array.itemsize > 4):
        raise RequestError(f"Audio must be samples by channels, as floats or PCM, not {array.dtype} {array.shape}.")
    if array.dtype.kind in "iu":
        half = 2 ** (8 * array.itemsize - 1)
        array = array.astype(np.float32) / half - (array.dtype.kind == "u")
    if array.ndim == 1:
        array = array[:, None]
    elif array.shape[1] > array.shape[0]:  # the shorter axis is the channels
        array = array.T
    return array.astype(np.float32), round(rate) if np.isfinite(rate) else 0


def _decoded_blocks(stream: Any, check: Check) -> Iterator[tuple[np.ndarray, int]]:
    frames = (frame for packet in chain(packets(stream, check), [None]) for frame in decode(stream, packet))
    # Files that were joined end to end change their format midway.
    for (_, _, rate), run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        to_float = av.AudioResampler(format="flt", frame_size=_BLOCK_SAMPLES)
        for frame in chain(run, [None]):
            if frame is not None:
                frame.pts = None
            for floats in to_float.resample(frame):
                if floats.samples:
                    yield floats.to_ndarray().reshape(floats.samples, -1), rate


def resampled(
    pieces: Iterable[tuple[np.ndarray, int]], sample_rate: int, check_length: Callable[[float], None]
) -> Iterator[bytes]:
    """float32 samples, at least one. The length comes from what decodes, never from a header."""
    seconds = 0.0
    num_bytes = 0
    held = b""  # the latest, since the resampler may give a few samples too many at the end
    for seconds, data in _resampled_pieces(pieces, sample_rate, check_length):
        held += data
        num_sure = min(len(held), 4 * int(seconds * sample_rate) - num_bytes)
        yield held[:num_sure]
        held = held[num_sure:]
        num_bytes += num_sure
    if not seconds:
        raise RequestError("The audio has no samples that can be decoded.")
    num_missing = 4 * max(1, round(seconds * sample_rate)) - num_bytes
    # The resampler gives nothing for a clip that is shorter than its filter.
    yield held[:num_missing].ljust(num_missing, b"\0")


def _resampled_pieces(
    pieces: Iterable[tuple[np.ndarray, int]], sample_rate: int, check_length: Callable[[float], None]
) -> Iterator[tuple[float, bytes]]:
    """Each with the seconds that have gone in so far."""
    seconds = 0.0
    for rate, run in groupby(pieces, lambda piece: piece[1]):
        if rate not in _RATES:
            raise RequestError(f"The audio's sample rate is {rate}; the range is {_RATES[0]} to {_RATES[-1]}.")
        resampler = av.AudioResampler(format="flt", layout="mono", rate=sample_rate)
        for samples, _ in run:
            seconds += len(samples) / rate
            check_length(seconds - 1e-6)
            if not (np.abs(samples) < 2**32).all():
                raise RequestError("The audio holds samples that are NaN, infinite or far out of range.")
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format="flt", layout="mono")
            frame.sample_rate = rate
            yield seconds, b"".join(done.to_ndarray().tobytes() for done in resampler.resample(frame))
        yield seconds, b"".join(done.to_ndarray().tobytes() for done in resampler.resample(None))
