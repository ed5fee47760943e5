"""Learn how a model writes tool calls: have its template render known ones, and see what stands around their parts."""

import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from whimbrel.core.json_schema import TYPES, type_of
from whimbrel.replies.grammar.lark import ID, NAME, NUMBER
from whimbrel.replies.phrases import common_start, is_tag, words_of
from whimbrel.replies.reasoning import Envelope, Thinking, after_thinking
from whimbrel.replies.samples import Samples, Template
from whimbrel.replies.text_cursor import TextCursor
from whimbrel.replies.tools.base import CallStyle, CallSyntax, ToolFormat
from whimbrel.replies.tools.harmony import HarmonyToolFormat
from whimbrel.replies.tools.json_call import JsonCall
from whimbrel.replies.tools.named_call import NamedCall, PythonCall
from whimbrel.replies.tools.prompted import PromptedToolFormat, TemplateLacks
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.tools.tagged_call import CDATA, TaggedCall
from whimbrel.replies.vocabulary import Vocabulary

_TOOL, _KEY, _VALUE, _OTHER_KEY, _OTHER_VALUE = "tool_t4071", "key_a5183", "value_a6294", "key_b7305", "value_b8416"
_ARGUMENTS = {_KEY: _VALUE, _OTHER_KEY: _OTHER_VALUE}  # in order, since some templates sort them
_IDS = ("call9527a", "call9527b")  # Mistral's templates want nine letters and digits
_VALUES = [74, 1.5, True, None, [38], {"k": 38}]
_TRIAL = {"a": "10310", "b": 7, "c": ["x y", 2], "d": True}

_logger = logging.getLogger("whimbrel")


class _UnknownFormError(Exception):
    pass


def learn_tool_format(
    template: Template,
    eos_texts: Collection[str],
    thinking: Thinking | None,
    envelope: Envelope | None,
    vocabulary: Vocabulary,
) -> ToolFormat:
    samples = Samples(template, eos_texts, [_listed(_ARGUMENTS | _TRIAL)])
    lists_tools = _TOOL in samples.whole_prompt
    learner = _Learner(samples, thinking, envelope)
    if NAME in learner.answer(_ARGUMENTS):
        try:
            syntax = learner.syntax()
            if HarmonyToolFormat.is_shown_by(syntax):
                return HarmonyToolFormat(syntax, vocabulary)
            learned = ToolFormat(syntax, vocabulary)
            learner.check(learned)
        except _UnknownFormError:
            _logger.warning("The chat template's form of tool calls cannot be read, so the model is asked for JSON.")
            lists_tools = False
        else:
            if lists_tools:
                return learned
            lacks = TemplateLacks(calls=False, results=False, system_message=not samples.shows_instructions())
            return PromptedToolFormat(syntax, vocabulary, lacks, learner.example())
    if lists_tools and (known := PromptedToolFormat.by_tokens(vocabulary)):
        return known
    if samples.shows_tools_of_system_message() and (
        known := PromptedToolFormat.by_tokens(vocabulary, tools_variable=True)
    ):
        return known
    # A template that shows no calls may still ask for them in the form that we would.
    asks_for_json = lists_tools and "<tool_call>" in samples.whole_prompt
    lacks = TemplateLacks(tools=not asks_for_json, system_message=not samples.shows_instructions())
    return PromptedToolFormat.in_json(vocabulary, lacks)


