"""Thinking and tool calls, in each family's way of writing them."""

import json
from itertools import cycle

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replies.families import FAMILIES, SCHEMAS, TOOLS, calls_of, families
from whimbrel.replies.message import MessageReader, join_calls
from whimbrel.replies.text_cursor import TextCursor

FIRST_FAMILIES = ("qwen", "gemma", "llama", "plain")
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
GEMMA_OSLO = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
ZIP, COLD = ("weather", {"city": "10310"}), ("weather", {"city": "Oslo", "unit": "C"})
LATER = "weather_later", {"days": 3}
CODER, CODER_END = "<tool_call>\n<function=weather>\n", "</function>\n</tool_call>"
NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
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
    ("plain", f"{HERMES_OSLO}\n<tool_response>\nMade up", "", "", [OSLO]),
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
    ("qwen", '<tool_call>{"name": "now"}}} I mean it</tool_call>', "", "}} I mean it", [NOW]),
    ("coder", f"Hm.\n\n{CODER}<parameter=city>\n10310\n</parameter>\n{CODER_END}", "", "Hm.", [ZIP]),
    ("coder", f"{CODER}<parameter=city>Oslo</parameter></function></tool_call>", "", "", [OSLO]),
    ("coder", f"{CODER}<parameter=city>\nOslo\n{CODER_END}", "", "", [OSLO]),
    ("coder", f"{CODER}<parameter=city>\nOslo\n<parameter=unit>\nC\n</parameter>\n{CODER_END}", "", "", [COLD]),
    ("coder", f"{CODER}<parameter=city>\nOslo\n</parameter>\nOops\n</tool_call>", "", "Oops", [OSLO]),
    ("coder", f"{CODER}Oslo\n{CODER_END}", "", f"{CODER}Oslo\n{CODER_END}", []),
    ("glm", "Use <tool_call> tags.", "", "Use <tool_call> tags.", []),
    ("glm", "<tool_call>weather_later<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>", "", "", [LATER]),
    ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo",}[TOOL_CALLS]now[ARGS]{}', "", "", [OSLO, NOW]),
    ("mistral", "[TOOL_CALLS]No, wait.", "", "[TOOL_CALLS]No, wait.", []),
    ("nemo", '[TOOL_CALLS] [{"name": "now", "arguments": {}}, oops]', "", ", oops]", [NOW]),
    ("python", "<|go|>[weather(city='Oslo', ), now()]<|gone|>Done", "", "Done", [OSLO, NOW]),
    ("python", """<|go|>[f(a=(1, None), b={'c': 'it\\'s'})]""", "", "", [("f", {"a": [1, None], "b": {"c": "it's"}})]),
    ("python", '<|go|>[weather("Oslo")]<|gone|>', "", '<|go|>[weather("Oslo")]<|gone|>', []),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Hello", "Hm.", "Hello", []),
    ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.now <|constrain|>json<|message|>{{}}", "Hm.", "", [NOW]),
    ("harmony", f"<|channel|>commentary<|message|>So.{NEXT} to=functions.now<|message|>{{}}", "", "So.", [NOW]),
    ("harmony", "<|channel|>analysis to=python<|message|>1 + 1", "", "to=python 1 + 1", []),
    ("harmony", "No header", "", "No header", []),
    ("wrapped", "<|muse|>Hm.<|mused|><|say|>Hello<|said|>", "Hm.", "Hello", []),
]  # fmt: skip


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "calls"), SAMPLES)
def test_an_answer_is_split_into_its_parts(name, text, reasoning, content, calls):
    answer = families(name).hear(text, families(name).form())
    assert (answer.reasoning, answer.text, calls_of(answer)) == (reasoning, content, calls)
    assert answer.ends_in_calls == bool(calls)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(("name", "text"), [sample[:2] for sample in SAMPLES])
