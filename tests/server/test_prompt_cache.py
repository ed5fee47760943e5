"""A hybrid model's prompt cache as a client sees it: between turns, and across the end of its server."""

import base64
import io
from random import Random

import psutil
import pytest
from PIL import Image

from tests.server.servers import serving, user, wait_for, warmed
from whimbrel.system.prompt_folder import PromptFolder

FLAGS = ("--threads", 1, "--kv-cache-memory", "64MiB")
SENTENCE = "the whimbrel probes soft mud for small crabs along many coasts in winter and flies north"


def prose(seed, num_words):
    return " ".join(Random(seed).choices(SENTENCE.split(), k=num_words))


def ask(server, **body):
    """What was answered, how many tokens the prompt has, and how many of them were cached."""
    scores = {"logprobs": True, "top_logprobs": 2} if "messages" in body else {"logprobs": 2}
    reply = server.ask(**{"max_tokens": 4, "seed": 1, "ignore_eos": True} | scores | body)
    usage = reply["usage"]
    return reply["choices"], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return warmed(tiny_checkpoint("qwen3_5"))


@pytest.fixture(scope="module")
def hybrid(model):
    with serving(model, *FLAGS) as running:
        yield running


def test_each_kind_of_follow_up_is_cached_the_first_time_and_has_the_bits_of_a_cold_one(hybrid):
    system, question = {"role": "system", "content": prose(0, 150)}, user(prose(1, 150))
    thinking, answer = prose(2, 60), prose(3, 70)
    history = [system, *question, {"role": "assistant", "content": f"{thinking} {answer}"}, *user(prose(4, 70))]
    follow_ups = {
        "next turn": [*history, {"role": "assistant", "content": prose(5, 9)}, *user("And then?")],
        "second question": [system, *user(prose(6, 20))],
        "edited": [system, *user(prose(1, 100) + " but why?"), *history[2:]],
        "shortened": history[:2],
        "thinking removed": [*history[:2], {"role": "assistant", "content": answer}, history[3]],
    }

    def tokens(messages):
        return hybrid.http.post("/tokenize", json={"messages": messages}).json()["tokens"]

    for name, messages in follow_ups.items():
        ask(hybrid, messages=history, cache_salt=name)
        choices, _, num_cached = ask(hybrid, messages=messages, cache_salt=name)
        pairs = zip(tokens(history), tokens(messages), strict=False)
        num_shared = next((place for place, (old, new) in enumerate(pairs) if old != new), None)
        num_shared = num_shared or min(len(tokens(history)), len(tokens(messages)))
        assert num_shared - 64 <= num_cached <= num_shared and num_cached, name
        assert ask(hybrid, messages=messages, cache_salt=f"cold {name}")[::2] == (choices, 0), name


def test_token_prompts_and_several_answers_share_their_prefix(hybrid):
    prompt = Random(0).choices(range(100, 9000), k=300)
    before = hybrid.load()["num_cached_tokens"]
    ask(hybrid, prompt=prompt, n=3)
    hybrid.wait_for_load(num_cached_tokens=before + 2 * 288)
    assert ask(hybrid, prompt=[*prompt[:200], 7, 8])[2] == 192


def test_prompts_outlast_a_shutdown_and_a_kill(model, tmp_path):
    first, second = user(prose(0, 200)), user(prose(1, 200))
    flags = (model, *FLAGS, "--prompt-cache-dir", tmp_path / "prompts")
    with serving(*flags) as server:
        first_answer, num_tokens, _ = ask(server, messages=first)
    with serving(*flags) as server:
        assert ask(server, messages=first)[::2] == (first_answer, (num_tokens - 1) // 32 * 32)
        second_answer, num_tokens, _ = ask(server, messages=second)
        server.wait_for_load(num_running=0, num_unsaved_blocks=0)
        for process in [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(True)]:
            process.kill()
    with serving(*flags) as server:
        num_cached = (num_tokens - 1) // 32 * 32
        assert ask(server, messages=second)[::2] == (second_answer, num_cached)
        hits = [line for line in server.http.get("/metrics").text.splitlines() if "disk_cache_hits_total{" in line]
        assert [float(line.split()[-1]) for line in hits] == [num_cached]


def test_prompts_outlast_an_unloading(model, tmp_path):
    question = user(prose(0, 200))
    with serving(model, *FLAGS, "--prompt-cache-dir", tmp_path, "--idle-timeout", 60) as server:
        with PromptFolder(str(tmp_path)).writing(0, 2**30, waits=True):  # so that all of it is still to be saved
            answer, num_tokens, _ = ask(server, messages=question)
            assert server.http.post("/api/generate", json={"keep_alive": 0}).json()["done_reason"] == "unload"
            wait_for(lambda: server.http.get("/health").json()["models"][0]["state"] == "unloaded")
        assert ask(server, messages=question)[::2] == (answer, (num_tokens - 1) // 32 * 32)


def test_a_photograph_that_was_shrunk_to_another_limit_is_not_taken_from_the_disk(tiny_checkpoint, tmp_path):
    file = io.BytesIO()
    Image.frombytes("RGB", (256, 256), Random(0).randbytes(3 * 256 * 256)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    picture = {"type": "image_url", "image_url": {"url": url}}
    question = {"messages": user([picture, {"type": "text", "text": prose(0, 100)}])}
    flags = (warmed(tiny_checkpoint("idefics3")), *FLAGS, "--prompt-cache-dir", tmp_path)
    with serving(*flags) as server:
        _, num_tokens, _ = ask(server, **question)
    with serving(*flags, "--max-image-pixels", 128 * 128) as server:
        assert ask(server, **question)[1:] == (num_tokens, 0)
