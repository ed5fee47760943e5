"""/v1/chat/completions."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType

from whimbrel.compat.persona_replies import SystemPromptUse
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import MAX_LOGPROBS
from whimbrel.server.endpoint import Endpoint
from whimbrel.server.logprobs import TokenLogprob, token_logprobs
from whimbrel.server.openai.fields import GenerationBody
from whimbrel.server.openai.generation import Choice, OpenAIExchange, Reply
from whimbrel.server.openai.messages import FunctionCall, ToolCall
from whimbrel.server.request_body import items_as
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Answer, BlockDelta, BlockStart, Update
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.served_model import ServedModel


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Any], items_as("Message")]
    logprobs: bool | None = None
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (a Struct copies it)
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    tools: Annotated[list[Any], items_as("Tool")] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    use_default_system_prompt: bool = True
    # What OpenAI had before tools. The reply then has a function_call.
    functions: Annotated[list[Any], items_as("Function")] | None = None
    function_call: str | dict[str, Any] | None = None

    @classmethod
    def read(cls, content: Mapping[str, Any]) -> Self:
        # The persona server takes nothing else for these two, and a null could mean either answer.
        _check_boolean("use_default_system_prompt", content.get("use_default_system_prompt", True))
        if content.get("enable_thinking") is not None:
            _check_boolean("enable_thinking", content["enable_thinking"])
        body = super().read(content)
        thinking = body.chat_template_kwargs.get("enable_thinking")
        if thinking is None:
            body.chat_template_kwargs.pop("enable_thinking", None)
        elif not isinstance(thinking, bool):  # to a template, "false" is true
            fault = f"chat_template_kwargs must have true or false for enable_thinking, not {thinking!r:.60}."
            raise RequestError(fault, "chat_template_kwargs")
        if body.functions:
            body._functions_as_tools()
        elif isinstance(body.function_call, dict):
            raise RequestError("function_call asks for a call, but there are no functions.", "function_call")
        return body

    def _functions_as_tools(self) -> None:
        if self.tools:
            raise RequestError("functions is the older form of tools; give only one of them.", "functions")
        self.tools = [{"type": "function", "function": function} for function in self.functions or ()]
        self.parallel_tool_calls = False
        if isinstance(self.function_call, dict):
            self.tool_choice = {"type": "function", "function": self.function_call}
        elif self.function_call:
            self.tool_choice = self.function_call

    def num_top_logprobs(self) -> int | None:
        """None if no logprobs are wanted."""
        if not 0 <= self.top_logprobs <= MAX_LOGPROBS:
            fault = f"top_logprobs must be a whole number from 0 to {MAX_LOGPROBS}, not {self.top_logprobs!r:.60}."
            raise RequestError(fault, "top_logprobs")
        if self.logprobs is False and self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ReplyMessage(Struct):
    """A whole message or, in a stream, what is added to one."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    function_call: FunctionCall | UnsetType = UNSET
    refusal: UnsetType | None = UNSET


class ChatChoice(Choice, kw_only=True):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    delta: ReplyMessage
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Reply, kw_only=True, tag="chat.completion"):
    choices: list[ChatChoice]


class ChatCompletionChunk(Reply, kw_only=True, tag="chat.completion.chunk"):
    choices: list[ChatChunkChoice]


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    body_type = ChatBody
    whole_type = ChatCompletion
    chunk_type = ChatCompletionChunk
    request: ChatRequest

    def read(self, served: ServedModel) -> ChatRequest:
        body = self._read_body(ChatBody)
        self._system_prompt = SystemPromptUse.of(served.system_prompt if body.use_default_system_prompt else None)
        self._has_functions = bool(body.functions)
        self._num_calls: Counter[int] = Counter()  # that have been streamed, by answer
        return ChatRequest(
            **self._request_fields(None, logprobs=body.num_top_logprobs()),
            logprobs_param="top_logprobs",
            echo_param="return_token_ids" if body.return_token_ids else None,
            messages=body.messages,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            enable_thinking=body.enable_thinking,
            reasoning_effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=body.chat_template_kwargs,
            mm_processor_kwargs=body.mm_processor_kwargs,
            uses_system_prompt=body.use_default_system_prompt,
        )

    def _whole_choice(self, completion: Completion, answer: Answer) -> ChatChoice:
        calls = [
            ToolCall(id=block.call_id, type="function", function=FunctionCall(block.name, block.text))
            for block in answer.blocks
            if block.kind == "call"
        ]
        message = ReplyMessage(
            role="assistant",
            content=answer.text() or (None if calls else ""),
            reasoning_content=answer.text("reasoning") or UNSET,
            refusal=None,
        )
        self._add_calls(message, calls)
        choice = ChatChoice(index=answer.index, message=message, logprobs=self._logprobs(answer))
        self._add_finish(choice, answer)
        self._add_tokens(choice, completion, answer)
        return choice

    def _streamed_choices(self, completion: Completion, update: Update) -> list[Choice]:
        """The role and the finish get chunks of their own, as from OpenAI: some clients read no text in them."""
        choices: list[Choice] = []
        if update.is_first:
            choices.append(ChatChunkChoice(index=update.index, delta=ReplyMessage(role="assistant", content="")))
        text, reasoning, calls = update.text(), update.text("reasoning"), self._streamed_calls(update)
        delta = ReplyMessage(content=text or UNSET, reasoning_content=reasoning or UNSET)
        self._add_calls(delta, calls)
        choice = ChatChunkChoice(index=update.index, delta=delta, logprobs=self._logprobs(update))
        self._add_tokens(choice, completion, update)
        if text or reasoning or calls:
            choices.append(choice)
        elif update.logprobs or choice.token_ids is not UNSET or choice.prompt_logprobs is not UNSET:
            delta.content = ""
            choices.append(choice)
        if update.finish:
            choices.append(ChatChunkChoice(index=update.index, delta=ReplyMessage()))
            self._add_finish(choices[-1], update)
        return choices

    def _empty_choice(self) -> Choice:
        return ChatChunkChoice(index=0, delta=ReplyMessage())

    def _add_calls(self, message: ReplyMessage, calls: list[ToolCall]) -> None:
        if calls and self._has_functions:
            message.function_call = calls[0].function
        elif calls:
            message.tool_calls = calls

    def _add_finish(self, choice: Choice, update: Update) -> None:
        super()._add_finish(choice, update)
        if self._has_functions and choice.finish_reason == "tool_calls":
            choice.finish_reason = "function_call"

    def _streamed_calls(self, update: Update) -> list[ToolCall]:
        calls: list[ToolCall] = []
        for event in update.events:
            match event:
                case BlockStart(kind="call"):
                    index = self._num_calls[update.index]
                    self._num_calls[update.index] += 1
                    calls.append(
                        ToolCall(index=index, id=event.call_id, type="function", function=FunctionCall(event.name))
                    )
                case BlockDelta(kind="call"):
                    if not calls:
                        calls.append(ToolCall(index=self._num_calls[update.index] - 1, function=FunctionCall()))
                    calls[-1].function.arguments += event.text
        return calls

    def _logprobs(self, update: Update) -> ChatLogprobs | None:
        if update.logprobs is None:
            return None
        return ChatLogprobs(token_logprobs(update, self.served.vocabulary))


def _check_boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {value!r:.60}.", name)


ENDPOINTS = [
    Endpoint(
        "POST",
        "/v1/chat/completions",
        ChatExchange.respond,
        "chat",
        "Answer a conversation",
        takes=ChatBody,
        gives=ChatCompletion,
        streams=ChatCompletionChunk,
    )
]
