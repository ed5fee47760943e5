"""The convolution and the scans against the reference, and against themselves at other cuts."""

import numpy as np
import pytest

from tests.cuda.devices import make_ops
from tests.ops.recurrences import MIXED_STEPS, RECURRENCES, noise, run_steps, sequence
from whimbrel.ops.reference import ReferenceOps

pytestmark = pytest.mark.parametrize("recurrence", RECURRENCES.values(), ids=RECURRENCES)


def test_sequences_that_fork_and_resume_match_the_reference(recurrence):
    x = noise(36, recurrence.width)
    got, expected = (run_steps(ops, recurrence, x, MIXED_STEPS) for ops in (make_ops(), ReferenceOps()))
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def test_a_cut_and_the_padding_of_a_graph_change_no_bit(recurrence):
    x = noise(4, recurrence.width)
    whole = run_steps(make_ops(), recurrence, x, [sequence(4, -2, {})])
    padded = np.insert(x, 2, np.nan, axis=0)
    cut = run_steps(make_ops(), recurrence, padded, [[*sequence(2, -2, {1: 0}), [-1, -1]], sequence(2, 0, {})])
    assert np.delete(cut, 2, axis=0).tobytes() == whole.tobytes()
