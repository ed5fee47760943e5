"""The card that the tests run on, and small factories for ops on it."""

import numpy as np
import torch

from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cuda import driver
from whimbrel.ops.cuda.backend import CudaOps
from whimbrel.ops.cuda.device import Device
from whimbrel.ops.interface import Matrix
from whimbrel.ops.reference import ReferenceOps

HAS_GPU = driver.obstacle() is None
# The interpreter cannot multiply bfloat16.
NARROW = "bfloat16" if HAS_GPU else "float16"


class InterpretedDevice(Device):
    """Host memory in place of a card's. Like a real graph, its graphs see only the tensors they were captured with."""

    def __init__(self, index=0, limit_bytes=None, device="cpu"):
        self.device, self.architecture, self.limit_bytes = torch.device(device), "interpreter", limit_bytes or 2**30
        self.graphs = []

    def pin(self, x):
        return x.clone()

    def free_bytes(self):
        return self.limit_bytes

    def peak_bytes(self, work):
        work()
        return 0

    def capture(self, work):
        self.graphs.append(work)
        result = work()
        return lambda: result.copy_(work()), result


AvailableDevice = Device if HAS_GPU else InterpretedDevice


def make_ops(card=None, **settings):
    return CudaOps(card or AvailableDevice(0, None), EngineSettings(**{"dtype": "float32", **settings}))


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(values, width=1):
    return np.array(values, np.int32).reshape(-1, width)


def matrix(values, name="matrix"):
    return Matrix(name, *values.shape, lambda start, end: values[start:end])


def computed(ops, function, *arrays):
    """`function(ops, *tensors)`, as an array."""
    return ops.download(function(ops, *map(ops.upload, arrays)))


def assert_as_reference(function, *arrays, **settings):
    got, expected = computed(make_ops(**settings), function, *arrays), computed(ReferenceOps(), function, *arrays)
    # A few roundings of the type, on values of the size of the largest.
    tolerance = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[settings.get("dtype", "float32")]
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))
