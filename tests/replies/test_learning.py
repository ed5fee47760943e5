"""The form of tool calls is learned from the chat template."""

import json

import pytest

from tests.replies.families import FAMILIES, OBJECT, Family, calls_of, families, style, tool
from whimbrel.replies.tools.request import Tools

SHOWN = [name for name in FAMILIES if name != "plain"]
SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string"},
        "code": {"type": "string"},
        "count": {"anyOf": [{"$ref": "#/$defs/Count"}, {"type": "null"}]},
        "note": {"type": ["string", "null"]},
        "tags": {"type": ["array", "string"]},
        "is_on": {"type": "boolean"},
        "place": {"type": "object"},
    },
    "$defs": {"Count": {"type": "integer"}},
}
ARGUMENTS = {
    "zip": "10310",
    "code": '\n  if a < b:\n    say("é\\")\n',
    "count": 7,
    "note": "true",
    "tags": ["1", None],
    "is_on": False,
    "place": {"x": 1.5},
}
TOOLS = [tool(SCHEMA, "mail.send-1"), tool(None, "now")]
SEND, NOW = ("mail.send-1", ARGUMENTS), ("now", {})


@pytest.mark.parametrize("name", SHOWN)
def test_what_a_template_writes_is_read_back_with_its_types_and_fits_the_grammar(name):
    family = families(name)
    for calls in ([SEND], [NOW], *([] if name in ("llama", "harmony") else [[NOW, SEND, NOW]])):
        text = family.written(*calls)
        for choice in ("auto", "required"):
            answer = family.hear(text, family.form(choice, tools=TOOLS))
            assert (answer.text, calls_of(answer)) == ("", calls)
        assert name == "gemma" or family.accepts(family.form("required", tools=TOOLS), text)  # Gemma is held to JSON


@pytest.mark.parametrize("name", SHOWN)
def test_a_long_string_is_passed_on_while_it_is_written(name):
    family = families(name)
    text = family.written(("mail.send-1", {"code": "one two three"}))
    (call,) = family.read(family.tokenizer.encode(text.partition(" three")[0]).ids, family.form(tools=TOOLS)).calls
    assert call.arguments.endswith('"one two')


@pytest.mark.parametrize("name", SHOWN)
def test_a_call_that_is_cut_off_never_looks_whole_with_fewer_arguments(name):
    family, arguments = families(name), {"zip": "1", "count": 25}
    token_ids = family.tokenizer.encode(family.written(("mail.send-1", arguments))).ids
    for count in range(1, len(token_ids)):
        for call in family.read(token_ids[:count], family.form(tools=TOOLS)).calls:
            assert not call.arguments.endswith("}") or json.loads(call.arguments) == arguments


@pytest.mark.parametrize("name", SHOWN)
def test_without_parallel_calls_the_first_ends_the_answer(name):
    family = families(name)
    text = family.written(NOW) * 2 if name in ("llama", "harmony") else family.written(NOW, SEND)
    assert calls_of(family.hear(text, family.form(tools=TOOLS, is_parallel=False))) == [NOW]


def shown(family, *messages):
    fitted, listed = family.chat_format.tool_format.for_template(list(messages), Tools.read(TOOLS, "auto"))
    return family.template.try_render(fitted, listed, True, {})


def test_a_template_that_shows_calls_but_lists_no_tools_is_told_of_them_in_its_own_form():
    source, tokens = FAMILIES["fenced"]
    family = Family(source.replace("tools | tojson", "''"), tokens)
    prompt = shown(family, {"role": "user", "content": "Hi"})
    assert '"mail.send-1"' in prompt and "<|all|><|one|>function<|is|>tool_name\n" in prompt
    assert calls_of(family.hear(family.written(SEND), family.form(tools=TOOLS))) == [SEND]


@pytest.mark.parametrize("first", [[], [{"role": "developer", "content": "Be brief."}]])
def test_a_template_that_takes_tools_from_the_system_message_gets_them_there(first):
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '#' + m.tools if m.tools }}</s>{% endfor %}"
    family = Family(source, ["<|tool_call|>", "<|/tool_call|>"])
    system = shown(family, *first, {"role": "user", "content": "Hi"}).partition("</s>")[0]
    before, _, listed = system.partition("#")
    assert before == "system:" + "Be brief." * len(first)
    assert json.loads(listed) == [each["function"] for each in Tools.read(TOOLS, "auto").listed]
    call = '<|tool_call|>[{"name": "now", "arguments": {}}]<|/tool_call|>'
    answer = family.hear(call, family.form(tools=TOOLS))
    assert (calls_of(answer), answer.text) == ([NOW], "")
    assert family.accepts(family.form("required", tools=TOOLS), call)


def test_a_template_without_system_messages_gets_the_tools_in_the_first_turn():
    source = "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}</s>{% endfor %}"
    prompt = shown(Family(source, []), {"role": "user", "content": "Hi"})
    assert '"mail.send-1"' in prompt and prompt.endswith("\n\nHi</s>")


def test_a_prompted_model_is_told_to_answer_only_once_it_has_repeated_a_call_and_its_result():
    def one_round(name, result):
        return [
            {"role": "assistant", "tool_calls": [{"function": {"name": name}}]},
            {"role": "tool", "content": result},
        ]

    start = [{"role": "user", "content": "Hi"}, *one_round("now", "noon"), *one_round("other", "1")]
    endings = [[], one_round("now", "one"), [start[0], *one_round("now", "noon")], one_round("now", "noon")]
    told = ["final answer" in shown(families("plain"), *start, *ending) for ending in endings]
    assert told == [False, False, False, True]


def test_a_template_that_lists_tools_but_shows_no_call_loses_none():
    source = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    family = Family(source, ["<|tool_call_start|>", "<|tool_call_end|>"])
    text = '<|tool_call_start|>[now(zip="1")]<|tool_call_end|>'
    old = {"role": "assistant", "function_call": {"name": "now", "arguments": '{"zip": "1"}'}}
    assert shown(family, old, {"role": "function", "content": "noon"}).endswith(f"assistant: {text}</s>tool: noon</s>")
    assert calls_of(family.hear(text, family.form(tools=TOOLS))) == [("now", {"zip": "1"})]


def test_a_form_that_cannot_be_read_is_reported_and_json_is_asked_for(caplog):
    family = Family(*style("<call>{{ f.name }} {{ f.arguments.values() | join(' ') }}</call>"))
    assert "cannot be read" in caplog.text
    assert '<tool_call>\n{"name": ' in shown(family, {"role": "user", "content": "Hi"})


def test_tags_that_no_table_has_work_too():
    family = Family(*style(f"<ruf>{OBJECT}}}</ruf>", "<ruf>", thinking="<denk>{{ m.reasoning }}</denk>"))
    answer = family.hear(f"<denk>Hm.</denk>So.{family.written(SEND)}", family.form(tools=TOOLS))
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("Hm.", "So.", [SEND])


@pytest.mark.parametrize(("name", "opener"), [("harmony", "<|channel|>final<|message|>"), ("wrapped", "<|say|>")])
def test_content_that_the_prompt_has_begun_goes_on(name, opener):
    family = families(name)
    form = family.form("none", prompt=f"{opener}Old</s><|start|>assistant{opener}It is", has_shape=True)
    assert family.hear("7", form).text == "7"
    assert family.accepts(form, "7" + "<|said|>" * (name == "wrapped"), {"type": "integer"})
