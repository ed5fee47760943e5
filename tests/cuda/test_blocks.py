"""Blocks leave the device as bytes, for the prompt cache on disk, and come back into other places."""

import numpy as np
import torch

from tests.cuda.devices import make_ops


def test_a_block_of_pages_comes_back_with_its_bits():
    ops = make_ops()
    old, new = ([ops.allocate_kv(3, 16, 2, width) for width in (16, 32)] for _ in range(2))
    for pages in old:
        pages.keys.normal_()
        pages.values.normal_()
    ops.import_block(new, 2, np.concatenate(ops.export_block(old, 1)))
    for before, after in zip(old, new, strict=True):
        assert torch.equal(after.keys[32:], before.keys[16:32]) and torch.equal(after.values[32:], before.values[16:32])
        assert not after.keys[:32].any() and not after.values[:32].any()


def test_a_slot_of_states_comes_back_with_its_bits():
    ops = make_ops()
    old, new = ([ops.allocate_state(3, num_floats) for num_floats in (7, 50)] for _ in range(2))
    for pool in old:
        pool.normal_()
    ops.import_block(new, 0, np.concatenate(ops.export_block(old, 2)))
    for before, after in zip(old, new, strict=True):
        assert torch.equal(after[0], before[2]) and not after[1:].any()
