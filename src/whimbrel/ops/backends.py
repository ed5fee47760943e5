"""Choose the backend that the settings ask for."""

import logging
from functools import cache
from importlib.util import find_spec

from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.ops.cuda import driver
from whimbrel.ops.interface import Ops

logger = logging.getLogger(__name__)

_CPU_STEP_TOKENS = 512


def chosen_device(settings: EngineSettings) -> str:
    """What `auto` comes to. Finding out imports no torch, which a CPU worker does without."""
    if settings.device == "reference" and not find_spec("torch"):
        raise StartupError("--device reference needs torch, which is not installed; run `pip install torch`.")
    if settings.device not in ("auto", "cuda"):
        return settings.device
    obstacle = driver.obstacle()
    if obstacle and settings.device == "cuda":
        raise StartupError(f"--device cuda cannot be used: {obstacle}.")
    return "cpu" if obstacle else "cuda"


@cache
def warn_of_unused_gpu() -> None:
    """For the process that starts the workers, so that it is said once."""
    if driver.generations() and (obstacle := driver.obstacle()):
        logger.warning("Running on the CPU although there is a GPU: %s.", obstacle)


def step_tokens(settings: EngineSettings) -> int:
    """--max-num-batched-tokens, or what suits the device."""
    if settings.max_num_batched_tokens:
        return settings.max_num_batched_tokens
    if chosen_device(settings) == "cuda":
        return driver.default_step_tokens(settings.max_gpu_memory)
    return _CPU_STEP_TOKENS


def deal_gpus(settings: EngineSettings, num_workers: int) -> list[str | None]:
    """CUDA_VISIBLE_DEVICES for each worker of this machine, or None for each if they run on its CPU."""
    if chosen_device(settings) != "cuda":
        if settings.device == "auto":
            warn_of_unused_gpu()
        return [None] * num_workers
    names, each = driver.visible_names(), settings.tensor_parallel_size
    if len(names) < num_workers * each:
        raise StartupError(
            f"{num_workers} workers of {each} ranks need {num_workers * each} GPUs, but {len(names)} can be seen. "
            "Lower --num-workers or --tensor-parallel-size, or use --device cpu."
        )
    return [",".join(names[worker * each : (worker + 1) * each]) for worker in range(num_workers)]


def open_backend(settings: EngineSettings, rank: int = 0) -> Ops:
    """On CUDA, each rank of a worker takes the visible GPU of its number."""
    device = chosen_device(settings)
    if device != "cpu" and settings.kv_cache_dtype not in ("auto", settings.dtype):
        raise StartupError(f"--kv-cache-dtype {settings.kv_cache_dtype} is for a CPU; on {device} it follows --dtype.")
    if device == "reference":
        from whimbrel.ops.reference import ReferenceOps

        return ReferenceOps()
    if device == "cuda":
        from whimbrel.ops.cuda.backend import CudaOps
        from whimbrel.ops.cuda.device import Device

        logger.warning("The CUDA path has not yet run on a GPU. If it fails, report that and use --device cpu.")
        return CudaOps(Device(rank, settings.max_gpu_memory), settings)
    from whimbrel.ops.cpu.backend import CpuOps

    is_exact = settings.dtype == "float32"
    return CpuOps(settings.threads, settings.enforce_eager, is_exact, kv_cache_dtype=settings.kv_cache_dtype)
