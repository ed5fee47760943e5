"""Mllama (Llama 3.2 Vision): an image is one token, and the text after it sees its tiles by cross-attention.

Text sees all images of the latest run of them, and the engine shows a token one item. So an image's item also
holds the images before it in its run. For the nth of them the tower gets "tiles.n" (uint8 [tiles, 3, side, side]),
"shape.n" (the id of their arrangement) and "name.n" (its digest's bytes); and once, "levels".
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs
from PIL.Image import Image

from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.checkpoints.configs.mllama import MllamaConfig
from whimbrel.checkpoints.configs.section import Count
from whimbrel.core.errors import RequestError
from whimbrel.core.request import MediaItem, MediaTensors, Modality
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.processors.base import Options, ProcessedItem, Processor, max_image_tokens
from whimbrel.prompts.tokens import TextEncoder
from whimbrel.prompts.transforms.normalize import PixelConfig, Resample
from whimbrel.prompts.transforms.resize import to_pixels
from whimbrel.prompts.transforms.tiles import TileSize, best_grid, fit_to_tiles

IMAGE = "<|image|>"
_MAX_IMAGES_IN_A_ROW = 8  # the model's cache is sized for as many


class MllamaImageConfig(PixelConfig, frozen=True):
    resample: Resample = 2
    size: TileSize | None = None  # the tower's, unless given
    max_image_tiles: Count = 4


class MllamaProcessor(Processor):
    placeholders: Mapping[Modality, str] = {"image": IMAGE}

    def __init__(self, checkpoint: Checkpoint, text: TextEncoder) -> None:
        super().__init__(checkpoint, text)
        self.config = self.config_for("image", MllamaImageConfig)
        self._levels = self.config.levels()
        vision = checkpoint.config_as(MllamaConfig).vision_config
        assert vision
        self.side = self.config.size.height if self.config.size else vision.image_size
        self.rows_per_tile = (vision.image_size // vision.patch_size) ** 2 + 1
        self.shapes = vision.supported_aspect_ratios  # ids count from 1
        self.image_id = text.token_id(IMAGE)

    def image(self, image: Image, options: Options) -> ProcessedItem:
        max_tiles = 1 if "detail" in options else self.config.max_image_tiles
        if most := max_image_tokens(options, self.rows_per_tile):
            max_tiles = min(max_tiles, most // self.rows_per_tile)
        side = self.side
        columns, rows = best_grid(image.size, side, max_tiles)
        tiles = fit_to_tiles(to_pixels(image), (columns, rows), side, self.config.resample)
        tensors = {"tiles": tiles, "shape": np.array([self.shapes.index((rows, columns)) + 1], np.int32)}
        return ProcessedItem([self.image_id], tensors, self.image_id, len(tiles) * self.rows_per_tile)

    def finish(self, prepared: PreparedPrompt, items: Sequence[ProcessedItem]) -> PreparedPrompt:
        media: list[MediaItem] = []
        tensors: dict[str, MediaTensors] = {}
        run: list[MediaItem] = []
        for own in prepared.prompt.media:
            run = [*run, own] if run and run[-1].end == own.start else [own]
            if len(run) > _MAX_IMAGES_IN_A_ROW:
                raise RequestError(
                    f"This model takes at most {_MAX_IMAGES_IN_A_ROW} images in a row; send fewer, or put text "
                    "between them."
                )
            digest = hashlib.sha256("".join(image.digest for image in run).encode()).hexdigest()
            media.append(structs.replace(own, digest=digest, num_rows=sum(image.num_rows for image in run)))
            tensors[digest] = {"levels": self._levels}
            for index, image in enumerate(run):
                named = prepared.tensors[image.digest] | {"name": np.frombuffer(image.digest.encode(), np.uint8)}
                tensors[digest] |= {f"{key}.{index}": tensor for key, tensor in named.items()}
        return PreparedPrompt(structs.replace(prepared.prompt, media=tuple(media)), tensors, prepared.text)
