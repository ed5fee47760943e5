"""Anthropic's Messages API, through its SDK."""

import json

import anthropic
import jsonschema
import pytest

from tests.server.scripted import END, call
from tests.server.sdks import NOTE, PARAMETERS, PICTURE, SHAPE, TOOL_LOOP, WORKING, anthropic_client
from tests.server.servers import user

TOOLS = [{"name": "weather", "description": "Of a city.", "input_schema": PARAMETERS}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def client(scripted):
    return anthropic_client(scripted)


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def ask(**body):
        body = {"model": "any", "max_tokens": 200} | body
        if request.param == "whole":
            return client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            return stream.get_final_message()

    return ask


def test_a_tool_loop_with_thinking_is_the_prompt_of_a_chat_completion(ask, client, scripted, script):
    script.say(WORKING, after={"Snow": "Rome."})
    body = dict(system="Be brief.", tools=TOOLS, thinking={"type": "adaptive"}, messages=user("Oslo or Rome?"))
    first = ask(**body)
    thinking, said, *uses = first.content
    assert (first.stop_reason, thinking.thinking, said.text) == ("tool_use", "Two cities.", "I look.")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    assert thinking.signature and uses[0].id != uses[1].id

    results = [{"type": "tool_result", "tool_use_id": use.id} for use in uses]
    results[0]["content"], results[1]["content"] = "Snow", [text("Sun")]
    body["messages"] += [{"role": "assistant", "content": first.content}, *user(results)]
    second = ask(**body)
    assert (second.stop_reason, second.model, second.content[0].text) == ("end_turn", "tiny", "Rome.")
    usage = scripted.ask(**TOOL_LOOP)["usage"]
    assert script.prompts[1] == script.prompts[2]
    assert second.usage.cache_read_input_tokens >= 64
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == usage["prompt_tokens"]
    assert second.usage.output_tokens == usage["completion_tokens"]
    assert client.messages.count_tokens(model="any", **body).input_tokens == usage["prompt_tokens"]


def test_claude_code_s_billing_block_and_reminders_leave_each_prompt_the_start_of_the_next(ask, script):
    script.say(call("weather", city="Oslo"))
    messages = [*user([text("Go.")]), {"role": "system", "content": "Today is Monday."}]
    for turn in range(3):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"), text("One."), text("Two.")]
        reply = ask(system=system, tools=TOOLS, messages=messages, thinking={"type": "adaptive"})
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "No city.", "is_error": True}
        messages[0]["content"] = "Go."  # only the newest message has blocks
        messages += [
            {"role": "assistant", "content": reply.content},
            *user([result, text("<system-reminder>Mind.</system-reminder>")]),
            {"role": "system", "content": [text(f"{turn} tokens are left.")]},
        ]
    first, second, third = script.prompts
    assert third.startswith(second) and second.startswith(first)
    assert f"system\nOne.\n\nTwo.{END}<|im_start|>user\nGo.\n\nToday is Monday.{END}" in first
    assert f"tool\nError:\n\nNo city.\n\n<system-reminder>Mind.</system-reminder>\n\n1 tokens are left.{END}" in third


def test_a_deferred_tool_is_described_where_it_is_loaded_and_can_then_be_called(ask, script):
    script.say(call("find"), after={"Of a city.": call("weather", city="Oslo")})
    tools = [TOOLS[0] | {"defer_loading": True}, {"name": "find", "input_schema": {"type": "object"}}]
    body = dict(tools=tools, thinking={"type": "adaptive"})
    (use,) = ask(**body, messages=user("Hi")).content
    reference = {"type": "tool_reference", "tool_name": "weather"}
    found = {"type": "tool_result", "tool_use_id": use.id, "content": [reference]}
    loaded = ask(**body, messages=[*user("Hi"), {"role": "assistant", "content": [use]}, *user([found])])
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[0]}}
    defined = ask(**body, messages=[*user("Hi"), {"role": "system", "content": [added]}])
    assert (use.name, loaded.content[0].name, defined.content[0].name) == ("find", "weather", "weather")
    assert script.prompts[1].startswith(script.prompts[0])
    assert len({prompt.partition(END)[0] for prompt in script.prompts}) == 1


