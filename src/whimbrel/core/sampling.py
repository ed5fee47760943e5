"""How a request chooses its tokens, and when it stops."""

import copy
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from whimbrel.core.errors import RequestError

# What no setting can raise. The entry points' own limits are lower: see serving/limits.py.
MAX_CHOICES = 2**16
MAX_LOGPROBS = 1000
_MAX_COUNT = 2**31 - 1
_SURROGATE = re.compile("[\ud800-\udfff]")

# name: (type, lowest, highest)
RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, 1e6),
    "max_tokens": (int, 0, _MAX_COUNT),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, _MAX_COUNT),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "n": (int, 1, MAX_CHOICES),
    "min_tokens": (int, 0, _MAX_COUNT),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "logprobs": (int, 0, MAX_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_LOGPROBS),
    "truncate_prompt_tokens": (int, -1, _MAX_COUNT),
}
_OPTIONAL = {"max_tokens", "seed", "logprobs", "prompt_logprobs", "truncate_prompt_tokens"}


@dataclass(frozen=True)
class OutputConstraint:
    """What an answer must look like. Exactly one field is set; a worker is given `grammar`, in Lark."""

    json: str | None = None  # a JSON schema, as text
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None  # Lark or GBNF

    @classmethod
    def read(cls, given: Any, param: str = "structured_outputs") -> "OutputConstraint | None":
        """From the fields of vLLM's `structured_outputs`."""
        if given is None or isinstance(given, OutputConstraint):
            return given
        kinds = [*(entry.name for entry in fields(cls)), "json_object"]
        if not isinstance(given, Mapping):
            raise RequestError(f"{param} must be an object with one of {', '.join(kinds)}.", param)
        named = {
            key: value for key, value in given.items() if value is not None and (value is not False or key == "json")
        }
        if not named:
            return None
        (kind, value), *others = named.items()
        if others or kind not in kinds:
            found = ", ".join(map(str, named))
            raise RequestError(f"{param} takes exactly one of {', '.join(kinds)}, not {found:.80}.", param)
        if kind in ("json", "json_object"):
            return cls(json=_schema_text(value if kind == "json" else {"type": "object"}, param))
        if kind == "choice":
            if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value)):
                raise RequestError(f"{param}: choice must be a list of at least one string.", param)
            return cls(choice=tuple(value))
        if not (isinstance(value, str) and value):
            raise RequestError(f"{param}: {kind} must be a string that is not empty.", param)
        return cls(**{kind: value})  # type: ignore[arg-type]


@dataclass(frozen=True)
class SamplingParams:
    """Every value is checked here, so a worker never meets one out of range.

    Logits pass through the repetition, frequency and presence penalties and the bias, and then through
    temperature, top_k, top_p and min_p. Logprobs are taken before all of these.
    """

    temperature: float = 1.0  # 0 is greedy
    max_tokens: int | None = 64  # None runs to the end of the context; 0 only scores the prompt
    ignore_eos: bool = False
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token
    min_p: float = 0.0
    seed: int | None = None  # None and -1 are random
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each chosen one
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: OutputConstraint | None = None  # given as a dict, such as {"json": schema} or {"regex": "a+"}
    truncate_prompt_tokens: int | None = None  # cut a longer prompt to this many; -1 is as many as the context allows

    def __post_init__(self) -> None:
        tidy: dict[str, Any] = {
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _token_ids("stop_token_ids", self.stop_token_ids),
            "logit_bias": _logit_bias(self.logit_bias),
            "structured_outputs": OutputConstraint.read(self.structured_outputs),
        }
        for name, limits in RANGES.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                tidy[name] = _number(name, value, *limits)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            if getattr(self, name) not in (True, False):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.60}.", name)
            tidy[name] = bool(getattr(self, name))
        if tidy.get("seed") == -1:
            tidy["seed"] = None
        for name, value in tidy.items():
            object.__setattr__(self, name, value)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise RequestError(
                "max_tokens must be at least 1, unless the prompt's logprobs are asked for.", "max_tokens"
            )
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens}).", "min_tokens")
        if self.ignore_eos and self.structured_outputs:
            raise RequestError("An answer that is held to a shape must be able to end; drop ignore_eos.", "ignore_eos")


def for_one_answer(sampling: SamplingParams, seed: int) -> SamplingParams:
    """As a worker gets it. Unlike `replace`, this does not check a long logit_bias again for each answer."""
    child = copy.copy(sampling)
    for name, value in (("n", 1), ("stop", ()), ("seed", seed)):
        object.__setattr__(child, name, value)
    return child


def is_text(value: object) -> bool:
    """JSON can spell half of a surrogate pair, which no encoding carries."""
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def _schema_text(schema: Any, param: str) -> str:
    if hasattr(schema, "model_json_schema"):  # a pydantic model
        schema = schema.model_json_schema()
    if not isinstance(schema, str | Mapping | bool):
        raise RequestError(f"{param}: a JSON schema must be an object, not {schema!r:.60}.", param)
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param}: the schema is not JSON ({error}).", param) from None


def _number(name: str, value: Any, kind: type, lowest: float, highest: float) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and lowest <= value <= highest) or (kind is int and value != math.floor(value)):
        wanted = "a whole number" if kind is int else "a number"
        raise RequestError(f"{name} must be {wanted} from {lowest} to {highest}, not {value!r:.60}.", name)
    return kind(value)


def _numbers(name: str, values: Iterable[Any], kind: type, lowest: float, highest: float) -> tuple[Any, ...]:
    """Each answer of a request is checked again, here and in its worker, so tidy values pass at C's speed."""
    given = tuple(values)
    is_tidy = set(map(type, given)) == {kind} and lowest <= min(given) and max(given) <= highest
    if is_tidy and not math.isnan(sum(given)):
        return given
    return tuple(_number(name, value, kind, lowest, highest) for value in given)


def _token_ids(name: str, values: Any) -> tuple[int, ...]:
    if values is None:
        return ()
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise RequestError(f"{name} must be a list of token ids.", name)
    return _numbers(name, values, int, 0, _MAX_COUNT)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise RequestError("stop must be a string or a list of strings.", "stop")
    if not is_text("".join(strings)):
        raise RequestError("stop holds a lone surrogate, which is not text.", "stop")
    return tuple(string for string in strings if string)


def _logit_bias(bias: Any) -> dict[int, float]:
    if bias is None:
        return {}
    if not isinstance(bias, Mapping):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
    keys = list(bias)
    if str in set(map(type, keys)):  # as JSON has them
        keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 11 else key for key in keys]
    values = _numbers("logit_bias", bias.values(), float, -100, 100)
    return dict(zip(_token_ids("logit_bias", keys), values, strict=True))
