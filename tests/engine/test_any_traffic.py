"""Seeded random traffic through the scheduler, the pools and the towers, with every invariant checked at every step.

For a long run: NUM_SEEDS=5000 pytest tests/engine/test_any_traffic.py
"""

import os
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from tests.driving import make_request
from tests.engine.toy import (
    BLOCK,
    CHUNK,
    FULL,
    ITEM_TOKENS,
    MEDIA,
    STATE,
    WINDOW,
    AsynchronousToyOps,
    Toy,
    ToyOps,
    states_by_definition,
    token_after,
    with_images,
)
from whimbrel.core.events import BlockRemoved, BlockStored, EncodingRemoved, EncodingStored
from whimbrel.core.request import AdapterUse
from whimbrel.engine.cache.sizing import size_pools

NUM_SEEDS = int(os.environ.get("NUM_SEEDS", 20))
KINDS = [(FULL,), (FULL, WINDOW), (WINDOW, FULL), (WINDOW,), (CHUNK, FULL), (MEDIA, FULL), (CHUNK, WINDOW, MEDIA)]
KINDS += [(STATE,), (FULL, STATE), (WINDOW, FULL, STATE)]
ADAPTERS = [(), (), (), (AdapterUse("1", 1.0),), (AdapterUse("1", 0.5),), (AdapterUse("2", 1.0),)]


