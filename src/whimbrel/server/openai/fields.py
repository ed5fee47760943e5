"""The fields that the bodies of chat completions and completions share."""

from typing import Annotated, Any

from msgspec import Struct, field

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.server.request_body import ModelBody, items_as

# Older vLLM's and llama.cpp's fields, and the key of `structured_outputs` that each stands for.
_CONSTRAINT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}
CONSTRAINT_FIELDS = {*_CONSTRAINT_ALIASES, "structured_outputs", "response_format"}
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationBody(ModelBody, kw_only=True):
    """Types are read here; SamplingParams checks the ranges."""

    stream_options: StreamOptions = field(default_factory=StreamOptions)
    # Of the next four, the first that is given counts. llama.cpp's -1 and Ollama's -2 ask for no limit.
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_progress: bool = False
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    lora: Annotated[list[Any], items_as("AdapterScale")] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Any = None
    grammar: str | None = None

    @property
    def token_limit(self) -> int | None:
        return _first_given(self.max_completion_tokens, self.max_tokens, self.max_new_tokens, self.n_predict)

    @property
    def is_unlimited(self) -> bool:
        return self.token_limit in (-1, -2)

    def sampling_arguments(self) -> dict[str, Any]:
        """Of SamplingParams; None where the body has no value."""
        return {
            "max_tokens": None if self.is_unlimited else self.token_limit,
            "min_tokens": self.min_tokens,
            "n": self.n,
            "seed": self.seed,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": _first_given(self.repetition_penalty, self.repeat_penalty),
            "logit_bias": self.logit_bias,
            "stop": self.stop,
            "stop_token_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "skip_special_tokens": self.skip_special_tokens,
            "include_stop_str_in_output": self.include_stop_str_in_output,
            "prompt_logprobs": self.prompt_logprobs,
            "truncate_prompt_tokens": self.truncate_prompt_tokens,
        }

    def constraint(self) -> tuple[str, OutputConstraint | None]:
        """With the field that asks for it."""
        asked: dict[str, Any] = {}
        for name, kind in _CONSTRAINT_ALIASES.items():
            if (value := getattr(self, name)) not in (None, ""):
                asked[name] = {kind: value}
        asked["structured_outputs"] = self.structured_outputs
        asked["response_format"] = read_response_format(self.response_format)
        found = {
            name: constraint for name, value in asked.items() if (constraint := OutputConstraint.read(value, name))
        }
        if len(found) > 1:
            raise RequestError(f"{' and '.join(found)} each give the answer a shape; keep one.", next(iter(found)))
        return next(iter(found.items()), ("structured_outputs", None))


def _first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _unwrapped(wrapper: dict[str, Any]) -> dict[str, Any]:
    if not wrapper.keys() & {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum"}:
        raise RequestError('response_format needs "json_schema": {"schema": ...}.', "response_format")
    return {key: value for key, value in wrapper.items() if key not in _WRAPPER_KEYS}


def read_response_format(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    """As the fields of `structured_outputs`."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), "strict": False}}:
            return {"json": {"x-guidance": {"lenient": True}} | schema}  # held to as much as can be enforced
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
        case {"type": "json_object" | "json_schema", "schema": schema} if schema is not None:
            return {"json": schema}
        case {"type": "json_schema", "json_schema": dict(wrapper)}:
            # With any other key, it is the schema itself, put one level too high.
            return {"json_object": True} if wrapper.keys() <= _WRAPPER_KEYS else {"json": _unwrapped(wrapper)}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema"}:
            raise RequestError('response_format needs "json_schema": {"schema": ...}.', "response_format")
    if response_format and response_format.get("type") != "text":
        raise RequestError("The type of response_format must be text, json_object or json_schema.", "response_format")
    return None
