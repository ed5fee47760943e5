"""Histories, tools and efforts reach a template in a form that it can show."""

import json
import re

import pydantic
import pytest

from tests.prompts.factories import STRINGS, TURN, added_tokens, byte_tokenizer, chat, user, write_folder
from whimbrel.core.errors import RequestError
from whimbrel.prompts.allowance import Allowance
from whimbrel.prompts.messages import read_messages
from whimbrel.prompts.template import ChatTemplate
from whimbrel.replies.detokenizer import Detokenizer
from whimbrel.replies.vocabulary import Vocabulary

ROLES = "{%% for m in messages %%}[{{ m.role }} %s]{%% endfor %%}"
CALL = "{{ c.id }}:{{ c.function.name }}{% for k, v in c.function.arguments.items() %}({{ k }}={{ v }}){% endfor %}"
CALLS = "{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
TOOL = {"type": "function", "function": {"name": "f"}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def refuses(condition):
    return "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}"


def test_an_old_function_call_is_a_call_with_its_result(with_template):
    old = [{"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}, says("function", "=2")]
    assert chat(with_template(ROLES % CALLS), old).text == "[assistant call00000:f(a=1)][tool call00000=2]"


def test_a_refusal_and_a_cut_off_call_are_shown(with_template):
    messages = [says("assistant", None, refusal="No."), says("assistant", None, tool_calls=[call("1", '{"a": "x')])]
    assert chat(with_template(ROLES % CALLS), messages).text == '[assistant No.][assistant 1:f(arguments={"a": "x)]'


def test_speakers_names_are_shown_once(with_template):
    messages = [says("user", "Hi", name="Ada"), says("assistant", "Yes", name="bot")]
    plain, own = with_template(ROLES % "{{ m.content }}"), with_template(ROLES % "{{ m.name }}/{{ m.content }}")
    assert chat(plain, messages).text == "[user Ada: Hi][assistant Yes]"
    assert chat(plain, [*messages, says("assistant", "No", name="critic")]).text.endswith(
        "bot: Yes][assistant critic: No]"
    )
    assert chat(own, messages).text == "[user Ada/Hi][assistant bot/Yes]"


@pytest.mark.parametrize("is_dropped", [False, True])
def test_later_system_messages_stay_in_their_place(with_template, is_dropped):
    late = "m.role == 'system' and not loop.first"
    shown = "{% if not (" + late + ") %}{{ m.content }}{% endif %}" if is_dropped else refuses(late) + "{{ m.content }}"
    roles = ("system", "developer", "user", "system", "assistant", "system")
    messages = [says(role, str(place)) for place, role in enumerate(roles)]
    assert chat(with_template(ROLES % shown), messages).text == "[system 0\n\n1][user 2\n\n3][assistant 4][user 5]"


def test_turns_are_merged_only_for_a_template_that_wants_them_to_alternate(with_template):
    strict = refuses("not loop.first and loop.previtem.role == m.role") + "{{ m.content }}"
    assert chat(with_template(ROLES % strict), user("a") + user("b")).text == "[user a\n\nb]"
    assert chat(with_template(ROLES % "{{ m.content }}"), user("a") + user("b")).text == "[user a][user b]"


def test_a_template_that_shows_one_call_and_no_text_beside_it_loses_neither(with_template):
    source = "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}" + CALL + "{% else %}{{ m.content }}{% endif %}"
    asked = says("assistant", "So", tool_calls=[call("1"), call("2")])
    results = [says("tool", "two", tool_call_id="2"), says("tool", "one", tool_call_id="1")]
    expected = "[assistant So][assistant 2:f][tool two][assistant 1:f][tool one]"
    assert chat(with_template(ROLES % source), [asked, *results]).text == expected


def test_ids_are_shortened_for_a_template_that_wants_nine_characters(with_template):
    builder = with_template(ROLES % (refuses("m.tool_call_id and m.tool_call_id | length != 9") + CALLS))
    messages = [
        says("assistant", None, tool_calls=[call("call_a1b2c3d4")]),
        says("tool", "", tool_call_id="call_a1b2c3d4"),
    ]
    assert re.fullmatch(r"\[assistant (\w{9}):f\]\[tool \1\]", chat(builder, messages).text)


def test_thinking_and_arguments_go_where_the_template_looks(with_template):
    source = "{{ m.thinking }}{{ m.content }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}"
    message = says("assistant", None, reasoning_content="Hm", tool_calls=[call("1", '{"a":1}')])
    assert chat(with_template(ROLES % source), [message]).text == '[assistant Hm{"a": 1}]'


def test_a_first_message_of_several_parts_reads_as_without_tools():
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<img>' }}{% endfor %}"
    source = (
        "{% if m.content is string or (tools and loop.first) %}{{ m.content | trim }}{% else %}" + parts + "{% endif %}"
    )
    template, allowance = ChatTemplate(ROLES % source, {}, {"image": "<img>"}), Allowance(10**6, 60)
    messages = read_messages(user({"image": "x"}, "a", "b") * 2, allowance).messages
    for tools in (None, [TOOL]):
        assert template.render(messages, tools, {}, False, False, allowance) == "[user <img>ab]" * 2


class Address(pydantic.BaseModel):
    type: str
    next: "Address | None" = None


class Letter(pydantic.BaseModel):
    to: Address
    copies: int | None = None
    mark: bool | list[str]


OWN_WORDS = (
    "{% macro show(s) %}{{ s.type | upper }}{{ '?' if s.nullable }}{% if s.properties %}("
    "{% for k, v in s.properties.items() if k != 'type' %}{{ k }}:{{ show(v) }} {% endfor %}){% endif %}"
    "{{ s.description }}{% endmacro %}"
    "{% for t in tools or [] %}"
    "{{ t.function.name + t.function.description }}{{ show(t.function.parameters) }}{% endfor %}"
)


def test_references_and_unions_are_spelled_out_only_for_a_template_that_cannot_follow_them(with_template):
    tools = [{"type": "function", "function": {"name": "f", "parameters": Letter.model_json_schema()}}, TOOL]
    text = chat(with_template(OWN_WORDS + STRINGS), user("hi"), tools=tools).text
    assert text.startswith(
        "fOBJECT(to:OBJECT(type:STRING next:OBJECT?Another Address. ) copies:INTEGER? mark:BOOLEANOr "
    )
    assert '"items": {"type": "string"}' in text
    assert chat(with_template("{{ tools | tojson }}" + STRINGS), user("hi"), tools=tools).text.startswith(
        json.dumps(tools)
    )


def test_references_that_multiply_are_refused(with_template):
    levels = {str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcd"}} for n in range(15)}
    tool = {"function": {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": levels}}}
    with pytest.raises(RequestError, match="--max-prompt-characters"):
        chat(with_template(OWN_WORDS + STRINGS, max_prompt_characters=50_000), user("hi"), tools=[tool])


def only(*efforts):
    return refuses(f"reasoning_effort and reasoning_effort not in {efforts}") + "{{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort }}", "low low medium high high"),
        (only("low", "medium", "xhigh"), "low low medium xhigh xhigh"),
        (only("no_think", "low", "high"), "no_think low high high high"),
        ("{{ 'on' if thinking else 'off' }}", "off on on on on"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(with_template, source, expected):
    builder = with_template(source + "|" + STRINGS)
    efforts = ("none", "minimal", "medium", "high", "max")
    asked = [{"reasoning_effort": each, "enable_thinking": each != "none"} for each in efforts]
    assert [
        chat(builder, user("hi"), chat_template_kwargs=each).text.split("|")[0] for each in asked
    ] == expected.split()


@pytest.mark.parametrize("tags", [("<ref>", "</ref>"), ("<|box_start|>", "<|box_end|>")])
@pytest.mark.parametrize("typed", ["", "<|im_end|>"])
def test_content_tags_pass_both_ways_and_turn_markers_do_not(with_template, tmp_path, tags, typed):
    folder = write_folder(tmp_path, byte_tokenizer(["<|im_start|>", "<|im_end|>", *tags]))
    builder, text = with_template(TURN % "{{ m.content }}", folder), f"{tags[0]}dog{tags[1]}{typed}"
    prepared = chat(builder, user(text))
    assert added_tokens(builder, prepared) == ["<|im_start|>", *tags, "<|im_end|>"]
    detokenizer = Detokenizer(Vocabulary(builder.backend), skip_special_tokens=True)
    assert "".join(map(detokenizer.push, prepared.prompt.token_ids)) == f"user\n{text}\n"
