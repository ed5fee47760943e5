"""What holds for every protocol: guards, the log, signs of life, and errors inside a stream."""

import json
import re
from contextlib import ExitStack, contextmanager

import anthropic
import ollama
import openai
import pytest

from tests.server.scripted import PROGRAM
from tests.server.sdks import anthropic_client, ollama_client, openai_client
from tests.server.servers import serving, user, wait_for

HEARTBEATS = {
    "/v1/chat/completions": r"^: keep-alive",
    "/v1/messages": r"^event: ping",
    "/v1/responses": r"^event: response\.in_progress",
    "/api/chat": r'"content":""',
    "/api/generate": r'"response":""',
}
every_route = pytest.mark.parametrize("path", HEARTBEATS)


def body_for(path, text="Hi", **more):
    asked = {"/v1/responses": {"input": text}, "/api/generate": {"prompt": text}}.get(path, {"messages": user(text)})
    return asked | {"stream": True} | more


def message_of(path, response):
    """It fails on another protocol's shape."""
    content = response.json()
    assert (content.get("type") == "error") == (path == "/v1/messages")
    assert isinstance(content["error"], str) == path.startswith("/api/")
    return content["error"] if path.startswith("/api/") else content["error"]["message"]


@contextmanager
def held(script):
    script.hold.touch()
    try:
        yield
    finally:
        script.hold.unlink()


def rest_after_heartbeats(server, script, path, **body):
    """The worker is held until the stream has shown life three times."""
    with ExitStack() as stack:
        with held(script):
            lines = stack.enter_context(server.http.stream("POST", path, json=body_for(path, **body))).iter_lines()
            for _ in range(3):
                next(line for line in lines if re.search(HEARTBEATS[path], line))
        return "\n".join(lines)


@pytest.fixture(scope="module")
def on_demand(script):
    flags = ["--load-format", "dummy", "--max-model-len", 64, "--threads", 1, "--idle-timeout", 3600]
    with serving(script.folder, *flags, "--max-stored-responses-size", 0, program=PROGRAM) as server:
        yield server


def unload(server):
    client = ollama_client(server)
    assert client.generate("any", keep_alive=0).done_reason == "unload"
    wait_for(lambda: not client.ps().models)


@every_route
def test_guards_refuse_in_the_protocol_s_shape_and_the_log_says_why(scripted, path):
    for status, words, options in [
        (401, "API key is wrong", {"headers": {"authorization": "Bearer wrong"}}),
        (403, "Pages of", {"headers": {"origin": "http://elsewhere.test"}}),
        (405, "takes POST", {"method": "PUT"}),
        (400, "not valid JSON", {"content": "{"}),
        (413, "JSON values", {"content": "[" * 600_000}),
        (400, "Shorten the prompt", {"json": body_for(path, "secret " * 3000)}),
    ]:
        response = scripted.http.request(**{"method": "POST", "url": path} | options)
        assert response.status_code == status and words in message_of(path, response)
        pattern = f"{path} {status} .*{response.headers['x-request-id']} cause=.*{words}"
        wait_for(lambda pattern=pattern: re.search(pattern, scripted.log))
    assert "secret" not in scripted.log


@pytest.mark.parametrize(
    "wrong",
    [
        {"messages": [{"role": "secret", "content": "a"}]},
        {"messages": user([{"type": "image_url", "image_url": "data:secret"}])},
        {"messages": user([{"type": "file", "file": {"filename": "secret.pdf", "file_data": "JVBERi0x"}}])},
        {"messages": user("a"), "guided_regex": "(secret"},
        {"messages": user("a"), "tool_choice": {"secret": "secret\nforged line"}},
    ],
)
def test_a_logged_cause_stops_where_it_would_quote_the_request(scripted, wrong):
    request_id = scripted.post(**wrong).headers["x-request-id"]
    (line,) = wait_for(lambda: [line for line in scripted.log.splitlines() if request_id in line])
    assert json.loads(line.partition(" cause=")[2])
    assert "secret" not in scripted.log


@every_route
def test_a_stream_shows_life_while_its_prompt_waits(scripted, script, path):
    script.say("Yes")
    assert '"Yes"' in rest_after_heartbeats(scripted, script, path)


@every_route
def test_a_stream_shows_life_while_its_model_loads(on_demand, script, path):
    script.say("Yes")
    unload(on_demand)
    assert '"Yes"' in rest_after_heartbeats(on_demand, script, path)


def test_after_a_long_wait_a_message_gets_events_that_claude_code_counts_and_still_adds_up(scripted, script):
    script.say("Yes")
    messages, body = anthropic_client(scripted).messages, dict(model="a", messages=user("Hi"))
    with ExitStack() as stack:
        with held(script):
            stream = stack.enter_context(messages.stream(**body, max_tokens=9))
            assert [next(stream).type for _ in range(3)] == ["message_start", "message_delta", "message_delta"]
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == ("Yes", "end_turn", 2)
    num_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert num_tokens == messages.count_tokens(**body).input_tokens


def test_each_sdk_raises_a_refusal_that_comes_after_its_stream_has_opened(on_demand, script):
    unload(on_demand)
    long = "word " * 100
    with held(script):
        messages = anthropic_client(on_demand).messages.create(
            model="a", max_tokens=1, messages=user(long), stream=True
        )
        responses = openai_client(on_demand).responses.create(model="a", input=long, stream=True)
        chunks = on_demand.client.chat.completions.create(model="a", messages=user(long), stream=True)
        lines = ollama_client(on_demand).generate("a", long, stream=True)
        next(lines)
        with on_demand.http.stream("POST", "/v1/responses", json=body_for("/v1/responses")):
            pass  # a client that gives up harms no other
    streams = [(messages, anthropic.APIStatusError), (responses, openai.APIError), (chunks, openai.APIError)]
    for stream, error in [*streams, (lines, ollama.ResponseError)]:
        with pytest.raises(error, match="prompt is too long"):
            list(stream)
    unload(on_demand)  # which waits for every lease


def test_ollama_s_clients_see_and_load_a_model_that_is_not_loaded(on_demand):
    unload(on_demand)
    client = ollama_client(on_demand)
    assert "thinking" in client.show("any").capabilities and client.list().models and not client.ps().models
    assert client.chat("any").done_reason == "load"
    assert len(client.ps().models) == 1


def test_a_response_says_when_it_could_not_be_stored(on_demand, script):
    script.say("Yes")
    assert on_demand.http.post("/v1/responses", json={"input": "Hi"}).json()["store"] is False
