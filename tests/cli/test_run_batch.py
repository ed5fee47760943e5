"""`whimbrel run-batch`, on a real model."""

import errno
import json
import os
import resource
import signal
import subprocess
from contextlib import nullcontext
from unittest.mock import Mock

import openai
import psutil
import pytest

from tests.checkpoints import download
from tests.server.servers import PATIENCE_SECONDS, WHIMBREL, user, wait_for, warmed
from whimbrel import LLM
from whimbrel.checkpoints.checkpoint import Checkpoint
from whimbrel.cli.main import main
from whimbrel.core.errors import StartupError
from whimbrel.core.settings import EngineSettings
from whimbrel.offline.batch_files import BatchFiles, locked
from whimbrel.offline.provenance import provenance_of
from whimbrel.prompts.settings import PromptSettings


def line(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"temperature": 0, **body}})


def command(model, folder):
    return [*WHIMBREL, "run-batch", str(model), "-i", str(folder / "in"), "-o", str(folder / "out")]


def run_batch(model, folder):
    done = subprocess.run(command(model, folder), capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 0, done.stderr
    return [json.loads(each) for each in (folder / "out").read_bytes().splitlines()], done.stderr


def test_each_line_gets_its_own_answer_or_error_in_order(smollm2, tmp_path):
    lines = [
        line("chat", messages=user("What is the capital of France?"), max_tokens=9, stream=True),
        "{not json",
        line("cold", messages=user("Hi"), temperature=-1),
        line("text", "/v1/completions", prompt="1, 2, 3,", max_tokens=2),
        line("chat", messages=user("Hi")),
        line("lost", "/v1/images"),
        line("held", messages=user("Hi"), guided_choice=["Hello"]),
        "[]",
    ]
    (tmp_path / "in").write_bytes("\n".join(lines).encode() + b'\n"\xff"')
    results, remarks = run_batch(warmed(smollm2), tmp_path)
    assert [each["custom_id"] for each in results] == ["chat", None, "cold", "text", "chat", "lost", "held", None, None]
    assert [each["response"]["status_code"] for each in results] == [200, 400, 400, 200, 400, 404, 200, 400, 400]
    assert [number for number, each in enumerate(results, 1) if each["error"] is None] == [1, 4, 7]
    assert results[1]["error"]["message"].endswith("at character 2); write one whole request a line.")
    assert results[2]["error"]["message"].startswith("Line 3: temperature")
    chat, text, held = (results[place]["response"]["body"] for place in (0, 3, 6))
    assert "Paris" in openai.types.chat.ChatCompletion.model_validate(chat).choices[0].message.content
    assert (text["choices"][0]["text"], held["choices"][0]["message"]["content"]) == (" 4", "Hello")
    assert "3 answered, 6 failed" in remarks
    assert "2 whole, 1 cut off at the token limit" in remarks


def test_an_embedding_model_answers_its_lines_as_the_library_does(tmp_path):
    model, texts = download("sentence-transformers/all-MiniLM-L6-v2"), ["A wading bird", "A long bill"]
    lines = [line("one", "/v1/embeddings", input=texts[0]), line("chat", messages=user("Hi"))]
    lines += [line("none", "/v1/embeddings", input=[]), line("two", None, input=texts)]
    (tmp_path / "in").write_text("\n".join(lines))
    (one, chat, none, two), remarks = run_batch(model, tmp_path)
    with LLM(model, threads=1) as llm:
        wanted = [result.outputs.embedding for result in llm.embed(texts)]
        first, too_long, second = llm.embed([texts[0], "word " * 999, texts[1]], return_exceptions=True)
    assert [first.outputs.embedding, second.outputs.embedding] == wanted
    assert isinstance(too_long, ValueError)
    for result, vectors in ((one, wanted[:1]), (two, wanted)):
        reply = openai.types.CreateEmbeddingResponse.model_validate(result["response"]["body"])
        assert [each.embedding for each in reply.data] == vectors
    assert "makes embeddings, and cannot generate" in chat["error"]["message"]
    assert none["error"]["message"].startswith("Line 3: input")
    assert "2 answered, 2 failed" in remarks


def test_a_reranker_answers_its_lines_as_the_library_does(tmp_path):
    model = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    query, documents = "What is a whimbrel?", ["Paris is in France.", "The whimbrel is a wading bird."]
    (tmp_path / "in").write_text(line("ranked", "/v1/rerank", query=query, documents=documents))
    (result,), _ = run_batch(model, tmp_path)
    with LLM(model, threads=1) as llm:
        scores = [each.outputs.score for each in llm.score(query, documents)]
    ranked = [(each["index"], each["relevance_score"]) for each in result["response"]["body"]["results"]]
    assert ranked == [(1, scores[1]), (0, scores[0])]


def test_a_killed_run_resumes_without_losing_or_repeating_a_line(smollm2, tmp_path, capsys):
    lengths = [60, 1, 2, 60]
    lines = [line(f"r{at}", messages=user("Hi"), max_tokens=n, ignore_eos=True) for at, n in enumerate(lengths)]
    (tmp_path / "in").write_text("\n".join(lines))
    out = tmp_path / "out"
    with subprocess.Popen(command(smollm2, tmp_path), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: process.poll() is not None or (out.exists() and out.read_bytes().count(b"\n") >= 2))
        process.kill()
    before = [json.loads(each) for each in out.read_bytes().splitlines()]
    assert len(before) >= 2
    with out.open("ab") as file:
        file.write(b'{"id":"batch_req_12')  # as if the kill had come in the middle of a write
    assert main([*command(smollm2, tmp_path)[len(WHIMBREL) :], "--load-format", "dummy"]) == 1
    assert "--load-format was unset, and is now dummy" in capsys.readouterr().err
    results, _ = run_batch(smollm2, tmp_path)
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in results] == lengths
    assert all(each in results for each in before)
    again, remarks = run_batch(smollm2, tmp_path)
    assert (again, "0 whole, 4 cut off" in remarks) == (results, True)


