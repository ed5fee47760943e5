"""From an answer's events to a response's items, and to the events that stream them."""

from collections.abc import Callable
from typing import Any

from msgspec import UNSET, Raw

from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.server.encoding import encode
from whimbrel.server.logprobs import token_logprobs
from whimbrel.server.openai.responses.objects import (
    CustomCallItem,
    FunctionCallItem,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    SummaryText,
)
from whimbrel.server.openai.responses.tools import ResponseTools, custom_input
from whimbrel.serving.events import BlockDelta, BlockEnd, BlockStart, Update


class ItemWriter:
    """A block of the answer becomes one item."""

    def __init__(
        self, key: str, tools: ResponseTools, vocabulary: Vocabulary, as_summary: bool, emit: Callable[..., None]
    ) -> None:
        """`key` is in the id of each item. `emit` takes the type of an event, and its fields by name.

        With `as_summary`, thinking is given as its own summary, which is all that some clients show.
        """
        self.items: list[OutputItem] = []
        self.num_reasoning_tokens = 0
        self._key = key
        self._tools = tools
        self._vocabulary = vocabulary
        self._as_summary = as_summary
        self._emit = emit
        self._pieces: list[str] = []  # of the open item
        # Encoded as they come, since all at once they would hold up the streams.
        self._logprobs: list[Any] = []  # of the open item
        self._held_logprobs: list[Raw] = []  # of tokens that have brought no text yet
        self._num_held_tokens = 0

    def write(self, update: Update) -> None:
        self._held_logprobs += [Raw(encode(each)) for each in token_logprobs(update, self._vocabulary)]
        self._num_held_tokens += len(update.token_ids)
        for event in update.events:
            match event:
                case BlockStart():
                    self._start(event)
                case BlockDelta():
                    self._add(event)
                case BlockEnd():
                    is_cut = update.finish and update.finish.reason == "length" and event is update.events[-2]
                    self._end("incomplete" if is_cut else "completed")

    def _start(self, start: BlockStart) -> None:
        item = self._new_item(start)
        self.items.append(item)
        self._pieces, self._logprobs = [], []
        self._emit("response.output_item.added", output_index=start.block_index, item=item)
        match item:
            case MessageItem():
                self._emit_inside("content_part.added", content_index=0, part=OutputText(""))
            case ReasoningItem() if self._as_summary:
                self._emit_inside("reasoning_summary_part.added", summary_index=0, part=SummaryText(""))
            case ReasoningItem():
                self._emit_inside("content_part.added", content_index=0, part=ReasoningText(""))

    def _new_item(self, start: BlockStart) -> OutputItem:
        suffix = f"{self._key}_{start.block_index}"
        if start.kind == "text":
            return MessageItem(id=f"msg_{suffix}")
        if start.kind == "reasoning":
            return ReasoningItem(id=f"rs_{suffix}")
        tool = self._tools.client_tool(start.name)
        kind, prefix = (CustomCallItem, "ctc") if tool.is_custom else (FunctionCallItem, "fc")
        return kind(id=f"{prefix}_{suffix}", call_id=start.call_id, name=tool.name, namespace=tool.namespace or UNSET)

    def _add(self, delta: BlockDelta) -> None:
        self._pieces.append(delta.text)
        logprobs, self._held_logprobs = self._held_logprobs, []
        if delta.kind == "reasoning":
            self.num_reasoning_tokens += self._num_held_tokens
        self._num_held_tokens = 0
        match self.items[-1]:
            case MessageItem():
                self._logprobs += logprobs
                self._emit_inside("output_text.delta", content_index=0, delta=delta.text, logprobs=logprobs)
            case ReasoningItem() if self._as_summary:
                self._emit_inside("reasoning_summary_text.delta", summary_index=0, delta=delta.text)
            case ReasoningItem():
                self._emit_inside("reasoning_text.delta", content_index=0, delta=delta.text)
            case FunctionCallItem():
                self._emit_inside("function_call_arguments.delta", delta=delta.text)

    def _end(self, status: ItemStatus) -> None:
        item, text = self.items[-1], "".join(self._pieces)
        item.status = status
        match item:
            case MessageItem():
                item.content = [OutputText(text, logprobs=self._logprobs)]
                self._emit_inside("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
                self._emit_inside("content_part.done", content_index=0, part=item.content[0])
            case ReasoningItem() if self._as_summary:
                item.summary = [SummaryText(text)]
                self._emit_inside("reasoning_summary_text.done", summary_index=0, text=text)
                self._emit_inside("reasoning_summary_part.done", summary_index=0, part=item.summary[0])
            case ReasoningItem():
                item.content = [ReasoningText(text)]
                self._emit_inside("reasoning_text.done", content_index=0, text=text)
                self._emit_inside("content_part.done", content_index=0, part=item.content[0])
            case FunctionCallItem():
                item.arguments = text
                self._emit_inside("function_call_arguments.done", name=item.name, arguments=text)
            case CustomCallItem():  # its text is known only once the JSON around it is whole
                item.input = custom_input(text)
                self._emit_inside("custom_tool_call_input.delta", delta=item.input)
                self._emit_inside("custom_tool_call_input.done", input=item.input)
        self._emit("response.output_item.done", output_index=len(self.items) - 1, item=item)

    def _emit_inside(self, kind: str, **fields: Any) -> None:
        """An event about the open item."""
        self._emit(f"response.{kind}", item_id=self.items[-1].id, output_index=len(self.items) - 1, **fields)
