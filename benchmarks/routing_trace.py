"""Replay a production trace through the router, and through four other policies, against simulated workers.

    python benchmarks/routing_trace.py conversation_trace.jsonl

The trace is in Mooncake's format, plain or gzipped. docs/performance.md states the assumptions.
"""

import argparse
import gzip
import heapq
import json
import math
import random
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from whimbrel.cluster.index import BlockIndex
from whimbrel.cluster.router import Demand, Router, WorkModel
from whimbrel.core.events import BlockRemoved, BlockStored

BLOCK_SIZE = 512  # the trace's

# A worker is about an 8B model on one A100.
STEP_SECONDS = 0.012  # reading the weights
TOKEN_SECONDS = 1e-4  # a token's matrix products
ATTENTION_SECONDS = TOKEN_SECONDS / 27_000  # a prompt token's attention to one earlier token
KV_READ_SECONDS = 8e-8  # a decode's attention to one earlier token
STEP_TOKENS = 2048
NUM_SLOTS = 256
REPORT_SECONDS = 0.1  # load and cache events reach every policy this often, and with each first token


@dataclass(eq=False)
class Job:
    id: str
    arrival: float
    num_tokens: int
    num_output_tokens: int
    block_hashes: list[int]  # of its full blocks
    num_computed: int = 0
    num_cached: int = 0
    num_held: int = 0  # blocks
    first_token: float = math.nan

    @property
    def num_blocks(self):
        return math.ceil((self.num_tokens + self.num_output_tokens) / BLOCK_SIZE)


