"""A clip's frames are picked by time and decoded on demand, so that memory does not follow its length."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from whimbrel.core.errors import RequestError
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.image_files import check_pixels
from whimbrel.prompts.media.images import as_seen, decode_image, opened, turn_through
from whimbrel.prompts.media.sources import as_array, check_seconds

_EPSILON_SECONDS = 1e-6
_MIN_DELAY_MS, _USUAL_DELAY_MS = 10, 100  # browsers show a frame with no more than the first for the second


@dataclass(frozen=True)
class Frame:
    seconds: float  # when it is first shown
    image: Image.Image  # upright RGB; all frames of a clip have one size


class Clip:
    times: np.ndarray  # seconds at which each frame is first shown, ascending from 0
    duration: float  # until the last frame ends; above 0
    start = 0.0  # where in the file it begins, in seconds

    @property
    def fps(self) -> float:
        """The mean rate."""
        return len(self.times) / self.duration

    def frames_at(self, seconds: Iterable[float]) -> Iterator[Frame]:
        """The frames that are on show at these times: in order, each once, and at least one.

        A broken frame gives way to the next that decodes. To pick by number, pass `clip.times[numbers]`.
        """
        shown = np.searchsorted(self.times, np.fromiter(seconds, float) + _EPSILON_SECONDS, side="right") - 1
        size = None
        for number, image in self._frames(np.unique(shown.clip(0)).tolist() or [0]):
            size = size or image.size
            if image.size != size:  # a call that was recorded changes with the network, and as the phone is turned
                image = ImageOps.pad(image, size)
            yield Frame(float(self.times[number]), image)

    def _frames(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        raise NotImplementedError


class GivenClip(Clip):
    def __init__(self, content: Any, max_pixels: int, default_fps: float) -> None:
        has_metadata = isinstance(content, list | tuple) and len(content) == 2 and isinstance(content[1], Mapping)
        frames = content[0] if has_metadata else content
        metadata: Mapping[str, Any] = content[1] if has_metadata else {}
        self._given = frames if isinstance(frames, list | tuple) else as_array(frames)
        self._max_pixels = max_pixels
        if len(self._given) == 0 or getattr(self._given, "ndim", 4) != 4:
            raise RequestError("A video must be a list of images, or an array [frames, height, width, channels].")
        try:
            fps = float(metadata.get("fps") or default_fps)
            numbers = metadata.get("frames_indices")
            self.times = np.array(range(len(self._given)) if numbers is None else numbers, float) / fps
            self.times -= self.times[0]
            self.duration = float(metadata.get("duration") or self.times[-1] + 1 / fps)
            is_valid = self.times.shape == (len(self._given),) and (np.diff(self.times) >= 0).all()
        except (TypeError, ValueError, IndexError):
            is_valid = False
        if not (is_valid and 0 < self.duration < 1e9 and self.times[-1] < 1e9):
            raise RequestError("A video's metadata takes a positive fps and duration, and ascending frames_indices.")

    def _frames(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        return ((number, decode_image(self._given[number], self._max_pixels)) for number in numbers)


class AnimationClip(Clip):
    """An animated WebP, which FFmpeg cannot decode."""

    def __init__(self, content: Any, max_pixels: int, max_seconds: float, check: Check) -> None:
        self._content = content
        self._max_pixels = max_pixels
        self._check = check
        ends = [0.0]
        with opened(content, max_pixels) as image:
            for _ in turn_through(image, max_pixels, check):
                check_seconds(ends[-1], max_seconds)
                delay = image.info.get("duration", 0)
                ends.append(ends[-1] + (delay if delay > _MIN_DELAY_MS else _USUAL_DELAY_MS) / 1000)
        self.times = np.array(ends[:-1])
        self.duration = ends[-1]

    def _frames(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = set(numbers)
        with opened(self._content, self._max_pixels) as image:
            for number in turn_through(image, self._max_pixels, self._check):
                if number in wanted:
                    yield number, as_seen(image, self._max_pixels).copy()
                if number == numbers[-1]:
                    return


class Excerpt(Clip):
    """A stretch of a clip, whose frames may be scaled so that their shorter side has `size` pixels."""

    def __init__(self, whole: Clip, start: float, end: float, size: int | None, max_pixels: int) -> None:
        if start >= whole.duration:
            raise RequestError(f"start_time is {start:g}, but the video lasts {whole.duration:.2f} seconds.")
        if end <= start:
            raise RequestError(f"end_time is {end:g}, which is not after the start at {start:g} seconds.")
        self._whole = whole
        self._size = size
        self._max_pixels = max_pixels
        self._first = int(np.searchsorted(whole.times, start + _EPSILON_SECONDS, side="right")) - 1
        stop = max(self._first + 1, int(np.searchsorted(whole.times, end - _EPSILON_SECONDS)))
        self.times = (whole.times[self._first : stop] - start).clip(min=0)
        self.duration = min(end, whole.duration) - start
        self.start = start

    def _frames(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        last = len(self.times) - 1
        for number, image in self._whole._frames([self._first + number for number in numbers]):
            if self._size:
                width, height = (round(length * self._size / min(image.size)) for length in image.size)
                check_pixels(width, height, self._max_pixels)
                image = image.resize((width, height))
            # What stands in for a broken frame may lie outside.
            yield min(max(number - self._first, 0), last), image
