"""Ollama's API, through its SDK."""

import json

import jsonschema
import ollama
import pytest

from tests.server.scripted import TEMPLATE
from tests.server.sdks import PICTURE, SHAPE, TOOL_LOOP, WORKING, ollama_client
from tests.server.servers import user
from whimbrel.server.ollama.body import OllamaTurn, _OpenCalls


@pytest.fixture(scope="module")
def client(scripted):
    return ollama_client(scripted)


@pytest.fixture(params=["whole", "streamed"])
def chat(client, request):
    def chat(**body):
        if request.param == "whole":
            return client.chat("tiny:latest", **body)
        *pieces, last = client.chat("tiny:latest", stream=True, **body)
        assert not any(piece.done for piece in pieces) and not last.message.content
        last.message.content = "".join(piece.message.content for piece in pieces)
        last.message.thinking = "".join(piece.message.thinking or "" for piece in pieces)
        last.message.tool_calls = [call for piece in pieces for call in piece.message.tool_calls or ()]
        return last

    return chat


def test_a_tool_loop_with_thinking_is_the_prompt_of_a_chat_completion(chat, scripted, script):
    script.say(WORKING, after={"Snow": "Rome."})
    messages, tools = TOOL_LOOP["messages"][:2], TOOL_LOOP["tools"]
    first = chat(messages=messages, tools=tools, think=True).message
    assert (first.thinking, first.content) == ("Two cities.", "I look.")
    assert [call.function.arguments for call in first.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [{"role": "tool", "tool_name": "weather", "content": each} for each in ("Snow", "Sun")]
    second = chat(messages=[*messages, first, *results], tools=tools)
    assert (second.model, second.done, second.done_reason, second.message.content) == ("tiny", True, "stop", "Rome.")
    usage = scripted.ask(**TOOL_LOOP)["usage"]
    assert script.prompts[1] == script.prompts[2]
    assert (second.prompt_eval_count, second.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert second.total_duration > second.prompt_eval_duration > 0


def test_a_format_holds_a_random_model(chat, script):
    script.say(None)
    reply = chat(messages=user("Hi"), format=SHAPE, think=False, options={"seed": 1})
    jsonschema.validate(json.loads(reply.message.content), SHAPE)
    reply = chat(messages=user("Hi"), format="json", think=False, options={"num_predict": 3, "seed": 1})
    assert reply.message.content.startswith("{")


def test_options_give_the_bits_of_a_chat_completion(server):
    shared = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 3, "repeat_penalty": 1.2, "num_predict": 8}
    expected = server.choice(messages=user("Tell a story."), top_logprobs=2, **shared)
    body = dict(options=shared, logprobs=True, top_logprobs=2)
    whole = ollama_client(server).generate("smol", "Tell a story.", **body)
    pieces = list(ollama_client(server).generate("smol", "Tell a story.", stream=True, **body))
    assert whole.response == "".join(piece.response for piece in pieces) == expected["message"]["content"]
    assert whole.logprobs == [each for piece in pieces for each in piece.logprobs or ()]
    assert [each.logprob for each in whole.logprobs] == [each["logprob"] for each in expected["logprobs"]["content"]]
    assert whole.done_reason == pieces[-1].done_reason == "length"


def test_generate_applies_the_template_unless_raw_and_both_routes_take_images(client, script):
    script.say("<think>\nHm.\n</think>\n\nRed.")
    reply = client.generate("tiny", "What?", system="Be brief.", images=[PICTURE])
    assert (reply.thinking, reply.response) == ("Hm.", "Red.")
    client.chat("tiny", [TOOL_LOOP["messages"][0], {"role": "user", "content": "What?", "images": [PICTURE]}])
    assert client.generate("tiny", "<image>What?", images=[PICTURE], raw=True).response.startswith("<think>")
    templated, chatted, raw = script.prompts
    assert templated == chatted and "<global-img>" in chatted
    assert raw.startswith("<fake_token_around_image>") and raw.endswith("What?")


def test_a_prompt_is_never_cut_in_silence(scripted, script):
    script.say("Yes.")
    messages = [*user("word " * 500), {"role": "assistant", "content": "Well."}, *user("Hi")]
    body = {"messages": messages, "stream": False, "options": {"num_ctx": 100, "num_gpu": 1, "mirostat": 2}}
    whole = scripted.http.post("/api/chat", json=body)
    assert whole.json()["prompt_eval_count"] > 500 and "truncated" not in whole.json()
    assert whole.headers["x-whimbrel-ignored"] == "options.mirostat, options.num_ctx"
    cut = scripted.http.post("/api/chat", json=body | {"truncate": True}).json()
    assert cut["truncated"] == {"messages": 2, "tokens": whole.json()["prompt_eval_count"] - cut["prompt_eval_count"]}


def test_the_model_is_described_as_editors_need_it(client, scripted):
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("tiny")
    assert (listed.model, listed.details.family, loaded.context_length) == ("tiny", "idefics3", 2048)
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 2048
    assert (shown.capabilities, shown.template) == (["completion", "tools", "vision", "thinking"], TEMPLATE)
    assert all(part.isdigit() for part in scripted.http.get("/api/version").json()["version"].split("."))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"prompt": "word " * 3000}, "prompt is too long"),
        ({"images": ["AAAA"]}, r"images\[0\]"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"context": [1]}, "/api/chat"),
        ({"options": {"temperature": -1}}, "temperature must be"),
        ({"format": {"type": "nothing"}}, "format"),
        ({"prompt": "", "keep_alive": 0}, "stays loaded"),
    ],
)
def test_a_wrong_request_is_refused_in_ollama_s_shape(client, wrong, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        list(client.generate(**{"model": "tiny", "prompt": "Hi", "stream": True} | wrong))
    assert caught.value.status_code == 400 and isinstance(caught.value.error, str)


def test_a_result_answers_the_first_open_call_that_it_can():
    calls = _OpenCalls([("1", "a"), ("2", "b"), ("3", "a"), ("4", "b")])
    results = [{"tool_name": "b"}, {"tool_call_id": "1"}, {"tool_name": "a"}, {"tool_name": "a"}, {}, {}]
    assert [calls.close(OllamaTurn("tool", **each)) for each in results] == ["2", "1", "3", None, "4", None]
