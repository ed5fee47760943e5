"""OpenAI's Responses API, through its SDK."""

import json

import jsonschema
import openai
import pytest

from tests.server.scripted import END, call
from tests.server.sdks import FUNCTION, NOTE, PICTURE, SHAPE, TOOL_LOOP, WORKING, openai_client
from tests.server.servers import user
from whimbrel.serving.response_store import ResponseStore, StoredResponse

TOOLS = [{"type": "function", **FUNCTION}]


@pytest.fixture(scope="module")
def client(scripted):
    return openai_client(scripted)


def gathered(events):
    """The last response, which must be what the events before it add up to."""
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        fields = item.to_dict()
        texts = [part["text"] for part in fields.get("content", []) + fields.get("summary", [])]
        assert ["".join(deltas)] == (texts or [fields.get("arguments", fields.get("input"))])
    return response


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def ask(**body):
        if request.param == "whole":
            return client.responses.create(model="any", **body)
        return gathered(list(client.responses.create(model="any", stream=True, **body)))

    return ask


def result(item, output):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}


def test_a_tool_loop_is_the_prompt_of_a_chat_completion_however_its_history_is_given(ask, scripted, script):
    script.say(WORKING, after={"Snow": "Rome."})
    body = dict(instructions="Be brief.", tools=TOOLS)
    first = ask(**body, input="Oslo or Rome?")
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", "Two cities.", "I look.")
    assert [(each.name, json.loads(each.arguments)["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Rome"),
    ]
    assert 3 <= first.usage.output_tokens_details.reasoning_tokens < 12

    results = [result(calls[0], "Snow"), result(calls[1], [{"type": "input_text", "text": "Sun"}])]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ask(**body, input=[*user("Oslo or Rome?"), *first.output, *results], store=False)
    ask(**body, input=[*user("Oslo or Rome?"), *references, *results])
    second = ask(**body, input=results, previous_response_id=first.id)
    usage = scripted.ask(**TOOL_LOOP)["usage"]
    assert len(script.prompts) == 5 and len(set(script.prompts[1:])) == 1
    assert (second.output_text, second.model, second.previous_response_id) == ("Rome.", "tiny", first.id)
    assert (second.usage.input_tokens, second.usage.total_tokens) == (usage["prompt_tokens"], usage["total_tokens"])
    assert second.usage.input_tokens_details.cached_tokens == usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_custom_and_namespace_tools_come_back_as_they_were_given_and_hosted_ones_are_named(ask, client, script):
    patch = '*** Begin Patch\n+print("é")\n*** End Patch'
    written = call("apply_patch", input=patch) + "\n" + call("mcp__maps__weather", city="Oslo")
    script.say(written)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": grammar},
        {"type": "namespace", "name": "mcp__maps", "description": "About places.", "tools": TOOLS},
        {"type": "web_search"},
    ]
    response = ask(input="Hi", tools=tools)
    custom, spaced = response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (spaced.type, spaced.namespace, spaced.name) == ("function_call", "mcp__maps", "weather")
    assert [tool.type for tool in response.tools] == ["custom", "namespace"]
    assert "start: hunk+" in script.prompts[0] and "About places." in script.prompts[0]

    history = [*user("Hi"), {"type": "web_search_call", "id": "a"}, *response.output]
    history += [result(custom, "Done."), result(spaced, "Snow")]
    raw = client.responses.with_raw_response.create(model="any", input=history, tools=tools)
    assert raw.headers["x-whimbrel-ignored"] == "tools.web_search, input.web_search_call"
    assert script.prompts[1].startswith(script.prompts[0] + written.replace("\\u00e9", "é") + END)


def test_leading_instructions_are_one_system_message_and_later_ones_stay_in_place(ask, script):
    script.say("Yes.")
    items = [{"role": "developer", "content": "Two."}, *user("Hi"), {"role": "system", "content": "Three."}]
    ask(instructions="One.", input=items, reasoning={"effort": "none"})
    assert script.prompts[0].startswith(f"<|im_start|>system\nOne.\n\nTwo.{END}<|im_start|>user\nHi\n\nThree.{END}")
    assert script.prompts[0].endswith("</think>\n\n")


