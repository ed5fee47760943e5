"""Time one routing decision for a 4,096-token prompt, with 8 and with 1,000 simulated workers.

python benchmarks/routing_scale.py
"""

import random
import statistics
import time

from whimbrel.cluster.router import Demand, Router, WorkModel
from whimbrel.core.events import BlockStored
from whimbrel.core.hashing import block_hashes
from whimbrel.core.request import Prompt, Request
from whimbrel.core.sampling import SamplingParams

BLOCK_SIZE, PROMPT_TOKENS, NUM_DECISIONS = 32, 4096, 1000


def measure(num_workers, num_blocks):
    """Return the median and p99 milliseconds of a decision, and the microseconds of indexing one block."""
    rng = random.Random(0)
    request = Request("", Prompt([rng.randrange(50000) for _ in range(PROMPT_TOKENS)]), SamplingParams())
    names = block_hashes(request, request.prompt.token_ids, BLOCK_SIZE)
    router, indexing_seconds, num_events = Router(num_workers, BLOCK_SIZE, "kv", WorkModel(1, 24576)), 0.0, 0
    for worker_id in range(num_workers):
        router.admit_worker(worker_id, 256)
        # The worst case: every worker holds some of the prompt, and they part from it at as many places as can be.
        held = names[: rng.randint(1, len(names))] + [rng.randbytes(16) for _ in range(num_blocks // num_workers)]
        events = [BlockStored(name, None, 0, [], ()) for name in held]
        began = time.perf_counter()
        router.note_events(worker_id, events)
        indexing_seconds += time.perf_counter() - began
        num_events += len(events)
    assert len(router.index) >= num_blocks

    milliseconds = []
    for _ in range(NUM_DECISIONS):
        began = time.perf_counter()
        router.route("", Demand(PROMPT_TOKENS, block_hashes(request, request.prompt.token_ids, BLOCK_SIZE)))
        milliseconds.append(1000 * (time.perf_counter() - began))
        router.finish("")
    p99 = statistics.quantiles(milliseconds, n=100)[-1]
    return statistics.median(milliseconds), p99, 1e6 * indexing_seconds / num_events


def main():
    print("| Workers | Blocks | Decision, median ms | p99 ms | Indexing a block, µs |\n|---|---|---|---|---|")
    for num_workers, num_blocks in [(8, 10**4), (1000, 10**6)]:
        median, p99, indexing = measure(num_workers, num_blocks)
        print(f"| {num_workers:,} | {num_blocks:,} | {median:.2f} | {p99:.2f} | {indexing:.1f} |")


if __name__ == "__main__":
    main()
