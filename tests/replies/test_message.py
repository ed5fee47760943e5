"""Thinking and tool calls, in each family's way of writing them."""

import json
import random
from functools import cache, cached_property
from itertools import cycle

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from whimbrel.core.request import NewTokens
from whimbrel.core.sampling import SamplingParams
from whimbrel.replies.chat_format import ChatFormat
from whimbrel.replies.choice import Choice, join
from whimbrel.replies.grammar.check import verdict
from whimbrel.replies.message import MessageReader, join_calls
from whimbrel.replies.text_cursor import TextCursor
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

EOS = 2
# (what gives its template away, its added tokens, whether those are special)
FAMILIES = {
    "qwen": ("<tool_call> </think>", ["<think>", "</think>", "<tool_call>", "</tool_call>"], False),
    "gemma": ("<|tool_call> <channel|>", ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], True),
    "llama": ('ipython "parameters"', ["<|python_tag|>"], True),
    "plain": ("</think>", [], False),  # its markers are text, and its template has no place for tools
}
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"enum": ["C", "F"]}},
        "required": ["city"],
    },
    "weather_later": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}},
    "now": {},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
GEMMA_OSLO = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
TRICKY = '}"</tool_call>\n🦤'

# (family, what the model wrote, reasoning, content, calls)
SAMPLES = [
    ("qwen", "Just  text. \n", "", "Just  text. \n", []),
    ("qwen", "<think>\nHm.\n\nSo.\n</think>\n\nHello", "Hm.\n\nSo.", "Hello", []),
    ("qwen", " Write <think> and </think>.", "", " Write <think> and </think>.", []),
    ("qwen", f"<think>{HERMES_OSLO}</think>No", HERMES_OSLO, "No", []),
    ("qwen", f"<think>Hm</think>Let me see.\n{HERMES_OSLO}\n{HERMES_OSLO}", "Hm", "Let me see.", [OSLO, OSLO]),
    ("qwen", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}</tool_call>', "", "", [OSLO]),
    ("qwen", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}', "", "", [OSLO]),
    ("qwen", f'<tool_call>{{"name": "now"}}{HERMES_OSLO} Done', "", "Done", [NOW, OSLO]),
    ("qwen", f'<tool_call>{{"oops {HERMES_OSLO}', "", '<tool_call>{"oops', [OSLO]),
    ("qwen", '<tool_call>{"name": "\\ud83d"}', "", '<tool_call>{"name": "\\ud83d"}', []),
    ("qwen", "Use <tool_call> tags.", "", "Use <tool_call> tags.", []),
    ("plain", f'<tool_call>{json.dumps({"name": "f", "arguments": {"a": TRICKY}})}', "", "", [("f", {"a": TRICKY})]),
    ("plain", "1 <tool 2 <", "", "1 <tool 2 <", []),
    ("llama", '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}', "", "", [OSLO]),
    ("llama", '{"type": "function", "name": "now", "parameters": {}}; {"name": "now"}', "", "", [NOW, NOW]),
    ("llama", ' {"name": "Ada", "age": 36}', "", ' {"name": "Ada", "age": 36}', []),
    ("gemma", "<|channel>thought\nHm.\n<channel|>Hello", "Hm.", "Hello", []),
    ("gemma", GEMMA_OSLO + "<|tool_call>call:now{}<tool_call|>", "", "", [OSLO, NOW]),
    (
        "gemma",
        f'<|tool_call>call:f{{a:[1,-2.5e3,true,None],b c:{{7:<|"|>{TRICKY} <|"|>}}}}<tool_call|>',
        "",
        "",
        [("f", {"a": [1, -2500, True, None], "b c": {"7": f"{TRICKY} "}})],
    ),
]  # fmt: skip


class Family:
    def __init__(self, folder, name):
        template, markers, are_special = FAMILIES[name]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_tokens([AddedToken(text, special=are_special, normalized=False) for text in markers])
        self.vocabulary = Vocabulary(self.tokenizer)
        self.chat_format = ChatFormat.of(template, self.vocabulary)

    def form(self, choice="auto", prompt="", has_shape=False, is_parallel=True, tools=TOOLS):
        return self.chat_format.form(prompt, Tools.read(tools, choice, is_parallel), has_shape)

    def read(self, token_ids, form, group=1):
        answer, pieces = Choice(0, self.vocabulary, SamplingParams(), [EOS], form), []
        for start in range(0, len(token_ids), group):
            finish = None if start + group < len(token_ids) else "stop" if token_ids[-1] == EOS else "length"
            pieces.append(answer.read(NewTokens("r", start, token_ids[start : start + group], None, finish)))
            if pieces[-1].finish_reason:
                break
        return join(pieces)

    def hear(self, text, form):
        return self.read([*self.tokenizer.encode(text).ids, EOS], form)

    @cached_property
    def for_grammars(self):
        return LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    def babble(self, form, schema=None, num_answers=25):
        """Answers of a model that picks at random among the allowed tokens, with a liking for markers and EOS."""
        shape = schema and {"json": json.dumps(schema), "regex": None, "choice": None, "grammar": None}
        start = LLMatcher(self.for_grammars, LLMatcher.grammar_from_lark(verdict(form.grammar(), shape)["grammar"]))
        chance = random.Random(0)
        for _ in range(num_answers):
            matcher, token_ids = start.deep_copy(), []
            while token_ids[-1:] != [EOS]:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                liked = allowed[(allowed == EOS) | (allowed >= 49152)]
                token_ids.append(int(chance.choice(liked if len(liked) and chance.random() < 0.4 else allowed)))
                assert matcher.consume_token(token_ids[-1]), matcher.get_error()
            yield self.read(token_ids, form)


