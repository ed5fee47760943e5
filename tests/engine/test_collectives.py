"""The shared-memory collectives, with a thread for each rank."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce

import numpy as np
import pytest

from whimbrel.engine.parallel.collectives import Channels
from whimbrel.engine.parallel.shared_memory_group import SharedMemoryGroup


@pytest.fixture
def channels(size):
    opened = Channels.open(size)
    yield opened
    for descriptor in (opened.file, *(end for pipe in opened.pipes for end in pipe)):
        with suppress(OSError):
            os.close(descriptor)


def group_in_step(rank, channels):
    group = SharedMemoryGroup(rank, channels)
    group.is_in_step = True
    return group


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_rank_gets_the_sum_in_rank_order_and_the_parts_side_by_side(channels, size):
    rng = np.random.default_rng(0)
    widths = [700 + 300 * (rank % 2) for rank in range(size)]
    steps = [
        [rng.standard_normal((num_rows, width), np.float32) for width in widths]
        for num_rows in (*[1] * 50, 0, 300, 3, 800)  # the larger take several rounds
    ]

    def run(rank):
        group = group_in_step(rank, channels)
        return [(group.all_reduce(parts[rank][:, :700]), group.join(widths, parts[rank])) for parts in steps]

    with ThreadPoolExecutor(size) as ranks:
        for results in ranks.map(run, range(size)):
            for parts, (total, joined) in zip(steps, results, strict=True):
                assert np.array_equal(total, reduce(np.add, [part[:, :700] for part in parts]))
                assert np.array_equal(joined, np.concatenate(parts, axis=1))


@pytest.mark.parametrize("size", [2])
def test_a_rank_does_not_wait_for_one_that_has_ended(channels):
    group = group_in_step(0, channels)
    os.close(channels.pipes[0][1])
    with pytest.raises(BrokenPipeError):
        group.all_reduce(np.ones((1, 4), np.float32))
