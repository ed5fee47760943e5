"""The real engine around a model without tensors, to test scheduling with.

Each KV slot holds a hash of all that its token saw, the last hash is the token's "logprob", and the next token follows
from it. So a wrong block, a stale slot or a split span changes the answer, just as it would with a real model.
"""

import numpy as np
from msgspec.structs import replace

from tests.driving import make_request
from whimbrel.core.request import EngineInfo, MediaItem, Prompt
from whimbrel.core.settings import EngineSettings
from whimbrel.engine.cache.disk import DiskCache, DiskSettings
from whimbrel.engine.cache.sizing import PoolSize, longest_sequence
from whimbrel.engine.cache.transfer import run_transfer
from whimbrel.engine.engine import Engine
from whimbrel.engine.plan import Chunk
from whimbrel.engine.sampling.grammar import Grammars
from whimbrel.engine.scheduler import Budgets
from whimbrel.engine.step_inputs import StepInputs
from whimbrel.models.batch import FROM_ROW_BEFORE, FROM_ZEROS, NOT_STORED
from whimbrel.models.caches import ChunkSpec, CrossSpec, FullSpec, StateSpec, WindowSpec
from whimbrel.models.layers.lora import Adapters
from whimbrel.ops.interface import QueuedTokens, Scores

BLOCK = 4
PLACEHOLDER = 99
TURN_END = 98
ITEM_TOKENS = 5
FULL = FullSpec(1, 1)
WINDOW = WindowSpec(1, 1, 6, sees_spans=True)
CHUNK = ChunkSpec(1, 1, 10)
MEDIA = CrossSpec(1, 1, 8)
STATE = StateSpec((1,))
TOWER_ADAPTER = "2"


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


def tower_row(digest, row, uses):
    return int(digest) % (2**31 - 1) * 100 + row + 10 * any(use.digest == TOWER_ADAPTER for use in uses)


def flavour(request):
    """Adapters change every key. A salt does not, but here it does, so that a block shared across salts shows."""
    return hash((*(int(use.digest) + use.scale for use in request.adapters), int(request.cache_salt or 0)))


def states_by_definition(kinds, request, token_ids):
    """Each token's last hash, worked out with no blocks, chunks or caches."""
    media, slots, uses = request.prompt.media, range(len(token_ids)), request.adapters
    embedded = () if MEDIA in kinds else media
    rows = {item.start + n: tower_row(item.digest, n, uses) for item in embedded for n in range(item.num_rows)}
    states = [hash((rows.get(slot, token_ids[slot]), slot, flavour(request))) for slot in slots]
    for kind in kinds:
        keys, states = states, []
        for slot in slots:
            if kind is MEDIA:
                latest = [item for item in media if item.start <= slot][-1:]
                seen = [tower_row(i.digest, n, uses) + flavour(request) for i in latest for n in range(i.num_rows)]
            elif kind is STATE:
                seen = states[-1:]
            elif kind is FULL:
                seen = keys[: slot + 1]
            else:
                ends = [end for start, end in request.prompt.spans if kind.sees_spans and start <= slot < end]
                seen = keys[kind.first_seen(slot) : max(ends, default=slot + 1)]
            states.append(hash((keys[slot], *seen)))
    return states


class ToyOps:
    """A row of logits is a token's last hash."""

    max_logit_rows = 7
    num_threads = 1

    def export_block(self, pools, block):
        [(held, size)] = pools
        return [np.array([held.get(size * block + at, 0) for at in range(size)], np.int64)]

    def import_block(self, pools, block, content):
        [(held, size)] = pools
        held.update(enumerate(content.view(np.int64).tolist(), size * block))

    def sample(self, logits, rows, draws):
        return [token_after(logits[row]) for row in rows]

    def score(self, logits, rows, token_ids, num_top):
        nothing = np.empty((len(rows), 0))
        return Scores(np.array([logits[row] for row in rows], object), nothing, nothing)


class AsynchronousToyOps(ToyOps):
    """Work that is queued in order gives what work that is done at once gives."""

    max_logit_rows = 64

    def __init__(self):
        self.log = []

    def queue_sample(self, logits, rows, draws):
        token_ids = self.sample(logits, rows, draws)
        return QueuedTokens(np.array(token_ids, np.int32)[:, None], lambda: self.log.append("wait") or token_ids)

    def upload(self, array):
        return array

    def take_rows(self, x, indices):
        return x[indices[:, 0]]

    def put_rows(self, x, indices, rows):
        self.log.append("feed")
        x = x.copy()
        x[indices[:, 0]] = rows
        return x