class Worker:
    """Continuous batching: decodes first, then chunked prefill in order of arrival, over an LRU prefix cache."""

    def __init__(self, worker_id, num_blocks, policy):
        self.id, self.num_blocks, self.policy = worker_id, num_blocks, policy
        self.clock, self.num_steps, self.context_tokens = 0.0, 0, 0
        self.waiting, self.prefilling, self.decoding = deque(), deque(), []  # the last is a heap by final step
        self.holders, self.evictable, self.num_unnamed = Counter(), OrderedDict(), 0
        self.events, self.reported = [], -math.inf
        self.step = None  # under way: (job, tokens) of its chunks

    @property
    def num_used(self):
        return len(self.holders) + self.num_unnamed

    def run_until(self, now):
        while self.clock <= now:
            if self.step is not None:
                self.commit()
            self.admit()
            if not self.prefilling and not self.decoding:
                self.clock = now if now < math.inf else self.clock
                break
            if self.clock == now:  # more requests may arrive at this instant
                break
            self.plan(now)
        if now >= self.reported + REPORT_SECONDS:
            self.report(now)

    def report(self, now):
        num_waiting = len(self.waiting) + sum(job.num_computed == job.num_cached for job in self.prefilling)
        self.policy.on_report(self.id, self.events, self.num_used, num_waiting)
        self.events, self.reported = [], now

    def admit(self):
        # As in the engine, a request is looked up in the cache only when the step has tokens left for it.
        while self.waiting and len(self.prefilling) + len(self.decoding) < NUM_SLOTS:
            if sum(job.num_tokens - job.num_computed for job in self.prefilling) >= STEP_TOKENS:
                return
            job = self.waiting[0]
            hits = []
            for block_hash in job.block_hashes[: (job.num_tokens - 1) // BLOCK_SIZE]:
                if block_hash not in self.holders and block_hash not in self.evictable:
                    break
                hits.append(block_hash)
            if (
                self.num_used + job.num_blocks - sum(block_hash in self.holders for block_hash in hits)
                > self.num_blocks
            ):
                return
            for block_hash in hits:
                self.hold(block_hash)
            job.num_held = len(hits)
            job.num_computed = job.num_cached = len(hits) * BLOCK_SIZE
            self.num_unnamed += job.num_blocks - len(hits)
            while self.num_used + len(self.evictable) > self.num_blocks:
                self.events.append(BlockRemoved(self.evictable.popitem(last=False)[0]))
            self.prefilling.append(self.waiting.popleft())

    def hold(self, block_hash):
        self.evictable.pop(block_hash, None)
        self.holders[block_hash] += 1

    def plan(self, now):
        seconds = STEP_SECONDS + len(self.decoding) * TOKEN_SECONDS + self.context_tokens * KV_READ_SECONDS
        budget, self.step = STEP_TOKENS - len(self.decoding), []
        for job in self.prefilling:
            if count := min(budget, job.num_tokens - job.num_computed):
                seconds += count * (TOKEN_SECONDS + (job.num_computed + count / 2) * ATTENTION_SECONDS)
                budget -= count
                self.step.append((job, count))
        # Steps that only decode are alike, so they are taken together.
        repeats = (
            1 if self.step else max(1, int(min(self.decoding[0][0] - self.num_steps, (now - self.clock) / seconds)))
        )
        self.num_steps += repeats
        self.clock += repeats * seconds

    def commit(self):
        for job, count in self.step:
            job.num_computed += count
            for block_hash in job.block_hashes[job.num_held : job.num_computed // BLOCK_SIZE]:
                self.hold(block_hash)
                self.events.append(BlockStored(block_hash, None, 0, [], ()))
                job.num_held += 1
                self.num_unnamed -= 1
            if job.num_computed == job.num_tokens:
                job.first_token = self.clock
                self.prefilling.popleft()
                self.context_tokens += job.num_tokens + job.num_output_tokens // 2
                heapq.heappush(self.decoding, (self.num_steps + job.num_output_tokens - 1, job.id, job))
                self.report(self.clock)
                self.policy.on_first_token(job)
        self.step = None
        while self.decoding and self.decoding[0][0] <= self.num_steps:
            job = heapq.heappop(self.decoding)[2]
            self.context_tokens -= job.num_tokens + job.num_output_tokens // 2
            self.num_unnamed -= job.num_blocks - job.num_held
            for block_hash in reversed(job.block_hashes):  # tails go first
                self.holders[block_hash] -= 1
                if not self.holders[block_hash]:
                    del self.holders[block_hash]
                    self.evictable[block_hash] = None
            self.policy.on_finish(job)


class Whimbrel:
    def __init__(self, num_workers, num_blocks, policy):
        self.router = Router(num_workers, BLOCK_SIZE, policy, WorkModel.of({"hidden_size": 4096}))
        self.num_blocks = num_blocks
        for worker_id in range(num_workers):
            self.router.admit_worker(worker_id, NUM_SLOTS)

    def route(self, job):
        return self.router.route(job.id, Demand(job.num_tokens, job.block_hashes))

    def on_report(self, worker_id, events, num_used, num_waiting):
        self.router.note_events(worker_id, events)
        self.router.note_free_tokens(worker_id, (self.num_blocks - num_used) * BLOCK_SIZE)

    def on_first_token(self, job):
        self.router.note_token(job.id)

    def on_finish(self, job):
        self.router.finish(job.id)


class DynamoExample:
    """The standalone example: the highest 2 x overlap - KV usage - waiting / most waiting."""

    def __init__(self, num_workers, num_blocks):
        self.index, self.num_blocks, self.random = BlockIndex(num_workers), num_blocks, random.Random(0)
        self.usage, self.waiting = np.zeros(num_workers), np.zeros(num_workers)

    def lowest(self, costs):
        return int(self.random.choice(np.flatnonzero(costs == costs.min())))

    def route(self, job):
        overlap = self.index.prefix_lengths(job.block_hashes) * BLOCK_SIZE / job.num_tokens
        worker_id = self.lowest(self.usage + self.waiting / max(self.waiting.max(), 1) - 2 * overlap)
        self.waiting[worker_id] += 1
        return worker_id

    def on_report(self, worker_id, events, num_used, num_waiting):
        for event in events:
            (self.index.add if isinstance(event, BlockStored) else self.index.remove)(worker_id, event.name)
        self.usage[worker_id], self.waiting[worker_id] = num_used / self.num_blocks, num_waiting

    def on_first_token(self, job):
        pass

    def on_finish(self, job):
        pass


class DynamoProduction(DynamoExample):
    """The lowest active prefill + new prompt - overlap + active decode + new blocks, with its default weights."""

    def __init__(self, num_workers, num_blocks):
        super().__init__(num_workers, num_blocks)
        self.prefill, self.decode, self.tickets = np.zeros(num_workers), np.zeros(num_workers), {}
        self.active, self.holders = BlockIndex(num_workers), Counter()  # a block that requests share counts once

    def route(self, job):
        prefill = job.num_tokens / BLOCK_SIZE - self.index.prefix_lengths(job.block_hashes)
        new_blocks = len(job.block_hashes) + 1 - self.active.prefix_lengths(job.block_hashes)
        worker_id = self.lowest(self.prefill + prefill + self.decode + new_blocks)
        self.tickets[job] = (worker_id, prefill[worker_id])
        self.prefill[worker_id] += prefill[worker_id]
        self.decode[worker_id] += new_blocks[worker_id]
        for block_hash in job.block_hashes:
            self.active.add(worker_id, block_hash)
            self.holders[worker_id, block_hash] += 1
        return worker_id

    def on_first_token(self, job):
        worker_id, prefill = self.tickets[job]
        self.prefill[worker_id] -= prefill

    def on_finish(self, job):
        worker_id, _ = self.tickets.pop(job)
        self.decode[worker_id] -= 1
        for block_hash in job.block_hashes:
            self.holders[worker_id, block_hash] -= 1
            if not self.holders[worker_id, block_hash]:
                self.active.remove(worker_id, block_hash)
                self.decode[worker_id] -= 1


POLICIES = {
    "kv": lambda *size: Whimbrel(*size, "kv"),
    "round-robin": lambda *size: Whimbrel(*size, "round-robin"),
    "least-loaded": lambda *size: Whimbrel(*size, "least-loaded"),
    "Dynamo, example": DynamoExample,
    "Dynamo, production": DynamoProduction,
}


def simulate(trace, policy_name, num_workers, load, kv_tokens):
    """Return each request's seconds to its first token, and the cached share of all prompt tokens."""
    num_blocks, speed = kv_tokens // BLOCK_SIZE, load * num_workers / 8
    policy = POLICIES[policy_name](num_workers, num_blocks)
    workers = [Worker(worker_id, num_blocks, policy) for worker_id in range(num_workers)]
    jobs, now = [], -1.0
    for number, row in enumerate(trace):
        block_hashes = row["hash_ids"][: row["input_length"] // BLOCK_SIZE]
        job = Job(str(number), row["timestamp"] / 1000 / speed, row["input_length"], row["output_length"], block_hashes)
        if job.arrival > now:
            now = job.arrival
            for worker in workers:
                worker.run_until(now)
        workers[policy.route(job)].waiting.append(job)
        jobs.append(job)
    for worker in workers:
        worker.run_until(math.inf)
    waits = np.array([job.first_token - job.arrival for job in jobs])
    assert (waits > 0).all(), "a request does not fit in the KV pool"
    return waits, sum(job.num_cached for job in jobs) / sum(job.num_tokens for job in jobs)


def read_trace(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--load", type=float, default=1.0, help="1 plays the trace at its own speed on 8 workers")
    parser.add_argument("--kv-tokens", type=int, default=450_000, help="size of each worker's KV pool")
    args = parser.parse_args()
    trace = read_trace(args.trace)
    print("| Workers | Policy | Mean, s | p99, s | Cached |\n|---|---|---|---|---|")
    for num_workers in args.workers:
        for name in POLICIES:
            waits, cached = simulate(trace, name, num_workers, args.load, args.kv_tokens)
            print(f"| {num_workers} | {name} | {waits.mean():.2f} | {np.percentile(waits, 99):.1f} | {cached:.1%} |")


if __name__ == "__main__":
    main()
