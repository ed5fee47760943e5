"""Any value in any place of a body gets an answer or a refusal, never a failure of the server."""

import json
import random

import pytest

from tests.server.sdks import FUNCTION, NOTE, PARAMETERS, SHAPE

STRAYS = [
    None,
    True,
    -1,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "\ud83d",
    [],
    [None],
    [[]],
    {},
    {"type": []},
    {"type": "x"},
]
TEXT = {"type": "text", "text": "a"}
TOOL = {"name": "weather", "description": "a", "input_schema": PARAMETERS, "strict": True}
BODIES = {
    "/v1/messages": {
        "model": "a",
        "max_tokens": 1,
        "truncate_prompt_tokens": 500,
        "system": [TEXT],
        "stop_sequences": ["a"],
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SHAPE}},
        "tools": [TOOL, {"name": "later", "defer_loading": True}, {"type": "web_search_20250305"}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "tool_reference", "tool_name": "later"}],
                    },
                    {"type": "search_result", "title": "a", "source": "a", "content": [TEXT]},
                ],
            },
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "new"}}}]},
        ],
    },
    "/v1/responses": {
        "model": "a",
        "max_output_tokens": 1,
        "instructions": "a",
        "previous_response_id": None,
        "metadata": {"a": "b"},
        "include": ["a"],
        "top_logprobs": 1,
        "truncation": "auto",
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SHAPE, "strict": False}, "verbosity": "low"},
        "tools": [
            {"type": "namespace", "name": "a", "description": "a", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "b", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "b"}]},
        "input": [
            {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": NOTE}]},
            {"type": "reasoning", "id": "a", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "a", "namespace": "a", "name": "weather", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "b", "input": "a"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "a"}]},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "c"}]},
        ],
    },
    "/api/chat": {
        "model": "a",
        "stream": False,
        "think": "low",
        "truncate": True,
        "keep_alive": "5m",
        "top_logprobs": 1,
        "format": SHAPE,
        "options": {"num_predict": 1, "num_ctx": 500, "stop": ["a"], "repeat_last_n": 64, "repeat_penalty": 1.1},
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {"role": "assistant", "thinking": "a", "tool_calls": [{"function": {"name": "a", "arguments": {"a": 1}}}]},
            {"role": "tool", "tool_name": "a", "content": "a"},
        ],
    },
    "/api/generate": {"prompt": "a", "system": "a", "raw": False, "images": [], "context": [], "stream": False},
    "/api/show": {"model": "a", "name": "a"},
}


def with_one_replaced(value, strays):
    """Copies of `value`, in each of which another part of it is the next of `strays()`."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        inner = () if key in ("schema", "input_schema", "parameters") else with_one_replaced(value[key], strays)
        for replacement in (*strays(), *inner):
            copy = value.copy()
            copy[key] = replacement
            yield copy


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("num_strays", [1, pytest.param(len(STRAYS), marks=pytest.mark.slow)])
def test_a_stray_value_is_answered_or_refused(scripted, script, path, num_strays):
    script.say("")
    assert scripted.http.post(path, json=BODIES[path]).status_code == 200
    chance = random.Random(0)
    for body in with_one_replaced(BODIES[path], lambda: chance.sample(STRAYS, num_strays)):
        response = scripted.http.post(path, content=json.dumps(body))
        assert response.status_code in (200, 400, 404), (body, scripted.log[-2000:])