class Toy:
    """It is the engine's executor and model, and its front end too. An encoding takes 40 bytes."""

    max_span_tokens = ITEM_TOKENS
    hidden_size = media_width = num_position_axes = 1
    vocab_size = 10**4

    def __init__(
        self, kinds=(FULL, WINDOW), num_blocks=1000, caching=True, encoder_bytes=1000, sizes=None, ops=ToyOps, **budgets
    ):
        self.specs, self.ops, self.model, self.adapters = kinds, ops(), self, Adapters(None, None, "float32", 2)
        self.adapters.digests, self.adapters.tower_digests = {"1", TOWER_ADAPTER}, {TOWER_ADAPTER}
        self.plans, self.encoded, self.outputs, self.cached, self.scores = [], [], {}, {}, {}
        sizes = sizes or [PoolSize(kind, num_blocks, num_blocks) for kind in kinds]
        budgets = dict(max_num_seqs=100, num_tokens=1000, encoder_rows=1000, speculative_rows=0) | budgets
        info = EngineInfo(
            "toy", "", 1, "", self.vocab_size, (TURN_END,), 1000, 100, BLOCK, longest_sequence(sizes, BLOCK)
        )
        self.engine = engine = object.__new__(Engine)  # its constructor would load a checkpoint
        vars(engine).update(info=info, executor=self, grammars=Grammars(None, info), _suppressed_ids=[])
        engine._assemble(EngineSettings(enable_prefix_caching=caching), sizes, Budgets(**budgets))
        engine.encoder_cache.capacity_bytes = encoder_bytes
        self.kv_cache, self.encoder_cache, self.scheduler = engine.kv_cache, engine.encoder_cache, engine.scheduler
        self.pools, self.events = [group.pool for group in self.kv_cache.groups], self.kv_cache.events
        forward = engine.runner.forward
        engine.runner.forward = lambda plan, before: forward(self._note(plan), before)

    def add(self, request_id, prompt, max_tokens=6, output_token_ids=(), parent_id=None, **sampling):
        request = make_request(prompt, request_id, max_tokens=max_tokens, **{"logprobs": None} | sampling)
        self.engine.add(replace(request, output_token_ids=output_token_ids, parent_id=parent_id))
        self.outputs[request_id] = list(output_token_ids)

    def step(self):
        for new in self.engine.step():
            assert new.offset == len(self.outputs[new.request_id])
            self.outputs[new.request_id] += new.token_ids
            self.cached.setdefault(new.request_id, new.num_cached_tokens)
            self.scores.setdefault(new.request_id, new.prompt_logprobs)
        for digest in self.engine.take_wanted_media():
            self.engine.supply_media(digest, digest)

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.sequences and not self.engine.has_work:
                assert all(pool.num_free == pool.num_blocks for pool in self.pools)
                return self.outputs
            self.step()
        raise AssertionError("the scheduler is stuck")

    def encode(self, modality, digest):
        yield from (1, 1, 1)
        self.encoded.append(digest)
        rows = [tower_row(digest, row, self.adapters.tower_uses) for row in range(ITEM_TOKENS)]
        return np.array(rows, np.int64)[:, None]

    def allocate(self, num_blocks, block_size):
        self.slots = [{} for _ in num_blocks]

    def use_disk(self, folder, cap_bytes=2**30):
        settings = DiskSettings(str(folder), cap_bytes, "toy", "toy", 1, [8 * BLOCK] * len(self.specs))
        self.disk = self.kv_cache.disk = DiskCache(settings, self.kv_cache.groups, self.transfer)
        return self

    def transfer(self, transfer):
        pools = [[(held, 1 if kind is STATE else BLOCK)] for kind, held in zip(self.specs, self.slots, strict=True)]
        return run_transfer(transfer, self.ops, pools, 0)

    def run(self, task, arrays, scales):
        if task == "store_media":
            return self._store_media(*(each.ravel().tolist() for each in arrays), scales)
        if task == "logits":
            return [self.hidden[row] for row in arrays[0].ravel()]
        inputs = StepInputs.unflatten(arrays, self.specs)
        states = self._embed(inputs)
        for held, group in zip(self.slots, inputs.groups, strict=True):
            if "links" in group:
                states = self._recur(held, group["links"].tolist(), states)
                continue
            slots, table = group["slots"].ravel().tolist(), group["table"].ravel().tolist()
            assert len(set(slots)) == len(slots)
            held.update(zip(slots, states, strict=False))
            states = [
                hash((state, *(held[table[offset + t // BLOCK] * BLOCK + t % BLOCK] for t in range(first, end))))
                for state, (offset, first, end) in zip(states, group["key_ranges"].tolist(), strict=True)
            ]
        self.hidden = [states[row] for row in inputs.wanted_rows.ravel()]
        return self.hidden if task == "step" else None

    def _recur(self, held, links, inputs):
        """It also holds the engine to what `StateBatch` promises."""
        targets = [target for _, target in links if target != NOT_STORED]
        sources = [source for source, _ in links if source != FROM_ROW_BEFORE]
        assert len(set(targets)) == len(targets) and len(sources) == len(self.chunks)
        states = []
        for value, (source, target) in zip(inputs, links, strict=True):
            if source == FROM_ROW_BEFORE:
                seen = states[-1:]
            else:
                own_source, seen = source, [] if source == FROM_ZEROS else [held[source]]
            states.append(hash((value, *seen)))
            if target != NOT_STORED:
                assert sources.count(target) == (target == own_source)
                held[target] = states[-1]
        return states

    def _note(self, plan):
        self.plan = plan
        decodes = [Chunk(each, each.num_computed_tokens, len(each.token_ids), True, []) for each in plan.decodes]
        self.chunks = decodes + plan.chunks
        by_age = sorted(self.chunks, key=lambda chunk: self.scheduler.running.index(chunk.sequence))
        self.plans.append([(chunk.sequence.request.request_id, chunk.start, chunk.end) for chunk in by_age])
        return plan

    def _store_media(self, slots, rows, scales):
        group = self.specs.index(MEDIA)
        sequences = (chunk.sequence for chunk in self.chunks)
        owner = next(each.request for each in sequences if slots[0] // BLOCK in each.tables[group].ids)
        assert {digest: column[0, 0] for digest, column in scales.items()} == {
            u.digest: u.scale for u in owner.adapters
        }
        self.slots[group].update((slot, row + flavour(owner)) for slot, row in zip(slots, rows, strict=True))

    def _embed(self, inputs):
        values = inputs.token_ids.ravel().tolist()
        for [target], [value] in zip(inputs.media_targets.tolist(), inputs.media_rows.tolist(), strict=True):
            values[target] = value
        flavours = [flavour(chunk.sequence.request) for chunk in self.chunks for _ in range(chunk.num_rows)]
        return [hash(each) for each in zip(values, inputs.positions.ravel().tolist(), flavours, strict=True)]
