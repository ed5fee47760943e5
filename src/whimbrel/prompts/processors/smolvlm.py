"""SmolVLM2: images as in Idefics3, and a video as one tile a frame, each after its time in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import numpy as np

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.section import Count, Positive, Section
from whimbrel.core.request import Modality
from whimbrel.prompts.processors.base import Options, ProcessedItem
from whimbrel.prompts.processors.idefics3 import BORDER, IMAGE, Edge, Idefics3Processor, with_longest_edge
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample
from whimbrel.prompts.transforms.resize import resize, to_pixels

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

_UNITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
          "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")  # fmt: skip
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_EDGE_SECONDS = 1  # left out at both ends of a long clip


class VideoSampling(Section, frozen=True):
    fps: Positive = 1
    max_frames: Count = 64
    video_size: Edge = Edge()


class SmolVLMVideoConfig(PixelConfig, frozen=True):
    resample: Resample = 1
    size: Edge | None = None  # outranks video_sampling's
    fps: Positive = 1
    num_frames: Count = 64
    video_sampling: VideoSampling | None = None  # outranks fps and num_frames


class SmolVLMProcessor(Idefics3Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE, "video": "<video>"}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self._videos = config = self.config_for("video", SmolVLMVideoConfig)
        sampling = config.video_sampling or VideoSampling(config.fps, config.num_frames)
        self._frame_edge = (config.size or sampling.video_size).longest_edge
        self.default_fps = sampling.fps
        self.default_max_frames = sampling.max_frames

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        fps, most = options.get("fps", self.default_fps), options.get("max_frames", self.default_max_frames)
        first, last = 0.0, clip.times[-1]
        # The product, where one would expect a quotient, is transformers' rule.
        if clip.duration - 2 * _EDGE_SECONDS > most * fps and last > _EDGE_SECONDS:
            first = clip.times[np.searchsorted(clip.times, _EDGE_SECONDS + 1e-6) - 1]
            last = clip.times[np.searchsorted(clip.times, clip.duration - _EDGE_SECONDS + 1e-6) - 1]
        return np.linspace(first, last, max(1, min(round(fps * clip.duration), most))).tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        tiles, lines = [], []
        for frame in clip.frames_at(self.frame_times(clip, options)):
            size = with_longest_edge(frame.image.size, self._frame_edge)
            pixels = resize(to_pixels(frame.image), size, self._videos.resample)
            tiles.append(resize(pixels, (self.side, self.side), self._videos.resample))
            minutes, seconds = divmod(int(frame.seconds + 1e-6), 60)
            lines.append(f"\nFrame from {minutes:02}:{seconds:02}:{self.whole_view}")
        length = timedelta(seconds=int(clip.duration + 2e-3))  # containers round times to the millisecond
        intro = (
            f"You are provided the following series of {spell(len(tiles))} frames from a {length} [H:MM:SS] video.\n"
        )
        before, border, rest = (intro + "".join(lines)).partition(BORDER)
        return ProcessedItem(
            self.text.encode(border + rest),
            {"tiles": np.stack(tiles), "levels": self._videos.levels()},
            self.image_id,
            len(tiles) * self.rows_per_tile,
            text_before=before,
            text_after="\n\n",
        )


def spell(number: int) -> str:
    """A count in the British English that the model was trained on."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        return _TENS[number // 10] + (f"-{_UNITS[number % 10]}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    return f"{spell(count)} {name}" + (f"{' and' if rest < 100 else ','} {spell(rest)}" if rest else "")
