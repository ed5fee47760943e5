"""Past a limit comes a refusal that names it and its flag; at the limit, an answer."""

import asyncio
import json
import threading
from unittest.mock import MagicMock

import pytest

from tests.server.servers import user
from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import SamplingParams
from whimbrel.offline.outputs import Logprob
from whimbrel.server.encoding import MANY_ENTRIES, encode, encode_each
from whimbrel.server.openai.completions import TextChoice, TextCompletion, TextLogprobs
from whimbrel.serving import json_input
from whimbrel.serving.json_input import parse_json
from whimbrel.serving.limits import Limits
from whimbrel.serving.served_model import ServedModel
from whimbrel.serving.settings import ServerSettings

LONG = "x" * (2**20 + 1)
LONG_TOOLS = [{"type": "function", "function": {"name": "f", "description": LONG}}]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": user("") * 16385}, "messages", "16385 messages, and the limit is 16384 (--max-messages)"),
        ({"prompt": "a", "n": 129}, "n", "129, and the limit is 128 (--max-n)"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt", "1152 answers, and the limit is 1024 (--max-answers)"),
        ({"prompt": "a", "stop": ["x"] * 65}, "stop", "65 strings, and the limit is 64 (--max-stop-strings)"),
        ({"messages": user("a"), "stop": "x" * 1025}, "stop", "the limit is 1024 (--max-stop-length)"),
        ({"prompt": "a", "logprobs": 101}, "logprobs", "101, and the limit is 100 (--max-logprobs)"),
        ({"messages": user("a"), "top_logprobs": 101}, "top_logprobs", "(--max-logprobs)"),
        ({"messages": user("a"), "prompt_logprobs": 101}, "prompt_logprobs", "(--max-logprobs)"),
        ({"prompt": [5] * 400, "n": 128, "prompt_logprobs": 100}, "prompt_logprobs", "4194304 (--max-reply-entries)"),
        ({"prompt": [[5] * 8000] * 8, "n": 128, "echo": True}, "echo", "(--max-reply-entries)"),
        ({"prompt": "a", "guided_regex": LONG}, "guided_regex", "the limit is 1048576 (--max-schema-length)"),
        ({"prompt": "a", "grammar": LONG}, "grammar", "(--max-schema-length)"),
        ({"prompt": "a", "guided_choice": [""] * (2**20 + 2)}, "guided_choice", "(--max-schema-length)"),
        ({"messages": user("a"), "json_schema": {"const": LONG}}, "json_schema", "(--max-schema-length)"),
        ({"messages": user("a"), "tools": LONG_TOOLS}, "tools", "(--max-schema-length)"),
        ({"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(range(8193), 1)}, "logit_bias", "(--max-listed-tokens)"),
        ({"prompt": "a", "stop_token_ids": [5] * 49153}, "stop_token_ids", "only 49152 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_request_past_a_limit_is_refused_before_its_stream_begins(server, body, param, words):
    response = server.post(**body, stream=True)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert words in response.json()["error"]["message"]


def test_a_request_at_the_limits_is_answered(server):
    stop = [f"{number:x>1024}" for number in range(64)]
    choices = server.ask(prompt="a", max_tokens=1, n=128, stop=stop, logprobs=100, seed=0)["choices"]
    assert len(choices) == 128
    assert len(choices[-1]["logprobs"]["top_logprobs"][0]) >= 100


def test_a_conversation_that_is_only_tokenized_has_the_same_limits(server):
    bodies = {"--max-messages": {"messages": user("") * 16385}}
    bodies["--max-schema-length"] = {"messages": user("a"), "tools": LONG_TOOLS}
    for flag, body in bodies.items():
        assert flag in server.http.post("/tokenize", json=body).json()["error"]["message"]


@pytest.mark.parametrize(
    "route", ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize", "/lora-adapters"]
)
def test_every_route_limits_its_body(server, route):
    cases = [
        (b" " * (2**23 + 1), 413, "--max-body-size"),
        (iter([b" " * 2**20] * 9), 413, "--max-body-size"),  # with no length
        (b"[" + b"[]," * 2**19 + b"0]", 413, "--max-json-values"),
        (b"[" * 257 + b"]" * 257, 400, "--max-json-depth"),
        (b'{"a":' * 100_000, 400, "--max-json-depth"),
    ]
    for content, status, flag in cases:
        response = server.http.post(route, content=content)
        assert (response.status_code, flag in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_at_its_limits_is_read(encoding):
    def parse(value, **limits):
        return asyncio.run(parse_json(json.dumps(value).encode(encoding), ServerSettings(**limits), "body"))

    value = {"a": [[1, {}], "[[[[", []]}
    assert parse(value, max_json_depth=4, max_json_values=79) == value
    for limits in ({"max_json_depth": 3}, {"max_json_values": 78}):
        with pytest.raises(RequestError, match=next(iter(limits)).replace("_", "-")):
            parse(value, **limits)


def test_json_of_many_values_is_read_like_that_of_few(monkeypatch):
    monkeypatch.setattr(json_input, "_SLICE_BYTES", 8)
    monkeypatch.setattr(json_input, "_VALUES_IN_ONE_GO", 1)
    text = '{"a": [1, -2.5e3, true, null, "\\u00e9\n", {}], "b": %s}' % ("[" * 255 + "]" * 255)
    assert asyncio.run(parse_json(text.encode(), ServerSettings(), "body")) == json.loads(text, strict=False)
    for wrong, words in ((text[:-1], "not valid JSON"), ("[" * 5000, "--max-json-depth")):
        with pytest.raises(RequestError, match=words):
            asyncio.run(parse_json(wrong.encode(), ServerSettings(), "body"))


def test_a_schema_that_is_surely_too_long_is_refused_before_it_is_written_out():
    limits = Limits(max_schema_length=100)
    limits.check_schema_size({"enum": [1] * 40}, "guided_json")
    with pytest.raises(RequestError, match="guided_json has 199 characters or more"):
        limits.check_schema_size({"enum": [object()] * 200}, "guided_json")


def test_vllm_s_minus_one_asks_for_the_most_logprobs():
    Limits(max_logprobs="-1").check_sampling(SamplingParams(logprobs=1000))


@pytest.mark.parametrize("wrong", [float("nan"), 101.0, -101.0, True])
def test_one_wrong_bias_among_tidy_ones_is_found(wrong):
    with pytest.raises(RequestError, match="logit_bias must be a number"):
        SamplingParams(logit_bias={1: 0.0, 2: wrong, 3: 0.0})


def test_a_request_holds_a_place_in_the_queue_while_it_is_prepared():
    cluster, prompts = MagicMock(), MagicMock(backend=None, tool_template=None)
    served = ServedModel(ServerSettings(), MagicMock(), cluster, MagicMock(), prompts, MagicMock(), Limits())
    with pytest.raises(RequestError), served.preparing(), served.preparing():
        served.check_queue()
        raise RequestError("Its picture is unreadable.")
    served.check_queue()
    assert [call.args for call in cluster.check_queue.call_args_list] == [(1, 0), (1, 1), (1, 2), (1, 0)]


def test_a_large_reply_is_made_beside_the_event_loop_with_the_same_bytes():
    tables = [None, *({at: Logprob(-1.0, 1, "\u2028é")} for at in range(300))]
    choice = TextChoice(index=0, text="a", logprobs=TextLogprobs(["a"] * 129, [], [], []), prompt_logprobs=tables)
    replies = [TextCompletion(id="1", created=0, model="m", choices=choices) for choices in ([choice, choice], [])]

    def make():
        assert threading.current_thread() is not threading.main_thread()
        return replies

    assert asyncio.run(encode_each(make, MANY_ENTRIES + 1)) == list(map(encode, replies))


def test_a_large_reply_says_what_a_small_one_does(server):
    asked = {"prompt": list(range(3000, 3050)), "echo": True, "max_tokens": 1, "temperature": 0}
    small, large = (server.choice(**asked, logprobs=count) for count in (1, 100))
    assert server.stream(**asked, logprobs=100)[0]["choices"] == [large]
    assert large["logprobs"]["token_logprobs"] == small["logprobs"]["token_logprobs"]
    assert server.http.post("/tokenize", json={"prompt": "1" * 5000}).json()["tokens"] == [33] * 5000
