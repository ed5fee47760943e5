"""Gemma 4: a picture is resized to a budget of tokens, a video is pictures after their times, audio is 40 ms a token.

For pictures the tower gets "patches" (uint8 [frames, patches, pixels of a patch * 3]), "positions" (int32
[patches, 2], x then y), and "levels" (float32 [3, 256], the value of each byte).
For audio it gets "features" (float32 [frames, width]). Nothing is padded.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, get_args

import msgspec
import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.gemma4 import Gemma4Config, Gemma4UnifiedConfig
from whimbrel.checkpoints.configs.section import Count, Number, Positive, Section, read_section
from whimbrel.core.errors import RequestError, StartupError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.core.settings import one_of
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.mel import frames_of, magnitudes, mel_filters
from whimbrel.prompts.transforms.normalize import Deviation, Mean, PixelConfig
from whimbrel.prompts.transforms.resize import resize, to_pixels

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

_Budget: TypeAlias = Literal[70, 140, 280, 560, 1120]  # tokens a picture; the model knows no others
_BUDGETS: tuple[int, ...] = get_args(_Budget)
_MAX_VIDEO_TOKENS = 32 * _BUDGETS[-1]  # that a request may raise a clip's budget to: 250 MB of pixels
_MAX_SIDE = 2**16  # resizing widens a thin picture before it shortens it, to 48 pixels or more
_CODEC_PADDING_SECONDS = 0.1  # MP3 and AAC make a recording a little longer


def _budget(value: Any) -> int:
    return int(one_of(*map(str, _BUDGETS))(value))


class Gemma4ImageConfig(PixelConfig, frozen=True):
    do_normalize: bool = False
    image_mean: Mean = (0.0,)
    image_std: Deviation = (1.0,)
    patch_size: Count = 16
    pooling_kernel_size: Count = 3  # patches along a token's side
    max_soft_tokens: _Budget = 280


class Gemma4VideoConfig(Gemma4ImageConfig, frozen=True):
    max_soft_tokens: _Budget = 70
    num_frames: Count = 32


class Gemma4FeatureConfig(Section, frozen=True):
    """Its `dither` is for training, and is not applied."""

    sampling_rate: Count = 16000
    feature_size: Count = 128
    frame_length_ms: Positive = 20.0
    hop_length_ms: Positive = 10.0
    min_frequency: Number = 0.0
    max_frequency: Positive = 8000.0
    preemphasis: Number = 0.0
    preemphasis_htk_flavor: bool = True
    fft_overdrive: bool = False
    input_scale_factor: Number = 1.0
    mel_floor: Positive = 0.001
    per_bin_mean: tuple[Number, ...] = (0.0,)
    per_bin_stddev: tuple[Positive, ...] = (1.0,)
    audio_samples_per_token: Count = 640  # of the unified model, which takes no spectrogram


class Gemma4ProcessorConfig(Section, frozen=True):
    image_processor: Gemma4ImageConfig = Gemma4ImageConfig()
    video_processor: Gemma4VideoConfig = Gemma4VideoConfig()
    feature_extractor: Gemma4FeatureConfig = Gemma4FeatureConfig()
    audio_seq_length: Count = 750
    audio_ms_per_token: Positive = 40


class Gemma4Processor(Processor):
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"max_soft_tokens": _budget},
        "video": {"max_soft_tokens": _budget},
    }
    default_fps = 24.0  # what transformers assumes of frames that come without times

    frames_per_audio_token = 4

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        if not (values := checkpoint.read("processor_config.json")):
            raise StartupError(f"{checkpoint.folder} has no processor_config.json; copy it from the original model.")
        config = read_section(Gemma4ProcessorConfig, values, checkpoint.path_of("processor_config.json"))
        self._images = config.image_processor
        self._frames = config.video_processor
        self._sound = config.feature_extractor
        self.default_max_frames = self._frames.num_frames
        self.sample_rate = self._sound.sampling_rate
        self._max_seconds = config.audio_seq_length * config.audio_ms_per_token / 1000
        model = checkpoint.typed_config
        assert isinstance(model, Gemma4Config | Gemma4UnifiedConfig)
        self._has_spans = model.text_config.use_bidirectional_attention == "vision"
        placeholders: dict[Modality, str] = {}
        if model.vision_config:
            placeholders |= {"image": "<|image|>", "video": "<|video|>"}
        if model.audio_config:
            placeholders["audio"] = "<|audio|>"
        self.placeholders = placeholders
        self._ids = {modality: text.token_id(token) for modality, token in placeholders.items()}

    def image(self, image: Image, options: Options) -> ProcessedItem:
        patches, positions, num_rows = self._patchify(self._images, image, self._image_budget(options))
        token_ids = self.text.encode(f"<|image>{self.placeholders['image'] * num_rows}<image|>")
        return ProcessedItem(token_ids, _tensors(self._images, [patches], positions), self._ids["image"], num_rows)

    def fewest_image_tokens(self, options: Options) -> int:
        return self._image_budget(options) // 3  # rounding down to whole rows loses about half at worst

    def _image_budget(self, options: Options) -> int:
        budget = _BUDGETS[0] if "detail" in options else options.get("max_soft_tokens")
        if (most := options.get("max_image_tokens")) is not None:
            if most < _BUDGETS[0]:
                raise RequestError(
                    f"The smallest budget for an image is {_BUDGETS[0]} tokens, but max_image_tokens is {most}."
                )
            budget = max(fitting for fitting in _BUDGETS if fitting <= min(most, budget or most))
        return budget or self._images.max_soft_tokens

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
            patches, positions, num_rows = self._patchify(self._frames, frame.image, budget)
            frames.append(patches)
            minutes, seconds = divmod(int(frame.seconds + 1e-6), 60)
            pieces.append(f"{minutes:02}:{seconds:02} <|image>{self.placeholders['video'] * num_rows}<image|>")
        before, start, rest = " ".join(pieces).partition("<|image>")
        tensors = _tensors(self._frames, frames, positions)
        return ProcessedItem(
            self.text.encode(start + rest), tensors, self._ids["video"], len(frames) * num_rows, before
        )

    def split_audio(self, samples: np.ndarray) -> list[np.ndarray]:
        length = round(self._max_seconds * self.sample_rate)
        end = max(1, len(samples) - round(_CODEC_PADDING_SECONDS * self.sample_rate))  # padding starts no piece
        return [samples[start : start + length] for start in range(0, end, length)]

    def audio(self, samples: np.ndarray, options: Options) -> ProcessedItem:
        features = self._features(samples)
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

    def _patch_side(self, config: Gemma4ImageConfig) -> int:
        return config.patch_size

    def _patchify(self, config: Gemma4ImageConfig, image: Image, budget: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The picture's patches, their positions, and the number of tokens that they make."""
        if max(image.size) > _MAX_SIDE:
            raise RequestError(
                f"The picture is {image.width}x{image.height}, but no side may be longer than {_MAX_SIDE}."
            )
        token_side, side = config.patch_size * config.pooling_kernel_size, self._patch_side(config)
        width, height = _size_within(image.width, image.height, token_side, budget)
        pixels = resize(to_pixels(image), (width, height), config.resample)
        rows, columns = height // side, width // side
        patches = pixels.reshape(3, rows, side, columns, side).transpose(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        y, x = np.divmod(np.arange(rows * columns, dtype=np.int32), columns)
        return patches, np.stack([x, y], axis=1), width * height // token_side**2

    def _features(self, samples: np.ndarray) -> np.ndarray:
        return log_mel(samples, self._sound)


class Gemma4UnifiedProcessor(Gemma4Processor):
    """A patch has all the pixels of a token, and an audio frame all its samples."""

    frames_per_audio_token = 1

    def _patch_side(self, config: Gemma4ImageConfig) -> int:
        return config.patch_size * config.pooling_kernel_size

    def _features(self, samples: np.ndarray) -> np.ndarray:
        width = self._sound.audio_samples_per_token
        return np.pad(samples, (0, -len(samples) % width)).reshape(-1, width)


def log_mel(samples: np.ndarray, config: Gemma4FeatureConfig) -> np.ndarray:
    """float32 [frames, feature_size]. The first frame is centered on the first sample."""
    length = round(config.sampling_rate * config.frame_length_ms / 1000)
    hop = round(config.sampling_rate * config.hop_length_ms / 1000)
    missing = max(0, length + 1 - length // 2 - len(samples))  # for one frame
    samples = np.pad(samples * config.input_scale_factor, (length // 2, missing))
    frames = frames_of(samples, length + 1, hop)  # one sample longer, for the pre-emphasis
    if config.preemphasis <= 0:
        frames = frames[:, :-1]
    elif config.preemphasis_htk_flavor:
        previous = np.concatenate([frames[:, :1], frames[:, :-2]], axis=1)
        frames = frames[:, :-1] - config.preemphasis * previous
    else:
        frames = frames[:, 1:] - config.preemphasis * frames[:, :-1]
    fft_length = 2 ** math.ceil(math.log2(length)) * (2 if config.fft_overdrive else 1)
    hertz = config.min_frequency, config.max_frequency
    filters = mel_filters(config.feature_size, fft_length, config.sampling_rate, hertz, "htk")
    logs = np.log(magnitudes(frames, fft_length) @ filters + config.mel_floor)
    return ((logs - config.per_bin_mean) / config.per_bin_stddev).astype(np.float32)


def _size_within(width: int, height: int, token_side: int, budget: int) -> tuple[int, int]:
    """The largest of about this shape that is whole tokens, and no more of them than the budget."""
    factor = math.sqrt(budget * token_side**2 / (width * height))
    columns, rows = math.floor(factor * width / token_side), math.floor(factor * height / token_side)
    if rows == 0:
        columns, rows = min(width // height, budget), 1
    elif columns == 0:
        columns, rows = 1, min(height // width, budget)
    return columns * token_side, rows * token_side


def _tensors(config: PixelConfig, frames: list[np.ndarray], positions: np.ndarray) -> MediaTensors:
    return {"patches": np.stack(frames), "positions": positions, "levels": config.levels()}
