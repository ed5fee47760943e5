"""Gemma 4: a picture is resized to a budget of tokens, a video is pictures after their times, audio is 40 ms a token.

For pictures the tower gets "patches" (uint8 [frames, patches, pixels of a patch * 3]), "positions" (int32
[patches, 2], x then y), and "levels" (float32 [3, 256], the value of each byte).
For audio it gets "features" (float32 [frames, width]). Nothing is padded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.core.settings import one_of
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.processors.levels import levels_of
from whimbrel.prompts.tokens import TextEncoder

if TYPE_CHECKING:
    from whimbrel.prompts.media.video import Clip

_BUDGETS = (70, 140, 280, 560, 1120)  # tokens a picture; the model knows no others
_MAX_VIDEO_TOKENS = 32 * _BUDGETS[-1]  # that a request may raise a clip's budget to: 250 MB of pixels
_MAX_SIDE = 2**16  # resizing widens a thin picture before it shortens it, to 48 pixels or more
_CODEC_PADDING_SECONDS = 0.1  # MP3 and AAC make a recording a little longer


def _budget(value: Any) -> int:
    return int(one_of(*map(str, _BUDGETS))(value))


class Gemma4Processor(Processor):
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"max_soft_tokens": _budget},
        "video": {"max_soft_tokens": _budget},
    }
    default_fps = 24.0  # what transformers assumes of frames that come without times

    # In transformers.
    pixel_class = "Gemma4ImageProcessor"
    feature_class = "Gemma4AudioFeatureExtractor"
    frames_per_audio_token = 4

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        import transformers

        super().__init__(checkpoint, text)
        config = self.read_config("processor_config.json")
        if not config:
            raise StartupError(f"{checkpoint.folder} has no processor_config.json; copy it from the original model.")
        self._has_spans = checkpoint.filled_config["text_config"].get("use_bidirectional_attention") == "vision"
        placeholders: dict[Modality, str] = {}
        if checkpoint.filled_config.get("vision_config"):
            placeholders |= {"image": "<|image|>", "video": "<|video|>"}
            video = {"max_soft_tokens": _BUDGETS[0], "num_frames": 32} | config.get("video_processor", {})
            pixel_class = getattr(transformers, self.pixel_class)
            self._images = pixel_class.from_dict(config.get("image_processor", {}))
            self._frames = pixel_class.from_dict(video)  # a frame is treated as an image is, with numbers of its own
            self.default_max_frames = video["num_frames"]
        if checkpoint.filled_config.get("audio_config"):
            placeholders["audio"] = "<|audio|>"
            self._features = getattr(transformers, self.feature_class).from_dict(config.get("feature_extractor", {}))
            self.sample_rate = self._features.sampling_rate
            self._max_seconds = config.get("audio_seq_length", 750) * config.get("audio_ms_per_token", 40) / 1000
        self.placeholders = placeholders
        self._ids = {modality: text.token_id(token) for modality, token in placeholders.items()}

    def image(self, image: Image, options: Options) -> ProcessedItem:
        budget = _BUDGETS[0] if "detail" in options else options.get("max_soft_tokens")
        if (most := options.get("max_image_tokens")) is not None:
            if most < _BUDGETS[0]:
                raise RequestError(
                    f"The smallest budget for an image is {_BUDGETS[0]} tokens, but max_image_tokens is {most}."
                )
            budget = max(fitting for fitting in _BUDGETS if fitting <= min(most, budget or most))
        patches, positions, num_rows = _patchify(self._images, image, budget or self._images.max_soft_tokens)
        token_ids = self.text.encode(f"<|image>{self.placeholders['image'] * num_rows}<image|>")
        return ProcessedItem(token_ids, _tensors(self._images, [patches], positions), self._ids["image"], num_rows)

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        """The starts of equal stretches of the clip. Without an `fps`, as many as are allowed, however short it is."""
        count = options.get("max_frames", self.default_max_frames)
        if "fps" in options:
            count = max(1, min(count, round(clip.duration * options["fps"])))
        return np.linspace(0, clip.duration, count, endpoint=False).tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        times, usual = self.frame_times(clip, options), self._frames.max_soft_tokens
        budget, count = options.get("max_soft_tokens", usual), min(len(times), len(clip.times))
        if budget > usual and count * budget > _MAX_VIDEO_TOKENS:
            raise RequestError(
                f"{count} frames of {budget} tokens are more than the {_MAX_VIDEO_TOKENS} that a video may have; "
                "lower max_frames or max_soft_tokens."
            )
        frames, pieces = [], []
        for frame in clip.frames_at(times):
            patches, positions, num_rows = _patchify(self._frames, frame.image, budget)
            frames.append(patches)
            minutes, seconds = divmod(int(frame.seconds + 1e-6), 60)
            pieces.append(f"{minutes:02}:{seconds:02} <|image>{self.placeholders['video'] * num_rows}<image|>")
        before, start, rest = " ".join(pieces).partition("<|image>")
        tensors = _tensors(self._frames, frames, positions)
        return ProcessedItem(
            self.text.encode(start + rest), tensors, self._ids["video"], len(frames) * num_rows, before
        )

    def audio(self, samples: np.ndarray, options: Options) -> ProcessedItem:
        if (seconds := len(samples) / self.sample_rate) > self._max_seconds + _CODEC_PADDING_SECONDS:
            raise RequestError(
                f"The audio lasts {seconds:.1f} seconds, but this model takes {self._max_seconds:g} at a time; "
                "send it as several parts."
            )
        shortest = getattr(self._features, "frame_length", 0) // 2 + 1  # that still makes a frame
        samples = np.pad(samples[: round(self._max_seconds * self.sample_rate)], (0, max(0, shortest - len(samples))))
        made = self._features([samples], truncation=False)
        features = np.asarray(made["input_features"][0], np.float32)[made["input_features_mask"][0]]
        num_rows = -(-len(features) // self.frames_per_audio_token)
        token_ids = self.text.encode(f"<|audio>{self.placeholders['audio'] * num_rows}<audio|>")
        return ProcessedItem(token_ids, {"features": features}, self._ids["audio"], num_rows)

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        """In the larger models, the tokens of one image or frame see each other."""
        prompt, spans = prepared.prompt, []
        for item in prompt.media:
            if self._has_spans and item.modality != "audio":
                for token_id, run in groupby(range(item.start, item.end), prompt.token_ids.__getitem__):
                    if token_id == item.placeholder_id:
                        slots = list(run)
                        spans.append((slots[0], slots[-1] + 1))
        return replace(prepared, prompt=msgspec.structs.replace(prompt, spans=tuple(spans)))


class Gemma4UnifiedProcessor(Gemma4Processor):
    """A patch has all the pixels of a token, and an audio frame all its samples."""

    pixel_class = "Gemma4UnifiedImageProcessor"
    feature_class = "Gemma4UnifiedAudioFeatureExtractor"
    frames_per_audio_token = 1


def _patchify(pixels: Any, image: Image, budget: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The picture's patches, their positions, and the number of tokens that they make."""
    if max(image.size) > _MAX_SIDE:
        raise RequestError(f"The picture is {image.width}x{image.height}, but no side may be longer than {_MAX_SIDE}.")
    made = pixels(
        [image],
        max_soft_tokens=budget,
        do_resize=True,
        do_rescale=False,
        do_normalize=False,
        input_data_format="channels_first",  # which cannot be guessed of a picture that is 1 or 3 pixels wide
    )
    patches, positions = made["pixel_values"][0].numpy(), made["image_position_ids"][0].numpy()
    is_real = positions[:, 0] >= 0
    return patches[is_real], positions[is_real].astype(np.int32), int(made["num_soft_tokens_per_image"][0])


def _tensors(pixels: Any, frames: list[np.ndarray], positions: np.ndarray) -> MediaTensors:
    return {"patches": np.stack(frames), "positions": positions, "levels": levels_of(pixels)}
