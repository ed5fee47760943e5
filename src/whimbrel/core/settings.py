"""Settings. Each field made with `option` is a flag, a WHIMBREL_ variable and an argument of `LLM`."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from whimbrel.core.errors import StartupError

MAX_LORA_SCALE = 100
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def option(default: Any, help: str, parse: Callable[[Any], Any] = str, aliases: tuple[str, ...] = ()) -> Any:
    """`parse` takes a flag's text or a Python value and returns the tidy value, or raises ValueError("must be ...")."""
    return field(default=default, metadata={"help": help, "parse": parse, "aliases": aliases})


@dataclass(frozen=True)
class Settings:
    """Base of each package's settings: it checks and tidies every option, wherever the value came from."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if "parse" in entry.metadata and not (value is None and entry.default is None):
                try:
                    object.__setattr__(self, entry.name, entry.metadata["parse"](value))
                except ValueError as error:
                    raise StartupError(f"{flag_name(entry.name)} {error}, not {value!r}.") from None


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def whole_number(lowest: int, highest: int = 2**31 - 1, multiple_of: int = 1) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        is_whole = re.fullmatch(r"\s*-?\d+\s*", value) if isinstance(value, str) else isinstance(value, Integral)
        if not is_whole or not lowest <= int(value) <= highest or int(value) % multiple_of:
            kind = "a whole number" if multiple_of == 1 else f"a multiple of {multiple_of}"
            raise ValueError(f"must be {kind} from {lowest} to {highest}")
        return int(value)

    return parse


def number(lowest: float, highest: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            parsed = float(value) if isinstance(value, str | Real) else math.nan
        except ValueError:
            parsed = math.nan
        if not lowest <= parsed <= highest:
            raise ValueError(f"must be a number from {lowest} to {highest}")
        return parsed

    return parse


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (text := str(value).lower()) not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return text

    return parse


def switch(value: Any) -> bool:
    """An option with this parser is given as --name or --no-name."""
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return text in ("1", "true", "yes", "on")


def byte_size(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *((?:[kmgt]i?)?)b?", str(value).strip().lower())
    if not match:
        raise ValueError("must be a size such as 4GiB, 500MB or 1048576")
    return int(float(match[1]) * _UNITS[match[2]])


def size_text(num_bytes: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if (count := num_bytes / _UNITS[unit[:2].lower()]) >= 1:
            return f"{count:,.{int(count < 100)}f} {unit}"
    return f"{num_bytes} B"


def absolute_path(value: Any) -> str:
    """A worker that restarts finds the same place, even if the working folder has changed since."""
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("must be a path")
    return os.path.abspath(os.path.expanduser(value))


def _named_paths(value: Any) -> tuple[str, ...]:
    """Takes a mapping, or entries that are NAME=PATH or, as in vLLM, JSON with a name and a path."""
    try:
        entries = [value] if isinstance(value, str) else value
        pairs = value.items() if isinstance(value, Mapping) else [_name_and_path(entry) for entry in entries]
        if all(name and "=" not in name for name, _ in pairs) and len(dict(pairs)) == len(pairs):
            return tuple(f"{name}={absolute_path(path)}" for name, path in pairs)
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ValueError("must be NAME=PATH entries, each with a name of its own")


def _name_and_path(entry: str) -> tuple[str, str]:
    if entry.startswith("{"):
        described = json.loads(entry)
        return described["name"], described["path"]
    name, _, path = entry.partition("=")
    return name, path


def _dtype(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    return one_of("auto", "bfloat16", "float16", "float32")({"half": "float16", "float": "float32"}.get(name, name))


def _kv_cache_dtype(value: Any) -> str:
    """Other engines' names for 8 and 16 bits are taken as ours."""
    name = str(value).lower()
    if name in ("q8_0", "fp8", "fp8_e4m3", "fp8_e5m2", "int8_per_token_head", "fp8_per_token_head"):
        meant = "int8"
    else:
        meant = {"bf16": "bfloat16", "f16": "bfloat16", "float16": "bfloat16", "f32": "float32"}.get(name, name)
    if meant != name:
        logging.getLogger(__name__).info(f"A KV cache of {name} is held as {meant}, Whimbrel's type of that size.")
    return one_of("auto", "int8", "int16", "bfloat16", "float32")(meant)


