"""Run the towers a few layers a step, so that a large item does not freeze other users' streams."""

import logging

from whimbrel.core.request import MediaItem, MediaTensors
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.plan import EncoderJob, Plan
from whimbrel.models.layers.lora import Adapters
from whimbrel.models.model import Encoding, Model

logger = logging.getLogger(__name__)

# Items whose tensors are held at once. They take turns, so a photograph gets past a long clip.
_MAX_OPEN_JOBS = 4


class Towers:
    """Jobs go by encoding key. Tensors go by digest, since neither adapters nor a salt change them."""

    def __init__(self, model: Model, adapters: Adapters, cache: EncoderCache) -> None:
        self.model, self.adapters, self.cache = model, adapters, cache
        self.open_jobs: dict[str, EncoderJob] = {}
        self.encodings: dict[str, Encoding] = {}  # of the open jobs whose tensors have come; next in turn first
        self.unasked: list[str] = []

    def supply(self, digest: str, tensors: MediaTensors) -> None:
        for key, job in self.open_jobs.items():
            if job.item.digest == digest and key not in self.encodings:
                self.encodings[key] = self._encode(job.item, tensors)

    def advance(self, plan: Plan) -> dict[str, str]:
        """Spend the plan's encoder budget. Returns the cause of each failure, by key."""
        if not (plan.to_encode or self.open_jobs):
            return {}
        self.keep_only(plan.to_encode)
        for key, job in plan.to_encode.items():
            if key not in self.open_jobs and len(self.open_jobs) < _MAX_OPEN_JOBS:
                self.open_jobs[key] = job
                if job.item.digest not in self.unasked:
                    self.unasked.append(job.item.digest)
        failures, budget = {}, plan.encoder_budget
        while self.encodings and budget > 0:
            key = next(iter(self.encodings))
            encoding, job = self.encodings.pop(key), self.open_jobs[key]
            try:
                with self.adapters.applied_to_tower(job.adapters):
                    while budget > 0:
                        budget -= next(encoding)
                self.encodings[key] = encoding
                continue
            except StopIteration as done:
                self.cache.put(key, done.value)
            except Exception as error:  # whatever one item does to a tower, the other requests go on
                logger.exception("A tower failed")
                failures[key] = f"The {job.item.modality} could not be encoded: {error!r}"
            del self.open_jobs[key]
        return failures

    def give_up_on(self, items: tuple[MediaItem, ...]) -> None:
        """Tensors that were asked for through a request that has left may never come. Whoever needs them asks anew."""
        digests = {item.digest for item in items}
        for key, job in list(self.open_jobs.items()):
            if job.item.digest in digests and key not in self.encodings:
                del self.open_jobs[key]

    def keep_only(self, wanted: dict[str, EncoderJob]) -> None:
        for key in self.open_jobs.keys() - wanted.keys():
            del self.open_jobs[key]
            self.encodings.pop(key, None)

    def _encode(self, item: MediaItem, tensors: MediaTensors) -> Encoding:
        rows = yield from self.model.encode(item.modality, tensors)
        if len(rows) != item.num_rows:
            raise ValueError(f"the tower gave {len(rows)} rows for {item.num_rows} placeholders")
        return rows
