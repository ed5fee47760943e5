"""Tell the user when memory is too small for a model: before its download, or when it shortens the context."""

import logging
from pathlib import Path

from whimbrel.checkpoints import selection
from whimbrel.checkpoints.configs.quantization import read_quantization
from whimbrel.checkpoints.files import read_json
from whimbrel.checkpoints.hub import Download
from whimbrel.core.errors import StartupError
from whimbrel.core.request import EngineInfo
from whimbrel.core.settings import EngineSettings, size_text
from whimbrel.ops.backends import chosen_device
from whimbrel.system.machine import free_memory_bytes

_BYTES_PER_WEIGHT = {"int8": 8.5 / 8, "int4": 4.5 / 8}  # with their scales, roughly
_SHARE_FOR_WEIGHTS = 0.85  # of the free memory, in what we suggest: the KV cache needs the rest


def warn_of_cut_context(name: str, info: EngineInfo, engine: EngineSettings) -> None:
    if info.context_tokens == info.max_model_len:
        return
    if engine.kv_cache_memory is None:
        cause = "the free memory holds no more. --kv-cache-memory sets the cache's size, --quantization frees memory"
    else:
        cause = f"--kv-cache-memory is {size_text(engine.kv_cache_memory)}. Raise that"
    logging.getLogger("whimbrel").warning(
        f"The context of {name} is cut from {info.max_model_len:,} to {info.context_tokens:,} tokens, "
        f"since {cause}, or accept it with --max-model-len {info.context_tokens}."
    )


def check_memory(engine: EngineSettings, download: Download) -> None:
    """Refuse a download whose weights would not fit in this machine's memory. Raises StartupError."""
    runs_from_disk = engine.max_cpu_memory is not None or engine.offload_dir is not None
    if runs_from_disk or chosen_device(engine) != "cpu":
        return
    free = free_memory_bytes()
    num_bytes = sum(download.sizes.get(path, 0) for path in download.selection.weights)
    if download.folder and not read_quantization(download.folder):
        num_weights = num_bytes / _stored_width(download.folder)
        width = _BYTES_PER_WEIGHT.get(engine.quantization or "", 4 if engine.dtype == "float32" else 2)
        num_bytes = int(num_weights * width)
        advice = _quantization_advice(num_weights, free)
    elif engine.quantization:
        return  # the size of a quantized file does not say how many weights it has
    else:
        advice = _gguf_advice(download, free) if download.selection.gguf else "Choose a smaller model"
    if num_bytes > free:
        raise StartupError(
            f"{download.name} is not downloaded: its weights need about {size_text(num_bytes)} of memory, and "
            f"{size_text(free)} is free. {advice}. To run it from disk, slowly, fetch it with `whimbrel pull --force`."
        )


def _stored_width(folder: Path) -> int:
    config = read_json(folder / "config.json")
    return 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2


def _quantization_advice(num_weights: float, free: int) -> str:
    for name, width in _BYTES_PER_WEIGHT.items():
        if num_weights * width <= _SHARE_FOR_WEIGHTS * free:
            return f"With --quantization {name} they would take about {size_text(int(num_weights * width))}"
    return f"Even in int4 they would take about {size_text(int(num_weights * width))}, so choose a smaller model"


def _gguf_advice(download: Download, free: int) -> str:
    sizes = download.sizes
    projector_bytes = sizes.get(download.selection.mmproj or "", 0)
    totals = {
        model: projector_bytes + sum(sizes.get(part, 0) for part in selection.split_parts(model))
        for model in selection.gguf_models(sizes)
    }
    fitting = [model for model, total in totals.items() if total <= _SHARE_FOR_WEIGHTS * free]
    if not fitting:
        return "None of its other files would fit either, so choose a smaller model"
    best = max(fitting, key=totals.__getitem__)
    return f"{download.name}:{selection.tag_of(sizes, best)} would take {size_text(totals[best])}"
