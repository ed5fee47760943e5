"""OpenAI's routes, on a real text model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.servers import user

CAPITAL = user("What is the capital of France?")
COUNTING = {"prompt": "1, 2, 3, 4, 5,", "temperature": 0, "max_tokens": 12}
STORY = {"prompt": "Once upon a time", "max_tokens": 10, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}


def all_reduce(chunks, index=0):
    """The whole choice of a completion that its chunks amount to."""
    parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    whole = parts[0] | parts[-1] | {"text": "".join(part["text"] for part in parts)}
    if "token_ids" in whole:
        whole["token_ids"] = [token_id for part in parts for token_id in part["token_ids"]]
    if whole["logprobs"]:
        whole["logprobs"] = {key: [x for part in parts for x in part["logprobs"][key]] for key in whole["logprobs"]}
    return whole


def test_the_official_client_gets_a_right_answer_whole_and_streamed(server):
    asked = {
        "model": "smol",
        "messages": CAPITAL,
        "temperature": 0,
        "max_completion_tokens": 30,
        "logprobs": True,
        "top_logprobs": 3,
    }
    whole = server.client.chat.completions.create(**asked)
    with server.client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    (choice,), (streamed_choice,) = whole.choices, streamed.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == streamed_choice.finish_reason == "stop"
    assert choice.message.content == streamed_choice.message.content
    assert choice.logprobs.content == streamed_choice.logprobs.content
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == len(choice.logprobs.content)
    assert all(len(entry.top_logprobs) == 3 for entry in choice.logprobs.content)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode() == choice.message.content + "<|im_end|>"


def test_replies_fit_the_official_types(server):
    openai.types.chat.ChatCompletion.model_validate(server.ask(messages=CAPITAL, max_tokens=2, logprobs=True))
    openai.types.Completion.model_validate(server.ask(**STORY))
    for chunk in server.stream(messages=CAPITAL, max_tokens=2, stream_options={"include_usage": True}):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)


@pytest.mark.parametrize("asked", [{"messages": CAPITAL}, {"prompt": "Hello"}])
def test_a_stream_ends_with_one_finish_and_then_usage(server, asked):
    *chunks, last = server.stream(**asked, max_tokens=2, ignore_eos=True, stream_options={"include_usage": True})
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] - last["usage"]["prompt_tokens"] == last["usage"]["completion_tokens"] == 2
    assert all("usage" not in chunk for chunk in server.stream(**asked, max_tokens=2))


@pytest.mark.parametrize("extra", [{}, {"echo": True}, {"stop": ["e ", " t"]}, {"n": 3}, {"prompt": ["One", [504]]}])
def test_a_stream_adds_up_to_the_whole_reply(server, extra):
    asked = STORY | {"seed": 5} | extra
    chunks = server.stream(**asked)
    for choice in server.ask(**asked)["choices"]:
        assert all_reduce(chunks, choice["index"]) == choice


def test_a_character_made_of_several_tokens_is_streamed_whole_or_not_at_all(server, tokenizer):
    asked = {"prompt": "🦤" * 12, "temperature": 0}
    size = len(tokenizer.encode("🦤").ids)
    for max_tokens in range(size, 2 * size + 1):
        chunks = server.stream(**asked, max_tokens=max_tokens)
        assert all_reduce(chunks)["text"] == "🦤" * (max_tokens // size)
    assert server.choice(**asked, max_tokens=2 * size - 1)["text"] == "🦤"


def test_bytes_that_are_no_text_give_valid_json(server, tokenizer):
    stray_byte = tokenizer.encode("🦤").ids[-1]
    asked = {"prompt": "a", "max_tokens": 3, "temperature": 0, "logit_bias": {stray_byte: 100}, "logprobs": 1}
    choice = server.choice(**asked)
    assert choice["text"] == tokenizer.decode([stray_byte] * 3)
    assert all_reduce(server.stream(**asked)) == choice


def test_a_stop_string_over_several_tokens_is_not_shown_and_ends_the_work(server):
    asked = COUNTING | {"stop": "7, 8", "max_tokens": 5000, "ignore_eos": True}
    before = server.wait_for_load(num_running=0)
    reply = server.ask(**asked)
    assert all_reduce(server.stream(**asked)) == reply["choices"][0]
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (" 6, ", "stop")
    assert reply["usage"]["completion_tokens"] == 8
    assert server.wait_for_load(num_running=0)["num_output_tokens"] - before["num_output_tokens"] < 5000


def test_text_that_only_begins_like_a_stop_string_is_all_shown(server):
    assert all_reduce(server.stream(**COUNTING, stop=["7, 9", "9, x"]))["text"] == " 6, 7, 8, 9,"


def test_min_tokens_holds_off_the_end(server):
    asked = {"messages": CAPITAL, "max_tokens": 9, "logit_bias": {"2": 100}}
    assert server.ask(**asked)["usage"]["completion_tokens"] == 1
    assert server.ask(**asked, min_tokens=4)["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_the_narrowest_sampling_is_greedy(server, narrow):
    assert server.choice(**STORY | narrow) == server.choice(**STORY, temperature=0, top_p=1)


def test_a_seeded_request_has_the_same_bits_alone_and_among_others(server):
    alone = server.choice(**STORY, seed=7)
    others = [STORY | {"prompt": "Far away " * count} for count in range(1, 9)]
    with ThreadPoolExecutor(9) as pool:
        *_, among = pool.map(lambda asked: server.choice(**asked), [*others, STORY | {"seed": 7}])
    assert among == alone


def test_the_answers_of_n_differ_and_the_first_keeps_the_seed(server):
    reply = server.ask(**STORY, temperature=2, seed=-2, n=3)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
    assert len({choice["text"] for choice in reply["choices"]}) == 3
    assert reply["choices"][0] == server.choice(**STORY, temperature=2, seed=-2)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 30)


def test_unseeded_requests_differ(server):
    assert server.choice(**STORY, temperature=5) != server.choice(**STORY, temperature=5)


def test_echo_scores_the_prompt_with_finite_logprobs(server):
    prompt = "The 🦤 is<|im_end|> extinct"
    choice = server.choice(prompt=prompt, echo=True, logprobs=1, top_k=1, max_tokens=2, logit_bias={504: 100})
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(prompt)
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, logprob, top, offset in list(zip(*logprobs.values(), strict=True))[1:]:
        assert top[token] == logprob <= 0
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


def test_a_prompt_is_scored_as_it_was_generated(server):
    made = server.choice(**STORY, seed=1)
    token_ids = made["prompt_token_ids"] + made["token_ids"]
    scored = server.choice(prompt=token_ids, echo=True, logprobs=2, max_tokens=0, prompt_logprobs=2)
    assert scored["text"] == STORY["prompt"] + made["text"]
    assert scored["logprobs"]["token_logprobs"][4:] == made["logprobs"]["token_logprobs"]
    assert scored["prompt_logprobs"][-1][str(token_ids[-1])]["logprob"] == made["logprobs"]["token_logprobs"][-1]
    assert server.choice(prompt="Hello", echo=True, max_tokens=0)["text"] == "Hello"


def test_usage_counts_cached_tokens_within_a_salt(server):
    def cached(salt):
        usage = server.ask(prompt=list(range(1000, 1070)), max_tokens=1, cache_salt=salt)["usage"]
        assert usage["prompt_tokens"] == 70
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


def test_each_form_of_a_message_gives_the_same_prompt(server):
    def prompt_ids(role, wrap, nothing):
        turns = [(role, wrap("Be brief.")), ("user", wrap("hi")), ("assistant", nothing), ("user", wrap("hi"))]
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.choice(messages=messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"]

    assert prompt_ids("system", str, "") == prompt_ids("developer", lambda text: [{"type": "text", "text": text}], None)


def test_any_model_name_is_answered_under_a_served_one(server):
    names = [server.ask(prompt="a", max_tokens=1, model=name)["model"] for name in ("other/name", "gpt-4o", None)]
    assert names == ["other/name", "smol", "smol"]
    assert [model.id for model in server.client.models.list()] == ["smol", "other/name"]
    assert server.client.models.retrieve("other/name").max_model_len == 8192


def test_a_reply_names_a_worker_that_health_lists(server):
    health = server.http.get("/health").json()
    assert (health["status"], health["workers"][0]["state"]) == ("ok", "ready")
    for stream in (False, True):
        response = server.post(prompt="a", max_tokens=1, stream=stream)
        assert response.headers["x-whimbrel-worker"] == str(health["workers"][0]["id"])