def test_a_text_model_is_told_of_an_image_in_a_result_and_refuses_one_in_a_question(server):
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    messages = [*user("Look."), {"role": "assistant", "content": [use]}, *user([result])]
    response = server.http.post("/v1/messages/count_tokens", json={"messages": messages})
    assert (response.status_code, response.headers["x-whimbrel-ignored"]) == (200, "tool_result.image")
    assert "takes no image" in server.http.post("/v1/messages", json={"messages": user([IMAGE])}).text


def test_thinking_is_off_unless_asked_for_and_a_last_answer_is_continued(ask, script):
    script.say("lo.")
    ask(messages=user("Hi"))
    assert ask(messages=[*user("Hi"), {"role": "assistant", "content": "Hel"}]).content[0].text == "lo."
    assert script.prompts[0].endswith("</think>\n\n") and script.prompts[1].endswith("assistant\nHel")


def test_each_way_of_ending_has_its_reason(ask, script):
    script.say("One two three" + " more" * 200)
    stopped = ask(messages=user("Hi"), stop_sequences=[" three"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        " three",
        "One two",
    )
    assert ask(messages=user("Hi"), max_tokens=2).stop_reason == "max_tokens"
    assert ask(messages=user("word " * 2000), max_tokens=20000).stop_reason == "model_context_window_exceeded"
    script.say(call("weather", city="Oslo " * 50))
    cut = ask(messages=user("Hi"), tools=TOOLS, max_tokens=30)
    assert (cut.stop_reason, cut.content[0].name) == ("max_tokens", "weather")


def test_a_schema_or_a_tool_choice_holds_a_random_model(ask, script):
    script.say(None)
    body = dict(messages=user("Hi"), extra_body={"seed": 1})
    shaped = ask(**body, output_config={"format": {"type": "json_schema", "schema": SHAPE}})
    jsonschema.validate(json.loads(shaped.content[0].text), SHAPE)
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (use,) = ask(**body, tools=TOOLS, tool_choice=choice).content
        jsonschema.validate(use.input, SHAPE)


def test_images_and_documents_reach_the_model_from_a_question_and_from_a_result(ask, script):
    script.say("Seen.")
    documents = [
        {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": NOTE}},
        {"type": "document", "title": "Plain", "source": {"type": "text", "media_type": "text/plain", "data": "Said."}},
        {"type": "document", "source": {"type": "content", "content": [text("Inside."), IMAGE]}},
        {"type": "search_result", "title": "Birds", "source": "a book", "content": [text("Whimbrels wade.")]},
    ]
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    ask(messages=[*user([IMAGE, *documents]), {"role": "assistant", "content": [use]}, *user([result])], tools=TOOLS)
    (prompt,) = script.prompts
    assert prompt.count("<global-img>") == 3
    assert all(words in prompt for words in ("under the mat", "Plain", "Said.", "Inside.", "Whimbrels wade."))


def test_what_is_left_out_is_named(client, script):
    script.say("Yes.")
    searched = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}
    response = client.messages.with_raw_response.create(
        model="any",
        max_tokens=9,
        messages=[*user("Hi"), {"role": "assistant", "content": [searched, text("Hello")]}, *user("Well?")],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, *TOOLS],
        thinking={"type": "enabled", "budget_tokens": 1024},
        metadata={"user_id": "me"},
        extra_body={"context_management": {}},
    )
    ignored = {"context_management", "messages.server_tool_use", "tools.web_search_20250305", "thinking.budget_tokens"}
    assert set(response.headers["x-whimbrel-ignored"].split(", ")) == ignored
    assert "weather" in script.prompts[0] and "web_search" not in script.prompts[0]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "txet", "text": "a"}])}, "'txet'"),
        ({"messages": user([{"type": "image", "source": {"type": "file", "file_id": "a"}}])}, "stores no files"),
        (
            {
                "system": "a",
                "messages": user([text("a"), text("b"), IMAGE | {"source": IMAGE["source"] | {"data": "AA"}}]),
            },
            "messages[0].content[2]",
        ),
        ({"messages": user("word " * 3000)}, "prompt is too long: 30"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"stop_sequences": ["a"] * 65}, "--max-stop-strings"),
    ],
)
def test_a_wrong_request_is_refused_in_anthropic_s_shape(client, wrong, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(**{"model": "any", "max_tokens": 9, "messages": user("Hi"), "stream": True} | wrong)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in caught.value.body["error"]["message"]
