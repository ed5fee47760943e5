"""The tools of a Messages request."""

import json

from msgspec import Struct

from whimbrel.core.errors import RequestError
from whimbrel.server.conversation import function_tool
from whimbrel.server.request_body import Json


class AnthropicTool(Struct):
    type: str | None = None  # any other than "custom" is defined or run by Anthropic
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class MessageTools:
    """A deferred tool is described where the conversation first refers to it.

    Among the others, at the top of the prompt, each that Claude Code loads would cost it the whole cached prefix.
    """

    def __init__(self, tools: list[AnthropicTool]) -> None:
        self.left_out: list[str] = []  # types
        self._own: dict[str, AnthropicTool] = {}
        self._unseen: dict[str, AnthropicTool] = {}
        self._seen: set[str] = set()  # of the deferred ones
        for tool in tools:
            if tool.name in self._own:
                raise RequestError(f"Two tools are named {tool.name!r:.60}; rename one.", "tools")
            self._add(tool)
        # Where nothing could ever refer to them, they are listed like the others.
        has_hosted_search = any(kind.startswith("tool_search") for kind in self.left_out)
        if not has_hosted_search and not all(tool.defer_loading for tool in self._own.values()):
            self._unseen = {name: tool for name, tool in self._own.items() if tool.defer_loading}

    def define(self, tool: AnthropicTool) -> None:
        """In mid-conversation. It takes the place of any tool of that name."""
        if self._add(tool):
            self._unseen[tool.name] = tool

    def introduce(self, name: str) -> str:
        """The text that stands for a reference to it."""
        if (tool := self._unseen.pop(name, None)) is None:
            return f"You can call the tool {name}."
        self._seen.add(name)
        return f"You can now call this tool:\n{json.dumps(_function(tool)['function'], ensure_ascii=False)}"

    def functions(self, chosen_name: str) -> list[Json]:
        """Once the conversation has been read. The tool that the request chooses is never hidden."""
        self._unseen.pop(chosen_name, None)
        return [
            _function(tool) | ({"is_described_elsewhere": True} if tool.name in self._seen else {})
            for tool in self._own.values()
            if tool.name not in self._unseen
        ]

    def _add(self, tool: AnthropicTool) -> bool:
        if tool.type is None or tool.type == "custom":
            self._own[tool.name] = tool
            return True
        self.left_out.append(tool.type)
        return False


def _function(tool: AnthropicTool) -> Json:
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
