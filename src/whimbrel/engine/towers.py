"""Run the towers a few layers a step, so that a large item does not freeze other users' streams."""

import logging

from whimbrel.core.request import MediaItem, MediaTensors
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.plan import Plan
from whimbrel.models.model import Encoding, Model

logger = logging.getLogger(__name__)

# Items whose tensors are held at once. They take turns, so a photograph gets past a long clip.
_MAX_OPEN_ITEMS = 4


class Towers:
    def __init__(self, model: Model, cache: EncoderCache) -> None:
        self.model, self.cache = model, cache
        self.open_items: dict[str, MediaItem] = {}
        self.encodings: dict[str, Encoding] = {}  # of the open items whose tensors have come; next in turn first
        self.unasked: list[str] = []

    def supply(self, digest: str, tensors: MediaTensors) -> None:
        if digest in self.open_items and digest not in self.encodings:
            self.encodings[digest] = self._encode(self.open_items[digest], tensors)

    def advance(self, plan: Plan) -> dict[str, str]:
        """Spend the plan's encoder budget. Returns the cause of each failure, by digest."""
        self.keep_only(plan.to_encode)
        for digest, item in plan.to_encode.items():
            if digest not in self.open_items and len(self.open_items) < _MAX_OPEN_ITEMS:
                self.open_items[digest] = item
                self.unasked.append(digest)
        failures, budget = {}, plan.encoder_budget
        while self.encodings and budget > 0:
            digest = next(iter(self.encodings))
            encoding = self.encodings.pop(digest)
            try:
                while budget > 0:
                    budget -= next(encoding)
                self.encodings[digest] = encoding
                continue
            except StopIteration as done:
                self.cache.put(digest, done.value)
            except Exception as error:  # whatever one item does to a tower, the other requests go on
                logger.exception("A tower failed")
                failures[digest] = f"The {self.open_items[digest].modality} could not be encoded: {error!r}"
            del self.open_items[digest]
        return failures

    def give_up_on(self, items: tuple[MediaItem, ...]) -> None:
        """Tensors that were asked for through a request that has left may never come. Whoever needs them asks anew."""
        for item in items:
            if item.digest not in self.encodings:
                self.open_items.pop(item.digest, None)

    def keep_only(self, wanted: dict[str, MediaItem]) -> None:
        for digest in self.open_items.keys() - wanted.keys():
            del self.open_items[digest]
            self.encodings.pop(digest, None)

    def _encode(self, item: MediaItem, tensors: MediaTensors) -> Encoding:
        rows = yield from self.model.encode(item.modality, tensors)
        if len(rows) != item.num_rows:
            raise ValueError(f"the tower gave {len(rows)} rows for {item.num_rows} placeholders")
        return rows
