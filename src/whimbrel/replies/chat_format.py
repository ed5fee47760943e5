"""How a model writes thinking and tool calls, and what that means for one request."""

from dataclasses import dataclass, replace

from whimbrel.replies.grammar.lark import json_of
from whimbrel.replies.reasoning import Thinking
from whimbrel.replies.tools.base import ToolFormat
from whimbrel.replies.tools.gemma4 import Gemma4ToolFormat
from whimbrel.replies.tools.hermes import HermesToolFormat
from whimbrel.replies.tools.llama import LlamaToolFormat
from whimbrel.replies.tools.prompted import PromptedToolFormat
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

_TOOL_FORMATS = (
    Gemma4ToolFormat,
    HermesToolFormat,
    LlamaToolFormat,
    PromptedToolFormat,
)  # the first that the template shows is the model's


@dataclass(frozen=True)
class ChatFormat:
    thinking: Thinking | None
    tool_format: ToolFormat

    @classmethod
    def of(cls, template: str, vocabulary: Vocabulary) -> "ChatFormat":
        tool_format = next(each for each in _TOOL_FORMATS if each.is_in(template))
        return cls(Thinking.of(template, vocabulary), tool_format(vocabulary))

    def form(self, prompt: str, tools: Tools | None, has_shape: bool, may_think: bool = True) -> "OutputFormat":
        thinking = self.thinking and self.thinking.after(prompt)
        form = OutputFormat(thinking, self.tool_format, tools if tools and tools.schemas else None, has_shape)
        # A model may think though it was told not to. A grammar can prevent that, unless the prompt has begun it.
        is_prevented = form.is_held and not may_think and not (thinking and thinking.is_open)
        return replace(form, thinking=None) if is_prevented else form


@dataclass(frozen=True)
class OutputFormat:
    """The parts that the answer to one chat can have. Its grammar and its reader both follow from this."""

    thinking: Thinking | None
    tool_format: ToolFormat
    tools: Tools | None  # None if none may be called
    has_shape: bool  # its content is held to one

    @property
    def must_call(self) -> bool:
        return bool(self.tools and self.tools.is_required)

    @property
    def is_held(self) -> bool:
        return self.has_shape or self.must_call or bool(self.tools and self.tools.is_strict)

    @property
    def marker_ids(self) -> frozenset[int]:
        """The reader needs these as text, even where they are special tokens."""
        markers = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        markers += self.tool_format.markers if self.tools else []
        return frozenset(marker.token_id for marker in markers if marker.token_id is not None)

    def grammar(self) -> str:
        """Lark for the whole answer. It leaves `shaped` undefined, which stands for content of the wanted shape."""
        answer = "shaped" if not self.tools else "calls" if self.must_call else "shaped | calls"
        answer = answer if self.has_shape or self.must_call else "free"
        rules = [f"start: thinking ({answer})", self.thinking.rules()] if self.thinking else [f"start: {answer}"]
        if self.tools:
            calls = []
            for place, (name, schema) in enumerate(self.tools.schemas.items()):
                calls.append(self.tool_format.call_rule(name, f"arguments_{place}"))
                rules.append(f"arguments_{place}: {json_of(schema)}")
            rules += [f"call: {' | '.join(calls)}", self.tool_format.rules(self.tools.is_parallel)]
        return "\n".join(rules)
