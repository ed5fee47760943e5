"""Answers that are held to a shape, through the official client and on the wire."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.servers import user

FRANCE = user("Name the capital of France, and say which continent it is in.")


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Asia", "Europe", "Africa"]


def content(server, **body):
    choice = server.choice(**{"messages": FRANCE, "temperature": 0, "max_tokens": 100} | body)
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def test_the_official_client_parses_into_a_pydantic_model(server):
    asked = {"model": "smol", "messages": FRANCE, "response_format": Place, "temperature": 0}
    whole = server.client.chat.completions.parse(**asked)
    with server.client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    assert whole.choices[0].message.parsed == streamed.choices[0].message.parsed
    assert whole.choices[0].message.parsed == Place(city="Paris", continent="Europe")


def test_the_async_client_gets_the_answers_of_the_sync_one(server):
    asked = [{"model": "smol", "messages": FRANCE, "response_format": Place, "seed": seed} for seed in range(3)]

    async def ask_together():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=server.client.base_url, api_key="none", http_client=direct) as client:
            return await asyncio.gather(*(client.chat.completions.parse(**each, logprobs=True) for each in asked))

    for each, reply in zip(asked, asyncio.run(ask_together()), strict=True):
        assert reply.choices == server.client.chat.completions.parse(**each, logprobs=True).choices


def test_json_object_gives_an_object(server):
    messages = user('Repeat this JSON: {"bird": "whimbrel"}')
    assert isinstance(json.loads(content(server, messages=messages, response_format={"type": "json_object"})), dict)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{2}/\d{2} 🦤"}}, r"[0-9]{2}/[0-9]{2} 🦤"),
        ({"structured_outputs": {"choice": ["Rome", "Paris", 'a "b"']}}, "Paris"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"\(*x\)*"),
        ({"grammar": 'root ::= "It is " ("Paris" | "Rome")'}, "It is Paris"),
        ({"guided_choice": ["Rome", "Paris"]}, "Paris"),
    ],
)
def test_each_kind_of_shape_is_followed(server, shape, pattern):
    assert re.fullmatch(pattern, content(server, **shape))


def test_a_completion_takes_a_shape_too(server):
    reply = server.ask(prompt=["One, two,", "Red and"], n=2, structured_outputs={"regex": " [a-c]{3}"})
    assert [bool(re.fullmatch(" [a-c]{3}", choice["text"])) for choice in reply["choices"]] == [True] * 4


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (schema_format({"type": "strin"}), "strin"),
        (schema_format({"$ref": "#/$defs/missing"}), "missing"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (schema_format(5), "object"),
        (schema_format(False), "object"),
        ({"structured_outputs": {"json": "{"}}, "not JSON"),
        ({"structured_outputs": {"regex": "("}}, "unclosed group"),
        ({"structured_outputs": {"choice": ["\ud83d"]}}, "surrogate"),
        ({"structured_outputs": {"choice": []}}, "at least one"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "keep one"),
        ({"ignore_eos": True, "guided_regex": "a"}, "able to end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shape_is_refused_with_its_cause(server, wrong, cause):
    response = server.post(messages=FRANCE, stream=True, **wrong)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == next(iter(wrong))
    assert cause in response.json()["error"]["message"]


def test_a_grammar_that_overflows_the_compiler_s_stack_harms_nobody(server):
    chain = "".join(f'A{place}: A{place + 1} "a"\n' for place in range(20_000))
    expected = content(server, guided_choice=["Rome", "Paris"])
    with ThreadPoolExecutor() as threads:
        bad = threads.submit(server.post, messages=FRANCE, guided_grammar=f'start: A0\n{chain}A20000: "a"')
        assert content(server, guided_choice=["Rome", "Paris"]) == expected
    assert bad.result().status_code == 400
