"""SmolVLM2: images as in Idefics3, and a video as one tile a frame, each after its time in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import numpy as np

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.request import Modality
from whimbrel.prompts.processors.base import Options, ProcessedItem
from whimbrel.prompts.processors.idefics3 import BORDER, IMAGE, Idefics3Processor
from whimbrel.prompts.tokens import TextEncoder

if TYPE_CHECKING:
    from whimbrel.prompts.media.video import Clip

_UNITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
          "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")  # fmt: skip
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_EDGE_SECONDS = 1  # left out at both ends of a long clip


class SmolVLMProcessor(Idefics3Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE, "video": "<video>"}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor

        super().__init__(checkpoint, text)
        config = self.read_config("processor_config.json").get("video_processor")
        self._videos = SmolVLMVideoProcessor.from_dict(
            config or self.read_config("video_preprocessor_config.json") or self.config
        )
        self.default_fps = self._videos.fps or 1
        self.default_max_frames = self._videos.num_frames or 64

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
            made = self._videos(
                [[frame.image]], do_sample_frames=False, do_rescale=False, do_normalize=False, do_pad=False
            )
            tiles.append(made["pixel_values"][0][0].numpy())
            minutes, seconds = divmod(int(frame.seconds + 1e-6), 60)
            lines.append(f"\nFrame from {minutes:02}:{seconds:02}:{self.whole_view}")
        length = timedelta(seconds=int(clip.duration + 2e-3))  # containers round times to the millisecond
        intro = (
            f"You are provided the following series of {spell(len(tiles))} frames from a {length} [H:MM:SS] video.\n"
        )
        before, border, rest = (intro + "".join(lines)).partition(BORDER)
        return ProcessedItem(
            self.text.encode(border + rest),
            self.tensors(np.stack(tiles)),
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
