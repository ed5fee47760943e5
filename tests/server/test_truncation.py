"""A prompt is cut only when its request asks, and the reply says so."""

import asyncio
import json
import subprocess

import pytest

from tests.server.scripted import END
from tests.server.servers import WHIMBREL, user
from whimbrel import LLM, SamplingParams
from whimbrel.core.errors import ContextError
from whimbrel.core.request import Prompt
from whimbrel.prompts.prepared import PreparedPrompt, Truncation
from whimbrel.serving.truncation import truncate_text

SYSTEM = {"role": "system", "content": "Be brief."}


def chat(num_turns):
    """Each turn has about 100 tokens."""
    messages = [SYSTEM]
    for turn in range(num_turns):
        messages += [*user(f"Question {turn}:" + " word" * 80), {"role": "assistant", "content": f"Answer {turn}."}]
    return messages[:-1]


def num_tokens(server, messages):
    return server.http.post("/tokenize", json={"messages": messages}).json()["count"]


def test_nothing_is_cut_unless_the_request_asks_and_the_prompt_is_too_long(scripted, script):
    script.say("Yes.")
    assert "prompt is too long" in scripted.post(messages=chat(30)).json()["error"]["message"]
    assert "truncated" not in scripted.ask(messages=chat(3), truncate_prompt_tokens=-1)
    assert "truncate_prompt_tokens" in scripted.post(prompt="a", truncate_prompt_tokens=0).json()["error"]["message"]


def test_a_chat_loses_as_few_of_its_oldest_turns_as_will_do(scripted, script):
    script.say("Yes.")
    messages = chat(30)
    kept = [SYSTEM, *messages[-5:]]
    limit = num_tokens(scripted, kept) + 50
    whole = scripted.ask(messages=messages, truncate_prompt_tokens=limit)
    *_, last = scripted.stream(messages=messages, truncate_prompt_tokens=limit)
    scripted.ask(messages=kept)
    assert len(set(script.prompts)) == 1
    lost = {"messages": 54, "tokens": num_tokens(scripted, messages) - num_tokens(scripted, kept)}
    assert whole["truncated"] == last["truncated"] == lost


def test_a_growing_chat_that_is_cut_to_the_context_mostly_stays_cached(scripted, script):
    script.say("Yes.")
    usages = [scripted.ask(messages=chat(turns), truncate_prompt_tokens=-1)["usage"] for turns in range(30, 41)]
    assert all(1200 < usage["prompt_tokens"] <= 2048 - 256 for usage in usages)
    assert sum(usage["prompt_tokens_details"]["cached_tokens"] > 1000 for usage in usages) >= 8


def test_an_agent_keeps_its_task_and_each_call_its_result(scripted, script):
    script.say("Yes.")
    messages = [SYSTEM, *user("The task.")]
    for turn in range(30):
        calls = [{"id": str(turn), "type": "function", "function": {"name": f"step{turn}", "arguments": "{}"}}]
        result = {"role": "tool", "tool_call_id": str(turn), "content": f"Result {turn}:" + " word" * 80}
        messages += [{"role": "assistant", "tool_calls": calls}, result]
    assert scripted.ask(messages=messages, truncate_prompt_tokens=300)["truncated"]["messages"] == 56
    scripted.ask(messages=messages[:2] + messages[-4:])
    assert len(set(script.prompts)) == 1


@pytest.mark.parametrize("num_words", [3000, 500_000])
def test_a_last_turn_that_is_too_long_loses_its_start_and_keeps_the_template(scripted, script, num_words):
    script.say("Yes.")
    reply = scripted.ask(
        messages=[*chat(2), *user("First" + " word" * num_words + " last?")], truncate_prompt_tokens=60
    )
    assert 58 <= reply["usage"]["prompt_tokens"] <= 60
    assert reply["truncated"]["messages"] == 3
    assert (reply["truncated"]["tokens"] is None) == (num_words > 3000)
    assert script.prompts[0].startswith(f"<|im_start|>system\nBe brief.{END}<|im_start|>user\n")
    assert script.prompts[0].endswith(f" word last?{END}<|im_start|>assistant\n")


def test_a_system_message_is_never_cut(scripted):
    messages = [{"role": "system", "content": "word " * 100}, *user("Hi")]
    assert "cannot be cut to 50" in scripted.post(messages=messages, truncate_prompt_tokens=50).text


def test_a_plain_prompt_keeps_its_last_tokens_and_space_for_the_answer(scripted, script):
    script.say("Yes.")
    token_ids = list(range(100, 3100))
    for limit, num_kept in ((10, 10), (-1, 2032), (5000, 2032)):
        reply = scripted.ask(prompt=token_ids, truncate_prompt_tokens=limit, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == token_ids[-num_kept:]
        assert reply["truncated"] == {"messages": 0, "tokens": 3000 - num_kept}


@pytest.mark.parametrize(("length", "num_lost"), [(50, 47), (500, None)])
def test_a_plain_prompt_keeps_its_bos(length, num_lost):
    async def encode(text):
        if len(text) > 100:
            raise ContextError("It is far too long.")
        return PreparedPrompt(Prompt([1, *text.encode()]), {}, text)

    cut = asyncio.run(truncate_text("xyz".rjust(length), encode, 4, bos_ids=[1]))
    assert (cut.prompt.token_ids, cut.truncation) == ([1, *b"xyz"], Truncation(0, num_lost))


def test_the_library_and_run_batch_cut_as_the_server_does(scripted, script, tmp_path):
    script.say("Yes.")
    body = {"messages": chat(10), "truncate_prompt_tokens": 300, "max_tokens": 1}
    expected = scripted.ask(**body)["truncated"]
    with LLM(script.folder, load_format="dummy", threads=1) as llm:
        (output,) = llm.chat(chat(10), SamplingParams(max_tokens=1, truncate_prompt_tokens=300), use_tqdm=False)
    assert output.truncated == Truncation(**expected)
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "body": body}))
    flags = ["--load-format", "dummy", "--threads", "1", "-i", tmp_path / "in", "-o", tmp_path / "out"]
    subprocess.run([*WHIMBREL, "run-batch", script.folder, *flags], check=True)
    assert json.loads((tmp_path / "out").read_text())["response"]["body"]["truncated"] == expected
