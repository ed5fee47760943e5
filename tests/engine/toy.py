"""The real engine around a model without tensors, to test scheduling with.

Each KV slot holds a hash of all that its token saw, the last hash is the token's "logprob", and the next token follows
from it. So a wrong block, a stale slot or a split span changes the answer, just as it would with a real model.
"""

from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from tests.driving import make_request
from whimbrel.core.request import EngineInfo, MediaItem, Prompt
from whimbrel.engine import step_inputs
from whimbrel.engine.cache.encoder import EncoderCache
from whimbrel.engine.cache.manager import KVCacheManager
from whimbrel.engine.cache.sizing import PoolSize, longest_sequence
from whimbrel.engine.engine import Engine
from whimbrel.engine.plan import Sampled
from whimbrel.engine.sampling.grammar import Grammars
from whimbrel.engine.sampling.sampler import wanted_slots
from whimbrel.engine.scheduler import Budgets, Scheduler
from whimbrel.engine.towers import Towers
from whimbrel.models.batch import CacheSpec

BLOCK = 4
PLACEHOLDER = 99
ITEM_TOKENS = 5
FULL = CacheSpec(1, 1)
WINDOW = CacheSpec(1, 1, "window", 6, sees_spans=True)
CHUNK = CacheSpec(1, 1, "chunk", 10)
MEDIA = CacheSpec(1, 1, "media", 8)


def with_images(token_ids, *starts_and_digests, spans=False):
    items = [
        MediaItem("image", name, at, at + ITEM_TOKENS, PLACEHOLDER, ITEM_TOKENS) for at, name in starts_and_digests
    ]
    ids = list(token_ids)
    for item in items:
        ids[item.start : item.end] = [PLACEHOLDER] * ITEM_TOKENS
    return Prompt(ids, tuple(items), spans=tuple((item.start, item.end) for item in items if spans))


def token_after(state):
    return state % 1009 % 3


def tower_row(digest, row):
    return int(digest) % (2**31 - 1) * 10 + row


def flavour(request):
    """Adapters change every key. A salt does not, but here it does, so that a block shared across salts shows."""
    return hash((*(int(use.digest) + use.scale for use in request.adapters), int(request.cache_salt or 0)))


def states_by_definition(kinds, request, token_ids):
    """Each token's last hash, worked out with no blocks, chunks or caches."""
    media, slots = request.prompt.media, range(len(token_ids))
    rows = {} if MEDIA in kinds else {i.start + n: tower_row(i.digest, n) for i in media for n in range(i.num_rows)}
    states = [hash((rows.get(slot, token_ids[slot]), slot, flavour(request))) for slot in slots]
    for kind in kinds:
        keys, states = states, []
        for slot in slots:
            if kind is MEDIA:
                latest = [item for item in media if item.start <= slot][-1:]
                seen = [tower_row(item.digest, n) + flavour(request) for item in latest for n in range(item.num_rows)]
            else:
                ends = [end for start, end in request.prompt.spans if kind.sees_spans and start <= slot < end]
                seen = keys[kind.first_seen(slot) : max(ends, default=slot + 1)]
            states.append(hash((keys[slot], *seen)))
    return states


