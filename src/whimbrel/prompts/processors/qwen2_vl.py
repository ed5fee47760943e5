"""Qwen2-VL and Qwen2.5-VL: a picture keeps its shape, and each square of 28 pixels is a token with three positions.

The tower gets "frames" (uint8 [frames, 3, height, width]; one for an image) and "levels".
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from msgspec import structs
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.qwen2_vl import Qwen25VLVisionConfig, QwenVLConfig
from whimbrel.checkpoints.configs.section import Count, Section
from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.core.settings import whole_number
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.areas import capped, grid_within
from whimbrel.prompts.transforms.normalize import CLIP_MEAN, CLIP_STD, Deviation, Mean, PixelConfig
from whimbrel.prompts.transforms.resize import Size, resize, to_pixels

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

_MAX_ASPECT_RATIO = 200
MAX_TOKENS = 16384  # of an image, and of a clip unless a request sets max_pixels
FRAME_TOKENS = 768  # the authors' cap on a frame, which the published preprocessor_config.json lacks
_LOW_DETAIL_TOKENS = 256  # the model takes as few as 4, but then makes out nothing
_MIN_FRAMES = 4
_MAX_TIME_POSITION = 2**24  # float32 counts no further
_PIXELS = whole_number(1, MAX_TOKENS * 28 * 28)


class Areas(Section, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: Count | None = None
    longest_edge: Count | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None


class Qwen2VLImageConfig(PixelConfig, frozen=True):
    image_mean: Mean = CLIP_MEAN
    image_std: Deviation = CLIP_STD
    size: Areas = Areas()
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    usual_areas: ClassVar[tuple[int, int]] = (4 * 28**2, 1280 * 28**2)

    def areas(self) -> tuple[int, int]:
        """The least and the most, each of which has had three names."""
        least = self.min_pixels or self.size.shortest_edge or self.size.min_pixels or self.usual_areas[0]
        most = self.max_pixels or self.size.longest_edge or self.size.max_pixels or self.usual_areas[1]
        return least, most


class Qwen2VLVideoConfig(Qwen2VLImageConfig, frozen=True):
    usual_areas: ClassVar[tuple[int, int]] = (128 * 28**2, 768 * 28**2)


class Qwen2VLProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    reserved = ("<|vision_start|>", "<|vision_end|>")
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
        "video": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
    }
    default_fps = 2.0
    default_max_frames = 256
    video_config_class: type[Qwen2VLImageConfig] = Qwen2VLVideoConfig

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        vision = checkpoint.config_as(QwenVLConfig).vision_config
        if vision is None:
            self.placeholders = {}
            return
        self._configs: dict[Modality, Qwen2VLImageConfig] = {
            "image": self.config_for("image", Qwen2VLImageConfig),
            "video": self.config_for("video", self.video_config_class),
        }
        self._levels = {modality: config.levels() for modality, config in self._configs.items()}
        self._ids = {modality: text.token_id(f"<|{modality}_pad|>") for modality in self.placeholders}
        self.side = vision.patch_size * vision.spatial_merge_size  # of a token, in pixels
        self.frames_per_step = vision.temporal_patch_size
        self.positions_per_second = vision.tokens_per_second if isinstance(vision, Qwen25VLVisionConfig) else 0
        self.context_tokens = checkpoint.text_config.max_position_embeddings

    def image(self, image: Image, options: Options) -> ProcessedItem:
        most = options.get("max_image_tokens", math.inf)
        if "detail" in options:
            most = min(most, _LOW_DETAIL_TOKENS)
        return self.item("image", [self._resized(image, "image", options, most)], [0])

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        """Whole steps of frames at even gaps, or every frame if the clip has no more than that."""
        wanted = max(clip.duration * options.get("fps", self.default_fps) + 1e-6, _MIN_FRAMES)
        count = int(min(wanted, options.get("max_frames", self.default_max_frames)))
        if count >= len(clip.times):
            return clip.times.tolist()
        count = count - count % self.frames_per_step or count
        return (np.arange(count) * clip.duration / count).tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        times = self.frame_times(clip, options)
        num_steps = math.ceil(len(times) / self.frames_per_step)
        most = int(0.9 * self.context_tokens) // num_steps  # the rest is for text
        if "max_pixels" not in options:
            most = min(most, FRAME_TOKENS, MAX_TOKENS // num_steps)
        frames, seconds = [], []
        for frame in clip.frames_at(times):
            frames.append(self._resized(frame.image, "video", options, max(most, 1)))
            # The moment that the frame was picked for, which is how the model saw time in training.
            at = bisect_left(times, frame.seconds - 1e-6)
            seconds.append(times[at] if at < len(times) else frame.seconds)
        steps = seconds[:: self.frames_per_step]
        if not self.positions_per_second:
            return self.item("video", frames, range(len(steps)))
        ticks = [int(time * self.positions_per_second + 1e-4) for time in steps]
        if ticks[-1] > _MAX_TIME_POSITION:
            raise RequestError(f"The video lasts {clip.duration:.0f} seconds, more than this model can count.")
        return self.item("video", frames, ticks)

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        """M-RoPE: an item's tokens count time, rows and columns from where it stands; text follows the highest."""
        if not items:
            return prepared
        prompt = prepared.prompt
        pieces, slot, position = [], 0, 0
        for media, item in zip(prompt.media, items, strict=True):
            grid = np.stack(np.meshgrid(*item.notes["axes"], indexing="ij")).reshape(3, -1)
            for _ in range(item.num_rows // grid.shape[1]):  # text may stand between the pictures of one item
                start = prompt.token_ids.index(item.placeholder_id, max(slot, media.start))
                pieces.append(np.tile(position + np.arange(start - slot), (3, 1)))
                pieces.append(position + start - slot + grid)
                slot, position = start + grid.shape[1], int(pieces[-1].max()) + 1
        pieces.append(np.tile(position + np.arange(len(prompt.token_ids) - slot), (3, 1)))
        return replace(prepared, prompt=structs.replace(prompt, positions=np.concatenate(pieces, axis=1).tolist()))

    def _resized(self, image: Image, modality: Modality, options: Options, most_tokens: float) -> np.ndarray:
        check_aspect_ratio(image.size, modality)
        config, side = self._configs[modality], self.side
        usual_least, usual_most = config.areas()
        most = min(options.get("max_pixels", usual_most), most_tokens * side**2)
        least = min(options.get("min_pixels", usual_least), most)
        columns, rows = capped(grid_within(image.size, side, least, most), most_tokens)
        return resize(to_pixels(image), (columns * side, rows * side), config.resample)

    def item(self, modality: Modality, frames: list[np.ndarray], ticks: Sequence[int]) -> ProcessedItem:
        rows, columns = (length // self.side for length in frames[0].shape[1:])
        count, token_id = len(ticks) * rows * columns, self._ids[modality]
        tensors = {"frames": np.stack(frames), "levels": self._levels[modality]}
        axes = (list(ticks), range(rows), range(columns))
        return ProcessedItem([token_id] * count, tensors, token_id, count, notes={"axes": axes})


def check_aspect_ratio(size: Size, modality: Modality) -> None:
    if max(size) > _MAX_ASPECT_RATIO * min(size):
        raise RequestError(
            f"The {modality} is {size[0]}x{size[1]}, but this model takes an aspect ratio of at most "
            f"{_MAX_ASPECT_RATIO}. Crop or pad it."
        )
