"""A model without tensors, to test the scheduler with.

Each KV slot holds a hash of all that its token saw, and the next token follows from the last hashes. So a wrong
block, a stale slot or a split span changes the answer, just as it would with a real model.
"""

from types import SimpleNamespace

from tests.driving import make_request
from whimbrel.core.request import MediaItem, Prompt
from whimbrel.engine import inputs
from whimbrel.engine.encoder_cache import EncoderCache
from whimbrel.engine.kv_cache import KVCacheManager
from whimbrel.engine.plan import Sampled
from whimbrel.engine.pool_sizes import PoolSize
from whimbrel.engine.sampler import wanted_slots
from whimbrel.engine.scheduler import Budgets, Scheduler
from whimbrel.engine.sequence import Sequence
from whimbrel.models.batch import CacheKind

BLOCK = 4
PLACEHOLDER = 99
FULL = CacheKind(1, 1)
WINDOW = CacheKind(1, 1, "window", 6, sees_spans=True)
CHUNK = CacheKind(1, 1, "chunk", 10)
MEDIA = CacheKind(1, 1, "media", 8)


def with_images(token_ids, *starts_and_digests, length=5, spans=False):
    items = tuple(MediaItem("image", digest, at, at + length, PLACEHOLDER, length) for at, digest in starts_and_digests)
    ids = [
        PLACEHOLDER if any(i.start <= slot < i.end for i in items) else token for slot, token in enumerate(token_ids)
    ]
    return Prompt(ids, items, spans=tuple((item.start, item.end) for item in items if spans))


class Toy:
    def __init__(self, kinds=(FULL, WINDOW), num_blocks=1000, budget=1000, caching=True, drafts=0, encoder_bytes=1000):
        self.kinds, self.events, self.plans, self.encoded = kinds, [], [], []
        sizes = [PoolSize(kind, num_blocks, num_blocks) for kind in kinds]
        self.kv_cache = KVCacheManager(sizes, BLOCK, caching, self.events)
        self.encoder_cache = EncoderCache(encoder_bytes, self.events)
        self.scheduler = Scheduler(Budgets(100, budget, 1, drafts), self.kv_cache, self.encoder_cache)
        self.slots = [{} for _ in kinds]
        self.outputs, self.cached = {}, {}

    def add(self, request_id, prompt, max_tokens=6):
        request = make_request(prompt, request_id, max_tokens=max_tokens, logprobs=None)
        self.scheduler.add(Sequence(request, 1000, (), len(self.kinds)))
        self.outputs[request_id] = []

    def step(self):
        plan = self.scheduler.plan()
        self.plans.append([(chunk.sequence.request.request_id, chunk.start, chunk.end) for chunk in plan.chunks])
        sampled = self._run(plan)
        for digest in list(plan.to_encode)[:1]:
            self.encoded.append(digest)
            self.encoder_cache.put(digest, SimpleNamespace(nbytes=10, value=int(digest)))
        for new in self.scheduler.commit(plan, sampled):
            assert new.offset == len(self.outputs[new.request_id])
            self.outputs[new.request_id] += new.token_ids
            self.cached.setdefault(new.request_id, new.num_cached_tokens)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.sequences:
                assert all(pool.num_free == pool.num_blocks for pool in self.kv_cache.pools)
                return self.outputs
            self.step()
        raise AssertionError("the scheduler is stuck")

    def _run(self, plan):
        for group, item, block_ids, _ in plan.media_writes:
            for row in range(item.num_rows):
                self.slots[group][block_ids[row // BLOCK] * BLOCK + row % BLOCK] = hash(
                    (self.encoder_cache.get(item.digest).value, row)
                )
        hidden = [self._embed(chunk, row) for chunk in plan.chunks for row in range(chunk.num_rows)]
        for group, kind in enumerate(self.kinds):
            slots, table, views = (x.tolist() for x in inputs.cache_access(plan.chunks, group, kind, BLOCK))
            self.slots[group].update((slot, value) for [slot], value in zip(slots, hidden, strict=False))
            hidden = [
                hash(
                    (
                        value,
                        *(
                            self.slots[group][table[offset + t // BLOCK][0] * BLOCK + t % BLOCK]
                            for t in range(first, end)
                        ),
                    )
                )
                for value, (offset, first, end) in zip(hidden, views, strict=True)
            ]
        results = []
        for chunk in plan.chunks:
            results.append(Sampled([hidden[slot - chunk.start] % 1009 % 3 for slot in wanted_slots(chunk)]))
            hidden = hidden[chunk.num_rows :]
        return results

    def _embed(self, chunk, row):
        slot = chunk.start + row
        for item in () if MEDIA in self.kinds else chunk.sequence.request.prompt.media:
            if item.start <= slot < item.end:
                return hash((self.encoder_cache.get(item.digest).value, slot))
        return hash(([*chunk.sequence.token_ids, *chunk.draft][slot], slot))
