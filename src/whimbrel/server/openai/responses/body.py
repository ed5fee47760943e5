"""The body of a Responses request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.server.chat_fields import ChatFields
from whimbrel.server.openai.fields import read_response_format
from whimbrel.server.request_body import Json

WITHOUT_EFFECT = (
    *("user", "safety_identifier", "service_tier", "client_metadata", "stream_options", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_UNSUPPORTED = {
    "background": "wait for the reply, or stream it",
    "conversation": "use previous_response_id",
    "prompt": "send its text as instructions and input",
}


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: str | None = None


class TextOptions(Struct, omit_defaults=True):
    format: Json | None = None
    verbosity: str | None = None


class ResponsesBody(ChatFields, kw_only=True):
    input: str | list[Json] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    text: TextOptions = field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = field(default_factory=dict)

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @property
    def wants_summary(self) -> bool:
        return self.reasoning.summary not in (None, "none")

    def sampling_arguments(self) -> dict[str, Any]:
        return {
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "logprobs": self.top_logprobs if self.wants_logprobs else None,
            "structured_outputs": self._constraint(),
            "truncate_prompt_tokens": -1 if self.truncation == "auto" else None,
        }

    def _constraint(self) -> OutputConstraint | None:
        match self.text.format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return OutputConstraint.read({"json_object": True})
            case {"type": "json_schema", "schema": dict()} as shape:
                return OutputConstraint.read(
                    read_response_format({"type": "json_schema", "json_schema": shape}), "text"
                )
        raise RequestError("text.format must have the type text, json_object, or json_schema with a schema.", "text")


def refuse_unsupported(content: Json) -> None:
    for name, advice in _UNSUPPORTED.items():
        if content.get(name):
            raise RequestError(f"{name} is not supported; {advice}.", name)
