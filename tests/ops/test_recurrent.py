"""The convolution and the scans against the reference, and against themselves at other cuts."""

import numpy as np
import pytest

from tests.ops.factories import every_instruction_set
from tests.ops.recurrences import MIXED_STEPS, RECURRENCES, noise, run_steps, sequence
from whimbrel.ops.cpu.backend import CpuOps
from whimbrel.ops.reference import ReferenceOps

pytestmark = [every_instruction_set, pytest.mark.parametrize("recurrence", RECURRENCES.values(), ids=RECURRENCES)]


def test_sequences_that_fork_and_resume_match_the_reference(isa, recurrence):
    x = noise(36, recurrence.width)
    got = run_steps(CpuOps(2, instruction_set=isa), recurrence, x, MIXED_STEPS)
    expected = run_steps(ReferenceOps(), recurrence, x, MIXED_STEPS)
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("num_threads", "cuts"), [(1, [1] * 50), (2, [16, 1, 33]), (7, [2, 17, 31])])
def test_any_cuts_and_threads_give_the_same_bits(isa, recurrence, num_threads, cuts):
    x = noise(50, recurrence.width)
    whole = run_steps(CpuOps(1, instruction_set=isa), recurrence, x, [sequence(50, -2, {})])
    steps = [sequence(length, 0 if index else -2, {length - 1: 0}) for index, length in enumerate(cuts)]
    assert run_steps(CpuOps(num_threads, instruction_set=isa), recurrence, x, steps).tobytes() == whole.tobytes()


def test_a_slot_past_the_pool_is_refused(isa, recurrence):
    for links in ([[6, -1]], [[-2, 6]], [[-3, -1]]):
        with pytest.raises(ValueError, match="out of range"):
            run_steps(CpuOps(1, instruction_set=isa), recurrence, noise(1, recurrence.width), [links])