class Traffic:
    """A front end that sends, aborts and resumes requests at random, and is slow to send their media."""

    def __init__(self, kinds, seed, ops):
        self.kinds, self.rng = kinds, (rng := Random(seed))
        self.budget, self.num_slots = rng.choice([1, 3, 8, 16, 64]), rng.choice([2, 5, 100, 100])
        sizes = size_pools(
            dict.fromkeys(kinds, 1),
            (len(kinds) + (STATE in kinds)) * rng.choice([4, 6, 8, 12, 20, 200]),
            block_size=BLOCK,
            max_model_len=1000,
            max_num_seqs=self.num_slots,
            max_step_tokens=self.budget + ITEM_TOKENS,
        )
        self.toy = Toy(
            kinds,
            sizes=sizes,
            ops=ops,
            caching=rng.random() < 0.85,
            encoder_bytes=rng.choice([0, 80, 1000]),
            max_num_seqs=self.num_slots,
            num_tokens=self.budget,
            encoder_rows=rng.choice([1, 100]),
            speculative_rows=rng.choice([0, 16]),
            doubling_position=rng.choice([None, 10]),
        )
        self.engine, self.scheduler = self.toy.engine, self.toy.scheduler
        self.context = self.engine.info.context_tokens
        self.share_with_logprobs = 0.7 if ops is ToyOps else 0.1  # a step with logprobs is not planned past
        self.share_scored = 0.8 if seed % 4 in ((1, 2, 3) if STATE in kinds else (3,)) else 0.1
        self.stems = [rng.choices(range(3), k=60) for _ in range(2)]
        self.open, self.owed, self.seen = {}, [], Counter()
        self.announced, self.contents = set(), {}

    def run(self):
        for number in range(16):
            self.arrive(str(number))
            for _ in range(self.rng.choice([0, 0, 1, 4, 12])):
                self.step()
            if self.open and self.rng.random() < 0.35:
                self.interrupt(self.rng.choice(list(self.open)))
        for _ in range(5000):
            if not self.open and not (self.toy.kv_cache.disk and self.toy.disk.has_work):
                assert not self.engine.has_work and not self.engine.towers.open_jobs
                assert all(not pool.ref_counts for pool in self.toy.pools)
                return self.seen + self.scheduler.totals
            self.step()
        raise AssertionError("some request never ends")

    def arrive(self, request_id):
        rng = self.rng
        ids = rng.choice(self.stems)[: rng.choice([0, rng.randint(0, 20), rng.randint(0, 60)])]
        ids = (ids + rng.choices(range(3), k=rng.randint(1, 9)))[: self.context - 1]
        starts = [at for at in (0, 7, 12, 30) if at + ITEM_TOKENS <= len(ids) and rng.random() < 0.3]
        prompt = with_images(ids, *((at, rng.choice("1112345678")) for at in starts), spans=WINDOW in self.kinds)
        is_scored, stop_token_ids = rng.random() < self.share_scored, [2] * (rng.random() < 0.15)
        request = make_request(
            prompt,
            request_id,
            max_tokens=rng.choice([0, 3] if is_scored else [1, 2, 6, 12, 25]),
            logprobs=0 if rng.random() < self.share_with_logprobs else None,
            prompt_logprobs=0 if is_scored else None,
            stop_token_ids=stop_token_ids,
        )
        request = replace(request, adapters=rng.choice(ADAPTERS), cache_salt=rng.choice([None] * 6 + ["1"]))
        request = replace(request, parent_id=rng.choice([None, "a", "a", "a", "b"]))
        self.engine.add(request)
        self.open[request_id] = request, [], []
        self.check_accounts()

    def interrupt(self, request_id):
        """An abort; and half the time the request comes back, as from a worker that was lost."""
        request, token_ids, _ = self.open[request_id]
        self.engine.abort(request_id)
        if self.rng.random() < 0.5:
            self.engine.add(replace(request, output_token_ids=tuple(token_ids)))
            self.seen["resumed"] += bool(token_ids)
        else:
            self.check_answer(*self.open.pop(request_id))
            self.owed = [digest for digest in self.owed if self.is_held(digest)]
        self.check_accounts()

    def is_held(self, digest):
        return any(item.digest == digest for request, *_ in self.open.values() for item in request.prompt.media)

    def step(self):
        assert self.engine.has_work or self.owed or not self.open, "the worker would sleep for ever"
        if self.owed and (not self.engine.has_work or self.rng.random() < 0.6):
            digest = self.owed.pop(0)
            self.engine.supply_media(digest, digest)
        if not self.engine.has_work:
            return
        running, waiting = list(self.scheduler.running), list(self.scheduler.waiting)
        was_in_flight = self.engine._in_flight is not None
        decoding = [each for each in running if each.is_decoding]
        for new in self.engine.step():
            request, token_ids, states = self.open[new.request_id]
            assert new.offset == len(token_ids)
            if new.offset == 0 and request.sampling.prompt_logprobs is not None:
                states += [each.logprob for each in new.prompt_logprobs]
                self.seen["scored from the cache"] += new.num_cached_tokens > 0
            token_ids += new.token_ids
            states += [each.logprob for each in new.logprobs or ()]
            if new.finish_reason:
                self.check_answer(*self.open.pop(new.request_id), new.finish_reason)
        self.owed += [digest for digest in self.engine.take_wanted_media() if self.is_held(digest)]
        self.check_plan(self.toy.plan, running, decoding, was_in_flight)
        self.seen["passed"] += any(each in self.scheduler.running for each in waiting[1:]) and (
            waiting[0] in self.scheduler.waiting
        )
        self.seen["planned ahead"] += self.toy.plan.is_assumed_done
        self.check_accounts()
        self.check_caches()

    def check_answer(self, request, token_ids, states, finish_reason=None):
        prompt_ids, sampling = request.prompt.token_ids, request.sampling
        expected = states_by_definition(self.kinds, request, prompt_ids + token_ids)[:-1]
        assert token_ids == [*map(token_after, expected[len(prompt_ids) - 1 :])]
        if states or finish_reason:
            first = len(prompt_ids) - 1 if sampling.prompt_logprobs is None else 0
            assert states == expected[first : len(prompt_ids) - 1 if sampling.logprobs is None else None]
        stops = [token_id in sampling.stop_token_ids for token_id in token_ids]
        is_full = len(token_ids) == min(sampling.max_tokens, self.context - len(prompt_ids))
        assert not any(stops[:-1]) and len(token_ids) <= sampling.max_tokens
        if token_ids or finish_reason:
            assert finish_reason == ("stop" if any(stops) else "length" if is_full else None)

    def check_plan(self, plan, running, decoding, was_in_flight):
        planned = [chunk.sequence for chunk in self.toy.chunks]
        assert len(set(planned)) == len(planned) and all(chunk.end > chunk.start for chunk in self.toy.chunks)
        overrun = ITEM_TOKENS if any(each.request.prompt.spans for each in planned) else 0
        assert sum(chunk.num_rows for chunk in self.toy.chunks) <= self.budget + overrun
        assert len(self.scheduler.running) <= self.num_slots
        assert self.toy.chunks or plan.to_encode or was_in_flight or self.toy.kv_cache.disk, "a step did nothing"
        assert not running or running[0] not in self.scheduler.waiting, "the oldest gave way"
        for sequence in decoding:
            assert sequence in planned or sequence.was_preempted

    def check_accounts(self):
        scheduler = self.scheduler
        everyone = [*scheduler.running, *scheduler.waiting]
        ending = [each for each in scheduler.sequences.values() if each not in everyone]  # but for their last token
        assert all(self.engine._in_flight and len(each.token_ids) == each.max_num_tokens for each in ending)
        assert (
            sorted(each.request.request_id for each in everyone + ending)
            == sorted(scheduler.sequences)
            == sorted(self.open)
        )
        to_compute = sum(each.num_pending_tokens for each in everyone if not each.is_decoding)
        assert self.engine.load().num_pending_tokens == to_compute
        assert not any(table.ids for each in scheduler.waiting for table in each.tables)
        for group, pool in enumerate(self.toy.pools):
            tables = [each.tables[group] for each in scheduler.running]
            held = [table.ids[table.first_held :] for table in tables]
            if self.kinds[group] is STATE:
                assert self.toy.kv_cache.state.slots.keys() == set(scheduler.running)
                assert pool.weight_of.keys() == pool.hash_of.keys()
                held = [slots.held for slots in self.toy.kv_cache.state.slots.values()]
            assert pool.ref_counts == Counter(block for blocks in held for block in blocks)
            assert sorted([*pool.ref_counts, *pool.evictable, *pool.blank]) == [*range(pool.num_touched)]
            assert pool.num_touched <= pool.num_blocks
            assert pool.block_of == {name: block for block, name in pool.hash_of.items()}
            assert pool.evictable.keys() == pool.hash_of.keys() - pool.ref_counts.keys()

    def check_caches(self):
        kv_cache, encoder_cache = self.toy.kv_cache, self.toy.encoder_cache
        for group in (index for index, kind in enumerate(self.kinds) if kind is not MEDIA):
            for name, block in self.toy.pools[group].block_of.items():
                size = 1 if self.kinds[group] is STATE else BLOCK
                content = [self.toy.slots[group][size * block + at] for at in range(size)]
                assert self.contents.setdefault((group, name), content) == content, "one hash has had two contents"
        while self.toy.events:
            match self.toy.events.pop(0):
                case BlockStored(name=name) | EncodingStored(digest=name):
                    assert name not in self.announced
                    self.announced.add(name)
                case BlockRemoved(name=name) | EncodingRemoved(digest=name):
                    self.announced.remove(name)
                    self.seen["evicted"] += 1
        blocks = kv_cache.announced_group.pool.block_of if kv_cache.announced_group else ()
        assert self.announced == {*blocks, *encoder_cache.entries}
        assert encoder_cache.num_bytes == sum(rows.nbytes for rows in encoder_cache.entries.values())


