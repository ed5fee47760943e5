"""MiniCPM-V and MiniCPM-o: an overview and slices of each picture, and sound in pieces of 30 seconds.

For an image or a clip the tower gets "overviews" (uint8 [frames, 3, height, width]), perhaps "slices" (uint8
[slices, frames, 3, height, width]), "packing" (how many frames share their tokens), perhaps "times" (in tenths of a
second), and "levels". For sound it gets "features" ([pieces, frames, mel bins]) and their "lengths".
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from PIL.Image import Image, Resampling

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.minicpm import MiniCPMConfig
from whimbrel.checkpoints.configs.section import Count, Values
from whimbrel.core.errors import ContextError, RequestError
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.mel import WHISPER_HOP, WHISPER_SECONDS, whisper_log_mel
from whimbrel.prompts.transforms.normalize import PixelConfig
from whimbrel.prompts.transforms.tiles import Grid

if TYPE_CHECKING:
    from whimbrel.prompts.media.clips import Clip

ROW = "<unk>"
_UNSLICED = (1, 1)
_MAX_SLICES = 64
_MAX_ASPECT_RATIO = 1024  # beyond it a view is one patch wide, and grows without bound
_MAX_VIEWS = 1024  # of one clip: 600 MB of pixels
_MAX_PACKS = 180  # past this many frames, version 4.5 lets several share their tokens
_SPOKEN_ANSWER = {"2.6": "<|spk_bos|><|spk|><|spk_eos|><|tts_bos|>", "4.5": "<|tts_bos|>"}
_DEFAULT_SYSTEM_MESSAGE = re.compile(r"\A<\|im_start\|>system\n.*<\|im_end\|>\n")


class MiniCPMImageConfig(PixelConfig, frozen=True):
    scale_resolution: Count = 448
    patch_size: Count = 14
    slice_mode: bool = True
    max_slice_nums: Count = 9
    use_image_id: bool = False

    @classmethod
    def upgraded(cls, values: Values) -> Values:
        own_keys = {"image_mean": values.get("norm_mean"), "image_std": values.get("norm_std")}
        return super().upgraded(values | own_keys)


class MiniCPMProcessor(Processor):
    reserved = (ROW, "<image>", "</image>", "<slice>", "</slice>", "<image_id>", "</image_id>")
    template_kwargs: ClassVar[Mapping[str, Any]] = {"enable_thinking": False}
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"max_slice_nums": whole_number(1, _MAX_SLICES), "use_image_id": switch},
        "video": {"max_slice_nums": whole_number(1, _MAX_SLICES), "force_packing": whole_number(1, 6)},
        "audio": {"chunk_input": switch},
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        config = checkpoint.config_as(MiniCPMConfig)
        self.version, is_omni = config.version, config.model_type == "minicpmo"
        self.context_tokens = config.max_position_embeddings
        self.config = self.config_for("image", MiniCPMImageConfig)
        self._levels = self.config.levels()
        self.side, self.patch_size = self.config.scale_resolution, self.config.patch_size
        self.rows_per_view = config.query_num
        self.row_id = text.token_id(ROW)
        self.packs_frames = self.version == "4.5" and not is_omni
        self.default_fps, self.default_max_frames = (3.0, 3 * _MAX_PACKS) if self.packs_frames else (1.0, 64)

        modalities: list[Modality] = ["image", "video"] if config.init_vision else []
        if config.has_audio:
            assert config.audio_config and config.audio_pool_step
            modalities.append("audio")
            self.pool_step = config.audio_pool_step
            self.num_mels = config.audio_config.num_mel_bins
        form = "<{0}>./</{0}>" if is_omni and self.version == "4.5" else "(<{0}>./</{0}>)"
        self.placeholders = {modality: form.format(modality) for modality in modalities}

    def finish_chat(self, text: str, messages: Sequence[Mapping[str, Any]], starts_answer: bool) -> str:
        # MiniCPM-o learned to answer sound in the form that it would also speak.
        if any(part["type"] == "audio" for message in messages for part in message["content"]):
            if self.version == "2.6" and messages[0]["role"] not in ("system", "developer"):
                text = _DEFAULT_SYSTEM_MESSAGE.sub("", text)
            if starts_answer and not text.endswith(opening := _SPOKEN_ANSWER.get(self.version, "")):
                text += opening
        # The authors tokenize a chat as they would any text, so version 4.0 gets a BOS that its template lacks.
        bos = self.text.decode(self.text.wrapping[0])
        return text if text.startswith(bos) else bos + text

    # Pictures

    def image(self, image: Image, options: Options) -> ProcessedItem:
        max_slices = 1 if "detail" in options else options.get("max_slice_nums", self.config.max_slice_nums)
        if most := max_image_tokens(options, self.rows_per_view):
            max_slices = min(max_slices, most // self.rows_per_view - 1)
        grid = self._grid(image, max_slices)
        item = self._item([self._views(image, grid)], grid, packing=1)
        return replace(item, notes={"has_id": options.get("use_image_id", self.config.use_image_id)})

    def fewest_image_tokens(self, options: Options) -> int:
        return self.rows_per_view

    def place(self, item: ProcessedItem, modality: Modality, index: int) -> ProcessedItem:
        return replace(item, text_before=f"<image_id>{index}</image_id>") if item.notes.get("has_id") else item

    def frame_times(self, clip: "Clip", options: Options) -> Sequence[float]:
        fps, most = options.get("fps", self.default_fps), options.get("max_frames", self.default_max_frames)
        if self.packs_frames:
            count = max(1, min(round(clip.duration * fps), len(clip.times), most))
            return ((np.arange(count) + 0.5) * clip.duration / count).tolist()
        num_ticks = max(1, math.ceil(clip.duration * fps - 1e-6))
        count = min(num_ticks, most)
        return (np.floor((np.arange(count) + 0.5) * num_ticks / count) / fps).tolist()

    def video(self, clip: "Clip", options: Options) -> ProcessedItem:
        if "force_packing" in options and not self.packs_frames:
            raise RequestError("Only MiniCPM-V 4.5 packs frames; leave out force_packing.")
        wanted = self.frame_times(clip, options)
        frames, times, grid = [], [], _UNSLICED
        for frame in clip.frames_at(wanted):
            grid = self._grid(frame.image, options.get("max_slice_nums", 1))
            if grid != _UNSLICED and (count := len(wanted) * (1 + math.prod(grid))) > _MAX_VIEWS:
                raise RequestError(
                    f"The video's frames and slices come to {count}, and the most is {_MAX_VIEWS}; "
                    "lower max_frames or max_slice_nums."
                )
            frames.append(self._views(frame.image, grid))
            times.append(round(frame.seconds * 10))
        if not self.packs_frames:
            return self._item(frames, grid, packing=1)
        item = self._item(frames, grid, options.get("force_packing", min(6, math.ceil(len(frames) / _MAX_PACKS))))
        return replace(item, tensors=item.tensors | {"times": np.array(times, np.int64)})

    def _grid(self, image: Image, max_slices: int) -> Grid:
        """Of the grids with about as many slices as the area calls for, the one nearest the picture's shape."""
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise RequestError(
                f"The picture is {image.width}x{image.height}; one side may be {_MAX_ASPECT_RATIO} times the other."
            )
        wanted = min(math.ceil(image.width * image.height / self.side**2), max_slices)
        if wanted <= 1 or not self.config.slice_mode:
            return _UNSLICED
        counts = range(max(2, wanted - 1), min(max_slices, wanted + 1) + 1)
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        return min(grids, key=lambda grid: abs(math.log(image.width / image.height) - math.log(grid[0] / grid[1])))

    def _view_size(self, width: float, height: float) -> tuple[int, int]:
        """Whole patches in this shape, with about the area of the model's square."""
        new_height = int(self.side / math.sqrt(width / height))
        new_width = int(new_height * (width / height))
        columns, rows = (max(1, round(length / self.patch_size)) for length in (new_width, new_height))
        return columns * self.patch_size, rows * self.patch_size

    def _views(self, image: Image, grid: Grid) -> list[np.ndarray]:
        """The overview, then the slices in reading order; each is [3, height, width]."""
        views = [np.asarray(image.resize(self._view_size(*image.size), Resampling.BICUBIC))]
        if grid != _UNSLICED:
            columns, rows = grid
            width, height = self._view_size(max(1, round(image.width / columns)), max(1, round(image.height / rows)))
            whole = np.asarray(image.resize((width * columns, height * rows), Resampling.BICUBIC))
            views += [view for band in np.split(whole, rows) for view in np.split(band, columns, axis=1)]
        return [view.transpose(2, 0, 1) for view in views]

    def _item(self, frames: list[list[np.ndarray]], grid: Grid, packing: int) -> ProcessedItem:
        overviews, *slices = zip(*frames, strict=True)
        tensors: MediaTensors = {
            "overviews": np.array(overviews, order="C"),
            "packing": np.array([packing], np.int32),
            "levels": self._levels,
        }
        text = f"<image>{ROW * self.rows_per_view}</image>"
        if slices:
            tensors["slices"] = np.array(slices, order="C")
            text += "\n".join([f"<slice>{ROW * self.rows_per_view}</slice>" * grid[0]] * grid[1])
        num_packs = math.ceil(len(frames) / packing)
        num_rows = num_packs * (1 + len(slices)) * self.rows_per_view
        return ProcessedItem(self.text.encode("\n".join([text] * num_packs)), tensors, self.row_id, num_rows)

    # Sound

    def audio(self, samples: np.ndarray, options: Options) -> ProcessedItem:
        frames_per_token = 2 * self.pool_step
        if len(samples) <= (frames_per_token - 2) * WHISPER_HOP:  # too short for one token
            samples = np.pad(samples, (0, frames_per_token * WHISPER_HOP - len(samples)))
        piece_samples = WHISPER_SECONDS * self.sample_rate
        pieces = [samples[start : start + piece_samples] for start in range(0, len(samples), piece_samples)]
        lengths = np.array([math.ceil(len(piece) / WHISPER_HOP) for piece in pieces], np.int32)
        num_rows = int(((lengths + 1) // frames_per_token).sum())
        if num_rows > (context := self.context_tokens):
            raise ContextError(
                f"The audio takes {num_rows} tokens, but the model's context is {context}. Send a part of it."
            )
        features = np.zeros((len(pieces), lengths[0], self.num_mels), np.float32)
        for at, (piece, length) in enumerate(zip(pieces, lengths, strict=True)):
            features[at, :length] = whisper_log_mel(piece, self.num_mels)[:length]
        is_chunked = options.get("chunk_input", self.version == "2.6")
        step = self.sample_rate // WHISPER_HOP // frames_per_token if is_chunked else num_rows
        runs = (ROW * min(step, num_rows - start) for start in range(0, num_rows, step))
        token_ids = self.text.encode("".join(f"<|audio_start|>{run}<|audio_end|>" for run in runs))
        return ProcessedItem(token_ids, {"features": features, "lengths": lengths}, self.row_id, num_rows)
