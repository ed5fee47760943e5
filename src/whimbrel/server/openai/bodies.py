"""The fields of OpenAI's requests. Types are read here; SamplingParams checks the ranges."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
)

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import MAX_LOGPROBS, OutputConstraint, SamplingParams

# Fields of other servers that would change the answer, with the values at which they do not.
# Any other unknown field (`user`, `metadata`, `store`) is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "do_sample": (True,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "modalities": (["text"],),
    "multi_modal_data": ({},),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_embeds": (),
    "reasoning_effort": (),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
_NEVER_NULL = {"use_default_system_prompt"}  # it could be meant as either answer
_SAMPLING_FIELDS = {entry.name for entry in fields(SamplingParams)}
# Older vLLM's and llama.cpp's fields, and the key of `structured_outputs` that each stands for.
_SHAPE_ALIASES = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    "json_schema": "json",
    "grammar": "grammar",
}


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """A null is the same as an absent field."""

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        given = {name: value for name, value in content.items() if value is not None or name in _NEVER_NULL}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            place = ".".join(map(str, first["loc"]))
            fault = first["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
            message = "is required" if first["type"] == "missing" else f"{fault}, not {first['input']!r:.60}"
            raise RequestError(f"{place:.80} {message}.", str(first["loc"][0])) from None


class GenerationBody(Body):
    """What both routes take."""

    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Whole | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
    )
    min_tokens: Whole | None = None
    n: Whole | None = None
    seed: Whole | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Whole | None = None
    min_p: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[str, Number] | None = None
    stop: Any = None
    stop_token_ids: Annotated[list[Whole], Field(fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: Whole | None = None
    return_token_ids: bool = False
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    lora: list[Any] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None
    json_schema: Any = None
    grammar: str | None = None

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        for name, harmless in _UNSUPPORTED.items():
            if (value := content.get(name)) is not None and name not in cls.model_fields and value not in harmless:
                raise RequestError(f"{name} is not supported; leave it out.", name)
        return super().read(content)

    def sampling(self, defaults: Mapping[str, Any]) -> SamplingParams:
        given = {name: value for name, value in self if name in _SAMPLING_FIELDS and value is not None}
        given["structured_outputs"] = next(iter(self._shapes().values()), None)
        return SamplingParams(**{"max_tokens": self.default_max_tokens, **defaults, **given, **self._logprob_counts()})

    @property
    def repeats_prompt(self) -> str | None:
        """The field that puts the prompt into each choice."""
        return "return_token_ids" if self.return_token_ids else None

    @property
    def shape_field(self) -> str | None:
        return next(iter(self._shapes()), None)

    def _shapes(self) -> dict[str, OutputConstraint]:
        """By the field that asks for it. There is at most one."""
        asked: dict[str, Any] = {
            name: {kind: value}
            for name, kind in _SHAPE_ALIASES.items()
            if (value := getattr(self, name)) not in (None, "")
        }
        asked |= {"structured_outputs": self.structured_outputs, "response_format": _shape_of(self.response_format)}
        shapes = {name: shape for name, value in asked.items() if (shape := OutputConstraint.read(value, name))}
        if len(shapes) > 1:
            raise RequestError(f"{' and '.join(shapes)} each give the answer a shape; keep one.", next(iter(shapes)))
        return shapes

    def _logprob_counts(self) -> dict[str, int | None]:
        return {}


class ChatBody(GenerationBody):
    messages: list[Any]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_not_boolean)] = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: StrictBool | None = None
    reasoning_effort: str | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    use_default_system_prompt: StrictBool = True

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_boolean(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(arguments.get("enable_thinking"), bool | None):  # to a template, "false" is true
            raise ValueError("must have true or false for enable_thinking")
        return {name: value for name, value in arguments.items() if (name, value) != ("enable_thinking", None)}

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        effort = self.reasoning_effort
        asked = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return asked | thinking | self.chat_template_kwargs

    def _logprob_counts(self) -> dict[str, int | None]:
        if self.logprobs is False and self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None}


class CompletionBody(GenerationBody):
    default_max_tokens = 16

    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: object) -> object:
        return None if value is False else value

    @property
    def prompts(self) -> list[Any]:
        """Each is yet to be checked."""
        is_several = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return self.prompt if is_several else [self.prompt]

    @property
    def repeats_prompt(self) -> str | None:
        return "echo" if self.echo else super().repeats_prompt

    def _logprob_counts(self) -> dict[str, int | None]:
        # A request that generates nothing is one that scores its prompt, even if no score is shown.
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            return {"prompt_logprobs": max(self.logprobs or 0, self.prompt_logprobs or 0)}
        return {}


def _shape_of(response_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {
            "type": "json_object" | "json_schema",
            "schema": schema,
        } if schema is not None:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema"}:
            raise RequestError('response_format needs "json_schema": {"schema": ...}.', "response_format")
    if response_format and response_format.get("type") != "text":
        raise RequestError("The type of response_format must be text, json_object or json_schema.", "response_format")
    return None
