"""How a model writes thinking, content and tool calls, and what that means for one request."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from whimbrel.replies.grammar.frame import Frame
from whimbrel.replies.reasoning import Envelope, Thinking
from whimbrel.replies.samples import Samples, Template
from whimbrel.replies.tools.base import ToolFormat
from whimbrel.replies.tools.harmony import HarmonyToolFormat
from whimbrel.replies.tools.learn import learn_tool_format
from whimbrel.replies.tools.prompted import PromptedToolFormat
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatFormat:
    thinking: Thinking | None
    tool_format: ToolFormat
    envelope: Envelope | None = None
    eos_texts: tuple[str, ...] = ()

    @classmethod
    def learn(cls, template: Template | None, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> "ChatFormat":
        """From about a dozen short conversations that the template renders."""
        if template is None:
            return cls(None, PromptedToolFormat.in_json(vocabulary))
        eos_texts = tuple(filter(None, (vocabulary.spell(each).decode(errors="replace") for each in eos_token_ids)))
        samples = Samples(template, eos_texts, enable_thinking=True)
        thinking = Thinking.learn(template.source, samples, vocabulary)
        envelope = Envelope.learn(samples, thinking, vocabulary)
        tool_format = learn_tool_format(template, eos_texts, thinking, envelope, vocabulary)
        return cls(thinking, tool_format, envelope, eos_texts)

    def form(self, prompt: str, tools: Tools | None, has_shape: bool, may_think: bool = True) -> "OutputFormat":
        is_begun = self._ends_in_content(prompt)
        thinking = self.thinking.after(prompt) if self.thinking and not is_begun else None
        tools = tools if tools and tools.schemas else None
        form = OutputFormat(thinking, self.tool_format, tools, has_shape, self.envelope, is_begun)
        # A model may think though it was told not to. A grammar can prevent that, unless the prompt has begun it.
        is_prevented = form.is_held and not may_think and not (thinking and thinking.is_open)
        return replace(form, thinking=None) if is_prevented else form

    def _ends_in_content(self, prompt: str) -> bool:
        """Whether it has opened the envelope, as for a final message that is to be continued."""
        if self.envelope is None:
            return False
        _, is_opened, content = prompt.rpartition(self.envelope.opener.text)
        ends = (*self.envelope.ends, self.envelope.after_question, *self.eos_texts)
        return bool(is_opened) and not any(end in content for end in ends)


@dataclass(frozen=True)
class OutputFormat:
    """The parts that the answer to one chat can have. Its grammar and its reader both follow from this."""

    thinking: Thinking | None
    tool_format: ToolFormat
    tools: Tools | None  # None if none may be called
    has_shape: bool  # its content is held to one
    envelope: Envelope | None = None
    is_begun: bool = False  # the prompt has opened the envelope

    @property
    def has_parts(self) -> bool:
        return bool(self.thinking or self.tools or self.envelope)

    @property
    def must_call(self) -> bool:
        return bool(self.tools and self.tools.is_required)

    @property
    def is_held(self) -> bool:
        return self.has_shape or self.must_call or bool(self.tools and self.tools.strict_names)

    @property
    def marker_ids(self) -> frozenset[int]:
        """The reader needs these as text, even where they are special tokens."""
        phrases = [self.thinking.opener, self.thinking.closer] if self.thinking else []
        phrases += [self.envelope.opener, self.envelope.closer] if self.envelope else []
        if self.tools or isinstance(self.tool_format, HarmonyToolFormat):
            phrases += self.tool_format.phrases
        return frozenset(token_id for phrase in phrases for token_id in phrase.token_ids)

    def grammar(self) -> Frame:
        answer = self._answer_rule()
        rules = [f"start: {answer}"]
        if self.thinking:
            rules = [f"start: thinking ({answer})", self.thinking.rules(before_calls=self.must_call)]
        if not self.tools:
            return Frame("\n".join(rules))
        calls = self.tool_format.grammar(self.tools, beside_json=self.has_shape and not self.must_call)
        return Frame("\n".join([*rules, calls.lark]), calls.arguments)

    def _answer_rule(self) -> str:
        if self.must_call:
            return "calls"
        if not self.has_shape and not self.envelope:
            return "free"
        content = "shaped" if self.has_shape else "ANY_PROSE"
        if self.envelope:
            opener = "" if self.is_begun else self.envelope.opener.symbols
            content = f"{opener} {content} {self.envelope.closer.symbols_after_value}"
        return f"{content} | calls" if self.tools else content
