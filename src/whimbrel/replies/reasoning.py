"""How models set their thinking apart from their answer."""

from dataclasses import dataclass, replace

from whimbrel.replies.grammar.lark import Phrase, literal
from whimbrel.replies.phrases import common_start, is_tag, take_phrase, words_of
from whimbrel.replies.samples import CONTENT, REASONING, Samples
from whimbrel.replies.text_cursor import Reading, TextCursor, Write
from whimbrel.replies.vocabulary import Vocabulary

# For templates that leave thinking out of a history, and so cannot show it: (opener, label after it, closer, gap)
_STYLES = (
    ("<think>", "", "</think>", "\n\n"),  # Qwen3, DeepSeek-R1 and their kin
    ("<|channel>", "thought", "<channel|>", ""),  # Gemma 4
    ("[THINK]", "", "[/THINK]", ""),  # Mistral
    ("<|inner_prefix|>", "", "<|inner_suffix|>", ""),  # Apertus
    ("<|START_THINKING|>", "", "<|END_THINKING|>", ""),  # Cohere
)


@dataclass(frozen=True)
class Thinking:
    opener: Phrase
    label: str
    closer: Phrase
    gap: Phrase  # before the answer
    ends_any_turn: bool  # the closer does, since thinking is a message of its own
    is_gap_shown: bool = True  # by the template; otherwise it is a guess
    is_open: bool = False  # the prompt has written the opener

    @classmethod
    def learn(cls, source: str, samples: Samples, vocabulary: Vocabulary) -> "Thinking | None":
        """`samples` has thinking turned on."""
        style = next((style for style in _STYLES if style[2] in source), None)
        shown = _shown_style(samples)
        if style and shown and style[2] == shown[2]:
            style = (*style[:3], shown[3])
        elif shown and not (style and style[2] in shown[2]):
            style = shown
        if style is None:
            return None
        opener, label, closer, gap = style
        ends_any_turn = samples.prompt.strip() == closer
        phrase = vocabulary.phrase
        return cls(phrase(opener), label, phrase(closer), phrase(gap), ends_any_turn, is_gap_shown=bool(shown))

    def after(self, prompt: str) -> "Thinking | None":
        """What is left of it for the answer to this prompt: a template may open the thinking, or close it."""
        ending = prompt[-200:].rstrip()
        if ending.endswith(self.closer.text) and not self.ends_any_turn:
            return None
        return replace(self, is_open=ending.endswith(self.opener.text + self.label))

    def rules(self, before_calls: bool) -> str:
        """Define `thinking`. No content can follow `before_calls`, so a gap that is a guess need not be forced."""
        is_loose = before_calls and not self.is_gap_shown
        rest = "thought " + (" ".join(f"{literal(each)}?" for each in self.gap.text) if is_loose else self.gap.symbols)
        whole = rest if self.is_open else f"({self.opener.symbols} {rest})?"
        return f"thinking: {whole}\n{self.closer.rule_up_to('thought')}"

    def read(self, cursor: TextCursor, write: Write, is_exact: bool) -> Reading[None]:
        """`is_exact` if a grammar wrote the text: then any more white space than the gap is part of the answer."""
        if not self.is_open:
            if is_exact:
                is_opened = yield from cursor.take(self.opener.text)
            else:
                is_opened = yield from take_phrase(cursor, self.opener.text)
            if not is_opened:
                return
            yield from cursor.take(self.label)
        yield from cursor.skip_space()
        yield from cursor.copy_until(self.closer.text, write)
        if not is_exact or not (yield from cursor.take(self.gap.text)):
            yield from cursor.skip_space()


@dataclass(frozen=True)
class Envelope:
    """What a few models write around their content."""

    opener: Phrase
    closer: Phrase
    after_question: str  # ends a user's message, which may have the same opener

    @classmethod
    def learn(cls, samples: Samples, thinking: Thinking | None, vocabulary: Vocabulary) -> "Envelope | None":
        turn = samples.turn(content=CONTENT)
        if CONTENT not in turn or not samples.prompt.strip():
            return None
        # A template whose prompt is not how its answers start says nothing of what the model writes.
        unshared = samples.prompt.removeprefix(common_start(turn, samples.prompt))
        if not turn.startswith(samples.prompt) and not (thinking and thinking.opener.text in unshared):
            return None
        opener = after_thinking(samples.after_prompt(turn).partition(CONTENT)[0], thinking)
        if not opener.strip() or (thinking and thinking.opener.text in opener):
            return None
        closer = samples.before_eos(samples.turn_end).strip()
        return cls(vocabulary.phrase(opener), vocabulary.phrase(closer), words_of(samples.prompt)[0])

    @property
    def ends(self) -> tuple[str, ...]:
        return (self.closer.text,) if self.closer.text else ()


def after_thinking(text: str, thinking: Thinking | None) -> str:
    return text.rpartition(thinking.closer.text)[2] if thinking else text


def _shown_style(samples: Samples) -> tuple[str, str, str, str] | None:
    turn = samples.turn(content=CONTENT, reasoning_content=REASONING)
    before, _, rest = turn.partition(REASONING)
    between, has_content, _ = rest.partition(CONTENT)
    if not has_content:
        return None
    plain = samples.turn(content=CONTENT).partition(CONTENT)[0]
    opener = samples.after_prompt(before)
    if not opener.strip():  # the prompt writes it
        opener = samples.prompt.removeprefix(common_start(samples.prompt, plain)).strip()
        opener = opener or "".join(filter(is_tag, words_of(before)[-1:]))
    # What also comes before content that has no thinking is its envelope, unless that is all.
    closer = between.removesuffix(samples.after_prompt(plain))
    closer = closer if closer.strip() else between
    if not (opener.strip() and closer.strip()):
        return None
    opener = opener.rstrip() if opener.startswith(" ") else opener.strip()
    return opener, "", closer.strip(), closer[len(closer.rstrip()) :]
