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
from whimbrel.core.errors import RequestError
from whimbrel.core.request import Modality
from whimbrel.core.settings import whole_number
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.processors.levels import levels_of
from whimbrel.prompts.tokens import TextEncoder

if TYPE_CHECKING:
    from whimbrel.prompts.media.video import Clip

_MAX_ASPECT_RATIO = 200
_MAX_TOKENS = 16384  # of an image, and of a clip unless a request sets max_pixels
_FRAME_TOKENS = 768  # the authors' cap on a frame, which the published preprocessor_config.json lacks
_LOW_DETAIL_TOKENS = 256  # the model takes as few as 4, but then makes out nothing
_MIN_FRAMES = 4
_MAX_TIME_POSITION = 2**24  # float32 counts no further
_PIXELS = whole_number(1, _MAX_TOKENS * 28 * 28)


class Qwen2VLProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    reserved = ("<|vision_start|>", "<|vision_end|>")
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
        "video": {"min_pixels": _PIXELS, "max_pixels": _PIXELS},
    }
    default_fps = 2.0
    default_max_frames = 256

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import Qwen2VLImageProcessor
        from transformers.models.qwen2_vl.video_processing_qwen2_vl import Qwen2VLVideoProcessor

        super().__init__(checkpoint, text)
        config = self.image_config()
        video_config = self.read_config("processor_config.json").get("video_processor")
        video_config = video_config or self.read_config("video_preprocessor_config.json") or config
        self._settings = {
            "image": Qwen2VLImageProcessor.from_dict(config),
            "video": Qwen2VLVideoProcessor.from_dict(video_config),
        }
        self._levels = {modality: levels_of(settings) for modality, settings in self._settings.items()}
        self._ids = {modality: text.token_id(mark) for modality, mark in self.placeholders.items()}
        vision = checkpoint.filled_config["vision_config"]
        self.side = vision["patch_size"] * vision["spatial_merge_size"]  # of a token, in pixels
        self.frames_per_step = vision["temporal_patch_size"]
        self.positions_per_second = (
            vision["tokens_per_second"] if checkpoint.filled_config["model_type"] != "qwen2_vl" else 0
        )
        self.context_tokens = checkpoint.filled_config["text_config"]["max_position_embeddings"]

    def image(self, image: Image, options: Options) -> ProcessedItem:
        most = options.get("max_image_tokens", math.inf)
        if "detail" in options:
            most = min(most, _LOW_DETAIL_TOKENS)
        return self._item("image", [self._resized(image, "image", options, most)], [0])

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
            most = min(most, _FRAME_TOKENS, _MAX_TOKENS // num_steps)
        frames, seconds = [], []
        for frame in clip.frames_at(times):
            frames.append(self._resized(frame.image, "video", options, max(most, 1)))
            # The moment that the frame was picked for, which is how the model saw time in training.
            at = bisect_left(times, frame.seconds - 1e-6)
            seconds.append(times[at] if at < len(times) else frame.seconds)
        steps = seconds[:: self.frames_per_step]
        if not self.positions_per_second:
            return self._item("video", frames, range(len(steps)))
        ticks = [int(time * self.positions_per_second + 1e-4) for time in steps]
        if ticks[-1] > _MAX_TIME_POSITION:
            raise RequestError(f"The video lasts {clip.duration:.0f} seconds, more than this model can count.")
        return self._item("video", frames, ticks)

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        """M-RoPE: an item's tokens count time, rows and columns from where it stands; text follows the highest."""
        if not items:
            return prepared
        prompt = prepared.prompt
        pieces, slot, position = [], 0, 0
        for media, item in zip(prompt.media, items, strict=True):
            text = np.tile(position + np.arange(media.start - slot), (3, 1))
            grid = np.stack(np.meshgrid(*item.notes["axes"], indexing="ij")).reshape(3, -1) + position + text.shape[1]
            pieces += [text, grid]
            slot, position = media.end, int(grid.max()) + 1
        pieces.append(np.tile(position + np.arange(len(prompt.token_ids) - slot), (3, 1)))
        return replace(prepared, prompt=structs.replace(prompt, positions=np.concatenate(pieces, axis=1).tolist()))

    def _resized(self, image: Image, modality: Modality, options: Options, most_tokens: float) -> np.ndarray:
        from transformers.image_processing_backends import TorchvisionBackend
        from transformers.image_utils import SizeDict
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise RequestError(
                f"The {modality} is {image.width}x{image.height}, but this model takes an aspect ratio of at most "
                f"{_MAX_ASPECT_RATIO}. Crop or pad it."
            )
        settings, side = self._settings[modality], self.side
        most = min(options.get("max_pixels", settings.size.longest_edge), most_tokens * side**2)
        least = min(options.get("min_pixels", settings.size.shortest_edge), most)
        rows, columns = (length // side for length in smart_resize(image.height, image.width, side, least, most))
        while rows * columns > most_tokens:  # rounding up, above all of a thin picture, can pass the cap
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        images, size = self._settings["image"], SizeDict(height=rows * side, width=columns * side)
        return TorchvisionBackend.resize(images, images.process_image(image)[None], size, settings.resample)[0].numpy()

    def _item(self, modality: Modality, frames: list[np.ndarray], ticks: Sequence[int]) -> ProcessedItem:
        rows, columns = (length // self.side for length in frames[0].shape[1:])
        count, token_id = len(ticks) * rows * columns, self._ids[modality]
        tensors = {"frames": np.stack(frames), "levels": self._levels[modality]}
        axes = (list(ticks), range(rows), range(columns))
        return ProcessedItem([token_id] * count, tensors, token_id, count, notes={"axes": axes})
