"""PenguinVL: pictures keep their size within a token budget, most of which a clip spends on its key frames.

The tower gets "key_frames" and perhaps "other_frames" (uint8 [frames, 3, height, width]), "is_key" (for each frame
in order), "merge_size" (patches along a token's side), and "levels". An image is one key frame.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import structs
from PIL.Image import Image, Resampling

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.section import Count, Positive, read_section
from whimbrel.core.errors import RequestError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.core.settings import whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import CLIP_MEAN, CLIP_STD, Deviation, Mean, PixelConfig
from whimbrel.prompts.transforms.resize import Size

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

IMAGE = "<image>"
_BUDGET = {"min_tokens": whole_number(1, 256), "max_tokens": whole_number(1, 32768)}
_KEY_FRAME_AREA = 16  # in areas of another frame
_MAX_VIDEO_ASPECT_RATIO = 200
# A frame is a key frame unless enough of its patches point the way that those of the last key frame do.
_PROBE_PATCH, _MIN_PROBE_PATCHES, _MAX_PROBE_PATCHES = 14, 10, 10240
_MIN_COSINE, _MIN_SHARE_ALIKE = 0.7, 0.95


class PenguinVLImageConfig(PixelConfig, frozen=True):
    image_mean: Mean = CLIP_MEAN
    image_std: Deviation = CLIP_STD
    patch_size: Count = 14
    min_tokens: Count = 16
    max_tokens: Count = 16384
    image_merge_size: Count = 1
    video_merge_size: Count = 2
    fps: Positive = 1
    max_frames: Count = 180


class PenguinVLProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE, "video": "<video>"}
    template_kwargs: ClassVar[Mapping[str, Any]] = {"image_token": IMAGE}
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": _BUDGET,
        "video": _BUDGET,
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        values = structs.asdict(self.config_for("image", PenguinVLImageConfig))
        values |= checkpoint.read("processor_config.json")
        self.config = read_section(PenguinVLImageConfig, values, checkpoint.path_of("processor_config.json"))
        self.patch_size = self.config.patch_size
        self.default_fps, self.default_max_frames = self.config.fps, self.config.max_frames
        self.image_id = text.token_id(IMAGE)

    def image(self, image: Image, options: Options) -> ProcessedItem:
        merge_size = self.config.image_merge_size
        min_tokens, max_tokens = self._budget(options)
        most = min(max_tokens, options.get("max_image_tokens", max_tokens))
        unit = self.patch_size * merge_size
        size, _ = _sizes(image.size, [True], unit, min_tokens, min_tokens if "detail" in options else most)
        pixels = self._pixels(image, _within(size, unit, most))
        num_rows = pixels[0].size // unit**2
        tensors = self._tensors([pixels], [True], merge_size)
        return ProcessedItem([self.image_id] * num_rows, tensors, self.image_id, num_rows)

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        fps, most = options.get("fps", self.default_fps), options.get("max_frames", self.default_max_frames)
        num_ticks = max(1, math.ceil(clip.duration * fps - 1e-6))
        return (np.linspace(0, num_ticks - 1, min(num_ticks, most), dtype=int) / fps).tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        merge_size = self.config.video_merge_size
        unit, wanted = self.patch_size * merge_size, self.frame_times(clip, options)
        # Every frame's size depends on how many are key frames, so the clip is decoded twice rather than held.
        is_key = list(_key_frames(frame.image for frame in clip.frames_at(wanted)))
        frames, labels = [], []
        for frame, is_large in zip(clip.frames_at(wanted), is_key, strict=True):
            large, small = _sizes(frame.image.size, is_key, unit, *self._budget(options))
            frames.append(self._pixels(frame.image, large if is_large else small))
            labels.append(f"Time {round(clip.start + frame.seconds, 1)}s:")
        counts = [pixels[0].size // unit**2 for pixels in frames]
        text = ",".join(label + IMAGE * count for label, count in zip(labels, counts, strict=True))
        token_ids = self.text.encode(text.removeprefix(labels[0]))
        tensors = self._tensors(frames, is_key, merge_size)
        return ProcessedItem(token_ids, tensors, self.image_id, sum(counts), text_before=labels[0], text_after="\n")

    def _budget(self, options: Options) -> tuple[int, int]:
        return options.get("min_tokens", self.config.min_tokens), options.get("max_tokens", self.config.max_tokens)

    def _pixels(self, image: Image, size: Size) -> np.ndarray:
        return np.asarray(image.resize(size, self.config.resample)).transpose(2, 0, 1)

    def _tensors(self, frames: list[np.ndarray], is_key: list[bool], merge_size: int) -> MediaTensors:
        tensors: MediaTensors = {
            "is_key": np.array(is_key, np.uint8),
            "merge_size": np.array([merge_size], np.int32),
            "levels": self.config.levels(),
        }
        for name, kind in (("key_frames", True), ("other_frames", False)):
            if kind in is_key:
                tensors[name] = np.array([x for x, key in zip(frames, is_key, strict=True) if key == kind], order="C")
        return tensors


def _sizes(size: Size, is_key: list[bool], unit: int, min_tokens: int, max_tokens: int) -> tuple[Size, Size]:
    """Of a key frame and of any other, in multiples of `unit`. The floor for each frame outranks the budget."""
    least, budget = min_tokens * unit**2 * 1.5, max_tokens * unit**2 * 0.95
    num_keys, num_others = is_key.count(True), is_key.count(False)
    key_area = other_area = float(math.prod(size))
    if len(is_key) * key_area > budget:
        key_area = budget / (num_keys + num_others / _KEY_FRAME_AREA)
        other_area = key_area / _KEY_FRAME_AREA
        if other_area < least:
            key_area, other_area = max(least, (budget - num_others * least) / num_keys), least
    slope = size[1] / size[0]

    def aligned(area: float, rounded: Callable[[float], int]) -> Size:
        width = math.sqrt(area / slope)
        return max(1, rounded(width / unit)) * unit, max(1, rounded(width * slope / unit)) * unit

    def fitted(area: float) -> Size:
        return nearest if math.prod(nearest := aligned(area, round)) >= least else aligned(least, math.ceil)

    return fitted(key_area), fitted(other_area)


def _within(size: Size, unit: int, max_tokens: int) -> Size:
    """Rounding, the floor and a very thin shape can each pass the budget, which for an image is a promise."""
    short, long = sorted(length // unit for length in size)
    if short * long <= max_tokens:
        return size
    short = max(1, int(short * math.sqrt(max_tokens / (short * long))))
    long = min(long, max_tokens // short)
    return (long * unit, short * unit) if size[0] > size[1] else (short * unit, long * unit)


def _key_frames(images: Iterable[Image]) -> Iterator[bool]:
    key = None
    for image in images:
        patches = _probe(image)
        if is_key := key is None or not _are_alike(key, patches):
            key = patches
        yield is_key


def _are_alike(first: np.ndarray, second: np.ndarray) -> bool:
    is_lit = first.any(axis=1) | second.any(axis=1)  # patches that are black in both have no say
    cosines = np.einsum("ij,ij->i", first[is_lit], second[is_lit])
    return not is_lit.any() or bool((cosines > _MIN_COSINE).mean() >= _MIN_SHARE_ALIKE)


def _probe(image: Image) -> np.ndarray:
    """For each patch, the hue, saturation and value of its pixels as one vector of length 1, or 0 if it is black."""
    if max(image.size) > _MAX_VIDEO_ASPECT_RATIO * min(image.size):
        raise RequestError(
            f"The video is {image.width}x{image.height}; one side may be {_MAX_VIDEO_ASPECT_RATIO} times the other."
        )
    sides = np.array(image.size) / _PROBE_PATCH
    grid = sides.round().clip(1)
    if grid.prod() > _MAX_PROBE_PATCHES:
        grid = np.floor(sides * math.sqrt(_MAX_PROBE_PATCHES / sides.prod())).clip(1)
    elif grid.prod() < _MIN_PROBE_PATCHES:
        grid = np.ceil(sides * math.sqrt(_MIN_PROBE_PATCHES / sides.prod()))
    columns, rows = map(int, grid)
    size = columns * _PROBE_PATCH, rows * _PROBE_PATCH
    bands = (np.asarray(band.convert("F").resize(size, Resampling.BILINEAR)) for band in image.split())
    hsv = _hsv(*map(np.floor, bands))
    patches = hsv.reshape(rows, _PROBE_PATCH, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
    return patches / np.linalg.norm(patches, axis=1, keepdims=True).clip(1e-8)


def _hsv(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """As OpenCV rounds it, with hue below 180. In dark patches Pillow's other rounding would move key frames."""
    value = np.maximum(np.maximum(red, green), blue)
    spread = value - np.minimum(np.minimum(red, green), blue)
    sixths = np.select(
        [value == red, value == green], [green - blue, blue - red + 2 * spread], red - green + 4 * spread
    )
    hue = np.floor(30 * sixths / spread.clip(1) + 0.5) % 180
    return np.stack([hue, np.floor(255 * spread / value.clip(1) + 0.5), value], axis=-1)
