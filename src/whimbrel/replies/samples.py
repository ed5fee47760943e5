"""Ask a chat template how its model writes, by giving it answers whose parts are known."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from whimbrel.replies.phrases import common_end, common_start

# In digits where they can be, which a template that changes the case leaves as they are.
QUESTION, CONTENT, REASONING, INSTRUCTION = "Q52081", "C79346", "R16473", "S30958"


class Template(Protocol):
    source: str

    def try_render(
        self, messages: list[Any], tools: list[Any] | None, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str | None:
        """None if it refuses."""


class Samples:
    """What a template makes of one question and its answers. Texts start behind the question."""

    def __init__(
        self, template: Template, eos_texts: Collection[str], tools: list[Any] | None = None, **variables: Any
    ) -> None:
        self._template = template
        self._eos_texts = eos_texts
        self._tools = tools
        self._variables = variables
        self.whole_prompt = template.try_render([{"role": "user", "content": QUESTION}], tools, True, variables) or ""
        self.prompt = self.whole_prompt.rpartition(QUESTION)[2]
        self.turn_end = self.turn(content=CONTENT).partition(CONTENT)[2]

    def turn(self, **answer: Any) -> str:
        """Empty if the template refuses it."""
        messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "", **answer}]
        text = self._template.try_render(messages, self._tools, False, self._variables) or ""
        return text.rpartition(QUESTION)[2]

    def after_prompt(self, turn: str) -> str:
        """What the model would have had to write."""
        if turn.startswith(self.prompt):
            return turn.removeprefix(self.prompt)
        return turn.removeprefix(common_start(turn, self.prompt))

    def has_eos(self, text: str) -> bool:
        return any(eos in text for eos in self._eos_texts)

    def before_eos(self, ending: str) -> str:
        """Of the end of a turn, what the model writes before it stops."""
        if places := [ending.index(eos) for eos in self._eos_texts if eos in ending]:
            return ending[: min(places)]
        return ending.removesuffix(common_end(ending, self.turn_end))

    def shows_instructions(self) -> bool:
        return self._shows_in_system_message(content=INSTRUCTION)

    def shows_tools_of_system_message(self) -> bool:
        """Phi-4-mini's takes them there, as text."""
        return self._shows_in_system_message(content="", tools=INSTRUCTION)

    def _shows_in_system_message(self, **keys: str) -> bool:
        messages = [{"role": "system", **keys}, {"role": "user", "content": QUESTION}]
        return INSTRUCTION in (self._template.try_render(messages, None, True, self._variables) or "")
