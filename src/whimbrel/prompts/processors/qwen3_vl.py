"""Qwen3-VL and Qwen3.5: images as in Qwen2-VL. A clip is a row of pictures, each after its time in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.section import Count, Positive
from whimbrel.core.request import Modality
from whimbrel.core.settings import whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem
from whimbrel.prompts.processors.qwen2_vl import (
    FRAME_TOKENS,
    MAX_TOKENS,
    Qwen2VLImageConfig,
    Qwen2VLProcessor,
    check_aspect_ratio,
)
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.areas import capped, grid_within
from whimbrel.prompts.transforms.normalize import Deviation, Mean
from whimbrel.prompts.transforms.resize import Size, resize, to_pixels

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

_START, _END = "<|vision_start|>", "<|vision_end|>"
_STAMP_TOKENS = 18  # at most, for a time and the two marks around its picture
_PIXELS = whole_number(1, MAX_TOKENS * 32 * 32)


class Qwen3VLVideoConfig(Qwen2VLImageConfig, frozen=True):
    """Its areas are those of all frames together."""

    image_mean: Mean = (0.5,)
    image_std: Deviation = (0.5,)
    fps: Positive = 2.0
    min_frames: Count = 4
    max_frames: Count = 768

    usual_areas: ClassVar[tuple[int, int]] = (128 * 32**2, 768 * 32**2)


class Qwen3VLProcessor(Qwen2VLProcessor):
    # Each of a clip's pictures gets marks of its own, in place of the template's.
    placeholders: Mapping[Modality, str] = {"image": "<|image_pad|>", "video": f"{_START}<|video_pad|>{_END}"}
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
        "video": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
    }
    video_config_class = Qwen3VLVideoConfig

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        if self.placeholders:
            self.video_config = config = self.config_for("video", Qwen3VLVideoConfig)
            self.default_fps, self.default_max_frames = config.fps, config.max_frames

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        """Of the frames nearest to even gaps, from the first to the last."""
        times = clip.times
        wanted = max(int(clip.duration * options.get("fps", self.default_fps) + 1e-6), self.video_config.min_frames)
        count = min(wanted, options.get("max_frames", self.default_max_frames))
        if count >= len(times):
            return times.tolist()
        by_time = np.interp(np.linspace(0, times[-1], count), times, np.arange(len(times)))
        by_number = np.linspace(0, len(times) - 1, count)
        # At a steady rate these agree, but for the rounding of timestamps, which must not decide between two frames.
        numbers = np.where(np.abs(by_time - by_number) < 0.1, by_number, by_time).round().astype(int)
        return times[np.unique(numbers)].tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        times, frames, seconds = self.frame_times(clip, options), [], []
        for frame in clip.frames_at(times):
            check_aspect_ratio(frame.image.size, "video")
            size = self._frame_size(frame.image.size, len(times), options)
            frames.append(resize(to_pixels(frame.image), size, self.video_config.resample))
            seconds.append(frame.seconds)
        steps = [seconds[at : at + self.frames_per_step] for at in range(0, len(seconds), self.frames_per_step)]
        first, *later = (f"<{(step[0] + step[-1]) / 2:.1f} seconds>" for step in steps)
        item = self.item("video", frames, [0])
        picture = [self.text.token_id(_START), *item.token_ids, self.text.token_id(_END)]
        token_ids = picture + list(chain.from_iterable(self.text.encode(stamp) + picture for stamp in later))
        return replace(item, token_ids=token_ids, num_rows=len(steps) * item.num_rows, text_before=first)

    def _frame_size(self, size: Size, num_frames: int, options: Options) -> Size:
        side = self.side
        num_steps = -(-num_frames // self.frames_per_step)
        most_tokens = max(1, int(0.9 * self.context_tokens) // num_steps - _STAMP_TOKENS)  # the rest is for text
        num_padded = num_steps * self.frames_per_step
        least, most = self.video_config.areas()
        most = num_frames * max(min(FRAME_TOKENS * side**2, most // num_frames), int(1.05 * least))
        if "min_pixels" in options:
            least = options["min_pixels"] * num_padded
        if "max_pixels" in options:
            most = options["max_pixels"] * num_padded
        most = min(most, most_tokens * side**2 * num_padded)
        if min(size) < side:
            scale = side / min(size)
            size = int(size[0] * scale), int(size[1] * scale)
        columns, rows = capped(grid_within(size, side, min(least, most), most, num_padded), most_tokens)
        return columns * side, rows * side
