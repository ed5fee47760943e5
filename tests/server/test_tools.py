"""Tool calls and thinking, through the official client and on the wire."""

import json
import math

import openai
import pydantic
import pytest

from tests.server.servers import user

WEATHER = user("What is the weather in Oslo?")


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str = pydantic.Field(max_length=12)


TOOLS = [openai.pydantic_function_tool(Weather, name="get_weather"), {"type": "function", "function": {"name": "now"}}]
NAMED = {"type": "function", "function": {"name": "get_weather"}}
FORCED = {"model": "smol", "messages": WEATHER, "tools": TOOLS, "tool_choice": NAMED, "temperature": 0}


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content or "", calls, choice.finish_reason


def whole_and_streamed(server, **asked):
    """The official client's own sum of the deltas must be the whole reply."""
    whole = server.client.chat.completions.create(**asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    assert gist(state.current_completion_snapshot.choices[0]) == gist(whole)
    return whole


def test_a_tool_loop_with_the_official_client(server):
    choice = whole_and_streamed(server, **FORCED)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.type) == ("tool_calls", None, "function")
    assert Weather.model_validate_json(call.function.arguments) == Weather(city="Oslo")

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Oslo, at 17 degrees below zero."}
    # Left to itself, this model starts with near ties, which another instruction set may break the other way.
    begun = {"role": "assistant", "content": "It is snowing in Oslo, at"}
    asked = FORCED | {"messages": [*WEATHER, choice.message, result, begun], "tool_choice": "none", "max_tokens": 3}
    more = {"logprobs": True, "extra_body": {"continue_final_message": True}}
    answer = server.client.chat.completions.create(**asked, **more).choices[0]
    assert (answer.message.content, answer.message.tool_calls) == (" 17", None)
    assert min(token.logprob for token in answer.logprobs.content) > math.log(0.6)  # so no other comes close


def test_required_calls_parse_and_have_ids_of_their_own(server):
    asked = FORCED | {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False, "n": 2}
    calls = [call for each in server.client.chat.completions.parse(**asked).choices for call in each.message.tool_calls]
    assert [call.function.parsed_arguments for call in calls] == [Weather(city="Oslo")] * 2
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 4, 5, 16, 21])
def test_a_cut_off_call_is_the_same_streamed_and_whole(server, max_tokens):
    choice = whole_and_streamed(server, **FORCED, max_tokens=max_tokens)
    assert (choice.finish_reason, choice.message.content or "") == ("length", "")
    assert len(choice.message.tool_calls or []) == (max_tokens > 5)


def test_a_template_without_tools_is_told_of_them(server, tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *WEATHER,
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        *[{"role": "tool", "tool_call_id": "1", "content": "noon"}] * 2,
    ]
    choice = server.choice(messages=messages, tools=TOOLS, max_tokens=1, return_token_ids=True)
    prompt = tokenizer.decode(choice["prompt_token_ids"])
    assert prompt.startswith("system\nBe brief.\n")
    assert "Get the weather in a city." in prompt
    assert prompt.count('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>') == 2
    assert "user\n" + "<tool_response>\nnoon\n</tool_response>\n" * 2 + "assistant" in prompt


@pytest.mark.parametrize(
    "wrong",
    [
        {"tools": ["get_weather"]},
        {"tools": [{"type": "function", "function": {"name": 'a"b'}}]},
        {"tools": TOOLS * 2},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]},
        {"tools": [{"function": {"name": "f", "parameters": {"properties": 5}}}], "tool_choice": "required"},
        {"tools": [{"function": {"name": "f", "parameters": {"a": json.loads("[" * 200 + "]" * 200)}}}]},
        {"tool_choice": "required"},
        {"tool_choice": "sometimes", "tools": TOOLS},
        {"tool_choice": NAMED, "tools": TOOLS[1:]},
        {"messages": [*WEATHER, {"role": "assistant", "tool_calls": [5]}]},
    ],
)
def test_wrong_tools_are_refused_by_name(server, wrong):
    response = server.post(**{"messages": WEATHER} | wrong)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(wrong)))


def test_thinking_goes_to_reasoning_content_and_a_schema_applies_after_it(thinker):
    asked = {"model": "any", "messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 80}
    schema = {"name": "weather", "schema": Weather.model_json_schema() | {"additionalProperties": False}}
    asked |= {"response_format": {"type": "json_schema", "json_schema": schema}}
    reasoning, content, _, finish_reason = gist(whole_and_streamed(thinker, **asked))
    assert "Paris" in reasoning
    assert "think>" not in reasoning
    assert finish_reason == "stop"
    Weather.model_validate_json(content)
    reasoning, content, *_ = gist(whole_and_streamed(thinker, **asked, reasoning_effort="none"))
    assert reasoning is None
    Weather.model_validate_json(content)
