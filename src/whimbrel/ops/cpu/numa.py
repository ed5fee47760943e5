"""Put each part of a weight in the memory of the NUMA node whose threads read it.

A product deals its tiles out in order, and neighbouring threads share a node. So a node reads one run of each weight's
bytes, and Linux gives a fresh page to the node that first writes it.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby, pairwise

import numpy as np

from whimbrel.ops.cpu.memory import fresh_memory


def local_copies(weights: Sequence[np.ndarray], homes: Sequence[frozenset[int]]) -> list[np.ndarray]:
    """`homes` has the CPUs of each compute thread."""
    starts = list(accumulate((-(-len(weight) // 64) * 64 for weight in weights), initial=0))
    memory = fresh_memory(max(starts[-1], 1))
    copies = [memory[start : start + len(weight)] for weight, start in zip(weights, starts, strict=False)]
    nodes = [(cpus, len(list(threads))) for cpus, threads in groupby(homes)]

    def copy_share(cpus: frozenset[int], threads: tuple[int, int]) -> None:
        os.sched_setaffinity(0, cpus)  # of this thread alone
        for weight, copy in zip(weights, copies, strict=True):
            share = slice(*(len(weight) * thread // len(homes) for thread in threads))
            copy[share] = weight[share]

    shares = pairwise(accumulate((count for _, count in nodes), initial=0))
    with ThreadPoolExecutor(len(nodes)) as executor:
        list(executor.map(copy_share, (cpus for cpus, _ in nodes), shares))
    return copies
