"""The GPU that the tests run on, and small factories for ops on it."""

import numpy as np
import pytest
import torch

from whimbrel.checkpoints.encodings.blocks import BLOCK_SIZE, SCALE_DTYPES, Blocks
from whimbrel.checkpoints.matrix import Matrix
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cuda import driver, graphs
from whimbrel.ops.cuda.backend import CudaOps
from whimbrel.ops.cuda.device import Device
from whimbrel.ops.cuda.kernels import attention, rows, tiles
from whimbrel.ops.reference import ReferenceOps

HAS_GPU = driver.obstacle() is None
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="too large for the interpreter")
slow_without_gpu = [] if HAS_GPU else pytest.mark.slow
# The interpreter cannot multiply bfloat16.
NARROW = "bfloat16" if HAS_GPU else "float16"


class InterpretedDevice(Device):
    """Host memory in place of a GPU's. Like a real graph, its graphs see only the tensors they were captured with."""

    def __init__(self, index=0, limit_bytes=None, device="cpu"):
        self.device, self.architecture, self.limit_bytes = torch.device(device), "interpreter", limit_bytes or 2**30
        self.graphs, self.graph_results = [], {}

    def pin(self, x):
        return x.clone()

    def receive(self, x):
        return x.clone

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


def make_ops(gpu=None, **settings):
    return CudaOps(gpu or AvailableDevice(0, None), EngineSettings(**{"dtype": "float32", **settings}))


def split_attention(monkeypatch, num_splits, tokens=32):
    """Every row is split this often, in place of what the table says."""
    tile = tiles.AttentionTile(32, tokens, num_splits, 4, 2)
    monkeypatch.setattr(tiles, "DETERMINISTIC_ATTENTION", tile)
    monkeypatch.setitem(tiles.TABLE, tiles.architecture(), tiles.TABLE["default"] | {"decode_attention": {"0": tile}})


def stand_in_for_gpu(monkeypatch):
    """Lets an engine take `--device cuda` in the interpreter."""
    if not HAS_GPU:
        monkeypatch.setattr(driver, "obstacle", lambda: None)
        monkeypatch.setattr("whimbrel.ops.cuda.device.Device", InterpretedDevice)
        split_attention(monkeypatch, 2)  # the interpreter runs programs one by one


def hurry_interpreter(monkeypatch):
    """For models of some size. The interpreter's time goes by the number of tiles, and hardly by their size."""
    stand_in_for_gpu(monkeypatch)
    if not HAS_GPU:
        monkeypatch.setattr(graphs, "_SIZES", (2,))
        monkeypatch.setattr(graphs.Graphs, "compile_larger_steps", lambda *_: None)
        monkeypatch.setattr(rows, "_TILE_ELEMENTS", 2**16)
        monkeypatch.setattr(attention, "_fitted", lambda *_: tiles.AttentionTile(256, 512, 1, 4, 1))
        monkeypatch.setattr(tiles, "FLOAT32_PRODUCT", tiles.ProductTile(128, 256, 256, 4, 1))
        monkeypatch.setattr(tiles, "look_up", lambda *_: tiles.FLOAT32_PRODUCT)


def hide_first_token(monkeypatch):
    """Breaks the engine a little, to show that a check notices."""
    launch = attention._launch

    def without_the_first_token(queries, pages, table, key_ranges, *rest):
        key_ranges = key_ranges.clone()
        key_ranges[:, 1] += 1
        return launch(queries, pages, table, key_ranges, *rest)

    monkeypatch.setattr(attention, "_launch", without_the_first_token)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(values, width=1):
    return np.array(values, np.int32).reshape(-1, width)


def matrix(values, name="matrix"):
    return Matrix.of_array(name, values)


def random_codes(encoding, num_rows, width, seed=0):
    """A quantized matrix whose largest values are about 1."""
    rng, padded = np.random.default_rng(seed), encoding.padded(width)
    planes = tuple(rng.integers(0, 256, (num_rows, padded * plane.bits // 8), np.uint8) for plane in encoding.planes)
    if encoding.is_float8:
        planes[0][planes[0] & 127 == 127] = 0  # NaN
    unit = 1 / (448 if encoding.is_float8 else max(encoding.levels or [2**encoding.bits]))

    def numbers(scale_type, inputs_each, largest):
        if scale_type is None:
            return None
        values = rng.uniform(0 if scale_type == "nibbles" else -1, 1, (num_rows, -(-padded // inputs_each)))
        return ({"nibbles": 255, "int8": 31}.get(scale_type, largest) * values).astype(SCALE_DTYPES[scale_type])

    group, block = (encoding.scale_type, encoding.group_size), (encoding.block_scale_type, BLOCK_SIZE)
    blocks = Blocks(
        planes, numbers(*group, 16 if encoding.block_scale_type else unit), None, numbers(*block, unit / 31)
    )
    if encoding.has_offsets:
        offsets = None if encoding.scale_type == "nibbles" else numbers(*group, 0.5)
        blocks = blocks._replace(offsets=offsets, block_offsets=numbers(*block, 1 / 62))
    name = f"{encoding.name} {seed}"
    return Matrix.of_blocks(name, num_rows, width, encoding, lambda start, end: blocks.rows(slice(start, end)))


def computed(ops, function, *arrays):
    """`function(ops, *tensors)`, as an array."""
    return ops.download(function(ops, *map(ops.upload, arrays)))


def assert_as_reference(function, *arrays, **settings):
    got, expected = computed(make_ops(**settings), function, *arrays), computed(ReferenceOps(), function, *arrays)
    # A few roundings of the type, on values of the size of the largest.
    tolerance = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[settings.get("dtype", "float32")]
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))
