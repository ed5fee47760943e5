"""How models set their thinking apart from their answer."""

from dataclasses import dataclass

from whimbrel.replies.grammar.lark import Marker, literal
from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.vocabulary import Vocabulary

# (opener, label after it, closer, gap before the answer)
_STYLES = (
    ("<think>", "", "</think>", "\n\n"),  # Qwen3, DeepSeek-R1 and their kin
    ("<|channel>", "thought", "<channel|>", ""),  # Gemma 4
)


@dataclass(frozen=True)
class Thinking:
    opener: Marker
    label: str
    closer: Marker
    gap: str
    is_open: bool = False  # the prompt has written the opener

    @classmethod
    def of(cls, template: str, vocabulary: Vocabulary) -> "Thinking | None":
        for opener, label, closer, gap in _STYLES:
            if closer in template:
                return cls(vocabulary.marker(opener), label, vocabulary.marker(closer), gap)
        return None

    def after(self, prompt: str) -> "Thinking | None":
        """What is left of it for the answer to this prompt: a template may open the thinking, or close it."""
        ending = prompt[-100:].rstrip()
        if ending.endswith(self.closer.text):
            return None
        return Thinking(self.opener, self.label, self.closer, self.gap, ending.endswith(self.opener.text + self.label))

    def rules(self) -> str:
        """Define `thinking`."""
        rest = f"thought {literal(self.gap)}" if self.gap else "thought"
        whole = rest if self.is_open else f"({self.opener.symbol} {rest})?"
        return f"thinking: {whole}\n{self.closer.rule_up_to('thought')}"

    def read(self, cursor: TextCursor, write: Write, is_exact: bool) -> Reading[None]:
        """`is_exact` if a grammar wrote the text: then any more white space than the gap is part of the answer."""
        if not self.is_open:
            if not is_exact:
                yield from cursor.skip_space()
            if not (yield from cursor.take(self.opener.text)):
                cursor.place = 0
                return
            yield from cursor.take(self.label)
        yield from cursor.skip_space()
        yield from cursor.copy_until(self.closer.text, write)
        if not is_exact or not (yield from cursor.take(self.gap)):
            yield from cursor.skip_space()
