"""The library's `LLM`."""

import asyncio
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

from tests.server.servers import PATIENCE_SECONDS, user, wait_for
from whimbrel import LLM, SamplingParams, WhimbrelError
from whimbrel.serving.limits import Limits

GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def llm(smollm2):
    with LLM(smollm2, max_num_seqs=4, max_queued_requests=0, tensor_parallel_size=1, trust_remote_code=True) as made:
        yield made


def test_results_read_as_vllm_s_and_as_nano_vllm_s(llm):
    (result,) = llm.generate("The capital of France is", GREEDY)
    answer = result.outputs[0]
    assert "Paris" in answer.text
    assert dict(result) == {"text": answer.text, "token_ids": answer.token_ids}
    assert result["text"] == llm.get_tokenizer().decode(result["token_ids"])
    assert (result.prompt, result.finished, answer.finish_reason) == ("The capital of France is", True, "length")
    assert [table[token].rank for token, table in zip(answer.token_ids, answer.logprobs, strict=True)] == [1] * 4


def test_an_answer_can_be_held_to_a_shape(llm):
    held = SamplingParams(temperature=0, structured_outputs={"choice": [" Rome", " Paris"]})
    assert llm.generate("The capital of France is", held)[0]["text"] == " Paris"
    with pytest.raises(WhimbrelError, match="strin"):
        llm.generate("Hi", SamplingParams(structured_outputs={"json": {"type": "strin"}}))


def test_every_form_of_a_prompt_gives_the_same_answer(llm, tokenizer):
    ids = tokenizer.encode("Once upon a time").ids
    forms = ["Once upon a time", {"prompt": "Once upon a time"}, ids, {"prompt_token_ids": ids}, np.array(ids)]
    results = [*llm.generate(forms, GREEDY), *(llm.generate(form, GREEDY)[0] for form in forms)]
    assert all(result.outputs == results[0].outputs and result.prompt_token_ids == ids for result in results)


def test_a_batch_far_past_the_queue_s_bound_comes_back_in_order(llm):
    prompts = [[token_id] for token_id in range(100, 130)]
    lengths = [1 + place * 2 % 3 for place in range(30)]
    results = llm.generate(prompts, [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths])
    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(result["token_ids"]) for result in results] == lengths
    assert llm.generate([]) == []


def test_a_parsed_chat_gives_the_server_s_call(llm, server):
    look = {"name": "look", "parameters": {"properties": {"at": {"enum": ["sky"]}}, "required": ["at"]}}
    asked = {"tools": [{"type": "function", "function": look}], "tool_choice": {"function": {"name": "look"}}}
    (output,) = llm.chat(user("Hi"), SamplingParams(temperature=0), parse=True, **asked)[0].outputs
    (call,) = server.choice(messages=user("Hi"), temperature=0, **asked)["message"]["tool_calls"]
    assert (output.text, [each["function"] for each in output.tool_calls]) == ("", [call["function"]])


def test_chat_gives_the_server_s_bits(llm, server):
    asked = {"max_tokens": 6, "seed": 4, "n": 2, "temperature": 1.5}
    (result,) = llm.chat(user("Tell me a story."), SamplingParams(**asked, logprobs=0))
    served = server.ask(messages=user("Tell me a story."), logprobs=True, **asked)["choices"]
    for answer, choice in zip(result.outputs, served, strict=True):
        assert answer.text == choice["message"]["content"]
        assert answer.cumulative_logprob == sum(entry["logprob"] for entry in choice["logprobs"]["content"])
    assert len(llm.chat([user("a"), user("b")], GREEDY)) == 2


def test_a_prompt_can_be_scored_alone(llm):
    (result,) = llm.generate("One two three", SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert [table and list(table) for table in result.prompt_logprobs] == [
        None,
        *([i] for i in result.prompt_token_ids[1:]),
    ]
    assert result["token_ids"] == []


def test_one_s_own_job_may_go_past_the_limits_that_guard_a_server(llm):
    with pytest.raises(ValueError, match="context"):  # and not --max-messages
        llm.chat(user("a") * (Limits().max_messages + 1), GREEDY)
    tools = [{"type": "function", "function": {"name": "f", "description": "a" * Limits().max_schema_length}}]
    assert len(llm.chat(user("Hi"), GREEDY, tools=tools)[0]["token_ids"]) == 4  # this template leaves tools out
    llm._runtime.served.limits.check_reply(2**17 * 101, "prompt_logprobs")  # a long context, scored in full


def test_the_progress_bar_shows_tokens_a_second_unless_it_is_off(llm, capsys):
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate("a", GREEDY)
    assert "tok/s" in capsys.readouterr().err


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("a", GREEDY)

    assert asyncio.run(cell())[0].outputs == llm.generate("a", GREEDY)[0].outputs


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["a", [5] * 9000], GREEDY, "Prompt 1: The prompt has 9000 tokens"),
        (["a", None], GREEDY, "Prompt 1|prompt"),
        ([[1.5]], GREEDY, "whole numbers"),
        ({"promt": "a"}, GREEDY, "promt"),
        (5, GREEDY, "prompts must be"),
        (["a", "b"], [GREEDY], "2 prompts and 1 SamplingParams"),
        ("a", {"max_tokens": 1}, "must be a SamplingParams"),
    ],
)
def test_bad_input_is_named(llm, prompts, params, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompts, params)


