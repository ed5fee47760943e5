"""What an entry point asks of a model. Messages and tools have the form that chat templates are written for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from whimbrel.core.request import AdapterUse
from whimbrel.core.sampling import SamplingParams


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    sampling: SamplingParams  # `ServedModel.sampling` makes one with the model's defaults
    adapters: tuple[AdapterUse, ...] | None = None  # None for the model's own, those of --lora
    cache_salt: str | None = None
    is_streamed: bool = False  # if not, a worker may send the tokens in bulk
    # What the protocol calls three of its fields, for an error that blames one.
    constraint_param: str = "structured_outputs"
    logprobs_param: str = "logprobs"
    echo_param: str | None = None  # set only if the reply repeats the prompt in each answer


@dataclass(frozen=True, kw_only=True)
class ChatRequest(GenerationRequest):
    """Nothing here has to be checked yet: whatever is malformed gets a RequestError that names it."""

    messages: Any  # as prompts/messages.py reads them
    tools: list[Any] | None = None  # these three as replies/tools/request.py reads them
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None  # "none" also turns thinking off
    add_generation_prompt: bool | None = None  # None is the opposite of continue_final_message
    continue_final_message: bool | None = None  # None leaves it to --prefill-assistant
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Any = None
    uses_system_prompt: bool = True  # that of --system-prompt-file
    # The answer is one block of text, as the model wrote it, and `tools` only go to the template.
    is_raw: bool = False

    @property
    def template_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
            arguments["enable_thinking"] = self.reasoning_effort != "none"
        if self.enable_thinking is not None:
            arguments["enable_thinking"] = self.enable_thinking
        return arguments | dict(self.chat_template_kwargs)


@dataclass(frozen=True, kw_only=True)
class TextRequest(GenerationRequest):
    """Prompts to continue as they are, with no template."""

    prompts: Sequence[Any]  # each is a string, or else token ids
    add_special_tokens: bool = True
    multi_modal_data: Any = None
    mm_processor_kwargs: Any = None
