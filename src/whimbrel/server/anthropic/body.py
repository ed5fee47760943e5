"""From the body of a Messages request to a ChatRequest."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from whimbrel.compat.request_fields import unknown_fields
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.prompts.placed_part import PlacedPart
from whimbrel.server.anthropic.tools import AnthropicTool, MessageTools
from whimbrel.server.chat_fields import ChatFields
from whimbrel.server.conversation import Conversation, Parts, named_choice
from whimbrel.server.request_body import Json, convert
from whimbrel.serving.requests import ChatRequest
from whimbrel.serving.served_model import ServedModel

Content = str | list[Json]

# Claude Code's first system block. It differs between conversations, which could then share none of their prompt.
_BILLING_LINE = "x-anthropic-billing-header:"
_REMINDER = "<system-reminder>"
_WITHOUT_EFFECT = ("metadata", "cache_control", "service_tier", "inference_geo", "speed", "betas")
_HOSTED_BLOCKS = ("_tool_use", "_tool_result", "redacted_thinking", "container_upload")  # by how their types end


class AnthropicTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = ""


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class JsonFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: JsonFormat | None = None


class MessagesBody(ChatFields, kw_only=True):
    messages: list[AnthropicTurn]
    system: Content = ""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = field(default_factory=list)
    tool_choice: AnthropicToolChoice = field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: JsonFormat | None = None  # the older place of `output_config.format`


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _ToolReference(Struct):
    tool_name: str


class _ChangedTool(Struct):
    name: str = ""
    definition: AnthropicTool | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class _SearchResult(Struct):
    title: str
    source: str
    content: list[_Text]


class _Sourced(Struct):
    source: Json


class MessagesReader:
    def __init__(self, content: Json, served: ServedModel) -> None:
        self._served = served
        self._body = MessagesBody.read(content)
        served.limits.check_messages(self._body.messages, content.get("tools"))
        self._conversation = Conversation(served.prompts.modalities)
        self._tools = MessageTools(self._body.tools)
        self.left_out = unknown_fields(content, MessagesBody.__struct_fields__, _WITHOUT_EFFECT)

    def request(self) -> ChatRequest:
        body, served = self._body, self._served
        if not body.messages:
            raise RequestError("messages must be a list of at least one message.", "messages")
        self._read_system()
        for place, turn in enumerate(body.messages):
            self._read_turn(turn, f"messages[{place}].content")
        self.left_out += [f"tools.{kind}" for kind in self._tools.left_out] + self._conversation.left_out
        shape = body.output_config.format or body.output_format
        constraint = OutputConstraint.read(shape and {"json": shape.schema}, "output_config")
        choice = body.tool_choice
        return ChatRequest(
            **body.request_fields(
                served, max_tokens=body.max_tokens, stop=body.stop_sequences, structured_outputs=constraint
            ),
            constraint_param="output_config",
            messages=self._conversation.messages(),
            continue_final_message=self._conversation.ends_in_answer_text,
            tools=self._tools.functions(choice.name),
            tool_choice=named_choice(choice.name) if choice.type == "tool" else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            enable_thinking=self._thinks(),
            reasoning_effort=body.output_config.effort,
        )

    def _thinks(self) -> bool:
        """As at Anthropic, only on request; unless the server was told otherwise."""
        thinking = self._body.thinking
        if thinking is None:
            return bool((self._served.settings.default_chat_template_kwargs or {}).get("enable_thinking"))
        if thinking.budget_tokens is not None:
            self.left_out.append("thinking.budget_tokens")
        return thinking.type != "disabled"

    def _read_system(self) -> None:
        parts = self._parts(self._body.system, "system")
        for place, part in enumerate(parts):
            if isinstance(part, str) and part.startswith(_BILLING_LINE):
                parts[place] = part.partition("\n")[2].lstrip("\n")
        self._conversation.add_instructions(parts)

    def _read_turn(self, turn: AnthropicTurn, param: str) -> None:
        if turn.role == "system":
            self._conversation.add_instructions(self._parts(turn.content, param))
        elif turn.role == "user":
            self._read_question(turn.content, param)
        else:
            self._read_answer(turn.content, param)

    def _read_question(self, content: Content, param: str) -> None:
        parts: Parts = []
        has_results = False
        for place, block in _blocks(content, param):
            if block.get("type") == "tool_result":
                self._read_result(convert(place, block, _ToolResult), place)
                has_results = True
            else:
                parts += self._block_parts(block, place)
        # As a user's turn, a mere reminder would end the round of calls, whose thinking templates then drop.
        if has_results and all(isinstance(part, str) and part.lstrip().startswith(_REMINDER) for part in parts):
            self._conversation.add_instructions(parts)
        else:
            self._conversation.add_question(parts)

    def _read_result(self, result: _ToolResult, param: str) -> None:
        parts = self._parts(result.content or "", f"{param}.content")
        self._conversation.add_result(result.tool_use_id, ["Error:", *parts] if result.is_error else parts)

    def _read_answer(self, content: Content, param: str) -> None:
        for place, block in _blocks(content, param):
            match block.get("type"):
                case "thinking":
                    self._conversation.add_thinking(convert(place, block, _Thinking).thinking)
                case "tool_use":
                    use = convert(place, block, _ToolUse)
                    self._conversation.add_call(use.id, use.name, use.input)
                case _:
                    self._conversation.add_answer(self._block_parts(block, place))

    def _parts(self, content: Content, param: str) -> Parts:
        return [part for place, block in _blocks(content, param) for part in self._block_parts(block, place)]

    def _block_parts(self, block: Json, place: str) -> Parts:
        match kind := block.get("type"):
            case "text":
                return [convert(place, block, _Text).text]
            case "image":
                return [_image(block, place)]
            case "document":
                return [_document(block, place)]
            case "search_result":
                found = convert(place, block, _SearchResult)
                return [f"{found.title} ({found.source})", *(passage.text for passage in found.content)]
            case "tool_reference":
                return [self._tools.introduce(convert(place, block, _ToolReference).tool_name)]
            case "tool_addition" | "tool_removal":
                return [self._tool_change(convert(place, block, _ToolChange).tool, is_added=kind == "tool_addition")]
            case str() if kind.endswith(_HOSTED_BLOCKS):
                self.left_out.append(f"messages.{kind}")
                return []
        raise RequestError(
            f"{place} cannot have the type {kind!r:.60} there; a user sends text, image, document and tool_result, and "
            "an assistant text, thinking and tool_use.",
            place,
        )

    def _tool_change(self, tool: _ChangedTool, is_added: bool) -> str:
        if not is_added:
            return f"Do not call the tool {tool.name} any more."
        if tool.definition:
            self._tools.define(tool.definition)
        return self._tools.introduce(tool.definition.name if tool.definition else tool.name)


def _blocks(content: Content, param: str) -> list[tuple[str, Json]]:
    """Each with its place in the body."""
    if isinstance(content, str):
        return [(param, {"type": "text", "text": content})]
    return [(f"{param}[{place}]", block) for place, block in enumerate(content)]


def _image(block: Json, place: str) -> Json:
    match convert(place, block, _Sourced).source:
        case {"type": "base64", "data": str(data)}:
            return PlacedPart(place, {"type": "image", "data": data})
        case {"type": "url", "url": str(url)}:
            return PlacedPart(place, {"type": "image", "url": url})
    raise RequestError(f"{place}.source must have base64 data or a url; this server stores no files.", place)


def _document(block: Json, place: str) -> Json:
    source: dict[str, Any] = convert(place, block, _Sourced).source
    if source.get("type") == "content" and isinstance(inside := source.get("content"), list):
        parts = [_image(each, place) if isinstance(each, dict) and "source" in each else each for each in inside]
        block = block | {"source": source | {"content": parts}}
    return PlacedPart(place, block)