@pytest.fixture(scope="module")
def families(smollm2):
    return cache(lambda name: Family(smollm2, name))


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.calls]


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "calls"), SAMPLES)
def test_an_answer_is_split_into_its_parts(families, name, text, reasoning, content, calls):
    answer = families(name).hear(text, families(name).form())
    assert (answer.reasoning, answer.text, calls_of(answer)) == (reasoning, content, calls)
    assert answer.ends_in_calls == bool(calls)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("name", "text"), [sample[:2] for sample in SAMPLES])
def test_an_answer_cut_anywhere_reads_the_same_streamed_and_whole(families, name, text, choice):
    family, form = families(name), families(name).form(choice)
    token_ids = family.tokenizer.encode(text).ids
    finished = family.hear(text, form)
    for count in range(1, len(token_ids) + 1):
        cut = family.read(token_ids[:count], form)
        assert cut == family.read(token_ids[:count], form, group=count)
        assert (cut.finish_reason, cut.ends_in_calls) == ("length", False)
        assert [call.name for call in cut.calls] == [call.name for call in finished.calls[: len(cut.calls)]]


def read_in_parts(form, text, sizes=None):
    """The reasoning, the content and the calls of a text that comes whole, or in parts of these sizes in turn."""
    reader, taken, start = MessageReader(form), [], 0
    for size in cycle(sizes or [len(text) + 1]):
        reader.push(text[start : start + size], is_last=start + size > len(text))
        taken.append(reader.take())
        if (start := start + size) > len(text):
            break
    reasonings, contents, calls = zip(*taken, strict=True)
    return "".join(reasonings), "".join(contents), join_calls(call for some in calls for call in some)


def as_gemma_writes(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma_writes(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma_writes, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written(name, reasoning, content, calls, style):
    """An answer as the family's model would write it; `style` is how it lays out JSON."""
    if name == "gemma":
        texts = [f"<|tool_call>call:{tool}{as_gemma_writes(arguments)}<tool_call|>" for tool, arguments in calls]
        return f"<|channel>thought\n{reasoning}\n<channel|>{content}{''.join(texts)}"
    key = "parameters" if name == "llama" else "arguments"
    texts = [json.dumps({"name": tool, key: arguments}, **style) for tool, arguments in calls]
    if name == "llama":
        return "; ".join(texts) or content
    texts = [f"\n<tool_call>\n{text}\n</tool_call>" for text in texts]
    return f"<think>\n{reasoning}\n</think>\n\n{content}{''.join(texts)}"


def made_of(pieces, max_size):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)


seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=4)
MARKS = [*'{}[]",:\\<; \n', "é", "🦤", "a", "</tool", "<|"]
MARKERS = sorted({marker for _, markers, _ in FAMILIES.values() for marker in markers})
PROSE = made_of(MARKS, 6).map(lambda text: f"A{text}.")
STRINGS = made_of([*MARKS, *(marker for marker in MARKERS if '"' not in marker)], 5)
KEYS = st.sampled_from(["a", "name", "arguments", "7", "true"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.dictionaries(KEYS, VALUES, max_size=3)), max_size=3)
STYLES = st.sampled_from([{}, {"ensure_ascii": False}, {"indent": 1}, {"separators": ",:"}, {"sort_keys": True}])


@seeded
@given(PROSE, PROSE, CALLS, STYLES, SIZES)
def test_what_a_model_writes_is_read_back_in_any_parts(families, reasoning, content, calls, style, sizes):
    for name in FAMILIES:
        got = read_in_parts(families(name).form(), written(name, reasoning, content, calls, style), sizes)
        assert got[:2] == (("", "" if calls else content) if name == "llama" else (reasoning, content))
        assert [(call.name, json.loads(call.arguments)) for call in got[2]] == calls


