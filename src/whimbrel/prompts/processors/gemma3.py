"""Gemma 3: a picture is squeezed into one square. With pan and scan, squares of its parts follow.

The tower gets "views" (uint8 [views, 3, side, side]) and "levels".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from msgspec import structs
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.gemma3_vision import Gemma3Config
from whimbrel.checkpoints.configs.section import Count, Positive
from whimbrel.core.request import Modality
from whimbrel.core.settings import number, switch, whole_number
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample
from whimbrel.prompts.transforms.resize import resize, to_pixels

_START, _IMAGE, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_GAP = "\n\n"
# The words that the model was trained to find around crops.
_BEFORE_WHOLE, _BEFORE_CROPS = "Here is the original image ", " and here are some crops to help you see better "
_PAN_AND_SCAN: dict[str, Callable[[Any], Any]] = {
    "do_pan_and_scan": switch,
    "pan_and_scan_min_crop_size": whole_number(1),
    "pan_and_scan_max_num_crops": whole_number(1, 16),
    "pan_and_scan_min_ratio_to_activate": number(0, 1e6),
}


class Gemma3ImageConfig(PixelConfig, frozen=True):
    resample: Resample = 2
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: Count = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2


class Gemma3Processor(Processor):
    placeholders: Mapping[Modality, str] = {"image": _START}
    reserved = (_IMAGE, _END)
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {"image": _PAN_AND_SCAN}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self.config = self.config_for("image", Gemma3ImageConfig)
        self._levels = self.config.levels()
        model = checkpoint.config_as(Gemma3Config)
        assert model.vision_config
        self.side, self.rows_per_view = model.vision_config.image_size, model.mm_tokens_per_image
        # A GGUF's vocabulary may end before this token. Its embedding is never used, so another can hold its places.
        own_ids = text.encode(_IMAGE)
        is_known = len(own_ids) == 1 and own_ids[0] < model.text_config.vocab_size
        self.image_id = own_ids[0] if is_known else text.token_id("<pad>")
        self.view_ids = [text.token_id(_START), *[self.image_id] * self.rows_per_view, text.token_id(_END)]

    def fewest_image_tokens(self, options: Options) -> int:
        return self.rows_per_view

    def image(self, image: Image, options: Options) -> ProcessedItem:
        pixels = to_pixels(image)
        crops = self._crops(pixels, options)
        views = np.stack([resize(view, (self.side, self.side), self.config.resample) for view in (pixels, *crops)])
        token_ids = list(self.view_ids)
        for index in range(len(crops)):
            token_ids += self.text.encode(_GAP + (" " if index else _BEFORE_CROPS) + _GAP) + self.view_ids
        tensors, num_rows = {"views": views, "levels": self._levels}, len(views) * self.rows_per_view
        before = _BEFORE_WHOLE + _GAP if crops else _GAP
        return ProcessedItem(token_ids, tensors, self.image_id, num_rows, text_before=before, text_after=_GAP)

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        """The tokens of one view see each other."""
        prompt, spans = prepared.prompt, []
        for item in prompt.media:
            end = item.start
            for _ in range(item.num_rows // self.rows_per_view):
                start = prompt.token_ids.index(self.image_id, end)
                end = start + self.rows_per_view
                spans.append((start, end))
        return replace(prepared, prompt=structs.replace(prompt, spans=tuple(spans)))

    def _crops(self, pixels: np.ndarray, options: Options) -> list[np.ndarray]:
        """Nearly square parts along the longer side, if there are to be any."""
        most_tokens = max_image_tokens(options, self.rows_per_view)
        config = structs.replace(self.config, **{key: options[key] for key in _PAN_AND_SCAN if key in options})
        shorter, longer = sorted(pixels.shape[1:])
        is_oblong = longer / shorter >= config.pan_and_scan_min_ratio_to_activate
        if not (config.do_pan_and_scan and is_oblong) or "detail" in options:
            return []
        count = max(2, min(math.floor(longer / shorter + 0.5), longer // config.pan_and_scan_min_crop_size))
        count = min(count, config.pan_and_scan_max_num_crops)
        if most_tokens and (affordable := most_tokens // self.rows_per_view - 1) < count:
            if affordable < 2:
                return []
            count = affordable
        length = math.ceil(longer / count)
        if min(length, shorter) < config.pan_and_scan_min_crop_size:
            return []
        axis = 2 if pixels.shape[2] == longer else 1
        return np.split(pixels, range(length, longer, length), axis)