@dataclass(frozen=True)
class EngineSettings(Settings):
    dtype: str = option(
        "auto", "auto, bfloat16, float16 or float32; auto keeps 16-bit weights as they are and rounds others", _dtype
    )
    quantization: str | None = option(None, "int8 or int4, made at load", one_of("int8", "int4"), ("-q",))
    load_format: str = option(
        "auto", "auto, safetensors, or dummy for random weights", one_of("auto", "safetensors", "dummy")
    )
    mmproj: str | None = option(None, "GGUF file of a GGUF model's towers, or none (default: the one beside the model)")
    tokenizer: str | None = option(None, "folder or hub name of a tokenizer to use in place of the model's own")
    task: str = option(
        "auto",
        "auto, generate, embed or score: what to serve the model for, where its files do not say",
        one_of("auto", "generate", "embed", "score"),
    )
    pooling: str | None = option(
        None, "cls, mean or last: how to pool an embedding (default: the checkpoint's)", one_of("cls", "mean", "last")
    )
    device: str = option(
        "auto",
        "auto, cpu or cuda; reference runs the slow torch ops that tests compare with",
        one_of("auto", "cpu", "cuda", "reference"),
    )
    deterministic: bool = option(
        False, "on a GPU, give the same bits in any batch, at some cost in speed (a CPU always does)", switch
    )
    threads: int | None = option(
        None, "compute threads (default: what affinity, quota and cores allow)", whole_number(1, 1024)
    )
    max_model_len: int | None = option(
        None, "tokens of prompt and output together (default: the model's)", whole_number(2)
    )
    max_num_seqs: int = option(256, "requests that run at once", whole_number(1, 65536))
    max_num_batched_tokens: int | None = option(
        None, "tokens computed in one step (default: 512, and up to 8192 on a large GPU)", whole_number(1, 65536)
    )
    block_size: int = option(32, "tokens in a KV block", whole_number(16, 1024, multiple_of=16))
    kv_cache_memory: int | None = option(
        None, "size of the KV pool, such as 4GiB", byte_size, ("--kv-cache-memory-bytes",)
    )
    gpu_memory_utilization: float = option(
        0.9, "share of the free memory that the KV pool may grow to", number(0.01, 1)
    )
    encoder_cache_memory: int = option(256 * 2**20, "size of the cache of encoded media", byte_size)
    enable_prefix_caching: bool = option(True, "reuse the KV of prompts that start alike", switch)
    prompt_cache_dir: str | None = option(
        None, "folder in which cached prompts outlast a restart (default: none)", absolute_path
    )
    prompt_cache_size: int = option(16 * 2**30, "the most that --prompt-cache-dir holds, such as 50GiB", byte_size)
    enforce_eager: bool = option(False, "run op by op in place of replaying a recorded step", switch)
    speculation: str = option(
        "auto",
        "auto, lookup or off: guess tokens ahead, with the same bits; lookup guesses from the text and with no model",
        one_of("auto", "lookup", "off"),
    )
    draft_model: str | None = option(
        None, "a small model with the same vocabulary, to guess tokens ahead", str, ("--model-draft", "-md")
    )
    tensor_parallel_size: int = option(1, "ranks that share one model", whole_number(1, 64), ("-tp",))
    max_gpu_memory: int | None = option(
        None, "the most GPU memory to use, such as 14GiB; weights beyond it stay in host memory", byte_size
    )
    max_cpu_memory: int | None = option(
        None, "memory that weights may take, such as 8GiB; the rest are read from disk", byte_size
    )
    offload_dir: str | None = option(None, "folder for the packed weights (default: Whimbrel's cache)", absolute_path)
    lora_modules: tuple[str, ...] = option(
        (), "PEFT or GGUF adapters as NAME=PATH, each served as a model", _named_paths
    )
    lora: str | None = option(None, "PEFT folder or GGUF file of an adapter to apply to every request", absolute_path)
    lora_scale: float = option(1.0, "multiplies the own scale of --lora", number(-MAX_LORA_SCALE, MAX_LORA_SCALE))
    kv_cache_dtype: str = option(
        "auto",
        "auto, bfloat16, float32, or on a CPU int16, or int8 for half the memory; one type serves keys and values",
        _kv_cache_dtype,
        ("--cache-type-k", "--cache-type-v", "-ctk", "-ctv"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_cache_dir and not self.enable_prefix_caching:
            raise StartupError("--prompt-cache-dir needs prefix caching; leave out --no-enable-prefix-caching.")

    @property
    def adapter_paths(self) -> list[tuple[str, str]]:
        """(name, folder) of each adapter that is loaded at the start: `lora` first, named after its folder."""
        named = [entry.partition("=")[::2] for entry in self.lora_modules]
        return [(os.path.basename(self.lora), self.lora), *named] if self.lora else named