class Toy:
    """It is the engine's runner and model, and its front end too. An encoding takes 40 bytes."""

    max_span_tokens = ITEM_TOKENS

    def __init__(self, kinds=(FULL, WINDOW), num_blocks=1000, caching=True, encoder_bytes=1000, sizes=None, **budgets):
        self.kinds, self.events, self.plans, self.encoded = kinds, [], [], []
        sizes = sizes or [PoolSize(kind, num_blocks, num_blocks) for kind in kinds]
        budgets = dict(max_num_seqs=100, num_tokens=1000, encoder_rows=1000, speculative_rows=0) | budgets
        self.kv_cache = KVCacheManager(sizes, BLOCK, caching, self.events)
        self.encoder_cache = EncoderCache(encoder_bytes, self.events)
        self.scheduler = Scheduler(Budgets(**budgets), self.kv_cache, self.encoder_cache)
        self.model, self.has_placeholders, self.slots = self, MEDIA not in kinds, [{} for _ in kinds]
        self.outputs, self.cached = {}, {}
        info = EngineInfo("toy", "", 1, "", 10**4, (), 1000, 100, BLOCK, longest_sequence(sizes, BLOCK))
        self.engine = object.__new__(Engine)  # its constructor would load a checkpoint
        vars(self.engine).update(
            info=info,
            rank=SimpleNamespace(adapters=SimpleNamespace(digests={"1", "2"})),
            kv_cache=self.kv_cache,
            scheduler=self.scheduler,
            towers=Towers(self, self.encoder_cache),
            runner=self,
            grammars=Grammars(None, info),
            _suppressed_ids=[],
            _failures=[],
            _waits_for_media=False,
        )

    def add(self, request_id, prompt, max_tokens=6, output_token_ids=()):
        request = make_request(prompt, request_id, max_tokens=max_tokens, logprobs=None)
        self.engine.add(replace(request, output_token_ids=output_token_ids))
        self.outputs[request_id] = list(output_token_ids)

    def step(self):
        for new in self.engine.step():
            assert new.offset == len(self.outputs[new.request_id])
            self.outputs[new.request_id] += new.token_ids
            self.cached.setdefault(new.request_id, new.num_cached_tokens)
        for digest in self.engine.take_wanted_media():
            self.engine.supply_media(digest, digest)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.sequences:
                assert all(pool.num_free == pool.num_blocks for pool in self.kv_cache.pools)
                return self.outputs
            self.step()
        raise AssertionError("the scheduler is stuck")

    def encode(self, modality, digest):
        yield from (1, 1, 1)
        self.encoded.append(digest)
        return np.array([tower_row(digest, row) for row in range(ITEM_TOKENS)], np.int64)[:, None]

    def run(self, plan):
        self.plan = plan
        self.plans.append([(chunk.sequence.request.request_id, chunk.start, chunk.end) for chunk in plan.chunks])
        for write in plan.media_writes:
            for row, [value] in enumerate(self.encoder_cache.get(write.item.digest).tolist()):
                owner = next(c for c in plan.chunks if list(c.sequence.tables[write.group].ids) == write.block_ids)
                assert write.adapters == owner.sequence.request.adapters
                slot = write.block_ids[row // BLOCK] * BLOCK + row % BLOCK
                self.slots[write.group][slot] = value + flavour(owner.sequence.request)
        states = self._embed(plan.chunks)
        for group, kind in enumerate(self.kinds):
            slots, table, key_ranges = step_inputs.cache_access(plan.chunks, group, kind, BLOCK)
            slots, table, held = slots.ravel().tolist(), table.ravel().tolist(), self.slots[group]
            assert len(set(slots)) == len(slots)
            held.update(zip(slots, states, strict=False))
            states = [
                hash((state, *(held[table[offset + t // BLOCK] * BLOCK + t % BLOCK] for t in range(first, end))))
                for state, (offset, first, end) in zip(states, key_ranges.tolist(), strict=True)
            ]
        results = []
        for chunk in plan.chunks:
            own = {slot: states[slot - chunk.start] for slot in wanted_slots(chunk)}
            scored = [state for slot, state in own.items() if slot < len(chunk.sequence.token_ids) - 1]
            drawn = [*own.values()][len(scored) :]
            results.append(Sampled([*map(token_after, drawn)], drawn, scored))
            states = states[chunk.num_rows :]
        return results

    def _embed(self, chunks):
        values, positions = (
            step_inputs.token_ids(chunks).ravel().tolist(),
            step_inputs.positions(chunks, 1).ravel().tolist(),
        )
        targets, rows = step_inputs.media(chunks if self.has_placeholders else [], self.encoder_cache, 1)
        for [target], [value] in zip(targets.tolist(), rows.tolist(), strict=True):
            values[target] = value
        flavours = [flavour(chunk.sequence.request) for chunk in chunks for _ in range(chunk.num_rows)]
        return [hash(each) for each in zip(values, positions, flavours, strict=True)]