@settings(seeded, max_examples=200)
@given(st.data(), SIZES, st.sampled_from(["auto", "required"]), st.booleans(), st.booleans())
def test_a_damaged_answer_reads_the_same_in_any_parts(families, data, sizes, choice, has_shape, is_parallel):
    name, text = data.draw(st.sampled_from([sample[:2] for sample in SAMPLES]))
    edits = st.tuples(st.integers(0, len(text)), st.integers(0, 9), made_of([*MARKS, *MARKERS, '"name"'], 3))
    for at, num_lost, added in data.draw(st.lists(edits, min_size=1, max_size=4)):
        text = text[:at] + added + text[at + num_lost :]
    form = families(name).form(choice, has_shape=has_shape, is_parallel=is_parallel)
    assert read_in_parts(form, text, sizes) == read_in_parts(form, text, [1]) == read_in_parts(form, text)


def test_false_starts_of_calls_are_content_and_are_not_read_again_and_again(families, monkeypatch):
    looks, peek, text = [], TextCursor.peek, '<tool_call>{"a":[\\"' * 200
    monkeypatch.setattr(TextCursor, "peek", lambda cursor: looks.append(1) or peek(cursor))
    assert read_in_parts(families("qwen").form(), text) == ("", text, ())
    assert len(looks) < 3 * len(text)


def test_a_prompt_can_open_or_close_the_thinking(families):
    qwen = families("qwen")
    opened = qwen.hear("Hm.\n</think>\n\nHello", qwen.form(prompt="assistant\n<think>\n"))
    closed = qwen.hear("<think> is a tag", qwen.form(prompt="assistant\n<think>\n\n</think>\n\n"))
    assert (opened.reasoning, opened.text) == ("Hm.", "Hello")
    assert (closed.reasoning, closed.text) == ("", "<think> is a tag")


def test_tool_choice_none_leaves_a_call_as_text(families):
    assert families("qwen").hear(HERMES_OSLO, families("qwen").form("none")).text == HERMES_OSLO


def test_without_parallel_calls_an_answer_ends_with_its_first(families):
    answer = families("qwen").hear(HERMES_OSLO * 2, families("qwen").form(is_parallel=False))
    assert (calls_of(answer), answer.ends_in_calls) == ([OSLO], True)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_model_does_a_required_call_fits_its_schema(families, name):
    family = families(name)
    answers = list(family.babble(family.form("required", prompt="</think>" if name == "plain" else "")))
    assert all(answer.ends_in_calls and not answer.text for answer in answers)
    assert max(len(answer.calls) for answer in answers) > 1
    for tool, arguments in [call for answer in answers for call in calls_of(answer)]:
        jsonschema.validate(arguments, SCHEMAS[tool] | {"additionalProperties": False})


@pytest.mark.parametrize("name", FAMILIES)
def test_a_named_tool_is_called_once(families, name):
    family = families(name)
    form = family.form({"type": "function", "function": {"name": "now"}}, prompt="</think>" if name == "plain" else "")
    assert all(calls_of(answer) == [NOW] for answer in family.babble(form, num_answers=5))


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_schema_applies_after_the_thinking_and_leaves_room_for_calls(families, name):
    schema = SCHEMAS["weather"] | {"additionalProperties": False}
    answers = list(families(name).babble(families(name).form(has_shape=True), schema))
    assert any(answer.reasoning and answer.text for answer in answers)
    assert any(answer.calls for answer in answers)
    for answer in answers:
        assert bool(answer.calls) != bool(answer.text)
        jsonschema.validate(json.loads(answer.text or '{"city": ""}'), schema)


@pytest.mark.parametrize("name", ["qwen", "gemma"])
def test_a_strict_tool_fits_its_schema_when_calling_it_is_a_choice(families, name):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    answers = list(families(name).babble(families(name).form(tools=tools)))
    assert {bool(answer.calls) for answer in answers} == {True, False}
    for _, arguments in [call for answer in answers for call in calls_of(answer)]:
        jsonschema.validate(arguments, SCHEMAS["weather"])


def test_llama_s_template_gets_one_call_a_message(families):
    message = {"role": "assistant", "content": "Said once", "tool_calls": ["first", "second"]}
    messages, _ = families("llama").chat_format.tool_format.for_template([message], None)
    assert messages == [message | {"tool_calls": ["first"]}, {"role": "assistant", "tool_calls": ["second"]}]


def test_for_a_template_without_tools_a_run_of_results_is_one_user_message(families):
    image = {"type": "image_url"}
    results = [{"role": "tool", "content": content} for content in ("1", ["2", image], None)]
    messages, _ = families("plain").chat_format.tool_format.for_template([*results, "junk", results[0]], None)
    first = "<tool_response>\n1\n</tool_response>"
    content = [f"{first}\n<tool_response>\n2", image, "</tool_response>\n<tool_response>\n</tool_response>"]
    assert messages == [{"role": "user", "content": content}, "junk", {"role": "user", "content": [first]}]