def test_thinking_is_its_own_summary_for_a_client_that_asks_for_one(ask, script):
    script.say("<think>\nHm.\n</think>\n\nYes.")
    first = ask(input="Hi", reasoning={"summary": "auto"})
    assert [part.text for part in first.output[0].summary] == ["Hm."]
    ask(input="And?", previous_response_id=first.id)
    assert "<think>\nHm.\n</think>" in script.prompts[1]


def test_an_answer_that_is_cut_off_is_incomplete(ask, script):
    script.say(WORKING)
    response = ask(input="Hi", tools=TOOLS, max_output_tokens=36)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_a_schema_or_a_tool_choice_holds_a_random_model(ask, script):
    script.say(None)
    body = dict(input="Hi", reasoning={"effort": "none"}, extra_body={"seed": 1})
    shaped = ask(**body, text={"format": {"type": "json_schema", "name": "city", "schema": SHAPE, "strict": True}})
    jsonschema.validate(json.loads(shaped.output_text), SHAPE)
    named = {"type": "function", "name": "weather"}
    tools = [{"type": "custom", "name": "other"}, *TOOLS]
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (item,) = ask(**body, tools=tools, tool_choice=choice, parallel_tool_calls=False).output
        jsonschema.validate(json.loads(item.arguments), SHAPE)


def test_the_sdk_s_own_stream_reader_gets_the_logprobs_of_a_chat_completion(server):
    expected = server.choice(messages=user("Hi"), temperature=0, max_tokens=40, top_logprobs=2)
    with server.client.responses.stream(model="any", input="Hi", temperature=0, top_logprobs=2) as stream:
        (part,) = stream.get_final_response().output[0].content
    assert part.text == expected["message"]["content"]
    assert [each.to_dict() for each in part.logprobs] == expected["logprobs"]["content"][:-1]  # the last is EOS


def test_images_and_files_reach_the_model(ask, script):
    script.say("Seen.")
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}", "detail": "auto"}
    file = {"type": "input_file", "filename": "note.txt", "file_data": f"data:text/plain;base64,{NOTE}"}
    first = ask(input=user([image, file]))
    ask(input=user([image, file]), previous_response_id=first.id)
    assert script.prompts[1].count("<global-img>") == script.prompts[1].count("under the mat") == 2


def test_truncation_is_asked_for_and_reported(ask, script):
    script.say("Yes.")
    items = [*user("word " * 3000), {"role": "assistant", "content": "Well."}, *user("Hi")]
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        ask(input=items)
    assert ask(input=items, truncation="auto").truncated["messages"] == 2


def test_a_stored_response_can_be_read_and_deleted_and_its_sequel_outlives_it(ask, client, script):
    script.say("Yes.")
    first, unstored = ask(input="One", instructions="Only now.", metadata={"a": "b"}), ask(input="One", store=False)
    second = ask(input="Two", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for gone in (first.id, unstored.id):
        for use in (client.responses.retrieve, client.responses.delete, lambda id_: ask(previous_response_id=id_)):
            with pytest.raises(openai.NotFoundError, match="No response has the id"):
                use(gone)
    ask(input="Three", previous_response_id=second.id)
    assert all(word in script.prompts[-1] for word in ("One", "Two", "Three")) and "Only now" not in script.prompts[-1]


def test_the_store_keeps_the_newest_that_fit():
    entry = StoredResponse(b"x" * 1000, (b"y" * 1000,))
    store = ResponseStore(max_bytes=3 * entry.num_bytes)
    assert all(store.add(name, entry) for name in "abcd")
    assert not store.add("e", StoredResponse(b"x" * 10000, ()))
    assert [name for name in "abcde" if store.get(name)] == ["b", "c", "d"]


@pytest.mark.parametrize(
    ("wrong", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{"type": "mesage"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_a_0"}]}, "input[0]"),
        ({"input": user([{"type": "input_image", "file_id": "a"}])}, "input[0].content[0]"),
        (
            {"instructions": "a", "input": user([{"type": "input_image", "image_url": "data:,a"}])},
            "input[0].content[0]",
        ),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0]"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 101}, "top_logprobs"),
        ({"truncation": "left"}, "truncation"),
        ({"background": True}, "background"),
    ],
)
def test_a_wrong_request_is_refused_by_name(scripted, wrong, param):
    response = scripted.http.post("/v1/responses", json={"input": "Hi", "stream": True} | wrong)
    assert response.status_code in (400, 404) and response.json()["error"]["param"] == param
