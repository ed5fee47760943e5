"""Ask NVIDIA's driver which GPUs there are, without importing torch."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which

_COMPUTE_CAPABILITY_MAJOR = 75  # a CUdevice_attribute
_OLDEST_GENERATION = 8  # the first with bfloat16 products
# Tokens in a step, by the least memory in GiB. A GPU wants thousands, but their activations compete with KV pages.
_STEP_TOKENS = {64: 8192, 20: 2048, 0: 512}


@cache
def generations() -> tuple[int, ...]:
    """The major compute capability of each GPU that CUDA_VISIBLE_DEVICES lets through."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, major = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if library.cuInit(0) or library.cuDeviceGetCount(ctypes.pointer(count)):
        return ()
    found = []
    for index in range(count.value):
        library.cuDeviceGet(ctypes.pointer(device), index)
        library.cuDeviceGetAttribute(ctypes.pointer(major), _COMPUTE_CAPABILITY_MAJOR, device)
        found.append(major.value)
    return tuple(found)


def default_step_tokens(limit_bytes: int | None) -> int:
    """For the first GPU, or for `limit_bytes` of it."""
    total_bytes = _total_bytes()
    gibibytes = min(limit_bytes or total_bytes, total_bytes) / 2**30
    return next(tokens for least, tokens in _STEP_TOKENS.items() if gibibytes >= least)


def _total_bytes() -> int:
    if not generations():
        return 0
    library, device, total_bytes = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
    library.cuDeviceGet(ctypes.pointer(device), 0)
    library.cuDeviceTotalMem_v2(ctypes.pointer(total_bytes), device)
    return total_bytes.value


def visible_names() -> list[str]:
    """What to put in a child's CUDA_VISIBLE_DEVICES to give it each of those GPUs."""
    count, listed = len(generations()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(index) for index in range(count)]


def obstacle() -> str | None:
    """Why the CUDA backend cannot run here, if it cannot."""
    if not generations():
        return "NVIDIA's driver shows no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if generations()[0] < _OLDEST_GENERATION:
        return f"the GPU has compute capability {generations()[0]}.x, and the kernels need 8.0 or later"
    if not find_spec("torch"):
        return "torch is not installed; run `pip install torch triton`"
    if not _torch_has_cuda():
        return "this build of torch has no CUDA; install one that has"
    if not find_spec("triton"):
        return "Triton is not installed; run `pip install triton`"
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "Triton builds its launcher with a C compiler, and there is none; install gcc"
    return None


def _torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/libtorch_cuda*")))
