"""What HTTP clients, proxies and the applications of other servers send."""

import gzip
import http.client
import json
import socket
import zlib

import pytest

from tests.server.servers import PATIENCE_SECONDS, user, wait_for
from whimbrel.compat.request_fields import translate_fields
from whimbrel.core.sampling import SamplingParams
from whimbrel.server.openai.chat import ChatBody

ASKED = {"prompt": "1, 2, 3,", "max_tokens": 2, "temperature": 0}
BODY = json.dumps(ASKED).encode()
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
SIZED = b"Content-Length: %d\r\n" % len(BODY)
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (UPGRADE + SIZED, BODY),
        (UPGRADE + SIZED + b"Expect: 100-continue\r\n", BODY),
        (UPGRADE + b"Transfer-Encoding: chunked\r\n", b"%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)),
        (b"Connection: upgrade\r\n" + SIZED, BODY),  # from nginx, as it is set up for web sockets
    ],
    ids=["sized", "expecting", "chunked", "no upgrade"],
)
def test_an_offer_to_upgrade_is_declined_and_the_request_answered(server, headers, body):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n" + headers + b"\r\n"
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_SECONDS) as connection:
        for writes in ([head + body], [head, body]):
            for data in writes:
                connection.sendall(data)
                server.load()  # by now the server has read it
            with http.client.HTTPResponse(connection) as response:
                response.begin()
                assert json.load(response)["choices"][0]["text"] == " 4"


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("UTF-8", bytes)])
def test_a_compressed_body_is_read(server, coding, pack):
    assert (
        text_of(server.http.post("/v1/completions", content=pack(BODY), headers={"content-encoding": coding})) == " 4"
    )


@pytest.mark.parametrize(
    ("content", "headers", "status", "words"),
    [
        (BODY, {"content-encoding": "gzip"}, 400, "not gzip"),
        (gzip.compress(BODY)[:-9], {"content-encoding": "gzip"}, 400, "cut short"),
        (gzip.compress(b" " * (2**23 + 1)), {"content-encoding": "gzip"}, 413, "--max-body-size"),
        (BODY, {"content-encoding": "zstd"}, 415, "use gzip"),
        (b"prompt=a", {"content-type": "application/x-www-form-urlencoded"}, 400, "is a form"),
        (json.dumps(BODY.decode()), {}, 400, "encoded twice"),
        (b"'{}'", {}, 400, "single quotes"),
        ('{"prompt": "é"}'.encode("latin-1"), {}, 400, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read_gets_its_cause(server, content, headers, status, words):
    response = server.http.post("/v1/completions", content=content, headers=headers)
    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("path", ["/completions", "/v1//completions", "/v1/v1/completions", "/v1/completions/"])
def test_a_base_url_that_is_slightly_off_still_works(server, path):
    assert text_of(server.http.post(path, content=BODY)) == " 4"


@pytest.mark.parametrize("prompt", ["1" * 9000, "1" * 400_000, [5] * 8192], ids=["long", "far too long", "ids"])
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_look_for(server, prompt):
    error = server.post(prompt=prompt).json()["error"]
    assert error["code"] == 400
    assert "prompt is too long" in error["message"]
    assert "This model's maximum context length is 8192 tokens" in error["message"]


def test_minus_one_is_a_random_seed_and_no_limit(server):
    assert SamplingParams(seed=-1) == SamplingParams()
    assert len({server.choice(prompt="a", seed=-1, temperature=9, max_tokens=4)["text"] for _ in range(2)}) == 2
    unlimited = server.ask(**ASKED | {"max_tokens": -1, "stop": "10"})
    assert (unlimited["choices"][0]["finish_reason"], unlimited["usage"]["completion_tokens"] > 16) == ("stop", True)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"extra_body": {"top_k": 5, "n": 3}, "n": 2, "best_of": 2}, {"top_k": 5, "n": 2}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"stop_sequences": ["a"], "max_output_tokens": 4}, {"stop": ["a"], "max_tokens": 4}),
        ({"think": False}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled"}}, {"enable_thinking": True}),
        ({"reasoning": {"enabled": True, "effort": "low"}}, {"reasoning_effort": "low"}),
        ({"repeat_last_n": -1, "repeat_penalty": 1.1}, {"repeat_penalty": 1.1}),
    ],
)
def test_other_servers_fields_mean_what_they_mean_there(theirs, ours):
    assert translate_fields(theirs, ChatBody.__struct_fields__) == (ours, [])


def test_a_window_for_penalties_is_refused(server):
    assert server.post(**ASKED, repeat_last_n=64, repeat_penalty=1.1).json()["error"]["param"] == "repeat_last_n"


def test_an_unknown_field_is_named_in_a_header_and_in_the_log(server):
    response = server.post(**ASKED, temprature=1, user="me", **{"a\r\nb": 1})
    assert (text_of(response), response.headers["x-whimbrel-ignored"]) == (" 4", "temprature, a??b")
    wait_for(lambda: "temprature (did you mean temperature?)" in server.log)


def test_the_older_functions_get_the_older_reply(server):
    asked = {"model": "smol", "messages": user("Hi"), "functions": [WEATHER], "function_call": {"name": "weather"}}
    (choice,) = server.client.chat.completions.create(**asked, temperature=0).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name) == ("function_call", "weather")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(**asked, temperature=0)]
    assert (
        "".join(delta["function_call"]["arguments"] for delta in deltas if "function_call" in delta) == call.arguments
    )


@pytest.mark.parametrize(("wrapper", "start"), [({"name": "a"}, "{"), ({"name": "a", "enum": [[7]]}, "[")])
def test_a_json_schema_without_its_schema_key_is_served(server, wrapper, start):
    response_format = {"type": "json_schema", "json_schema": wrapper}
    message = server.choice(messages=user("Hi"), max_tokens=1, response_format=response_format)["message"]
    assert (message["content"][0], message["refusal"]) == (start, None)


def test_a_last_assistant_message_is_continued_only_where_that_is_asked_for(server, thinker):
    def prompt(running, **more):
        body = {"messages": [*user("Hi"), {"role": "assistant", "content": "Well,"}], **more}
        headers = {"x-api-key": running.client.api_key}
        tokens = running.http.post("/tokenize", json=body, headers=headers).json()["tokens"]
        return running.http.post("/detokenize", json={"tokens": tokens}, headers=headers).json()["prompt"]

    assert prompt(server).endswith("assistant\n")
    assert prompt(server, continue_final_message=True).endswith("Well,")
    assert prompt(thinker).endswith("Well,")  # it has --prefill-assistant
    assert prompt(thinker, continue_final_message=False).endswith("<think>\n")