def test_on_request_a_failure_is_a_result_and_costs_no_other(llm):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    first, too_long, no_key, last = llm.generate(["a", [5] * 9000, {"text": "a"}, "a"], GREEDY, return_exceptions=True)
    assert first.outputs == last.outputs == llm.generate("a", GREEDY)[0].outputs
    assert (str(too_long)[:29], str(no_key)[:29]) == ("Prompt 1: The prompt has 9000", "Prompt 2: A prompt has no key")
    refused, answered = llm.chat([user(picture), user("Hi")], GREEDY, return_exceptions=True)
    assert (isinstance(refused, WhimbrelError), len(answered["token_ids"])) == (True, 4)


def test_results_come_as_they_finish_and_leaving_the_loop_aborts_the_rest(llm):
    endless = SamplingParams(max_tokens=8000, ignore_eos=True)
    results = llm.chat_as_completed([user("Hi")] * 2, [endless, GREEDY], add_generation_prompt=True)
    place, result = next(results)
    assert (place, result.outputs) == (1, llm.chat(user("Hi"), GREEDY)[0].outputs)
    results.close()
    wait_for(lambda: llm._runtime.cluster.workers()[0].load.num_running == 0)
    assert sorted(dict(llm.generate_as_completed(["a", None, "b"], GREEDY, return_exceptions=True))) == [0, 1, 2]


def test_ctrl_c_aborts_the_batch_and_leaves_the_llm_usable(llm):
    def load():
        return llm._runtime.cluster.workers()[0].load

    def interrupt():
        wait_for(lambda: load() and load().num_running == 4)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 20, SamplingParams(max_tokens=8000, ignore_eos=True))
    signal.signal(signal.SIGINT, previous)
    assert len(llm.generate("a", GREEDY)[0]["token_ids"]) == 4
    wait_for(lambda: load().num_running == load().num_waiting == 0)


def test_a_wrong_option_is_named(smollm2):
    with pytest.raises(WhimbrelError, match="did you mean max_model_len"):
        LLM(smollm2, max_model_length=5)


def holdings():
    process = psutil.Process()
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("whimbrel")}
    return {*process.children(recursive=True), *threads, *(each.fd for each in process.net_connections("all"))}


def test_a_failed_start_leaves_nothing_behind(tmp_path):
    before = holdings()
    with pytest.raises(WhimbrelError, match=r"config\.json"):
        LLM(tmp_path)
    wait_for(lambda: holdings() <= before)


def test_media_and_the_context_limit_work_and_del_frees_everything(tiny_checkpoint):
    folder, before = tiny_checkpoint("idefics3"), holdings()
    llm = LLM(folder, max_model_len=96, enforce_eager=True, max_messages=1)
    options = {"prompt": "<image>?", "mm_processor_kwargs": {"do_image_splitting": False}}
    prompts = [options | {"multi_modal_data": {"image": Image.new("RGB", (8, 8), hue)}} for hue in ("red", "blue")]
    red, blue = llm.generate(prompts, SamplingParams(max_tokens=None, temperature=0, ignore_eos=True, logprobs=0))
    assert red.outputs[0].cumulative_logprob != blue.outputs[0].cumulative_logprob
    assert (len(red.prompt_token_ids) + len(red["token_ids"]), red.outputs[0].finish_reason) == (96, "length")
    with pytest.raises(ValueError, match="96 tokens, but the model's context is 96"):
        llm.generate([5] * 96)
    with pytest.raises(ValueError, match="--max-messages"):
        llm.chat(user("a") * 2)
    del llm
    wait_for(lambda: holdings() <= before)


def test_a_script_needs_no_main_guard_and_no_tokenizer(tiny_checkpoint, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_checkpoint("qwen3") / "config.json").read_bytes())
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "from whimbrel import LLM, SamplingParams\n"
        "assert 'torch' not in sys.modules\n"
        "llm = LLM(sys.path[0], load_format='dummy')\n"
        "print(len(llm.generate([[5, 6]], SamplingParams(ignore_eos=True))[0]['token_ids']))\n"
    )
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert (done.returncode, done.stdout) == (0, "64\n"), done.stderr
    assert "Traceback" not in done.stderr
