"""Thinking and tool calls, in each family's way of writing them."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from whimbrel.core.request import NewTokens
from whimbrel.core.sampling import SamplingParams
from whimbrel.replies.answer import Answer, join
from whimbrel.replies.dialect import Dialect
from whimbrel.replies.grammar_check import verdict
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
        self.dialect = Dialect.of(template, self.vocabulary)

    def form(self, choice="auto", prompt="", has_shape=False, is_parallel=True, tools=TOOLS):
        return self.dialect.form(prompt, Tools.read(tools, choice, is_parallel), has_shape)

    def read(self, token_ids, form, group=1):
        answer, pieces = Answer(0, self.vocabulary, SamplingParams(), [EOS], form), []
        for start in range(0, len(token_ids), group):
            finish = None if start + group < len(token_ids) else "stop" if token_ids[-1] == EOS else "length"
            pieces.append(answer.read(NewTokens("r", start, token_ids[start : start + group], None, finish)))
            if pieces[-1].finish_reason:
                break
        return join(pieces)

    def hear(self, text, form):
        return self.read([*self.tokenizer.encode(text).ids, EOS], form)

    def babble(self, form, schema=None, num_answers=25):
        """Answers of a model that picks at random among the allowed tokens, with a liking for markers and EOS."""
        shape = schema and {"json": json.dumps(schema), "regex": None, "choice": None, "grammar": None}
        tokenizer = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)
        start = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(verdict(form.grammar(), shape)["grammar"]))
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


@pytest.mark.parametrize(("name", "text"), [sample[:2] for sample in SAMPLES])
def test_an_answer_cut_anywhere_reads_the_same_streamed_and_whole(families, name, text):
    family = families(name)
    token_ids = family.tokenizer.encode(text).ids
    finished = family.hear(text, family.form())
    for count in range(1, len(token_ids) + 1):
        cut = family.read(token_ids[:count], family.form())
        assert cut == family.read(token_ids[:count], family.form(), group=count)
        assert (cut.finish_reason, cut.ends_in_calls) == ("length", False)
        assert [call.name for call in cut.calls] == [call.name for call in finished.calls[: len(cut.calls)]]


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
    message = {"role": "assistant", "tool_calls": ["first", "second"]}
    messages, _ = families("llama").dialect.tool_format.for_template([message], None)
    assert [each["tool_calls"] for each in messages] == [["first"], ["second"]]
