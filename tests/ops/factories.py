"""Run one computation on the native core and on the reference."""

import numpy as np
import pytest

from whimbrel.ops.cpu.backend import CpuOps
from whimbrel.ops.cpu.native import instruction_sets, supported_instruction_sets

every_instruction_set = pytest.mark.parametrize(
    "isa",
    [
        pytest.param(
            name, marks=pytest.mark.skipif(name not in supported_instruction_sets(), reason=f"{name} cannot run here")
        )
        for name in instruction_sets()
    ],
)


def compute(ops, function, *arrays):
    return np.array(ops.download(function(ops, *map(ops.upload, arrays))))


def relative_error(isa, function, *arrays, exact=True, expected=None):
    """The root mean square of the error, over that of the reference's result."""
    from whimbrel.ops.reference import ReferenceOps

    got = compute(CpuOps(2, exact=exact, instruction_set=isa), function, *arrays)
    wanted = compute(ReferenceOps(), expected or function, *arrays)
    assert got.shape == wanted.shape
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