@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: "+".join(type(kind).__name__ for kind in kinds))
@pytest.mark.parametrize("ops", [ToyOps, AsynchronousToyOps])
def test_any_traffic_keeps_every_invariant_and_gives_each_request_its_defined_answer(kinds, ops, monkeypatch):
    monkeypatch.setattr("whimbrel.engine.cache.state.SNAPSHOT_INTERVAL_TOKENS", 2 * BLOCK)
    seen = Counter()
    for seed in range(NUM_SEEDS):
        try:
            seen += Traffic(kinds, seed, ops).run()
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    paths = ["preemptions", "cached_tokens", "accepted_draft_tokens", "encoder_hits", "evicted", "resumed", "passed"]
    paths += ["scored from the cache"] + ["planned ahead"] * (ops is AsynchronousToyOps)
    assert [name for name in paths if not seen[name]] == []


@pytest.mark.parametrize(
    "kinds", [(CHUNK, WINDOW, MEDIA), (WINDOW, FULL, STATE), (STATE,)], ids=["media", "hybrid", "state"]
)
def test_any_traffic_gives_the_same_answers_from_a_disk_that_loses_and_damages_entries(kinds, tmp_path, monkeypatch):
    monkeypatch.setattr("whimbrel.engine.cache.state.SNAPSHOT_INTERVAL_TOKENS", 2 * BLOCK)
    monkeypatch.setattr("whimbrel.engine.cache.disk._BLOCKS_AT_ONCE", 3)
    monkeypatch.setattr("whimbrel.engine.cache.disk._SHARE_OF_BUSY_TIME", 10**9)
    num_restored_tokens = num_errors = 0
    for seed in range(NUM_SEEDS // 4):
        folder, rng = tmp_path / str(seed), Random(seed)
        for ops in (ToyOps, AsynchronousToyOps):  # one seed gives both the same stems
            traffic = Traffic(kinds, seed, ops)
            if traffic.toy.kv_cache.shares_prefixes:
                disk = traffic.toy.use_disk(folder, rng.choice([2**18, 2**30])).disk
                traffic.run()
                num_restored_tokens += disk.num_restored_tokens
                num_errors += disk.num_errors
            for entry in sorted(folder.rglob("*.entry")):
                if rng.random() < 0.15:
                    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
                elif rng.random() < 0.05:
                    entry.unlink()
    assert num_restored_tokens and num_errors
