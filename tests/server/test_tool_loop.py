"""Tool loops finish on real weights, with a template that has no place for tools."""

import json

import pytest

from tests.checkpoints import download
from tests.server.servers import serving, user

pytestmark = pytest.mark.slow

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION | {"strict": True}}]
WEATHER = {"Oslo": "Snow, -7 degrees", "Rome": "Sunny, 24 degrees"}


@pytest.fixture(scope="module")
def larger_model():
    with serving(download("HuggingFaceTB/SmolLM2-1.7B-Instruct"), "-q", "int8", "--max-model-len", 2048) as server:
        yield server


def results_of(calls):
    cities = [json.loads(call["function"]["arguments"])["city"] for call in calls]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": WEATHER[city]}
        for call, city in zip(calls, cities, strict=True)
    ]


def called(*cities):
    """A turn of calls that the model has made, and their results."""
    functions = [{"name": "get_weather", "arguments": json.dumps({"city": city})} for city in cities]
    calls = [{"id": str(place), "type": "function", "function": each} for place, each in enumerate(functions)]
    return [{"role": "assistant", "tool_calls": calls}, *results_of(calls)]


BOTH = user("What is the weather in Oslo and in Rome?")


@pytest.mark.parametrize(
    ("messages", "facts"),
    [
        (user("What is the weather in Oslo?"), ["-7"]),
        ([*BOTH, *called("Oslo", "Rome")], ["-7", "24"]),
        ([*BOTH, *called("Oslo"), *called("Rome")], ["-7", "24"]),
    ],
    ids=["one call", "two at once", "two in turn"],
)
def test_a_tool_loop_ends_in_an_answer_from_its_results(larger_model, messages, facts):
    messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
    for _ in range(4):
        message = larger_model.choice(messages=messages, tools=TOOLS, temperature=0, max_tokens=80)["message"]
        if not message.get("tool_calls"):
            break
        messages += [message, *results_of(message["tool_calls"])]
    assert not message.get("tool_calls"), messages
    assert all(fact in message["content"] for fact in facts), message
