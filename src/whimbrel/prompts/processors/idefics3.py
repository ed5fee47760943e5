"""Idefics3 and SmolVLM: an image is cut into square tiles, and followed by a view of the whole.

The tower gets "tiles" (uint8 [tiles, 3, side, side]) and "scale" and "shift" (float32 [3]),
where a pixel is tile * scale + shift. No tile is padded.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.core.request import MediaTensors, Modality
from whimbrel.core.settings import switch, whole_number
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder

IMAGE = "<image>"
BORDER = "<fake_token_around_image>"
_MAX_EDGE = 4096


def _size(value: Any) -> int:
    try:
        return whole_number(1, _MAX_EDGE)(value["longest_edge"])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'must be {{"longest_edge": N}} with N from 1 to {_MAX_EDGE}') from None


class Idefics3Processor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE}
    reserved = (BORDER, "<end_of_utterance>")
    accepted_kwargs: ClassVar[Mapping[Modality, Mapping[str, Callable[[Any], Any]]]] = {
        "image": {"do_image_splitting": switch, "size": _size}
    }

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        from transformers.models.idefics3.image_processing_idefics3 import Idefics3ImageProcessor

        super().__init__(checkpoint, text)
        self.config = self.image_config()
        self._images = Idefics3ImageProcessor.from_dict(self.config)
        self.side = self._images.max_image_size["longest_edge"]
        patches = self.side // checkpoint.filled_config["vision_config"]["patch_size"]
        self.rows_per_tile = patches**2 // checkpoint.filled_config["scale_factor"] ** 2
        self.image_id = text.token_id(IMAGE)
        self.whole_view = f"{BORDER}<global-img>{IMAGE * self.rows_per_tile}{BORDER}"

    def image(self, image: Image, options: Options) -> ProcessedItem:
        edge = options.get("size", self._images.size["longest_edge"])
        is_split = options.get("do_image_splitting", self._images.do_image_splitting) and "detail" not in options
        if most := max_image_tokens(options, self.rows_per_tile):
            while is_split and self._count_tiles(image, edge) * self.rows_per_tile > most:
                edge = (edge - 1) // self.side * self.side
        made = self._images(
            [[image]],
            size={"longest_edge": edge},
            do_image_splitting=is_split,
            do_resize=True,
            do_rescale=False,
            do_normalize=False,
            do_pad=False,
            return_row_col_info=True,
        )
        tiles = np.stack([tile.numpy() for tile in made["pixel_values"][0]])
        return self._item(tiles, made["rows"][0][0], made["cols"][0][0])

    def _count_tiles(self, image: Image, edge: int) -> int:
        options = {"size": {"longest_edge": edge}, "do_image_splitting": True}
        return max(1, self._images.get_number_of_image_patches(image.height, image.width, options)[0])

    def _item(self, tiles: np.ndarray, num_rows: int, num_columns: int) -> ProcessedItem:
        lines = [
            "".join(
                f"{BORDER}<row_{row + 1}_col_{column + 1}>{IMAGE * self.rows_per_tile}" for column in range(num_columns)
            )
            for row in range(num_rows)
        ]
        text = "".join(f"{line}\n" for line in lines) + ("\n" if lines else "") + self.whole_view
        return ProcessedItem(
            self.text.encode(text), self.tensors(tiles), self.image_id, len(tiles) * self.rows_per_tile
        )

    def tensors(self, tiles: np.ndarray) -> MediaTensors:
        images = self._images
        mean, deviation = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        scale = np.full(3, images.rescale_factor if images.do_rescale else 1) / deviation
        shift = -np.full(3, mean, dtype=np.float64) / deviation
        return {"tiles": tiles, "scale": scale.astype(np.float32), "shift": shift.astype(np.float32)}
