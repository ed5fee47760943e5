"""What is untidy is read as it was meant; what is wrong is named, and the server goes on."""

import json

import openai
import pytest

from tests.server.servers import strict_json, user

TIDY = {"prompt": "Once upon a time", "max_tokens": 3, "temperature": 0.5, "seed": 3, "top_k": 5}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


@pytest.mark.parametrize(
    "untidy",
    [
        {"max_tokens": "3", "temperature": "0.5", "top_k": 5.0, "stream": "false"},
        {"max_tokens": 100, "max_completion_tokens": 3},
        {"max_tokens": None, "n_predict": 3},
        dict.fromkeys(["stop", "n", "top_p", "logit_bias", "logprobs", "echo", "stream_options", "tools"]),
        {"stop": "", "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "best_of": 1},
        {"user": "someone", "metadata": {"a": 1}, "logprobs": False, "stream_options": {"include_usage": True}},
        {"prompt": ["Once upon a time"]},
        {"max_tokens": None, "num_predict": 3, "seed": None, "random_seed": 3},
        {"top_n_sigma": -1, "repeat_last_n": 64, "repeat_penalty": 1.0, "logit_bias": [], "do_sample": True},
        {"repeat_last_n": 0, "repeat_penalty": 2, "presence_penalty": 2},
    ],
)
def test_an_untidy_request_gets_the_tidy_one_s_answer(server, untidy):
    assert server.choice(**TIDY | untidy) == server.choice(**TIDY)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_body_is_json_whatever_its_label_and_encoding(server, encoding):
    content = json.dumps(TIDY).encode(encoding)
    response = server.http.post("/v1/completions", content=content, headers={"content-type": "text/plain"})
    assert response.json()["choices"][0] == server.choice(**TIDY)


WRONG = {
    "temperature": [-1, "warm", float("nan"), float("inf"), True, [1], 10**400],
    "top_p": [1.5, -0.1],
    "top_k": [-2, 1.5, 2**70],
    "max_tokens": [0, -3, True, 2**40, "\ud83d"],
    "min_tokens": [4],
    "n": [0, 10**6],
    "seed": [2**64, "x"],
    "stop": [5, [5], ["\ud83d"], {"a": 1}],
    "stop_token_ids": [[49152], [-1], 3],
    "logit_bias": [{"49152": 1}, {"x": 1}, {"5": 1000}, [1], [["word", 1]]],
    "logprobs": [-1, 10**6],
    "repetition_penalty": [0],
    "presence_penalty": [3],
    "stream": ["perhaps"],
    "stream_options": [True],
    "cache_salt": [5, "\ud83d", "x" * 2000],
    "prompt": [None, "", [], [[]], [49152], [-1], [2**70], [1.5], [True], [1, "a"], 5, {}, "\ud83d", ["a"] * 1025],
    "suffix": ["end"],
    "best_of": [2],
    "top_n_sigma": [1.5],
    "mirostat_mode": [2],
    "n_probs": [3],
    "do_sample": ["no"],
    "response_format": [{"type": "xml"}, {"type": "json_schema"}, "json"],
    "tools": [[{"type": "function", "function": {"name": "f"}}]],
    "truncate_prompt_tokens": [0, -2, "left"],
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_value_is_refused_by_name(server, name):
    for value in WRONG[name]:
        assert error_of(server.post(**TIDY | {"stream": True, name: value}))["param"] == name, value


@pytest.mark.parametrize(
    "wrong",
    [
        {"messages": []},
        {"messages": "hi"},
        {"messages": [{"role": "user", "content": 5}]},
        {"messages": user([{"type": "image_url", "image_url": {"url": PIXEL}}])},
        {"top_logprobs": 1000},
        {"top_logprobs": 2, "logprobs": False},
        {"echo": True},
    ],
)
def test_a_wrong_chat_request_is_refused_by_name(server, wrong):
    assert error_of(server.post(**{"messages": user("hi")} | wrong))["param"].startswith(next(iter(wrong)))


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xff\xff", b"1" * 5000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(server, content):
    assert "JSON" in error_of(server.http.post("/v1/completions", content=content))["message"]


def test_a_wrong_route_or_method_gets_an_error_object(server):
    assert "/v1/chat/completions" in error_of(server.http.post("/chat"), 404)["message"]
    assert "--root-path" in error_of(server.http.post("/llm/v1/chat/completions"), 404)["message"]
    assert "takes POST" in error_of(server.http.get("/v1/completions"), 405)["message"]
    error_of(server.http.get("/v1/models/absent"), 404)


def test_the_official_client_raises_its_own_error(server):
    with pytest.raises(openai.BadRequestError, match=r"9\d{3} tokens.*8192") as caught:
        server.client.chat.completions.create(model="smol", messages=user("1" * 9000))
    assert caught.value.type == "invalid_request_error"


def test_one_bad_prompt_of_a_list_starts_none(server):
    before = server.wait_for_load(num_running=0, num_waiting=0)
    error_of(server.post(prompt=[[5], [49152]], max_tokens=5000, ignore_eos=True))
    server.ask(prompt=[6], max_tokens=1)
    server.wait_for_load(num_running=0, num_output_tokens=before["num_output_tokens"] + 1)
