"""Llama 4: an image is laid on the grid of tiles that fits it best, and followed by a view of the whole.

The tower gets "tiles" (uint8 [tiles, 3, side, side]) and "levels".
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.request import Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.processors.levels import levels_of
from whimbrel.prompts.tokens import TextEncoder

IMAGE, PATCH = "<|image|>", "<|patch|>"
START, END = "<|image_start|>", "<|image_end|>"
NEXT_COLUMN, NEXT_ROW = "<|tile_x_separator|>", "<|tile_y_separator|>"


class Llama4Processor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE}
    reserved = (PATCH, START, END, NEXT_COLUMN, NEXT_ROW)
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"max_patches": whole_number(1, 64), "resize_to_max_canvas": switch}
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        from transformers.models.llama4.image_processing_llama4 import Llama4ImageProcessor

        super().__init__(checkpoint, text)
        self._images = Llama4ImageProcessor.from_dict(self.image_config())
        self._levels = levels_of(self._images)
        vision = checkpoint.filled_config["vision_config"]
        self.rows_per_tile = round(vision["image_size"] // vision["patch_size"] * vision["pixel_shuffle_ratio"]) ** 2
        self.patch_id = text.token_id(PATCH)

    def image(self, image: Image, options: Options) -> ProcessedItem:
        max_tiles = 1 if "detail" in options else options.get("max_patches", self._images.max_patches)
        if most := max_image_tokens(options, self.rows_per_tile):
            max_tiles = min(max_tiles, max(1, most // self.rows_per_tile - 1))  # several tiles bring a whole view
        made = self._images(
            [image],
            max_patches=max_tiles,
            resize_to_max_canvas=options.get("resize_to_max_canvas", self._images.resize_to_max_canvas),
            do_rescale=False,
            do_normalize=False,
        )
        tiles = made["pixel_values"][0].numpy()
        num_rows, num_columns = made["aspect_ratios"][0].tolist()
        tile = PATCH * self.rows_per_tile
        grid = (NEXT_COLUMN.join([tile] * num_columns) + NEXT_ROW) * num_rows if len(tiles) > 1 else ""
        return ProcessedItem(
            self.text.encode(START + grid + IMAGE + tile + END),
            {"tiles": tiles, "levels": self._levels},
            self.patch_id,
            len(tiles) * self.rows_per_tile,
        )