def test_ctrl_c_says_what_is_kept_and_how_to_go_on(smollm2, tmp_path):
    lines = [line(n, messages=user("Hi"), max_tokens=n, ignore_eos=True) for n in (1, 8000)]
    (tmp_path / "in").write_text("\n".join(lines))
    out = tmp_path / "out"
    with subprocess.Popen(command(smollm2, tmp_path), stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or (out.exists() and out.read_bytes()))
        process.send_signal(signal.SIGINT)
        remarks = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert (process.returncode, "Traceback" in remarks) == (130, False)
    assert remarks.splitlines()[-1] == f"Stopped. 1 of 2 answers are kept in {out}; run the same command to go on."


@pytest.mark.parametrize(
    ("second", "words"),
    [(line("b", seed=1), "but line 3 of .*in has changed"), (line("c"), "which .*in does not have")],
)
def test_an_answer_to_no_line_of_the_input_is_named(tmp_path, second, words):
    (tmp_path / "in").write_text(f"{line('a')}\n{line('b')}")
    files = BatchFiles(tmp_path / "in", tmp_path / "out", "model")
    for each, custom_id in zip(files.lines(), "ab", strict=True):
        files.add(each, f'{{"id":"{each.id}","custom_id":"{custom_id}","error":null}}'.encode(), is_failure=False)
    (tmp_path / "in").write_text(f"{line('a')}\n\n{second}")
    with pytest.raises(StartupError, match=f"Line 2 of .*out answers the request 'b', {words}"):
        BatchFiles(tmp_path / "in", tmp_path / "out", "model")


def test_a_second_run_on_one_output_is_refused_by_any_name(tmp_path, capsys):
    (tmp_path / "in").write_text(line("a"))
    (tmp_path / "out").symlink_to("results")
    with locked(tmp_path / "results"):
        assert main(command("model", tmp_path)[len(WHIMBREL) :]) == 1
        assert "Another run-batch is writing" in capsys.readouterr().err
        assert (tmp_path / ".results.lock").exists()
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize(
    ("changed", "settings", "words"),
    [
        ("model.safetensors", {}, "the files of the weights differ"),
        ("generation_config.json", {}, "the config"),
        ("tokenizer.json", {}, "the tokenizer"),
        ("chat_template.jinja", {}, "the chat template"),
        ("adapter_model.safetensors", {}, "--lora differ"),
        ("README.md", {"quantization": "int4"}, "--quantization was int8, and is now int4"),
        ("README.md", {"threads": 1, "max_model_len": 99}, None),
    ],
)
def test_answers_that_were_made_in_another_way_are_not_added_to(tmp_path, changed, settings, words):
    def open_files(**more):
        engine = EngineSettings(**{"quantization": "int8", "lora": tmp_path} | more)
        provenance = provenance_of(Checkpoint(str(tmp_path), {}, {}), engine, PromptSettings())
        return BatchFiles(tmp_path / "in", tmp_path / "out", "model", lambda: provenance)

    for name in ("model.safetensors", changed):
        (tmp_path / name).write_text("before")
    (tmp_path / "in").write_text(f"{line('a')}\n{line('b')}")
    files = open_files()
    first = next(files.lines())
    result = {"id": first.id, "error": None, "made_with": files.provenance()}
    files.add(first, json.dumps(result, separators=(",", ":")).encode(), is_failure=False)
    (tmp_path / changed).write_text("after")
    with pytest.raises(StartupError, match=words) if words else nullcontext():
        assert open_files(**settings).num_answered == 1