def test_an_answer_cut_anywhere_reads_the_same_streamed_and_whole(name, text, choice):
    family, form = families(name), families(name).form(choice)
    token_ids = family.tokenizer.encode(text).ids
    finished = family.hear(text, form)
    for count in range(1 + (choice == "auto"), len(token_ids) + 1, 2):
        cut = family.read(token_ids[:count], form)
        assert cut == family.read(token_ids[:count], form, group=count)
        assert (cut.finish_reason, cut.ends_in_calls) == ("length", False) or "<tool_response>" in text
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
MARKERS = sorted({marker for name in FIRST_FAMILIES for marker in FAMILIES[name].tokens})
PROSE = made_of(MARKS, 6).map(lambda text: f"A{text}.")
STRINGS = made_of([*MARKS, *(marker for marker in MARKERS if '"' not in marker)], 5)
KEYS = st.sampled_from(["a", "name", "arguments", "7", "true"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4)
CALLS = st.lists(st.tuples(st.sampled_from(list(SCHEMAS)), st.dictionaries(KEYS, VALUES, max_size=3)), max_size=3)
STYLES = st.sampled_from([{}, {"ensure_ascii": False}, {"indent": 1}, {"separators": ",:"}, {"sort_keys": True}])


@seeded
@given(PROSE, PROSE, CALLS, STYLES, SIZES)
def test_what_a_model_writes_is_read_back_in_any_parts(reasoning, content, calls, style, sizes):
    for name in FIRST_FAMILIES:
        got = read_in_parts(families(name).form(), written(name, reasoning, content, calls, style), sizes)
        assert got[:2] == (("", "" if calls else content) if name == "llama" else (reasoning, content))
        assert [(call.name, json.loads(call.arguments)) for call in got[2]] == calls


@settings(seeded, max_examples=250)
@given(st.data(), SIZES, st.sampled_from(["auto", "required"]), st.booleans(), st.booleans())
def test_a_damaged_answer_reads_the_same_in_any_parts(data, sizes, choice, has_shape, is_parallel):
    name, text = data.draw(st.sampled_from([sample[:2] for sample in SAMPLES]))
    edits = st.tuples(st.integers(0, len(text)), st.integers(0, 9), made_of([*MARKS, *MARKERS, '"name"'], 3))
    for at, num_lost, added in data.draw(st.lists(edits, min_size=1, max_size=4)):
        text = text[:at] + added + text[at + num_lost :]
    form = families(name).form(choice, has_shape=has_shape, is_parallel=is_parallel)
    assert read_in_parts(form, text, sizes) == read_in_parts(form, text, [1]) == read_in_parts(form, text)


def test_false_starts_of_calls_are_content_and_are_not_read_again_and_again(monkeypatch):
    looks, peek, text = [], TextCursor.peek, '<tool_call>{"a":[\\"' * 200
    monkeypatch.setattr(TextCursor, "peek", lambda cursor: looks.append(1) or peek(cursor))
    assert read_in_parts(families("qwen").form(), text) == ("", text, ())
    assert len(looks) < 3 * len(text)


def test_a_prompt_can_open_or_close_the_thinking():
    qwen = families("qwen")
    opened = qwen.hear("Hm.\n</think>\n\nHello", qwen.form(prompt="assistant\n<think>\n"))
    closed = qwen.hear("<think> is a tag", qwen.form(prompt="assistant\n<think>\n\n</think>\n\n"))
    assert (opened.reasoning, opened.text) == ("Hm.", "Hello")
    assert (closed.reasoning, closed.text) == ("", "<think> is a tag")


def test_tool_choice_none_leaves_a_call_as_text():
    assert families("qwen").hear(HERMES_OSLO, families("qwen").form("none")).text == HERMES_OSLO


def test_without_parallel_calls_an_answer_ends_with_its_first():
    answer = families("qwen").hear(HERMES_OSLO * 2, families("qwen").form(is_parallel=False))
    assert (calls_of(answer), answer.ends_in_calls) == ([OSLO], True)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_model_does_a_required_call_fits_its_schema(name):
    family = families(name)
    answers = list(family.babble(family.form("required")))
    assert all(answer.ends_in_calls and not answer.text for answer in answers)
    assert (max(len(answer.calls) for answer in answers) > 1) == (name != "harmony")
    for tool, arguments in [call for answer in answers for call in calls_of(answer)]:
        jsonschema.validate(arguments, SCHEMAS[tool] | {"additionalProperties": False})


@pytest.mark.parametrize("name", FAMILIES)
def test_a_named_tool_is_called_once(name):
    family = families(name)
    form = family.form({"type": "function", "function": {"name": "now"}})
    assert all(calls_of(answer) == [NOW] for answer in family.babble(form, num_answers=5))


@pytest.mark.parametrize("name", ["qwen", "gemma", "glm", "harmony", "wrapped"])
def test_a_schema_applies_after_the_thinking_and_leaves_room_for_calls(name):
    schema = SCHEMAS["weather"] | {"additionalProperties": False}
    answers = list(families(name).babble(families(name).form(has_shape=True), schema, num_answers=60))
    assert any(answer.reasoning and answer.text for answer in answers)
    assert any(answer.calls for answer in answers)
    for answer in answers:
        assert bool(answer.calls) != bool(answer.text)
        jsonschema.validate(json.loads(answer.text or '{"city": ""}'), schema)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama"])  # whose prose is most likely
def test_a_strict_tool_fits_its_schema_when_calling_it_is_a_choice(name):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    answers = list(families(name).babble(families(name).form(tools=tools)))
    assert {bool(answer.calls) for answer in answers} == {True, False}
    for _, arguments in [call for answer in answers for call in calls_of(answer)]:
        jsonschema.validate(arguments, SCHEMAS["weather"])


def test_a_line_break_after_a_prompted_call_forces_no_other_call():
    plain = families("plain")
    assert all(plain.accepts(plain.form("required"), HERMES_OSLO + end) for end in ("\n", "\n\n<tool_response>"))


def test_a_bare_call_and_content_in_json_are_both_possible():
    llama = families("llama")
    form, schema = llama.form(has_shape=True), SCHEMAS["weather"]
    assert llama.accepts(form, '{"city": "Oslo"}', schema)
    assert llama.accepts(form, '{"name": "weather", "parameters": {"city": "Oslo"}}', schema)
    assert not llama.accepts(form, '{"name": "weather", "parameters": {}}', schema)


def test_for_a_template_without_tools_a_run_of_results_is_one_user_message():
    image = {"type": "image_url"}
    results = [{"role": "tool", "content": content} for content in ("1", ["2", image], None)]
    messages, _ = families("plain").chat_format.tool_format.for_template([*results, "junk", results[0]], None)
    first = "<tool_response>\n1\n</tool_response>"
    content = [f"{first}\n<tool_response>\n2", image, "</tool_response>\n<tool_response>\n</tool_response>"]
    assert messages == [{"role": "user", "content": content}, "junk", {"role": "user", "content": [first]}]