def _listed(arguments: dict[str, Any]) -> dict[str, Any]:
    properties = {key: {"type": type_of(value), "description": "A value."} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": _TOOL, "description": "A tool.", "parameters": parameters}}


class _Learner:
    def __init__(self, samples: Samples, thinking: Thinking | None, envelope: Envelope | None) -> None:
        self._samples = samples
        self._thinking = thinking
        self._empty_content = envelope.opener.text + envelope.closer.text if envelope else ""

    def written(self, *calls: dict[str, Any]) -> str:
        """As the model would write calls with these arguments, to the end of its turn."""
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": _TOOL, "arguments": arguments}}
            for call_id, arguments in zip(_IDS, calls, strict=False)
        ]
        answer = self._samples.after_prompt(self._samples.turn(tool_calls=tool_calls))
        before, name, rest = answer.partition(_TOOL)
        return after_thinking(before, self._thinking).removeprefix(self._empty_content) + name + rest

    def answer(self, *calls: dict[str, Any]) -> str:
        """The same with wildcards."""
        text = self.written(*calls).replace(_TOOL, NAME)
        return re.sub("|".join(_IDS), ID, text)

    def example(self) -> str:
        text = self._samples.before_eos(self.written({_KEY: _VALUE})).strip()
        return text.replace(_TOOL, "tool_name").replace(_KEY, "argument_name").replace(_VALUE, "its value")

    def syntax(self) -> CallSyntax:
        one = _numbered(self.answer(_ARGUMENTS))
        start, end, style = self._bracketed(one) or self._tagged_span(one)
        opening, closing = one[:start], self._samples.before_eos(one[end:])
        if self._samples.has_eos(opening):
            raise _UnknownFormError
        between = self._between(one[start:end])
        if between is None:
            between = closing + opening if is_tag("".join(words_of(opening)[:1])) else "; "
        style = style or self._tagged(one[start:end], (closing, between))
        return CallSyntax(opening, style, between, closing)

    def check(self, tool_format: ToolFormat) -> None:
        """A call that was not learned from must be read back as it was given."""
        tools, cursor, heard = Tools.read([_listed(_TRIAL)], "auto"), TextCursor(), _Heard()
        assert tools
        cursor.append(self._samples.before_eos(self.written(_TRIAL)))
        cursor.is_whole = True
        next(tool_format.read(cursor, heard, tools), None)
        with suppress(ValueError):
            if (heard.names, json.loads(heard.text)) == ([_TOOL], _TRIAL):
                return
        raise _UnknownFormError

    def _between(self, call: str) -> str | None:
        """None if the template cannot show two calls in one turn."""
        parts = _numbered(self.answer(_ARGUMENTS, _ARGUMENTS)).split(call)
        return parts[1] if len(parts) == 3 and not self._samples.has_eos(parts[1]) else None

    def _bracketed(self, one: str) -> tuple[int, int, CallStyle] | None:
        """Where the call is, if its arguments stand in one pair of brackets."""
        name_at = one.index(NAME)
        pairs = [rf"""["']?{key}["']?\s*[:=]\s*(\S*?){value}(\S*?)""" for key, value in _ARGUMENTS.items()]
        found = re.search(rf"([{{(])\s*{pairs[0]}\s*,\s*{pairs[1]}\s*[}})]", one)
        if found is None:
            return None
        if found[1] == "(":
            return name_at, found.end(), PythonCall()
        if whole := _object_around(one, name_at, found.start()):
            start, end, keys = whole
            if name_at > found.start():  # a grammar needs the name first
                return start, end, JsonCall(f'{{"{keys[0]}": "{NAME}", "{keys[1]}": ', "}", keys)
            return start, end, JsonCall(one[start : found.start()], one[found.end() : end], keys)
        if name_at > found.start():
            raise _UnknownFormError
        quote = found[2] if len(found[2]) > 1 else ""
        return name_at, found.end(), NamedCall(one[name_at + 1 : found.start()], quote)

    def _tagged_span(self, one: str) -> tuple[int, int, None]:
        found = re.search(f"{NAME}.*{_KEY}.+{_VALUE}(.+){_OTHER_KEY}.+{_OTHER_VALUE}(.*)", one, re.DOTALL)
        after_value = common_start(found[1], found[2]).rstrip() if found else ""
        if not found or not after_value:
            raise _UnknownFormError
        return found.start(), found.start(2) + len(after_value), None

    def _tagged(self, call: str, followers: tuple[str, ...]) -> TaggedCall:
        texts = re.split(f"{_KEY}|{_VALUE}|{_OTHER_KEY}|{_OTHER_VALUE}", call[1:])
        if len(texts) != 5:
            raise _UnknownFormError
        head, after_key, between, _, after_value = texts
        before_key = between.removeprefix(after_value)
        if not (before_key.strip() and after_key.strip() and head.endswith(before_key.lstrip())):
            raise _UnknownFormError
        after_name = head.removesuffix(before_key.lstrip())
        gaps = (after_name[len(after_name.rstrip()) :], before_key.removesuffix(before_key.lstrip()))
        by_type = dict.fromkeys(sorted(TYPES), after_key)
        if self._after_key(_VALUES[0]) != after_key:  # it names the value's type
            by_type |= {type_of(value): self._after_key(value) or after_key for value in _VALUES}
        return TaggedCall(
            after_name=after_name.rstrip(),
            before_key=before_key.lstrip(),
            after_key=by_type,
            after_value=after_value,
            gaps=tuple(dict.fromkeys(gaps)),
            followers=followers,
            has_cdata=CDATA in self.answer({_KEY: "<&\n"}),
        )

    def _after_key(self, value: Any) -> str | None:
        spellings = "|".join(re.escape(spell(value)) for spell in (json.dumps, str))
        found = re.search(rf'{_KEY}(.*?)(?<!")(?:{spellings})(?!")', self.answer({_KEY: value}), re.DOTALL)
        return found[1] if found else None


def _numbered(text: str) -> str:
    """Some templates count the calls."""
    return re.sub(r"\b\d+\b(?![^<>\s\"]*>)", NUMBER, text)


def _object_around(text: str, name_at: int, arguments_at: int) -> tuple[int, int, tuple[str, str]] | None:
    """Where the JSON object is that has both as values, and their keys."""
    for start in reversed([found.start() for found in re.finditer("{", text[: min(name_at, arguments_at)])]):
        with suppress(ValueError, KeyError):
            whole, end = json.JSONDecoder().raw_decode(text, start)
            keys = {json.dumps(value): key for key, value in whole.items()}
            return start, end, (keys[json.dumps(NAME)], keys[json.dumps(_ARGUMENTS)])
    return None


class _Heard:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.text = ""

    def call(self, name: str) -> None:
        self.names.append(name)

    def arguments(self, text: str) -> None:
        self.text += text

    content = reasoning = arguments  # any would spoil the JSON
