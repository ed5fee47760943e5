"""A server with very little capacity, whose checkpoint has sampling defaults and more tokens than its tokenizer."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.servers import serving, user, warmed


@pytest.fixture(scope="module")
def cramped(tiny_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cramped")
    shutil.copytree(
        tiny_checkpoint("llama"), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 49200}))
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 5}))
    pool = ["--block-size", 16, "--kv-cache-memory", "32KiB"]  # four blocks
    limits = ["--max-n", 200, "--max-logprobs", 120, "--max-reply-entries", 1000]
    limits += ["--max-num-seqs", 4, "--max-queued-requests", 150]
    with serving("--model", warmed(folder), "--load-format", "dummy", *pool, *limits, "--stream-by-default") as running:
        yield running


@pytest.mark.parametrize("length", [64, 65, 80])
def test_a_prompt_that_cannot_fit_is_refused_with_both_counts(cramped, length):
    response = cramped.post(prompt=[5] * length)
    assert response.status_code == 400
    assert f"{length} tokens, but the KV cache holds 64" in response.json()["error"]["message"]


@pytest.mark.parametrize("length", [60, 63])
def test_an_answer_ends_where_the_context_does(cramped, length):
    reply = cramped.ask(prompt=[5] * length, max_tokens=100, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 64)


def test_requests_that_fit_only_one_at_a_time_all_finish_as_they_would_alone(cramped):
    def answer(token_id):
        return cramped.choice(prompt=[token_id] * 20, max_tokens=28, ignore_eos=True, logprobs=1)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(10, 14))) == list(map(answer, range(10, 14)))


def test_a_flag_raises_a_limit(cramped):
    assert len(cramped.ask(prompt="a", max_tokens=1, n=154)["choices"]) == 154
    assert (
        len(
            cramped.choice(messages=user("a"), max_tokens=1, top_logprobs=120)["logprobs"]["content"][0]["top_logprobs"]
        )
        == 120
    )


def test_a_request_that_the_queue_could_never_take_is_not_told_to_try_again(cramped):
    response = cramped.post(prompt="a", n=155)
    assert response.status_code == 400
    assert "155 answers, and the limit is 154 (--max-queued-requests)" in response.json()["error"]["message"]


def test_a_whole_reply_stops_collecting_logprobs_at_the_limit_and_a_stream_goes_on(cramped):
    asked = {"prompt": "a", "logprobs": 99, "ignore_eos": True}
    assert cramped.ask(**asked, max_tokens=10)["usage"]["completion_tokens"] == 10
    assert "(--max-reply-entries)" in cramped.post(**asked, max_tokens=11, stream=False).json()["error"]["message"]
    assert cramped.stream(**asked, max_tokens=11)[-1]["timings"]["predicted_n"] == 11


def test_defaults_come_from_the_generation_config(cramped):
    asked = {"prompt": "Hello", "ignore_eos": True}
    assert cramped.choice(**asked) == cramped.choice(**asked, temperature=0, max_tokens=5)
    assert cramped.choice(**asked) != cramped.choice(**asked, top_k=0, temperature=100)


def test_a_token_that_the_tokenizer_lacks_is_counted_and_has_no_text(cramped):
    choice = cramped.choice(prompt=[49190], echo=True, logit_bias={49199: 100}, max_tokens=2, logprobs=0)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", ["token_id:49190", *["token_id:49199"] * 2])


def test_stream_by_default_yields_to_the_request(cramped):
    assert cramped.post(prompt="a").text.endswith("data: [DONE]\n\n")
    assert cramped.post(prompt="a", stream=False).json()["object"] == "text_completion"
