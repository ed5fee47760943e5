"""A response, its items and the events of its stream."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from whimbrel.prompts.prepared import Truncation
from whimbrel.server.errors import ErrorDetail
from whimbrel.server.logprobs import TokenLogprob
from whimbrel.server.openai.responses.body import ReasoningOptions, TextOptions

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class SummaryText(Struct, tag="summary_text"):
    text: str


class Item(Struct, kw_only=True):
    id: str
    status: ItemStatus = "in_progress"


class MessageItem(Item, kw_only=True, tag="message"):
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = field(default_factory=list)


class ReasoningItem(Item, kw_only=True, tag="reasoning"):
    summary: list[SummaryText] = field(default_factory=list)
    content: list[ReasoningText] = field(default_factory=list)


class CallItem(Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallItem(CallItem, kw_only=True, tag="function_call"):
    arguments: str = ""


class CustomCallItem(CallItem, kw_only=True, tag="custom_tool_call"):
    input: str = ""


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(Struct):
    code: str
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(Struct, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    completed_at: int | None = None
    output: list[OutputItem] = field(default_factory=list)
    usage: ResponseUsage | None = None
    error: ResponseFailure | None = None
    incomplete_details: IncompleteDetails | None = None
    truncated: Truncation | UnsetType = UNSET
    # The rest repeats the request.
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    text: TextOptions = field(default_factory=TextOptions)
    truncation: str = "disabled"
    metadata: dict[str, Any] = field(default_factory=dict)


class ResponseEvent(Struct):
    """`type` says which of the other fields it has."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    summary_index: int | UnsetType = UNSET
    part: OutputText | ReasoningText | SummaryText | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    logprobs: list[TokenLogprob] | UnsetType = UNSET
    text: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET
    # Of an error. The API's reference has the first three, and its SDKs raise on the last.
    code: str | UnsetType = UNSET
    message: str | UnsetType = UNSET
    param: str | UnsetType | None = UNSET
    error: ErrorDetail | UnsetType = UNSET


class DeletedResponse(Struct, tag_field="object", tag="response.deleted"):
    id: str
    deleted: bool = True