def test_an_output_that_does_not_say_how_it_was_made_still_resumes(tmp_path, caplog):
    (tmp_path / "in").write_text('{"custom_id": "a"}\n{"custom_id": "b"}')
    (tmp_path / "out").write_text('{"id":"batch_req_e6680462c47fc244e2e0819dc8e03f6f","custom_id":"a","error":null}\n')
    assert BatchFiles(tmp_path / "in", tmp_path / "out", "model", lambda: {"version": 1}).num_answered == 1
    assert "do not say what they were made with" in caplog.text


def test_a_full_disk_gets_one_sentence_and_leaves_whole_lines(smollm2, tmp_path):
    (tmp_path / "in").write_text("\n".join(line(at, messages=user("Hi"), max_tokens=1) for at in range(8)))
    with subprocess.Popen(command(smollm2, tmp_path), stderr=subprocess.PIPE, text=True) as process:
        wait_for(psutil.Process(process.pid).children)  # which need not share the limit
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        remarks = process.communicate(timeout=PATIENCE_SECONDS)[1]
    assert (process.returncode, "Traceback" in remarks) == (1, False)
    assert remarks.splitlines()[-1].startswith(
        f"whimbrel: {tmp_path / 'out'} cannot be used (File too large); make room"
    )
    kept = [json.loads(each) for each in (tmp_path / "out").read_bytes().splitlines()]
    files = BatchFiles(tmp_path / "in", tmp_path / "out", str(smollm2), lambda: kept[0]["made_with"])
    assert 0 < len(kept) == files.num_answered < 8


def test_a_disk_that_is_full_at_the_start_loses_no_result_and_keeps_no_draft(tmp_path, monkeypatch, capsys):
    (tmp_path / "in").write_text(line("a"))
    files = BatchFiles(tmp_path / "in", tmp_path / "out", "model")
    first = next(files.lines())
    files.add(first, result := b'{"id":"%s","error":null}' % first.id.encode(), is_failure=False)
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert main(command("model", tmp_path)[len(WHIMBREL) :]) == 1
    assert "(No space left on device); make room" in capsys.readouterr().err
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "out").read_bytes()) == (["in", "out"], result + b"\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_untidy_file_reads_like_a_clean_one(tmp_path, encoding):
    lines = [line("a"), '{"custom_id": "é\u2028"}']
    (tmp_path / "clean").write_text("\n".join(lines), "utf-8")
    (tmp_path / "untidy").write_bytes("\r\n{}\r\n \r\n\ufeff{}\r\n\r\n".format(*lines).encode(encoding))
    clean, untidy = (BatchFiles(tmp_path / name, tmp_path / "out", "model").lines() for name in ("clean", "untidy"))
    assert [(each.id, each.text) for each in untidy] == [(each.id, each.text) for each in clean]


@pytest.mark.parametrize("content", ["my notes", line("a") + "\n", '{"id":"batch_req_of_another","error":null}\n'])
def test_a_file_that_is_not_this_batch_s_output_is_left_alone(tmp_path, content):
    (tmp_path / "in").write_text(line("a"))
    (tmp_path / "out").write_text(content)
    with pytest.raises(StartupError, match=r"Line 1 of.*-o"):
        BatchFiles(tmp_path / "in", tmp_path / "out", "model")
    assert (tmp_path / "out").read_text() == content
